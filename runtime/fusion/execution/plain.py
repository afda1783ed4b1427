"""`Plain`: calling a fused function as it was written, for a reason that `explain` can give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from towline.fusion.frontend.calls import is_array


@dataclass(frozen=True)
class Plain:
    fn: Callable[..., Any]
    reason: str
    line: str | None
    notes: Sequence[str] = ()  # of the segments that it would have

    def __call__(self, args: Sequence[Any], notes: list[str] | None = None) -> Any:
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
