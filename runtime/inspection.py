"""Describing unfinished tasks: for `Runtime.tasks`, and for the log of a shutdown."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from time import monotonic
from types import MappingProxyType
from typing import Any, NamedTuple

from towline.executors.core.admission import PoolState
from towline.executors.core.call import Call, Part
from towline.executors.core.outcome import describe_site
from towline.executors.core.state import DONE, RUNNING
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


def unfinished_tasks(pools: Iterable[PoolState]) -> list[TaskInfo]:
    """Oldest first. A loop or a stream is one task."""
    found = {pool: pool.unfinished() for pool in pools}
    # The parts of a group have the very object that is its site.
    groups = {id(task.site) for pool in found for task in pool.groups.copy()}
    now, infos = monotonic(), []
    for pool, tasks in found.items():
        running = set(pool.backend.running())
        for task in tasks:
            context, phase = task.snapshot[0], task.phase
            if phase == DONE or (isinstance(task, Part) and id(task.site) in groups):
                continue
            queued = isinstance(task, Call) and task not in running
            state = "stopping" if phase > RUNNING else "queued" if queued else "running"
            site, info = describe_site(task.site), MappingProxyType(debug.info_in(context))
            infos.append(TaskInfo(task.name(), pool.name, state, now - task.created, site, info))
    return sorted(infos, key=lambda info: -info.age)


def describe_tasks(infos: list[TaskInfo]) -> str:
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
