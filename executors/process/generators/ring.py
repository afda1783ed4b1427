"""`Ring`: shared memory for a generator's small items, which saves a system call for each.

The worker appends entries and then moves HEAD. The reader reads up to HEAD, and says in TAKEN how
many items it has taken. The window keeps the worker from overtaking it.

A side that is about to sleep sets its flag and then looks again. The other side makes its change
and then looks at that flag. With a `fence` between each pair, one of them sees the other.
"""

from __future__ import annotations

import mmap
import os
from _thread import allocate_lock

from towline.executors.remote.memory_files import memory_file

HEAD, WRITER_SLEEPS, TAKEN, READER_SLEEPS = 0, 8, 16, 24  # in `fields`, a cache line apart
_HEADER = 256  # bytes
LONGEST_ENTRY = 256  # bytes


def create(window: int) -> int:
    return memory_file(_HEADER + window * LONGEST_ENTRY)


class Ring:
    """One side's view. It takes over the descriptor."""

    def __init__(self, fd: int) -> None:
        try:
            memory = memoryview(mmap.mmap(fd, 0))
        finally:
            os.close(fd)
        self.fields, self.data = memory[:_HEADER].cast("Q"), memory[_HEADER:]
        self.size = len(self.data)
        self._tail = 0
        # Python has no memory barrier, but a release followed by an acquire is one.
        lock = allocate_lock()
        lock.acquire()
        self.release, self.acquire = lock.release, lock.acquire

    def fence(self) -> None:
        try:
            self.release()
        except RuntimeError:  # Ctrl-C has cut the last one short
            pass
        self.acquire()

    def has_entries(self) -> bool:
        return self.fields[HEAD] != self._tail

    def read(self) -> bytes:
        """The new entries."""
        count, start = self.fields[HEAD] - self._tail, self._tail % self.size
        self.fence()
        entries = bytes(self.data[start : start + count])
        self._tail += count
        return entries + self.data[: count - len(entries)]
