"""When to try again to pickle a value that could not go to another process.

The program may mend the value in place at any time, but an attempt can be costly. So each launch
compares an outline of the value, whose size is bounded, with the one from the failed attempt.
"""

from __future__ import annotations

import gc
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

_MOST_OBJECTS = 128  # in an outline
_CHEAP = 0.005  # CPU seconds; filling the size limit with plain data takes less
_LEAST_WAIT = 32  # launches between attempts, for the changes that an outline cannot show
_SECONDS_PER_LAUNCH = 50e-6  # what costly attempts may add to a launch, on average
_EARLY_ATTEMPTS = 3  # at a costly value that keeps changing, in each such wait

_FLAT = (str, bytes, bytearray)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_PLAIN = frozenset({*_FLAT, *_CONTAINERS, Counter, OrderedDict, defaultdict})
_BY_NAME = (type, ModuleType, FunctionType, BuiltinFunctionType)


def _outline(value: object, limit: int) -> tuple[list[Any], list[object], bool]:
    """The first objects in `value`, what identifies each, and whether the rest is irrelevant."""
    objects, seen = [value], {id(value)}
    marks: list[object] = []
    is_whole, is_too_long = True, False
    for item in objects:
        kind, size = type(item), 0
        if issubclass(kind, _FLAT + _CONTAINERS):
            base: Any = next(base for base in _FLAT + _CONTAINERS if issubclass(kind, base))
            size = base.__len__(item)
            is_too_long = is_too_long or (size > limit and kind in _PLAIN)
        marks += id(item), id(kind), size
        if issubclass(kind, _FLAT + _BY_NAME):
            continue
        parts = gc.get_referents(item) if size <= _MOST_OBJECTS else None
        if parts is None or len(objects) + len(parts) > _MOST_OBJECTS:
            is_whole = False
            continue
        for part in parts:
            marks.append(id(part))
            if id(part) not in seen:
                seen.add(id(part))
                objects.append(part)
    return objects, marks, is_whole or is_too_long


class Failure:
    """A failed attempt at a value. It does not keep the value alive."""

    def __init__(self, value: object, limit: int, seconds: float, last: Failure | None) -> None:
        self._limit = limit
        objects, self._marks, is_whole = _outline(value, limit)
        # An `id` means something only while its object lives.
        self._parts = [weakref.ref(item) for item in objects if type(item).__weakrefoffset__]
        self._wait: int = _LEAST_WAIT if is_whole else 0
        self._early: int = 0
        if seconds > _CHEAP:
            self._wait = int(seconds / _SECONDS_PER_LAUNCH)
            if last and last._wait > 0 and last._marks[0] == id(value):
                self._early = last._early + 1

    def still_holds(self, value: object) -> bool:
        """Whether this launch should leave `value` behind without another attempt."""
        self._wait -= 1
        if self._wait < 0 or any(part() is None for part in self._parts):
            return False
        marks = _outline(value, self._limit)[1]
        if self._early >= _EARLY_ATTEMPTS:  # only a change of the value's own length counts now
            return marks[:3] == self._marks[:3]
        return marks == self._marks
