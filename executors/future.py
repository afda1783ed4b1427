"""The `concurrent.futures.Future` that `submit` returns, as a view of a call."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from towline.executors.core.call import Call
from towline.executors.core.current import here
from towline.executors.core.task import Failure, in_user_thread
from towline.executors.core.waiting import announce_block
from towline.executors.loops.running import stalls

T = TypeVar("T")


class _Settling(threading.local):
    depth = 0


_settling = _Settling()


def is_settling() -> bool:
    """Whether this thread is in a future's done callback."""
    return _settling.depth > 0


class CallFuture(Future[T]):
    def __init__(self, call: Call[T]) -> None:
        super().__init__()
        self._call: Call[T] | None = call
        call._subscribe(partial(in_user_thread, self._settle))

    def _settle(self) -> None:
        call = self._call
        assert call is not None
        _settling.depth += 1
        try:
            outcome = call._open()
            if type(outcome) is not Failure:
                self.set_result(outcome)
            elif outcome.cancelled:
                super().cancel()
                self.set_running_or_notify_cancel()  # or `wait` and `as_completed` would not wake
            else:
                self.set_exception(outcome.look())
        finally:
            _settling.depth -= 1
            self._call = None
            call._pool._settled(self)

    def cancel(self) -> bool:
        call = self._call
        if call is not None and call._withdraw():
            return super().cancel()  # now, since `_settle` may be left to another thread
        return self.cancelled()

    def running(self) -> bool:
        call = self._call
        return call is not None and not self.done() and call._pool._is_running(call)

    def _wait(self, timeout: float | None) -> None:
        """Until the future is set, or `TimeoutError`."""
        call = self._call
        if call is not None and not call.done() and (timeout is None or timeout > 0):
            if not here.worker:
                announce_block(call)
                self._sleep(timeout)
                return
            call._block(timeout)  # in the way that cannot deadlock the pool
        super().exception(timeout)

    @stalls
    def _sleep(self, timeout: float | None) -> None:
        super().exception(timeout)

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        try:
            return super().result()
        finally:
            del self  # the error's traceback keeps this frame, and the future keeps the error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception()
