"""Reading the Python stack of a thread that runs a task, for `Runtime.dump`."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any

Frame = tuple[str, int, str]  # a file, a line and a function
Stack = list[Frame] | str  # outermost first, or why it is not known

_OWN_MODULES = __name__.partition(".")[0] + "."
_SUSPENDABLE = {CoroutineType: "cr", GeneratorType: "gi", AsyncGeneratorType: "ag"}


def stack_at(innermost: FrameType | None) -> Stack:
    """A task's coroutine or generator is not on the stack while it waits, so that is added."""
    frames: list[FrameType] = []
    while innermost is not None:
        frames.insert(0, innermost)
        innermost = innermost.f_back
    for index, frame in enumerate(frames):
        if frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
            held = frame.f_locals.get("coroutine") or frame.f_locals.get("items")
            if (waiting := [*_frames_of(held)]) and waiting[0] not in frames:
                frames[index + 1 :] = waiting
                break
    return [(each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name) for each in frames]


def _frames_of(suspended: Any) -> Iterator[FrameType]:
    while suspended is not None:
        if type(suspended).__name__.startswith("async_generator_a"):  # what `async for` awaits
            suspended = gc.get_referents(suspended)[0]
        if not (prefix := _SUSPENDABLE.get(type(suspended))):
            return
        if frame := getattr(suspended, f"{prefix}_frame"):
            yield frame
        suspended = getattr(suspended, "gi_yieldfrom" if prefix == "gi" else f"{prefix}_await")
