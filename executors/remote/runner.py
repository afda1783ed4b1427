"""Running a request in a worker: unpickle it, restore the caller's state, and make the call."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from contextvars import Context
from functools import cache, partial
from math import inf
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from towline.executors.core.current import STOP, Flag
from towline.executors.core.invoke import NO_KEYWORDS, invoke, name_of, recorded, run_coroutine
from towline.executors.loops.interface import Action, EventLoop
from towline.executors.remote import main_module, pickling, record_callbacks
from towline.executors.remote.forwarding import config, warning_filters
from towline.executors.remote.main_module import Table
from towline.executors.remote.payload import Mapped
from towline.executors.remote.record_callbacks import Recording
from towline.guards.context import carriers
from towline.guards.context.restore import Entry, Restorer, Setters
from towline.guards.context.snapshot import Snapshot, detach
from towline.guards.errors import TowlineError, describe
from towline.guards.locks import new_lock
from towline.guards.profiler import records
from towline.guards.settings.receiving import Follower

if TYPE_CHECKING:
    from towline.executors.remote.limits import Limits

_POLL = 0.02  # seconds between looks at the flag, for a task that is waiting or is a coroutine
_lock = new_lock()


class Job:
    """The running request, as its own code sees it."""

    __slots__ = ("_on_stop", "ends_at", "flag", "report")
    depth = -1  # so that its subtasks are the first level of this process's pools
    loop: EventLoop | None = None
    parent: Any = None

    def __init__(self, flag: Flag, report: Callable[..., None] | None = None) -> None:
        self.flag, self.report = flag, report
        self.ends_at = inf
        self._on_stop: dict[Action, None] | None = None

    def is_done(self) -> bool:
        return False

    def deadline(self) -> float:
        return self.ends_at

    def when_stopped(self, action: Action) -> Action:
        action = partial(action)  # a key of its own
        with _lock:
            is_watched = self._on_stop is not None
            actions = self._on_stop = {} if self._on_stop is None else self._on_stop
            actions[action] = None
        if not is_watched or self.flag[0] == STOP:
            self._look()
        return partial(actions.pop, action, None)

    def _look(self) -> None:
        from towline.executors.core.timers import Timer

        with _lock:
            actions, is_stopped = self._on_stop or {}, self.flag[0] == STOP
            if is_stopped or not actions:
                self._on_stop = None
        if is_stopped:
            for action in actions.copy():
                action()
        elif self._on_stop is actions:
            Timer(_POLL, self._look)


class Function:
    """A function that many requests use. It is unpickled once, but its globals are kept."""

    def __init__(self, wire: bytes | Mapped, of_loop: bool = False) -> None:
        self.wire = wire
        # A loop's globals as its last chunk left them, in case other work brings others meanwhile.
        self.globals: dict[str, tuple[int, Any]] | None = {} if of_loop else None
        self._loaded: tuple[object, Any, Table] = None, None, {}

    def load(self) -> tuple[object, Any, Table]:
        loaded, script = self._loaded, main_module.current()
        if loaded[0] is not script:
            loaded = self._loaded = script, *unpack_quietly(self.wire)
        return loaded


class CallerState:
    """The part of a caller's state that many requests share. Each brings its changes to it."""

    def __init__(self, wire: bytes) -> None:
        self.wire = wire
        self._entries, self.path, self.folder, self.config = pickle.loads(wire)
        self._setters: Setters = {}
        self._built: tuple[Snapshot, int, object] | None = None

    def snapshot(self, changes: list[Entry]) -> Snapshot:
        built = self._built
        if not built or built[1] != len(sys.modules) or built[2] is not carriers.active:
            rebuilt = restorer.rebuild(self._entries, self._setters)
            built = self._built = rebuilt, len(sys.modules), carriers.active
        context, captured = built[0]
        context = context.copy()
        if changes:
            captured = restorer.add(context.run, captured, changes, self._setters)
        return detach(context) if carriers.rewritten or carriers.rewriters else context, captured


def _refuse(name: str, reason: str) -> None:
    from towline.guards.context.export import warn_stays

    config.post(warn_stays, name, reason)


restorer = Restorer(pickling.unpack, _refuse)
follower = Follower(pickling.unpack, _refuse)


def run(
    function: Function | None,
    arguments: list[Any] | bytes | Mapped,
    state: CallerState,
    changes: list[Entry],
    recording: Recording | None,
    limits: Limits | None,
    before_call: Callable[[Context], object] | None,
    run_batch: Callable[[Any, Callable[[Any], Any]], Any] | None = None,
) -> Any:
    """Returns what the function returns, or raises what it raises.

    `run_batch` is given the arguments, and a function that makes the call with any one of them.
    """
    fn: Any
    hooks = recording and record_callbacks.load(recording[2], _refuse)
    try:
        _, fn, table = function.load() if function else (None, None, {})
        if isinstance(arguments, list):
            args, kwargs = arguments, NO_KEYWORDS
        else:
            (own, args, kwargs), own_table = unpack_quietly(arguments)
            fn, table = fn if function else own, own_table | table
        context, captured = state.snapshot(changes)
        if table:  # last, since earlier tasks, hooks and the state may all have brought others
            main_module.current().update(table, function.globals if function else None)
    except Exception as error:
        lost = getattr(arguments, "error", None)
        problem = "taken from shared memory" if lost else "unpickled"
        raise TowlineError(
            f"the function or an argument cannot be {problem} in the worker: {describe(error)}"
        ) from error
    if hooks:
        records.adopt(context, hooks)
    if records.ceiling and not run_batch:
        name, launch = recording[:2] if recording else (name_of(fn), None)
        fn, args, kwargs = recorded, [name, launch, fn, args, kwargs], NO_KEYWORDS
    if before_call:
        before_call(context)
    scope = limits and _limits().apply(limits, context)
    try:
        if run_batch:
            fn = partial(_limits().call_in, scope, fn) if scope else fn
            return run_batch(args, _for_each_item(fn, state, changes, (context, captured)))
        return invoke(context, captured, fn, args, kwargs)
    finally:
        if scope:
            context.run(_limits().end, scope)
        if table and function and function.globals is not None:
            function.globals = main_module.current().values(table)


@cache
def _limits() -> Any:
    """Imported on first use, since it would slow a worker's start."""
    from towline.executors.remote import limits

    return limits


def _for_each_item(
    fn: Callable[[Any], Any], state: CallerState, changes: list[Entry], first: Snapshot
) -> Callable[[Any], Any]:
    """No item of a batch is to see the state that another has set."""
    context, captured = first
    modules = len(sys.modules)
    is_simple = not (captured or changes or carriers.rewritten or carriers.rewriters)

    def call(item: Any) -> Any:
        if is_simple and len(sys.modules) == modules:  # saves two calls
            result = (own := context.copy()).run(fn, item)
            return own.run(run_coroutine, result) if type(result) is CoroutineType else result
        return invoke(*state.snapshot(changes), fn, (item,), NO_KEYWORDS)

    return call


def unpack_quietly(wire: bytes | Mapped) -> tuple[Any, Table]:
    """The caller is past the imports that this causes, so their warnings and settings are void."""
    modules = len(sys.modules)
    warning_filters.muted = follower.is_unpickling = True
    try:
        return pickling.unpack_with_table(wire)
    finally:
        warning_filters.muted = follower.is_unpickling = False
        if follower.before_imports is not None:
            follower.undo_imports()
        if len(sys.modules) != modules:
            warning_filters.reapply()
