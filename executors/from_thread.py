"""`on_loop`: a task's call back into the event loop that launched it.

The task's thread and the loop's meet in a `Visit`. Whichever first takes its `_ticket` decides
whether the function runs at all. The waiting thread looks up now and then, since a loop gives no
notice when it stops.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from functools import partial
from types import CoroutineType
from typing import Any, TypeVar, TypeVarTuple, overload

from towline.executors.core.current import checkpoint, here
from towline.executors.core.invoke import deliverable
from towline.executors.core.options import check_callable
from towline.executors.loops import event_loops
from towline.guards.errors import TowlineError
from towline.guards.tasklocal.state import ThreadLocalState, ThreadLocalStateGuard

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
_LOOK_UP = 0.05  # seconds
_STOPPED = "the event loop that launched this task has stopped; await the task before the loop ends"


class Unreachable(TowlineError, RuntimeError):
    """The launching loop cannot answer."""


@overload
def on_loop(fn: Callable[[*Ts], Coroutine[Any, Any, T]], /, *args: *Ts) -> T: ...


@overload
def on_loop(fn: Callable[[*Ts], T], /, *args: *Ts) -> T: ...


def on_loop(fn: Callable[[*Ts], Any], /, *args: *Ts) -> Any:
    """In a thread task: run `fn(*args)` on the loop that launched it, and return the result."""
    check_callable(fn)
    home = getattr(here.job, "_home", None)
    if home is None:
        raise Unreachable(
            "on_loop has no event loop to call: it works only in a thread task that was launched "
            "from asyncio or trio in the same process. Return the value from the task instead"
        )
    _check(home)
    visit = Visit(home, partial(fn, *args))
    if not running.post(home, visit.arrive):
        raise Unreachable(_STOPPED)
    return visit.wait()


def _check(home: Any) -> None:
    if running.has_stopped(home):
        raise Unreachable(_STOPPED)
    if running.is_stalled(home):
        raise Unreachable(
            "on_loop would deadlock: the event loop that launched this task is blocked in "
            "result(), or in another wait for tasks. There, use `await` or `async with` instead"
        )


class Visit:
    def __init__(self, home: Any, call: Callable[[], Any]) -> None:
        self._home = home
        self._call = call
        self._state = ThreadLocalState()
        self._ticket = threading.Lock()
        self._over = threading.Event()
        self._result: Any = None
        self._error: BaseException | None = None
        self._cancel: Callable[[], object] | None = None  # set once there is a coroutine

    # On the task's thread.

    def wait(self) -> Any:
        worker = here.worker
        if worker:  # the function may wait for work on this very pool
            worker.lend()
        try:
            while not self._over.wait(_LOOK_UP):
                _check(self._home)
                if self._cancel:
                    checkpoint()
        except BaseException:
            if not self._over.is_set():
                if not self._ticket.acquire(blocking=False):
                    running.post(self._home, self._call_off)
                raise
        finally:
            if worker:
                worker.resume(True)
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            self._error = None  # its traceback leads back here

    # On the loop's thread.

    def arrive(self) -> None:
        if not self._ticket.acquire(blocking=False):
            return
        try:
            (result,) = self._state.run(lambda: (self._call(),))  # boxed, or `run` would wrap it
            if type(result) is CoroutineType:
                self._spawn(result)
                return
            self._result = result
        except BaseException as error:
            self._error = deliverable(error)
            if isinstance(error, KeyboardInterrupt) and not hasattr(self._home, "run_sync_soon"):
                self._over.set()
                raise  # Ctrl-C is meant for the loop. trio keeps it out of callbacks
        self._over.set()

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        from towline.guards.tasklocal.loop_hooks import stepped

        async def guarded() -> Any:
            with ThreadLocalStateGuard(self._state):
                return await coroutine

        async def main() -> None:
            try:
                self._result = await stepped(guarded())
            except Exception as error:
                self._error = error
            except BaseException as error:
                self._error = Unreachable(f"the call on the loop ended with {type(error).__name__}")
                self._error.__cause__ = error
                if isinstance(error, KeyboardInterrupt | GeneratorExit):
                    raise
            finally:
                self._over.set()

        try:
            self._cancel = running.spawn(self._home, main)
        except RuntimeError:  # trio is about to finish
            coroutine.close()
            raise Unreachable(_STOPPED) from None

    def _call_off(self) -> None:
        if self._cancel:
            self._cancel()
