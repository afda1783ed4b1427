"""Finding the CUDA arrays that a task's result holds, without running any of the result's code."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from towline.guards.context.export import ATOMS
from towline.guards.cuda.library import Library

# A result may refer to the whole application. So the search leaves an object after this many
# members in a row that hold no array, and ends after this many such values in all.
_MEMBERS, _VALUES, _DEPTH = 64, 2048, 16
_NOT_OPENED = type, ModuleType, FunctionType, CodeType, FrameType, set, frozenset


def arrays_in(result: object, libraries: Iterable[Library]) -> list[Any]:
    search = _Search(libraries)
    search.look_among([result], _DEPTH)
    return search.found


def _members(value: Any) -> Iterable[Any]:
    if issubclass(type(value), dict):
        return dict.values(value)
    for sequence in list, tuple, deque:  # these may be long, and `get_referents` would copy them
        if issubclass(type(value), sequence):
            return sequence.__iter__(value)
    return () if issubclass(type(value), _NOT_OPENED) else gc.get_referents(value)


class _Search:
    def __init__(self, libraries: Iterable[Library]) -> None:
        self.found: list[Any] = []
        self._libraries, self._seen, self._values_left = libraries, set[int](), _VALUES

    def look_among(self, values: Iterable[Any], depth: int) -> None:
        members_left = _MEMBERS
        try:
            for value in values:
                before = len(self.found)
                self._values_left -= 1
                if type(value) not in ATOMS and id(value) not in self._seen:
                    self._look_at(value, depth)
                members_left = _MEMBERS if len(self.found) > before else members_left - 1
                if not members_left or self._values_left <= 0:
                    return
        except RuntimeError:  # another thread is changing it, so the task has not made it
            pass

    def _look_at(self, value: Any, depth: int) -> None:
        self._seen.add(id(value))
        for library in self._libraries:
            if library.device_of(value) is not None:
                self.found.append(value)
                self._values_left = _VALUES
                return
        if depth:
            self.look_among(_members(value), depth - 1)
