"""`Ring`: shared memory for a generator's small items, which saves a system call for each.

The worker appends an entry and then moves HEAD. The reader reads up to HEAD, and says in TAKEN how
many items it has taken. The window keeps the worker from overtaking it.

A side that is about to sleep sets its flag and then looks again. The other side makes its change
and then looks at that flag. With a `fence` between each pair, one of them sees the other.
"""

from __future__ import annotations

import marshal
import mmap
import os
from _thread import allocate_lock
from typing import Any

from towline.executors.remote.memory_files import memory_file

HEAD, WRITER_SLEEPS, TAKEN, READER_SLEEPS = 0, 8, 16, 24  # in `fields`, a cache line apart
_FIELDS = 256  # bytes, which follow the entries
LONGEST_ENTRY = 256  # bytes
VERSION = 2  # of `marshal`: the last whose entries can be joined, as none refers to another
ONE_ENTRY = 2**21  # HEAD is a count of entries in these units, plus where the last one ends
_COUNTS = 2**16  # after which that starts again
COUNT_BITS = (_COUNTS - 1) * ONE_ENTRY
KEEPS_ORDER = os.uname().machine == "x86_64"  # other cores see its stores in order, with no fence


def create(window: int) -> int:
    return memory_file((window + 1) * LONGEST_ENTRY + _FIELDS)


class Ring:
    """One side's view. It takes over the descriptor."""

    def __init__(self, fd: int) -> None:
        try:
            self.memory = mmap.mmap(fd, 0)
        finally:
            os.close(fd)
        self.size = len(self.memory) - _FIELDS
        self.fields = memoryview(self.memory)[self.size :].cast("Q")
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

    def read(self) -> list[Any]:
        """The values of the new entries."""
        last, start = divmod(self._tail, ONE_ENTRY)
        count, end = divmod(head := self.fields[HEAD], ONE_ENTRY)
        self.fence()
        memory = self.memory
        data = memory[start:end] if start <= end else memory[start : self.size] + memory[:end]
        self._tail, length = head, ((count - last) % _COUNTS).to_bytes(4, "little")
        return marshal.loads(b"[" + length + data)  # type: ignore[no-any-return]
