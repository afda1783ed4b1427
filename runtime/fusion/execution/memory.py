"""Where a batch's arrays lie: in which buffer, at which offset, and with which strides."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import call
from typing import Any, NamedTuple

from towline.fusion.frontend import orders
from towline.fusion.frontend.ir import DType, Mismatch

NO_BUFFER = -1  # of an index
_ALIGNMENT = 256  # of temporaries
# The elements that are used along one axis: a loop or `None`, and a range of the axis.
Span = tuple[int | None, range]


class Place(NamedTuple):
    """A whole array."""

    buffer: int
    shape: Sequence[int]
    strides: Sequence[int]


class Address(NamedTuple):
    """A kernel's operand."""

    buffer: int
    offset: int
    strides: tuple[int, ...]  # along each loop


def dense_strides(sizes: Sequence[int], order: Iterable[int], itemsize: int) -> tuple[int, ...]:
    """Of an array that has only the dimensions in `order`, which is outermost first."""
    strides, stride = [0] * len(sizes), itemsize
    for dimension in reversed(list(order)):
        strides[dimension], stride = stride, stride * max(sizes[dimension], 1)
    return tuple(strides)


def span(size: int, loop: int | None, windows: Iterable[range | int], sizes: Sequence[int]) -> Span:
    """Guards have checked the sizes. This checks them again, since a kernel would not."""
    used = range(size)
    for window in windows:
        taken = range(window, window + 1) if isinstance(window, int) else window
        if taken and max(taken[0], taken[-1]) >= len(used):
            raise Mismatch
        start, step = used.start + taken.start * used.step, used.step * taken.step
        used = range(start, start + step * len(taken), step)
    if len(used) != (1 if loop is None else sizes[loop]):
        raise Mismatch
    return loop, used


def address(place: Place, spans: Sequence[Span], loops: int) -> Address:
    offset, strides = 0, [0] * loops
    for stride, (loop, used) in zip(place.strides, spans, strict=True):
        offset += used.start * stride
        if loop is not None:
            strides[loop] = stride * (used.step if len(used) > 1 else 1)
    return Address(place.buffer, offset, tuple(strides))


def may_interfere(read: Sequence[Span], written: Sequence[Span]) -> bool:
    """Of one array: whether an element is read at one index of the loops and written at another."""
    pairs = zip(read, written, strict=True)
    return read != written and not any(_are_apart(a, b) for (_, a), (_, b) in pairs)


def _are_apart(a: range, b: range) -> bool:
    if not a or not b or max(a[0], a[-1]) < min(b[0], b[-1]) or max(b[0], b[-1]) < min(a[0], a[-1]):
        return True
    return bool((a.start - b.start) % math.gcd(a.step, b.step))  # as the even and the odd ones are


def check_writable(array: Any) -> None:
    if not getattr(array.flags, "writeable", True):  # CuPy has no such flag
        raise Mismatch("it writes into an array that may be read-only")


def check_no_overlap(array: Any) -> None:
    """Two of its elements might be one in memory, as after `as_strided`."""
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach and array.size:
            raise Mismatch("it writes into an array that overlaps itself")
        reach += stride * (size - 1)


class Buffers:
    """The memory that each run of a batch allocates. Temporaries share it, in turn."""

    def __init__(self, library: Any, first: int) -> None:
        self._library, self._first = library, first
        self._makers: list[Callable[[], Any] | int] = []  # or a temporary's bytes
        self._free: list[int] = []

    def array(self, shape: Sequence[int], dtype: DType, order: orders.Order, how: str) -> int:
        """One that outlives the batch. `how` is "empty" or "zeros"."""
        make = partial(getattr(self._library, how), tuple(shape), dtype)
        self._makers.append(
            partial(orders.empty, self._library, shape, dtype, order, how) if order else make
        )
        return self._first + len(self._makers) - 1

    def temporary(self, size: int) -> int:
        sizes: Any = self._makers
        if self._free:  # the smallest that is large enough, or else the largest
            at = min(reversed(self._free), key=lambda at: (sizes[at] < size, abs(sizes[at] - size)))
            self._free.remove(at)
            sizes[at] = max(sizes[at], size)
        else:
            at = len(sizes)
            sizes.append(size)
        return self._first + at

    def release(self, buffer: int) -> None:
        self._free.append(buffer - self._first)

    def allocator(self) -> Callable[[], Iterable[Any]]:
        """The temporaries are parts of one block, which `malloc` is likelier to keep for reuse."""
        parts, size = list[Any](), 0
        for each in self._makers:
            parts.append(slice(size, size + each) if isinstance(each, int) else each)
            size += (each // _ALIGNMENT + 1) * _ALIGNMENT if isinstance(each, int) else 0
        empty = self._library.empty

        def allocate() -> Iterable[Any]:
            block = empty(size, "u1")
            return [block[part] if type(part) is slice else part() for part in parts]

        return allocate if size else partial(map, call, parts)
