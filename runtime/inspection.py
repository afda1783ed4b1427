"""Describing unfinished tasks: for `Runtime.tasks`, and for the log of a shutdown."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from time import monotonic
from types import MappingProxyType
from typing import Any, NamedTuple

from towline.executors.core.call import Call
from towline.executors.pool import Pool
from towline.executors.core.task import DONE, RUNNING, describe_site
from towline.guards.tasklocal import debug

_MOST_NAMED = 20


class TaskInfo(NamedTuple):
    """An unfinished task, at one moment."""

    name: str
    pool: str
    state: str  # "queued", "running", or "stopping": cancelled, but still at work
    age: float  # seconds since the launch
    site: str
    debug_info: Mapping[str, Any]


def survey(pools: Iterable[Pool]) -> list[TaskInfo]:
    """Oldest first. A loop or a stream is one task."""
    found = [(pool, task) for pool in dict.fromkeys(pools) for task in pool._unfinished()]
    # The parts of a group have the very object that is its site.
    wholes = {id(task._site) for _, task in found if not isinstance(task, Call)}
    now, infos = monotonic(), []
    for pool, task in sorted(found, key=lambda pair: pair[1]._born):
        context, phase = task._snapshot[0], task._state
        if phase == DONE or (isinstance(task, Call) and id(task._site) in wholes):
            continue
        queued = isinstance(task, Call) and not pool._is_running(task)
        state = "stopping" if phase > RUNNING else "queued" if queued else "running"
        site, info = describe_site(task._site), MappingProxyType(debug.info_in(context))
        infos.append(TaskInfo(task._name(), pool._label, state, now - task._born, site, info))
    return infos


def roll_call(infos: list[TaskInfo]) -> str:
    """A line for each task. Those that had begun come first, since they held up the rest."""
    import reprlib

    short = reprlib.Repr()  # it also survives a broken `__repr__`
    short.maxstring = short.maxother = 200
    lines = [
        f"  {info.name!r}, {info.state} on {info.pool!r}, "
        f"launched {info.age:.1f} s ago at {info.site}"
        + "".join(f", {key}={short.repr(value)}" for key, value in info.debug_info.items())
        for info in sorted(infos, key=lambda info: info.state == "queued")[:_MOST_NAMED]
    ]
    if len(infos) > _MOST_NAMED:
        lines.append(f"  and {len(infos) - _MOST_NAMED} more")
    return "\n".join(lines)
