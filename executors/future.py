"""The `concurrent.futures.Future` that `submit` returns, as a view of a call."""

from __future__ import annotations

from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any, TypeVar

from towline.executors.core import background
from towline.executors.core.admission import PoolState
from towline.executors.core.call import Call
from towline.executors.core.current import current
from towline.executors.core.outcome import Failure
from towline.executors.core.task import block_on
from towline.guards.errors import log
from towline.guards.locks import new_condition

T = TypeVar("T")


def submit_future(pool: PoolState, call: Call) -> Future[Any]:
    future: CallFuture[Any] = CallFuture(pool, call)
    try:
        pool.callbacks.add(future)
        call.subscribe(partial(background.call_unless_service, future._copy_outcome))
        pool.submit(call)
    except BaseException:
        pool.callback_ran(future)
        raise
    return future


class InterruptibleFuture(Future[T]):
    """Other threads can still set it after Ctrl-C has struck in one of its methods."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = new_condition()


class CallFuture(InterruptibleFuture[T]):
    """As with the standard pools, the callbacks of a thread's future run on that thread."""

    def __init__(self, pool: PoolState, call: Call) -> None:
        super().__init__()
        self._pool = pool
        self._call: Call | None = call

    def _copy_outcome(self) -> None:
        if call := self._call:
            self._set_from(call)
        self._call = None
        self._pool.callback_ran(self)

    def _set_from(self, call: Call) -> None:
        outer, current.in_callback = current.in_callback, True
        try:
            outcome = call.open()
            if type(outcome) is not Failure:
                self.set_result(outcome)
            elif outcome.cancelled:
                try:
                    super().cancel()
                finally:
                    self.set_running_or_notify_cancel()  # or `wait` would not wake
            else:
                self.set_exception(outcome.take())
        except InvalidStateError:  # a repair has called this a second time
            pass
        except BaseException as error:  # `Future` itself catches only an `Exception`
            if isinstance(error, KeyboardInterrupt) and not current.role:
                raise
            log().exception("a done callback of task %r failed", call.name())
        finally:
            current.in_callback = outer

    def cancel(self) -> bool:
        call = self._call
        if call is not None and call.withdraw():
            return super().cancel()  # now, since `_copy_outcome` may be left to another thread
        return self.cancelled()

    def running(self) -> bool:
        call = self._call
        return call is not None and not self.done() and call in self._pool.backend.running()

    def _wait(self, timeout: float | None) -> None:
        """Until the future is set, or `TimeoutError`."""
        call = self._call
        if call is not None and not call.is_done() and (timeout is None or timeout > 0):
            block_on(call, timeout, observed=False)
        if call is not None and call.is_done():
            timeout = None  # the future is about to be set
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
