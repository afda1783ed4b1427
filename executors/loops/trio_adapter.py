"""`EventLoop` for trio."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from functools import partial
from typing import Any

import trio

from towline.executors.loops.interface import Action, EventLoop, Interruption, Waitable


class TrioLoop(EventLoop):
    survives_errors = False

    def __init__(self, token: trio.lowlevel.TrioToken) -> None:
        self._token: Callable[[], Any] = weakref.ref(token)

    def call_soon(self, action: Action) -> bool:
        try:
            self._token().run_sync_soon(action)
        except (AttributeError, trio.RunFinishedError):
            return False
        return True

    def has_stopped(self) -> bool:
        return False  # trio calls whatever it has accepted

    def call_later(self, delay: float, action: Action) -> Action:
        async def main() -> None:
            await trio.sleep(delay)
            action()

        return self.spawn(main, Context())

    def spawn(self, main: Callable[[], Coroutine[Any, Any, None]], context: Context) -> Action:
        cancel_scope = trio.CancelScope()

        async def cancellable() -> None:
            with cancel_scope:
                await main()

        trio.lowlevel.spawn_system_task(cancellable, context=context)
        return cancel_scope.cancel

    def interruption(self) -> Interruption:
        return _Interruption()

    def is_cancellation(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup):
            return error.split(trio.Cancelled)[1] is None
        return isinstance(error, trio.Cancelled)

    def checkpoint(self) -> Generator[Any, Any, None]:
        yield from trio.lowlevel.checkpoint().__await__()

    def suspend(self, target: Waitable, shield: bool = False) -> Generator[Any, Any, None]:
        event = trio.Event()
        wake = partial(self.call_soon, event.set)
        try:
            target.subscribe(wake)
            with trio.CancelScope(shield=shield):
                yield from event.wait().__await__()
        except BaseException:
            target.unsubscribe(wake)
            raise


class _Interruption:
    def __init__(self) -> None:
        self._cancel_scope = trio.CancelScope().__enter__()

    def request(self) -> None:
        self._cancel_scope.cancel()

    def close(self, error: BaseException | None) -> BaseException | None:
        try:
            kind, traceback = (None, None) if error is None else (type(error), error.__traceback__)
            return None if self._cancel_scope.__exit__(kind, error, traceback) else error
        except BaseException as rest:  # of a group
            return rest
