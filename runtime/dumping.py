"""`Runtime.dump`: the unfinished tasks and their stacks, as text.

Whatever might block runs on a thread of its own, and is waited for only so long. That includes
`repr` of users' values and the reading of source files.
"""

from __future__ import annotations

import linecache
import os
import reprlib
from collections.abc import Callable
from functools import partial
from itertools import groupby
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeVar

from towline import executors, guards
from towline.executors.core import background
from towline.executors.core.admission import PoolState
from towline.executors.core.call import Call
from towline.executors.core.stacks import Stack
from towline.guards.context.export import is_immutable
from towline.inspection import TaskInfo, Work, unfinished_work

T = TypeVar("T")
_PATIENCE = 1.0  # seconds for the stacks, and again for the text
_PER_TASK = 0.0001  # further seconds for the text
_OURS = tuple(
    os.path.dirname(path) + os.sep for path in (__file__, executors.__file__, guards.__file__)
)
_NO_ANSWER = "its worker has not answered"


def dump(pools: list[PoolState], remarks: list[str]) -> str:
    return "\n".join([*remarks, _describe(pools)])


def _describe(pools: list[PoolState]) -> str:
    work, deadline = unfinished_work(pools), monotonic() + _PATIENCE
    if not work:
        return "No unfinished tasks."
    stacks: dict[Call, tuple[str | None, Stack]] = {}
    for answer in [_start(partial(pool.backend.stacks, deadline)) for pool in pools]:
        stacks |= _wait_for(answer, deadline + _PATIENCE / 4) or {}
    deadline = monotonic() + _PATIENCE + _PER_TASK * len(work)
    text = _wait_for(_start(partial(_text, work, stacks, True)), deadline)
    return text or _text(work, stacks, False)


def _start(action: Callable[[], T]) -> SimpleQueue[T | None]:
    answer: SimpleQueue[T | None] = SimpleQueue()

    def run() -> None:
        result = None
        try:
            result = action()
        finally:
            answer.put(result)

    try:
        background.start_thread("towline-dump", run)
    except RuntimeError:  # out of threads, which is a likely time for a dump
        answer.put(None)
    return answer


def _wait_for(answer: SimpleQueue[T | None], deadline: float) -> T | None:
    try:
        return answer.get(timeout=max(deadline - monotonic(), 0))
    except Empty:
        return None


def _text(work: list[Work], stacks: dict[Call, tuple[str | None, Stack]], may_block: bool) -> str:
    """Those that run come first, since they hold up the rest."""
    lines = [f"{len(work)} unfinished task{'s' * (len(work) > 1)}:"]
    shown: set[Call] = set()
    for info, calls in sorted(work, key=lambda each: each[0].state == "queued"):
        lines += "", *_heading(info, may_block)
        for call, worker in calls.items():
            named, stack = stacks.get(call, (None, _NO_ANSWER))
            where = f"  on {named or worker or 'a worker'}"
            if call in shown:
                lines.append(f"{where}, in the same batch as an earlier task")
            elif isinstance(stack, str):
                lines.append(f"{where}, with no stack: {stack}")
            else:
                lines += f"{where}, most recent call last:", *_stack_lines(stack, may_block)
            shown.add(call)
    return "\n".join(lines)


def _heading(info: TaskInfo, may_block: bool) -> list[str]:
    short = reprlib.Repr()  # it also survives a broken `__repr__`
    short.maxstring = short.maxother = 200

    def show(value: Any) -> str:
        return short.repr(value) if may_block or is_immutable(value) else object.__repr__(value)

    times = f"queued {info.time_queued:.1f} s, running {info.time_running:.1f} s"
    lines = [f"{info.name!r} is {info.state} in pool {info.pool!r}: {times}"]
    lines.append(f"  launched at {info.site}")
    if info.debug_info:
        facts = ", ".join(f"{key}={show(value)}" for key, value in info.debug_info.items())
        lines.append(f"  debug info: {facts}")
    return lines


def _stack_lines(stack: list[tuple[str, int, str]], may_block: bool) -> list[str]:
    """From the task's own code on, if it has any on the stack."""
    is_ours = [file.startswith(_OURS) for file, _, _ in stack]
    first = is_ours.index(True) if True in is_ours else 0
    first = is_ours.index(False, first) if False in is_ours[first:] else max(len(stack) - 3, 0)
    lines = []
    for (file, line, function), same in groupby(stack[first:]):
        lines.append(f'    File "{file}", line {line}, in {function}')
        if may_block and (source := linecache.getline(file, line).strip()):
            lines.append(f"      {source}")
        if repeats := len([*same]) - 1:
            lines.append(f"    [and {repeats} more of the same]")
    return lines
