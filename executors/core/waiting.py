"""Sleeping until another thread wakes us, in a coroutine or on a plain thread.

A worker gives up its slot for as long as its job sleeps, so that the awaited work can run.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from threading import get_ident, main_thread
from time import monotonic
from types import MethodType, coroutine
from typing import Any, Protocol, TypeVar

from towline.executors.core import background
from towline.executors.core.current import current, current_scope
from towline.executors.core.state import TaskState
from towline.executors.loops.interface import Action, EventLoop, Waitable
from towline.executors.loops.running import running_loop
from towline.guards.context import carriers
from towline.guards.errors import TaskCancelled

T = TypeVar("T")
_LONGEST_WAIT = 1e9  # seconds; the system refuses much more
_SIGNAL_CHECK = 0.25  # seconds
_LONGEST_TURN = 0.005  # seconds


class WaitObserver(Protocol):
    """Hears which tasks the code of one context waits for. A web request is one."""

    def waits_for(self, task: TaskState) -> None:
        """Called on any thread."""


wait_observer: ContextVar[WaitObserver | None] = ContextVar("towline.wait_observer", default=None)
carriers.never_exported.add(wait_observer)


def tell_observer(task: TaskState) -> None:
    # A task's own subtasks are left to that task, which may want to clean up with them.
    if (observer := wait_observer.get()) and current.job is None:
        observer.waits_for(task)


def require_loop() -> EventLoop:
    if loop := running_loop():
        return loop
    raise RuntimeError("towline's tasks can be awaited on asyncio or trio; else use .result()")


@coroutine
def suspend(
    target: Waitable, task: TaskState | None = None, shield: bool = False
) -> Generator[Any, Any, None]:
    """Suspend until `target` wakes us. `task` is the work that will bring that about."""
    loop, worker, woken = require_loop(), current.worker, False
    if worker:
        worker.begin_wait(task)
    try:
        yield from loop.suspend(target, shield)
        woken = True
    finally:
        if worker:
            worker.end_wait(woken)


@coroutine
def yield_to_loop() -> Generator[Any, Any, None]:
    yield from require_loop().checkpoint()


def is_loop_held_up() -> bool:
    """Whether an earlier call was a while ago, and the running loop has not turned since."""
    if (loop := running_loop()) is None:
        return False
    if loop.busy_since is None:
        loop.call_soon(partial(setattr, loop, "busy_since", None))
        loop.busy_since = monotonic()
    return monotonic() - loop.busy_since > _LONGEST_TURN


def block(target: Waitable, task: TaskState | None, timeout: float | None) -> bool:
    """The same as `suspend`, for a thread. False if `timeout` ran out first."""
    if task and (scope := current_scope.get()) and (scopes := scope.interrupting(task)):
        woken = _block(either := _UntilStopped(target, scopes), task, timeout)
        either.finish()
        return woken
    return _block(target, task, timeout)


class _UntilStopped:
    """Wakes its subscriber when `target` does, or when one of the scopes is stopped."""

    def __init__(self, target: Waitable, scopes: list[Any]) -> None:
        self._scopes = scopes
        self._targets = [target, *[_Condition(s.stopping, self._is_stopped) for s in scopes]]

    def _is_stopped(self) -> bool:
        return any(scope.is_stopping for scope in self._scopes)

    def subscribe(self, wake: Action) -> None:
        self._wake = wake
        for target in self._targets:
            target.subscribe(wake)

    def unsubscribe(self, wake: Action) -> None:
        for target in self._targets:
            target.unsubscribe(wake)

    def finish(self) -> None:
        self.unsubscribe(self._wake)
        if self._is_stopped():
            raise TaskCancelled("the scope around this wait was cancelled, or its time ran out")


def _block(target: Waitable, task: TaskState | None, timeout: float | None) -> bool:
    wakes: SimpleQueue[object] = SimpleQueue()
    wake = MethodType(wakes.put, True)
    loop, worker, woken = running_loop(), current.worker, False
    was_blocked = loop is not None and loop.is_blocked
    if worker:
        worker.begin_wait(task)
    try:
        if loop:
            loop.is_blocked = True
        target.subscribe(wake)
        woken = _sleep(wakes, timeout)
    finally:
        if loop:
            loop.is_blocked = was_blocked
        if not woken:
            target.unsubscribe(wake)
        if worker:
            worker.end_wait(woken)
    return woken


def _sleep(wakes: SimpleQueue[object], timeout: float | None) -> bool:
    # A Ctrl-C that comes just as the main thread falls asleep, or that the system gives to another
    # thread, does not wake it. So it wakes now and then, and Python runs the handler.
    step = _SIGNAL_CHECK if get_ident() == main_thread().ident else _LONGEST_WAIT
    left = inf if timeout is None else timeout
    deadline = monotonic() + left
    while True:
        try:
            wakes.get(timeout=min(left, step))
            return True
        except Empty:
            if (left := deadline - monotonic()) <= 0:
                return False


@contextmanager
def slot_released(task: TaskState | None = None) -> Iterator[None]:
    """Around a wait that goes through neither `suspend` nor `block`."""
    worker = current.worker
    if worker:
        worker.begin_wait(task)
    try:
        yield
    finally:
        if worker:
            worker.end_wait(True)


class Signal:
    """Lets threads and coroutines wait for a condition that another thread brings about."""

    def __init__(self, task: TaskState | None = None) -> None:
        self.watchers: dict[Action, None] = {}
        self.task = task  # the work that brings the conditions about

    def notify(self) -> None:
        watchers = self.watchers
        for wake in watchers.copy():
            wake()
            watchers.pop(wake, None)

    @coroutine
    def until(
        self, condition: Callable[[], bool], defer_cancel: bool = False, shield: bool = False
    ) -> Generator[Any, Any, None]:
        """With `defer_cancel`, a cancellation is raised only once the condition holds.

        `shield` is as for `EventLoop.suspend`.
        """
        target = _Condition(self, condition)
        try:
            while not condition():
                yield from suspend(target, self.task, shield)
        except BaseException as error:
            while defer_cancel and not isinstance(error, GeneratorExit) and not condition():
                yield from suspend(target, self.task, shield=True)
            raise

    def block_until(self, condition: Callable[[], bool], deadline: float | None = None) -> bool:
        while not condition():
            left = None if deadline is None else max(deadline - monotonic(), 0)
            if not block(_Condition(self, condition), self.task, left):
                return condition()
        return True


async def off_loop(action: Callable[[], T], defer_cancel: bool = True) -> T:
    """Run a blocking action in the background. See `Signal.until` for `defer_cancel`."""
    ended = Signal()
    outcomes: list[tuple[Any, BaseException | None]] = []

    def run_action() -> None:
        try:
            outcomes.append((action(), None))
        except BaseException as error:
            outcomes.append((None, error))
        ended.notify()

    background.submit(run_action)
    await ended.until(lambda: bool(outcomes), defer_cancel)
    if outcomes[0][1] is not None:
        raise outcomes.pop()[1]  # type: ignore[misc]
    return outcomes[0][0]  # type: ignore[no-any-return]


class _Condition:
    """Wakes its subscriber at the signal's next `notify`, or at once if the condition holds."""

    def __init__(self, signal: Signal, holds: Callable[[], bool]) -> None:
        self._watchers, self._holds = signal.watchers, holds

    def subscribe(self, wake: Action) -> None:
        self._watchers[wake] = None
        if self._holds():
            self.unsubscribe(wake)
            wake()

    def unsubscribe(self, wake: Action) -> None:
        self._watchers.pop(wake, None)
