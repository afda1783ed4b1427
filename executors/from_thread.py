"""`on_loop`: a task's call back into the event loop that launched it.

The task's thread and the loop's meet in a `_LoopCall`. Whichever first takes its `_permit` decides
whether the function runs at all. The waiting thread polls, since a loop gives no notice when it
stops.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import partial
from queue import Empty, SimpleQueue
from types import CoroutineType
from typing import Any, TypeVar, TypeVarTuple, overload

from towline.executors.core.current import checkpoint, current
from towline.executors.core.options import check_callable
from towline.executors.core.outcome import deliverable
from towline.executors.core.waiting import slot_released
from towline.executors.loops.interface import Action, EventLoop
from towline.executors.loops.running import running_loop
from towline.guards.errors import TowlineError
from towline.guards.tasklocal.state import ThreadLocalState, ThreadLocalStateGuard

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
_POLL = 0.05  # seconds
_STOPPED = "the event loop that launched this task has stopped; await the task before the loop ends"


class Unreachable(TowlineError, RuntimeError):
    """The launching loop cannot answer."""


@overload
def on_loop(fn: Callable[[*Ts], Coroutine[Any, Any, T]], /, *args: *Ts) -> T: ...


@overload
def on_loop(fn: Callable[[*Ts], T], /, *args: *Ts) -> T: ...


def on_loop(fn: Callable[[*Ts], Any], /, *args: *Ts) -> Any:
    """In a thread task: run `fn(*args)` on the loop that launched it, and return the result.

    The task gives up its slot in the pool while it waits.

    Args:
        fn: It runs under the task's state. An `async def` is awaited.
        *args: Its arguments.

    Raises:
        TowlineError: If there is no such loop, as in a process worker, or if it has stopped or is
            blocked in a wait for tasks. An error of `fn` is raised as it is.

    Example:
        >>> import asyncio
        >>> async def main():
        ...     queue = asyncio.Queue()
        ...     await towline.launch(lambda: towline.on_loop(queue.put, "from a thread"))
        ...     return await queue.get()
        >>> asyncio.run(main())
        'from a thread'
    """
    check_callable(fn)
    loop = current.job.loop if current.job else None
    if loop is None:
        raise Unreachable(
            "on_loop has no event loop to call: it works only in a thread task that was launched "
            "from asyncio or trio in the same process. Return the value from the task instead"
        )
    if running_loop() is loop:
        raise Unreachable("on_loop was called on the event loop itself; call or await `fn` instead")
    _check(loop)
    call = _LoopCall(loop, partial(fn, *args))
    if not loop.call_soon(call.start):
        raise Unreachable(_STOPPED)
    with slot_released():  # the function may wait for work on this very pool
        return call.wait()


def _check(loop: EventLoop) -> None:
    if loop.has_stopped():
        raise Unreachable(_STOPPED)
    if loop.is_blocked:
        raise Unreachable(
            "on_loop would deadlock: the event loop that launched this task is blocked in "
            "result(), or in another wait for tasks. There, use `await` or `async with` instead"
        )


class _LoopCall:
    def __init__(self, loop: EventLoop, fn: Callable[[], Any]) -> None:
        self._loop = loop
        self._fn = fn
        self._state = ThreadLocalState()
        self._permit = {"run": True}
        self._outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._cancel: Action | None = None  # set once there is a coroutine

    # On the task's thread.

    def wait(self) -> Any:
        while True:
            try:
                result, error = self._outcomes.get(timeout=_POLL)
                break
            except Empty:
                pass
            try:
                _check(self._loop)
                if self._cancel:
                    checkpoint()
            except BaseException:
                if self._outcomes.empty():
                    if not self._permit.pop("run", False):
                        self._loop.call_soon(lambda: self._cancel and self._cancel())
                    raise
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # its traceback leads back here

    # On the loop's thread.

    def start(self) -> None:
        if not self._permit.pop("run", False):
            return
        try:
            (result,) = self._state.run(lambda: (self._fn(),))  # boxed, or `run` would wrap it
            if type(result) is CoroutineType:
                self._spawn(result)
            else:
                self._outcomes.put((result, None))
        except BaseException as error:
            self._outcomes.put((None, deliverable(error)))
            if isinstance(error, KeyboardInterrupt) and self._loop.survives_errors:
                raise  # Ctrl-C is meant for the loop

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        async def main() -> None:
            try:
                with ThreadLocalStateGuard(self._state):
                    result = await coroutine
                self._outcomes.put((result, None))
            except Exception as error:
                self._outcomes.put((None, error))
            except BaseException as error:
                ended = Unreachable(f"the call on the loop ended with {type(error).__name__}")
                ended.__cause__ = error
                self._outcomes.put((None, ended))
                if isinstance(error, KeyboardInterrupt | GeneratorExit):
                    raise

        try:
            self._cancel = self._loop.spawn(main, Context())
        except RuntimeError:  # trio is about to finish
            coroutine.close()
            raise Unreachable(_STOPPED) from None
