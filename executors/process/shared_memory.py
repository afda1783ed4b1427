"""Large payloads, which cross one channel through segments of shared memory.

The sender owns a segment and copies into it. The receiver reads it in place, and says so when
nothing refers to it any more. Segments are then used again, because touching fresh memory costs ten
times the copy. One thread at a time writes, and one reads.
"""

from __future__ import annotations

import io
import itertools
import os
import socket
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from towline.executors.core import background
from towline.executors.core.cpus import usable_cpus
from towline.executors.process import arrays, libc, system
from towline.executors.process.protocol import Manifest
from towline.executors.remote.memory_files import memory_file
from towline.executors.remote.payload import Mapped, Payload, lay_out

_KEPT = 4  # segments that a sender remembers; an older one lasts only while the receiver uses it
_MAX_FDS = 250  # the kernel's limit for one message is 253
_LEAST_SHARE = 8 * 2**20  # bytes, which take ten times as long to copy as a thread takes to start
_MOST_COPIERS = 4  # more would wait for the memory

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class Reader(io.RawIOBase):
    """A view as a file, so that unpickling a large `bytes` does not hold the GIL."""

    def __init__(self, view: memoryview) -> None:
        self._rest = view

    def readinto(self, target: Any) -> int:
        target = memoryview(target)
        piece, self._rest = self._rest[: target.nbytes], self._rest[target.nbytes :]
        libc.copy(libc.address_of(target), piece)
        return piece.nbytes


def _copy_into(segment: libc.Mapping, at: int, source: memoryview) -> None:
    """A large copy is shared among threads, since one core cannot keep the memory busy."""
    if source.nbytes < 2 * _LEAST_SHARE:
        libc.copy(segment.address + at, source)
        return
    share = -(-source.nbytes // min(source.nbytes // _LEAST_SHARE, _MOST_COPIERS, usable_cpus()))
    left = set(range(0, source.nbytes, share))

    def copy(start: int) -> None:  # it holds both ends, in case the wait for it is interrupted
        libc.copy(segment.address + at + start, source[start : start + share])
        left.remove(start)

    threads = []
    with suppress(RuntimeError):  # out of threads, or the interpreter is exiting
        for start in left - {0}:
            threads.append(background.start_thread("towline-copy", partial(copy, start)))
    copy(0)
    for thread in threads:
        thread.join()
    for start in left.copy():
        copy(start)


class Segments:
    """One end of a channel's traffic in segments. Descriptors pass over a socket of their own."""

    def __init__(self, passing: Any) -> None:
        self._socket = passing
        self._socket.setblocking(False)
        self._ids = itertools.count(1)
        self._own: dict[int, libc.Mapping] = {}
        self._theirs: dict[int, libc.Mapping] = {}
        self._free: set[int] = set()
        # Theirs, which this side has finished with, and the count of forks when each was read.
        self.to_release: deque[tuple[int, int]] = deque()

    def write(self, payload: Payload) -> Manifest:
        """Copy a payload into a segment. The manifest must then be sent, come what may."""
        parts = payload.parts()
        fds = [block.fd for block in payload.blocks]
        if len(fds) >= _MAX_FDS:
            raise OSError(f"one task can use at most {_MAX_FDS - 1} shared arrays")
        spans = lay_out(parts)
        end = spans[-1][1]
        key, fresh = self._reusable(end), None
        try:
            if key:
                segment = self._own.pop(key)
            else:
                size = -(-(end + end // 16) // 65536) * 65536
                key, fresh = next(self._ids), memory_file(size)
                segment = libc.Mapping(fresh, size)
                fds.append(fresh)
            for part, (at, _) in zip(parts, spans, strict=True):
                for piece in part:
                    _copy_into(segment, at, piece)
                    at += piece.nbytes
            if fds:
                system.send_fds(self._socket, b".", fds)
        finally:
            if fresh is not None:
                os.close(fresh)
        self._own = dict([*self._own.items(), (key, segment)][-_KEPT:])
        blocks = [(block.key, block.size) for block in payload.blocks]
        return key, 0 if fresh is None else segment.size, tuple(self._own), spans, blocks

    def _reusable(self, size: int) -> int:
        # Not one far too large: a small result that the user keeps would pin all of it.
        for key, segment in self._own.items():
            if key in self._free and size <= segment.size <= 2 * size + 65536:
                self._free.discard(key)
                return key
        return 0

    def read(self, manifest: Manifest) -> Mapped:
        key, fresh_size, remembered, spans, blocks = manifest
        mapped = Mapped(Reader)
        expected = len(blocks) + bool(fresh_size)
        fds: list[int] = []
        try:
            if expected:
                fds = socket.recv_fds(self._socket, 1, expected)[1]
                for fd in fds:
                    os.set_inheritable(fd, False)
            if len(fds) < expected:
                raise OSError("too many open files; raise the limit with `ulimit -n`")
            if fresh_size:
                self._theirs[key] = libc.Mapping(fds[-1], fresh_size)
            for (name, size), fd in zip(blocks, fds, strict=False):
                mapped.blocks.append(
                    arrays.find_block(name) or arrays.Block(name, os.dup(fd), size)
                )
            view = self._theirs[key].view(partial(self.to_release.append, (key, _forks)))
            mapped.parts = [view[start:end] for start, end in spans]
        except OSError as error:
            mapped.error = error
        finally:
            for fd in fds:
                os.close(fd)
        self._theirs = {k: mapping for k, mapping in self._theirs.items() if k in remembered}
        return mapped

    def send_descriptors(self, fds: Sequence[int]) -> None:
        """A message must follow, on which the other end calls `receive_descriptors`."""
        system.send_fds(self._socket, b".", [*fds])

    def receive_descriptors(self, count: int) -> list[int]:
        fds = socket.recv_fds(self._socket, 1, count)[1]
        if len(fds) < count:
            for fd in fds:
                os.close(fd)
            raise OSError("too many open files; raise the limit with `ulimit -n`")
        return fds

    def take_released(self) -> list[int]:
        dropped = [self.to_release.popleft() for _ in range(len(self.to_release))]
        return [key for key, forks in dropped if forks == _forks]  # else a child may be reading it

    def released(self, keys: list[int]) -> None:
        own = self._own
        self._free.update(key for key in keys if key in own)

    def forget(self) -> list[object]:
        """Both ends do this together, while idle. The memory goes with the returned list."""
        mappings: list[object] = [self._own, self._theirs]
        self._own, self._theirs, self._free = {}, {}, set()
        return mappings
