"""`HeuristicSummary`: the recorded facts about a segment, which hold for inputs of any size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

T = TypeVar("T")


class HeuristicSummary:
    """It records during the first launch, and is read-only once `validate` has passed."""

    def __init__(self, required: Collection[str]) -> None:
        self._required, self._recording = required, True
        self._facts: dict[str, Any] = {}

    def validate(self) -> None:
        if missing := [name for name in self._required if name not in self._facts]:
            raise AssertionError(f"the scheduler has not recorded its {', '.join(missing)}")
        self._recording = False


def fact(compute: Callable[[Any], T]) -> Callable[[Any], T]:
    """Make a method record its result in `self.summary`, if there is one, and then replay it."""
    name = compute.__name__

    @functools.wraps(compute)
    def method(self: Any) -> Any:
        if (summary := self.summary) is None:
            return compute(self)
        if name not in summary._facts:
            if not summary._recording:
                raise AssertionError(f"the summary is read-only, and has no {name}")
            summary._facts[name] = compute(self)
        return summary._facts[name]

    return method
