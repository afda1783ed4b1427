"""When to give a trace up, because it would cost more than it could save.

Tracing an operation takes about as long as NumPy does for one on 20,000 elements.
"""

from __future__ import annotations

import math

MOST_OPERATIONS = 200_000
_LEAST_MEAN = {1000: 16, 30_000: 500}  # elements for each operation, after that many operations
_MANY_CALLS, _LEAST_PER_CALL = 100, 20_000  # of libraries, and the elements for each of them
_MOST_CAPTURED = 2**28  # bytes, once there are more arrays than a function would name


class NoGain(Exception):
    """The function is better run plain, at least until its arrays are `growth` times as large."""

    def __init__(self, reason: str, growth: float = math.inf) -> None:
        super().__init__(reason)
        self.growth = growth


class Budget:
    def __init__(self) -> None:
        self._operations = self._elements = self._calls = self._arrays = self._bytes = 0

    def spend(self, elements: int) -> NoGain | None:
        self._operations += 1
        self._elements += elements
        if self._operations > MOST_OPERATIONS:
            return NoGain(f"it makes more than {MOST_OPERATIONS:,} operations")
        if (
            least := _LEAST_MEAN.get(self._operations)
        ) and self._elements < least * self._operations:
            return NoGain("it loops over single elements or very small arrays", growth=4)
        return None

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
