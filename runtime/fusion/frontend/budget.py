"""When to give a trace up, because it would cost more than it could save.

Tracing an operation takes about as long as NumPy does for one on 20,000 elements.
"""

from __future__ import annotations

import math

MOST_OPERATIONS = 200_000
# From that many operations on, each must have this many elements on average.
_LEAST_MEAN = {1000: 16, 20_000: 500, 50_000: 5000}
_MANY_CALLS, _LEAST_PER_CALL = 100, 20_000  # of libraries, and the elements for each of them
_MOST_CAPTURED = 2**28  # bytes, once there are more arrays than a function would name


class NoGain(Exception):
    """The function is better run plain, at least until its arrays are `growth` times as large."""

    def __init__(self, reason: str, growth: float = math.inf) -> None:
        super().__init__(reason)
        self.growth = growth


def _verdict(operations: float, elements: float) -> NoGain | None:
    remedy = "fuse fewer turns of its loop, and call that several times"
    if operations > MOST_OPERATIONS:
        return NoGain(f"it makes more than {MOST_OPERATIONS:,} operations; {remedy}")
    for count, least in _LEAST_MEAN.items():
        if operations >= count and elements < least * operations:
            small = f"it makes over {count:,} operations on small arrays; {remedy}"
            return NoGain(small if count > 1000 else "it loops over single elements", growth=4)
    return None


class Budget:
    def __init__(self) -> None:
        self._operations = self._elements = self._calls = self._arrays = self._bytes = 0

    def spend(self, elements: int) -> NoGain | None:
        self._operations += 1
        self._elements += elements
        is_due = self._operations in _LEAST_MEAN or self._operations > MOST_OPERATIONS
        return _verdict(self._operations, self._elements) if is_due else None

    def spent(self) -> tuple[int, int]:
        return self._operations, self._elements

    def project(self, before: tuple[int, int], times: float) -> NoGain | None:
        """What would come of doing all that was done since `before`, so many times in all."""
        operations, elements = (
            a + (b - a) * times for a, b in zip(before, self.spent(), strict=True)
        )
        return _verdict(operations, 2 * elements)  # since later turns may have larger arrays

    def call_library(self) -> NoGain | None:
        self._calls += 1
        if self._calls == _MANY_CALLS and self._elements < _LEAST_PER_CALL * self._calls:
            return NoGain("it loops over library calls on small arrays", growth=4)
        return None

    def capture(self, size: int) -> NoGain | None:
        self._arrays += 1
        self._bytes += size
        if self._arrays > 32 and self._bytes > _MOST_CAPTURED:
            return NoGain("it computes many large arrays from its globals; pass those as arguments")
        return None
