"""`HeuristicSummary`: the recorded facts about a segment, which hold for inputs of any size."""

from __future__ import annotations

from collections.abc import Callable, Collection
from enum import Enum
from typing import Any, TypeVar

T = TypeVar("T")


class Entry(Enum):
    DOMAIN_MAP = "domain map"
    REFERENCE_TENSORS = "reference tensors"
    VECTORIZABLE = "vectorizable inputs and outputs"
    INNER_DIMENSION_GROUPS = "inner-dimension groups"
    UNROLLABLE = "unrollable inputs and outputs"
    REDUCTION_TENSORS = "reduction tensors"
    PERSISTENT_BUFFERS = "persistent buffers"
    PERSISTENT_FACTORS = "persistent factors"
    BROADCAST_BYTE_MULTIPLES = "broadcast byte multiples"


class HeuristicSummary:
    """It records during the first launch, and is read-only once `validate` has passed."""

    def __init__(self, required: Collection[Entry]) -> None:
        self._required = required
        self._facts: dict[Entry, Any] = {}
        self.recording = True

    def validate(self) -> None:
        if missing := [entry.value for entry in self._required if entry not in self._facts]:
            raise AssertionError(f"the scheduler has not recorded its {', '.join(missing)}")
        self.recording = False


def fact(summary: HeuristicSummary | None, entry: Entry, make: Callable[[], T]) -> T:
    """Compute an entry if there is no summary, record it in a new one, else replay it."""
    if summary is None:
        return make()
    if entry not in summary._facts:
        if not summary.recording:
            raise AssertionError(f"the summary is read-only, and has no {entry.value}")
        summary._facts[entry] = make()
    known: T = summary._facts[entry]
    return known
