"""`Plain`: calling a fused function as it was written, for a reason that `explain` can give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from towline.fusion.frontend.calls import is_array
from towline.fusion.frontend.ir import Mismatch


@dataclass(frozen=True)
class Plain:
    fn: Callable[..., Any]
    reason: str
    line: str | None
    notes: Sequence[str] = ()  # of the segments that it would have
    # If its loops were too long to trace: the place and value of each int that may count turns.
    counts: Sequence[tuple[int, int]] = ()

    def applies(self, args: Sequence[Any]) -> bool:
        return all(args[at] > count / 2 for at, count in self.counts)

    def __call__(self, args: Sequence[Any], notes: list[str] | None = None) -> Any:
        if self.counts and not self.applies(args):
            raise Mismatch
        if notes is not None:
            notes[:] = [
                Heading(self.describe() + "\nits segments would be:" * bool(self.notes)),
                *self.notes,
            ]
        return self.fn(*args)

    def describe(self) -> str:
        return f"runs unfused: {self.explanation()}"

    def explanation(self) -> str:
        return self.reason + f"\n  at {self.line}" * bool(self.line)


class Heading(str):
    """A note that is about the whole function, and not one segment."""


def elements(args: Sequence[Any]) -> int:
    return sum([arg.size for arg in args if is_array(arg)])
