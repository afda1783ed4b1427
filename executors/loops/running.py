"""A task's home: the event loop that launched it, and how other threads reach that loop.

A home is an asyncio loop or a trio token. Only a loop's own thread changes its entry in `_stalled`.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar
from typing import Any, ParamSpec, Protocol, TypeVar

from towline.guards.context import carriers
from towline.guards.tasklocal.running import asyncio_loop, in_trio

P = ParamSpec("P")
T = TypeVar("T")
_modules = sys.modules
_stalled: set[object] = set()
_UNKNOWN: tuple[object, Any] = None, None
_latest = _UNKNOWN


class Patron(Protocol):
    """Whoever a context works for, such as a web request."""

    def waits_for(self, task: Any) -> None:
        """Called on any thread, when code in that context is about to sleep on `task`."""


patron: ContextVar[Patron | None] = ContextVar("towline.patron", default=None)
carriers.never_exported.add(patron)


def current() -> Any:
    """The home that is running on this thread, if any."""
    global _latest
    # Fast path, which saves the system call in Python 3.11's `get_running_loop`: for the length of
    # each run, a loop gives its thread a new hook for async generators.
    hook = sys.get_asyncgen_hooks()[0]
    if hook is None:
        return None
    known, home = _latest
    if hook is known:
        return home
    home = asyncio_loop() or (_modules["trio"].lowlevel.current_trio_token() if in_trio() else None)
    if home:
        _latest = hook, home
    return home


def _after_fork() -> None:
    global _latest
    _latest = _UNKNOWN


os.register_at_fork(after_in_child=_after_fork)


def stalls(fn: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that blocks on tasks, so that they can tell that their loop is stuck."""

    @functools.wraps(fn)
    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        home = current()
        if home is None or home in _stalled:
            return fn(*args, **kwargs)
        try:
            _stalled.add(home)
            return fn(*args, **kwargs)
        finally:
            _stalled.discard(home)

    return blocking


def is_stalled(home: Any) -> bool:
    return home in _stalled


def has_stopped(home: Any) -> bool:
    """For trio, `post` tells: it runs whatever it has accepted."""
    return hasattr(home, "is_running") and not home.is_running()


def post(home: Any, action: Callable[[], object]) -> bool:
    """From any thread, have the loop call `action`. False if it has closed."""
    try:
        if hasattr(home, "run_sync_soon"):
            home.run_sync_soon(action)
        else:
            home.call_soon_threadsafe(action, context=Context())
    except RuntimeError:  # trio's `RunFinishedError` is one
        return False
    return True


_spawned: set[object] = set()  # asyncio holds its tasks only weakly


def spawn(home: Any, main: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], object]:
    """On the loop's thread: run `main`, which must not fail, as a task. Returns its cancel."""
    if not hasattr(home, "run_sync_soon"):
        task = home.create_task(main(), context=Context())
        _spawned.add(task)
        task.add_done_callback(_spawned.discard)
        return task.cancel  # type: ignore[no-any-return]
    trio = _modules["trio"]
    scope = trio.CancelScope()

    async def scoped() -> None:
        with scope:
            await main()

    trio.lowlevel.spawn_system_task(scoped)
    return scope.cancel  # type: ignore[no-any-return]
