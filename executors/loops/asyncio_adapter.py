"""`EventLoop` for asyncio and uvloop."""

from __future__ import annotations

import asyncio
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from functools import partial
from time import monotonic
from types import MethodType
from typing import Any

from towline.executors.loops.interface import Action, EventLoop, Interruption, Waitable

_WAKE_AGAIN = 0.1  # seconds after which a wake-up is taken for lost, as Ctrl-C can lose one


class AsyncioLoop(EventLoop):
    survives_errors = takes_readers = True

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop: Callable[[], Any] = weakref.ref(loop)
        self._due: deque[asyncio.Future[None]] = deque()
        self._covered_until = 0.0  # till then, a wake-up that is under way will see `_due`
        self._is_reading = False  # so the loop is awake, and about to look at `_due`

    def call_soon(self, action: Action) -> bool:
        try:
            self._loop().call_soon_threadsafe(action, context=Context())
        except (AttributeError, RuntimeError):  # it has been collected, or closed
            return False
        return True

    def has_stopped(self) -> bool:
        loop = self._loop()
        return loop is None or not loop.is_running()

    def call_later(self, delay: float, action: Action) -> Action:
        cancel: Action = self._loop().call_later(delay, action, context=Context()).cancel
        return cancel

    def spawn(self, main: Callable[[], Coroutine[Any, Any, None]], context: Context) -> Action:
        task = self._loop().create_task(main(), context=context)
        _spawned.add(task)
        task.add_done_callback(_spawned.discard)
        # On the next turn, since a task that is cancelled before its first step runs no `finally`.
        return partial(self.call_soon, task.cancel)

    def interruption(self) -> Interruption:
        return _Interruption()

    def is_cancellation(self, error: BaseException) -> bool:
        return isinstance(error, asyncio.CancelledError)

    def checkpoint(self) -> Generator[Any, Any, None]:
        yield

    def future_for(self, target: Waitable) -> Any:
        future = self._loop().create_future()
        target.subscribe(MethodType(self._resolve_soon, future))
        future._asyncio_future_blocking = True
        return future

    def suspend(self, target: Waitable, shield: bool = False) -> Generator[Any, Any, None]:
        if shield:
            yield from self._suspend_shielded(target)
            return
        future = self._loop().create_future()
        wake = MethodType(self._resolve_soon, future)
        try:
            target.subscribe(wake)
            yield from future
        except BaseException:
            target.unsubscribe(wake)
            raise

    def _suspend_shielded(self, target: Waitable) -> Generator[Any, Any, None]:
        import anyio

        # Without this, anyio would cancel the task again on every turn of the loop.
        with anyio.CancelScope(shield=True):
            while True:
                try:
                    return (yield from self.suspend(target))
                except asyncio.CancelledError:
                    continue

    def _resolve_soon(self, future: asyncio.Future[None]) -> None:
        """From any thread. Futures that come together share one wake-up of the loop."""
        self._due.append(future)
        if not self._is_reading and (now := monotonic()) > self._covered_until:
            try:
                self._covered_until = now + _WAKE_AGAIN
                future.get_loop().call_soon_threadsafe(self._resolve, context=Context())
            except RuntimeError:  # the loop has closed, so nobody is waiting
                self._covered_until = 0.0
                self._due.clear()
            except BaseException:
                self._covered_until = 0.0
                raise

    def _resolve(self) -> None:
        self._covered_until = 0.0  # first, so that a future which comes later is never missed
        due = self._due
        if len(due) == 1:
            _resume(due.popleft())
            return
        while due:
            future = due.popleft()
            if not future.done():
                future.set_result(None)

    def add_reader(self, fd: int, action: Action) -> Action | None:
        def readable() -> None:
            try:
                self._is_reading = True
                action()
            finally:
                self._is_reading = False
                self._resolve()

        try:
            Context().run(self._loop().add_reader, fd, readable)
        except (OSError, NotImplementedError):
            self.takes_readers = False
            return None
        return lambda: self._loop().remove_reader(fd)


class _Interruption:
    def __init__(self) -> None:
        self._task = asyncio.current_task()
        self._others = self._task.cancelling() if self._task else 0
        self._is_requested = False

    def request(self) -> None:
        if self._task and not self._is_requested:
            self._is_requested = self._task.cancel()

    def close(self, error: BaseException | None) -> BaseException | None:
        task, self._task = self._task, None
        is_only_ours = task and self._is_requested and task.uncancel() <= self._others
        return None if is_only_ours and isinstance(error, asyncio.CancelledError) else error


def _resume(future: Any) -> None:
    """Resolve `future`, and run its task here. That saves a turn of the loop: a tenth of a call."""
    if future.done():
        return
    callbacks = future._callbacks
    # Whoever has replaced `call_soon`, as a guard does, must see each step of a task.
    if callbacks and len(callbacks) == 1 and "call_soon" not in vars(future.get_loop()):
        step, context = callbacks[0]
        future.remove_done_callback(step)
        future.set_result(None)
        context.run(step, future)
    else:
        future.set_result(None)


_spawned: set[object] = set()  # asyncio holds its tasks only weakly
