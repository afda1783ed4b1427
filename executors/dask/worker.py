"""A task on a Dask worker, which it shares with other tasks and other drivers.

So nothing of the process is changed for it. Its context has a tray for what goes home, and its
driver's own `__main__`. It returns one report, of which Dask delivers a single attempt's.
`_lock` makes "has it started?" and "do not start" one step.
"""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from time import monotonic
from typing import Any, NamedTuple

from towline.executors.core.current import STOP, here
from towline.executors.core.invoke import deliverable, invoke, name_of, recorded
from towline.executors.process.channel import FAILED, PICKLED
from towline.executors.remote import main_module, pickling, record_callbacks
from towline.executors.remote.forwarding import config, warning_filters
from towline.guards.context import back_channel, carriers
from towline.guards.context.restore import Restorer
from towline.guards.errors import TaskCancelled, TowlineError, describe
from towline.guards.profiler import records

MISSING = -1  # a kind of report: this worker does not have the shared function yet
PROCESS = os.urandom(8)  # Dask's workers may be threads of the driver itself
_REMEMBERED, _MOST_SHARED, _MOST_DRIVERS = 10_000, 32, 16


class Report(NamedTuple):
    kind: int
    wire: Any
    errands: list[bytes]
    worker: str
    seconds: float


class _Job:
    def __init__(self) -> None:
        self._flag = [0]
        self._actions: list[Callable[[], object]] = []

    def _when_stopped(self, action: Callable[[], object]) -> Callable[[], object]:
        self._actions.append(action)
        if self._flag[0] == STOP:
            action()
        return lambda: self._actions.remove(action)

    def _report(self, value: object) -> None:
        raise NotImplementedError("Dask runs a lost call again, so the pool takes no early reports")


_lock = threading.RLock()
_running: dict[str, _Job] = {}
_started: dict[str, bool] = {}  # lately: true if it began, false if it must not
_shared: dict[str, list[Any]] = {}  # [pickle, the function once it is loaded]
_scripts: dict[str, dict[str, Any]] = {}
_arrivals: list[Restorer] = []
_kept: ContextVar[tuple[Any, ...]] = ContextVar("towline.kept")
carriers.never_exported.add(_kept)


def _latest(table: dict[str, Any], key: str, value: Any, limit: int) -> Any:
    with _lock:
        table[key] = table.pop(key, value)
        if len(table) > limit:
            del table[next(iter(table))]
        return table[key]


# Called through `client.run`.


def signal(flags: dict[str, int]) -> list[str]:
    """Set these tasks' flags. Returns those that have started here."""
    with _lock:
        jobs = [(_running[key], flag) for key, flag in flags.items() if key in _running]
        stopped = [key for key, flag in flags.items() if flag == STOP]
        begun = [k for k in stopped if k in _running or _latest(_started, k, False, _REMEMBERED)]
    for job, flag in jobs:
        job._flag[0] = max(job._flag[0], flag)
        for action in tuple(job._actions) if flag == STOP else ():
            action()
    return begun


def share(key: str, wire: bytes) -> None:
    _latest(_shared, key, [wire, None], _MOST_SHARED)


def forget(key: str) -> None:
    """A loop's function, or a pool's `__main__`."""
    with _lock:
        _shared.pop(key, None)
        _scripts.pop(key, None)


# Called as Dask's tasks.


def perform(order: bytes, *kept: tuple[Any, bytes]) -> tuple[tuple[Any, ...], bytes]:
    """Returns the report, and the result apart from it if that is to stay on the cluster."""
    from distributed import get_worker

    began, tray = monotonic(), back_channel.BackChannel(pickling.dumps)
    key, driver, process, keep, shared, *call = pickle.loads(order)
    if shared and shared[1]:
        share(*shared)
    function = shared and _shared.get(shared[0])
    if shared and not function:
        return (MISSING, None, [], get_worker().address, 0.0), b""
    space = _latest(_scripts, driver, {"__name__": "__main__"}, _MOST_DRIVERS)

    ambient = copy_context()  # Dask's own, which `get_worker` reads

    def furnish(context: Context) -> Context:
        for var in [var for var in ambient if context.get(var) is None]:
            context.run(var.set, ambient[var])
        back_channel.connect_task(context, tray)
        context.run(main_module.guest.set, space)
        return context

    context = furnish(Context())
    context.run(_kept.set, kept)
    with _lock:
        wanted = _latest(_started, key, True, _REMEMBERED)
        job = here.job = _running[key] = _Job()
    wire: Any
    try:
        if not wanted:
            raise TaskCancelled("this task was cancelled before it started")
        result = context.run(_call, furnish, process != PROCESS, function, *call)
        try:
            kind, wire = PICKLED, context.run(pickling.dumps, result)
        except Exception as cause:
            raise TowlineError(f"the task's result cannot be pickled ({describe(cause)})") from None
    except BaseException as error:
        kind, wire = FAILED, context.run(pickling.pack_error, deliverable(error))
    finally:
        here.job = None
        with _lock:
            if _running.get(key) is job:
                del _running[key]
    context.run(tray.collect, True)
    errands = tray.take()
    stays = keep and kind == PICKLED
    report = kind, None if stays else wire, errands, get_worker().address, monotonic() - began
    return report, wire if stays else b""


def hold(wire: bytes) -> tuple[None, bytes]:
    """A value that the driver has sent, in the form of a result that stayed."""
    return None, wire


def kept_value(index: int) -> Any:
    return pickling.unpack(_kept.get()[index][1])


def _refuse(name: str, reason: str) -> None:
    from towline.guards.context.export import warn_stays

    back_channel.current().post(warn_stays, name, reason)


def _call(
    furnish: Callable[[Context], Context],
    is_away: bool,
    function: list[Any] | None,
    arguments: bytes,
    entries: Any,
    terms: bytes,
    brief: Any,
) -> Any:
    with _lock:
        if not _arrivals:
            _arrivals.append(Restorer(pickling.unpack, _refuse))
            _arrivals[0].install()
            if is_away:
                config.install()
                warning_filters.install()
    hooks = brief and record_callbacks.load(brief[2], _refuse)
    try:
        if function and function[1] is None:
            function[1] = pickling.unpack(function[0])
        fn, args, kwargs = pickling.unpack(arguments)
        fn = function[1] if function else fn
    except Exception as error:
        raise TowlineError(
            f"the function or an argument cannot be unpickled in the worker: {describe(error)}"
        ) from error
    context, captured = _arrivals[0].rebuild(entries)
    furnish(context)
    if is_away:
        config.adopt(context, config.Terms(terms))
    if hooks:
        records.adopt(context, hooks)
    if records.ceiling:
        name, launch = brief[:2] if brief else (name_of(fn), None)
        fn, args, kwargs = recorded, (name, launch, fn, args, kwargs), {}
    return invoke(context, captured, fn, args, kwargs)
