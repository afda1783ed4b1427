"""Describing unfinished tasks: for `Runtime.tasks`, and for the log of a shutdown."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from time import monotonic
from types import MappingProxyType
from typing import Any, NamedTuple

from towline.executors.core.admission import PoolState
from towline.executors.core.backend import Activity
from towline.executors.core.call import Call, Part
from towline.executors.core.outcome import describe_site
from towline.executors.core.state import DONE, RUNNING, TaskState
from towline.guards.tasklocal import debug

_MOST_NAMED = 20


class _Fields(NamedTuple):
    name: str
    pool: str
    state: str  # "queued", "running", or "stopping": cancelled, but still at work
    age: float  # seconds since the launch
    site: str
    debug_info: Mapping[str, Any]


class TaskInfo(_Fields):
    """An unfinished task, at one moment. As a tuple it has only the fields of its base."""

    worker: str | None = None  # such as "process 1234"; for a loop, all that are at work on it
    time_queued = 0.0  # seconds
    time_running = 0.0

    def __repr__(self) -> str:
        more = "".join(f", {name}={value!r}" for name, value in vars(self).items())
        return f"{super().__repr__()[:-1]}{more})"


Work = tuple[TaskInfo, dict[Call, str | None]]  # with the running calls that do it, and where


def unfinished_tasks(pools: Iterable[PoolState]) -> list[TaskInfo]:
    return [info for info, _ in unfinished_work(pools)]


def unfinished_work(pools: Iterable[PoolState]) -> list[Work]:
    """Oldest first. A loop or a stream is one task."""
    found = {pool: pool.unfinished() for pool in pools}
    # The parts of a group have the very object that is its site.
    groups = {id(task.site): task for pool in found for task in pool.groups.copy()}
    running: dict[TaskState, dict[Call, Activity]] = {}
    for pool in found:
        for call, activity in pool.backend.activities().items():
            for each in call.tasks():
                whole = groups.get(id(each.site), each) if isinstance(each, Part) else each
                running.setdefault(whole, {})[call] = activity
    now, work = monotonic(), []
    for pool, tasks in found.items():
        for task in tasks:
            context, phase, calls = task.snapshot[0], task.phase, running.get(task, {})
            if phase == DONE or (isinstance(task, Part) and id(task.site) in groups):
                continue
            queued = isinstance(task, Call) and not calls
            state = "stopping" if phase > RUNNING else "queued" if queued else "running"
            site, facts = describe_site(task.site), MappingProxyType(debug.info_in(context))
            info = TaskInfo(task.name(), pool.name, state, now - task.created, site, facts)
            began = min((each.began or now for each in calls.values()), default=now)
            began = min(max(began, task.created), now) if isinstance(task, Call) else task.created
            info.worker = ", ".join(each.worker for each in calls.values() if each.worker) or None
            info.time_queued, info.time_running = began - task.created, now - began
            work.append((info, {call: each.worker for call, each in calls.items()}))
    return sorted(work, key=lambda each: -each[0].age)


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
