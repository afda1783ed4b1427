"""The `concurrent.futures.Future` that `submit` returns, as a view of a call."""

from __future__ import annotations

from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from towline.executors.call import Call
from towline.executors.here import here
from towline.executors.task import Failure, in_user_thread

T = TypeVar("T")


class CallFuture(Future[T]):
    def __init__(self, call: Call[T]) -> None:
        super().__init__()
        self._call: Call[T] | None = call
        call._subscribe(partial(in_user_thread, self._settle))

    def _settle(self) -> None:
        assert self._call is not None
        outcome = self._call._open()
        if type(outcome) is not Failure:
            self.set_result(outcome)
        elif outcome.cancelled:
            super().cancel()
            self.set_running_or_notify_cancel()  # or `wait` and `as_completed` would not wake
        else:
            self.set_exception(outcome.look())
        self._call = None

    def cancel(self) -> bool:
        call = self._call
        return (call is not None and call._withdraw()) or self.cancelled()

    def running(self) -> bool:
        call = self._call
        return call is not None and not self.done() and call._pool._is_running(call)

    def _wait_as_task(self, timeout: float | None) -> None:
        """Inside a task, wait in the way that cannot deadlock the pool."""
        call = self._call
        if call is not None and not call.done():
            if here.worker:
                call._block(None if timeout is None else max(timeout, 0))
            else:
                call._about_to_wait(None)

    def result(self, timeout: float | None = None) -> T:
        self._wait_as_task(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait_as_task(timeout)
        return super().exception(timeout)
