"""`Payload`: a pickle on its way to another process, with the large buffers that it refers to."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from towline.guards.locks import new_lock

LARGE = 256 * 1024  # from here on, shared memory is quicker than the socket
_ALIGNMENT = 64  # bytes

Span = tuple[int, int]


class OverBudget(BaseException):
    """Pickling has gone on for too long to be done on an event loop."""


class Payload:
    limit: int | None = None  # bytes, past which a write raises `OverflowError`
    writes_left = -1  # after which it raises `OverBudget`; a pickler writes every 64 KiB
    least_apart = LARGE  # the size from which a buffer is not copied into the pickle
    _rest: Callable[[], object] | None = None
    _error: Exception | None = None

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self.size = 0
        self.buffers: list[memoryview] = []
        self.blocks: list[Any] = []  # the shared arrays that it refers to
        self.kept: list[Any] = []  # classes and shared values, to which its receiver may refer
        self.checks: list[Callable[[], object]] = []  # they raise if a buffer is no longer valid

    def write(self, piece: Any) -> None:
        if type(piece) is pickle.PickleBuffer:
            piece = piece.raw()
        self.size += len(piece)
        if self.limit is not None and self.size > self.limit:
            raise OverflowError(f"more than {self.limit} bytes")
        if not self.writes_left:
            raise OverBudget
        self.writes_left -= 1
        self.pieces.append(piece)

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= self.least_apart:
            self.buffers.append(view)
        return view.nbytes < self.least_apart

    def mark(self) -> tuple[int, int, int]:
        return self.size, len(self.pieces), len(self.buffers)

    def rewind(self, mark: tuple[int, int, int]) -> None:
        """Drop what has been written since `mark`."""
        self.size = mark[0]
        del self.pieces[mark[1] :], self.buffers[mark[2] :]

    def is_large(self) -> bool:
        return self.size >= LARGE or bool(self.buffers)

    def wire(self) -> bytes | Payload:
        """Plain bytes, unless it has to go through shared memory or is still to be finished."""
        return self if self.is_large() or self.blocks or self._rest else b"".join(self.pieces)

    # The slow part of packing, which is kept off event loops.

    def defer(self, rest: Callable[[], object]) -> None:
        self._lock, self._rest = new_lock(), rest

    def discard(self) -> None:
        """It will never be finished. Until then it is in a cycle with what it refers to."""
        self._rest = None

    def is_deferred(self) -> bool:
        return self._rest is not None

    def finish(self) -> None:
        """On any thread that may block. If this raises, so does every later call."""
        if self.is_deferred():
            with self._lock:
                try:
                    if self._rest:
                        self._rest()
                except Exception as error:
                    self._error = error
                self._rest = None
        if self._error:
            raise self._error

    def parts(self) -> list[list[memoryview]]:
        """The pieces of the pickle, and then those of each buffer, to be read at once."""
        self.finish()
        for check in self.checks:
            check()
        return [[memoryview(p).cast("B") for p in self.pieces], *([b] for b in self.buffers)]

    def joined(self) -> bytes:
        """For one that has no buffers apart."""
        return b"".join(self.parts()[0])


def lay_out(parts: Sequence[Sequence[memoryview]]) -> list[Span]:
    """Where each part goes in one block of memory."""
    spans, end = [], 0
    for part in parts:
        start = -(-end // _ALIGNMENT) * _ALIGNMENT
        end = start + sum(piece.nbytes for piece in part)
        spans.append((start, end))
    return spans


class Mapped:
    """A large payload as its receiver has it, in shared memory. Or why it could not be mapped."""

    def __init__(self, open_file: Callable[[memoryview], Any]) -> None:
        self.open_file = open_file
        self.parts: list[memoryview] = []  # the pickle, then its buffers
        self.blocks: list[Any] = []
        self.error: OSError | None = None
