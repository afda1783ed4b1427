"""`Task`: the public handle on a `TaskState`, and the ways to wait for it."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from towline.executors.core import background, gathering, interrupts, waiting
from towline.executors.core.current import APPLICATION, current
from towline.executors.core.options import check_callable, seconds
from towline.executors.core.outcome import Deferred, Failure
from towline.executors.core.state import ABANDONED, PHASE_NAMES, TaskState
from towline.executors.core.waiting import wait_observer
from towline.executors.loops.interface import Action
from towline.executors.loops.running import running_loop
from towline.guards.context.snapshot import run_under, snapshot
from towline.guards.errors import log
from towline.guards.tasklocal.running import running_task

T = TypeVar("T", covariant=True)
_POLL = object()  # in place of a future, for a task that is about to end


class Task(Generic[T]):
    """Work that has started. `launch`, the parallel loops and `TaskGraph.run` return one.

    Await it on asyncio, uvloop or trio, any number of times, or block on `result()`. It can also be
    given to `gather`, `wait_for`, `create_task` and task groups. Cancelling the coroutine that
    awaits it cancels the task. An error that nobody looks at is logged to the `towline` logger.

    Raises:
        TaskCancelled: On `await`, if the task was cancelled by someone else.
        TimeoutError: On `await`, if its `timeout` ran out. Its own error is raised as it is.

    Example:
        >>> async def main():
        ...     task = towline.launch(pow, 2, 5)
        ...     return await task, task.done()
        >>> towline.run(main)
        (32, True)
    """

    __slots__ = ("__weakref__", "_awaits", "_cancel_message", "_gathering", "_on_done", "_state")

    def __init__(self, state: TaskState) -> None:
        self._state = state
        self._awaits: dict[object, Generator[Any, Any, T]] | None = None
        self._gathering: gathering.Gathering | None = None

    def done(self) -> bool:
        """Whether `result()` would return or raise at once."""
        return self._state.phase >= ABANDONED

    def cancelled(self) -> bool:
        """Whether the task is done because it was cancelled. One that timed out was not."""
        state, asked = self._state, self._gathering
        if type(state.outcome) is not Failure and not (asked and asked.is_cancelled):
            return False
        if gathering.called_by_gather():  # to which it is cancelled only if asyncio did that
            return hasattr(self, "_cancel_message")
        return self.done() and type(state.outcome) is Failure and state.outcome.cancelled

    def cancel(self, *, msg: object = ...) -> bool:
        """Cancel the task. Queued work never starts, and running work is told to stop.

        Args:
            msg: For `asyncio.gather` alone, which gives it when it is cancelled itself.

        Returns:
            False if the task already has another outcome.
        """
        if msg is ... or self._gathering is None:
            return self._state.cancel()
        if is_pending := self in self._gathering.pending:
            self._cancel_message, self._gathering.is_cancelled = msg, True
            self._state.cancel()
        return is_pending

    def result(self, timeout: float | None = None) -> T:
        """Block until the task is done, and return its result or raise its error.

        Args:
            timeout: Seconds to wait. Running out of them does not cancel the task.

        Raises:
            TimeoutError: If the task is not done in time.
            TaskCancelled: If it was cancelled.
        """
        state = self._state
        if state.phase < ABANDONED:
            block_on(state, timeout)
        outcome = state.outcome
        if isinstance(outcome, Deferred):
            outcome = outcome.open()
        if type(outcome) is Failure:
            with outcome as error:
                raise error
        return outcome  # type: ignore[no-any-return]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Block until the task is done, and return its error, or `None`.

        Args:
            timeout: Seconds to wait. Running out of them does not cancel the task.

        Raises:
            TimeoutError: If the task is not done in time.
            TaskCancelled: If it was cancelled.
        """
        state = self._state
        if state.phase < ABANDONED:
            block_on(state, timeout)
        outcome = state.outcome
        if isinstance(outcome, Deferred):
            outcome = outcome.open()
        if type(outcome) is not Failure:
            return None
        if outcome.cancelled and not gathering.called_by_gather():
            with outcome as error:
                raise error
        return outcome.take()

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Have `fn(task)` called once the task is done, or now if it is.

        Args:
            fn: It runs under the state of this moment, on any thread. It may block without holding
                up other tasks. If it raises, the error is logged.
        """
        state = self._state
        if owner := gathering.adopt(self, state, fn):
            self._gathering = owner
            return
        check_callable(fn)
        if (callbacks := getattr(self, "_on_done", None)) is None:
            callbacks = deque[_Callback]()
            if not state.is_done():
                state.subscribe(partial(_start_callbacks, state, callbacks))
            self._on_done = callbacks
        try:
            callbacks.append((partial(run_under, snapshot(), fn, self), _holds(state)))
            if state.is_done():
                _run_callbacks(state, callbacks)
        except BaseException:
            start = partial(_start_callbacks, state, callbacks)
            interrupts.recover(partial(state.subscribe, start))
            raise

    def __repr__(self) -> str:
        return f"<towline.Task {self._state.name()!r} {PHASE_NAMES[self._state.phase]}>"

    def __await__(self) -> Generator[Any, Any, T]:
        state = self._state
        if state.phase < ABANDONED:
            unfollow = None
            try:
                if (future := _future_for(state, may_poll=True)) is _POLL:
                    yield  # the loop's other tasks go first
                    state.poll()
                    future = state.phase < ABANDONED and _future_for(state)
                if future:
                    yield future
                elif future is None:
                    unfollow = follow_parent(state)
                    yield from waiting.suspend(state, state)
            except GeneratorExit:
                state.cancel()
                raise
            except BaseException:
                yield from _give_up(state)
                raise
            finally:
                if unfollow:
                    unfollow()
        elif waiting.is_loop_held_up():  # tasks that are always done by now would starve the rest
            yield from waiting.yield_to_loop()
        outcome = state.outcome
        if isinstance(outcome, Deferred):
            outcome = outcome.open()
        if type(outcome) is Failure:
            with outcome as error:
                raise error
        return outcome  # type: ignore[no-any-return]

    # The coroutine protocol, which `create_task` and task groups insist on. Several of their tasks
    # may drive this object at once, so each gets a generator of its own.

    def send(self, value: Any) -> Any:
        """Part of the coroutine protocol, for event loops."""
        state = self._state
        if self._awaits:
            return self._resume(value, None)
        if state.phase < ABANDONED:
            return _future_for(state) or self._resume(value, None)
        outcome = state.outcome
        if isinstance(outcome, Deferred):
            outcome = outcome.open()
        if type(outcome) is Failure:
            with outcome as error:
                raise error
        raise StopIteration(outcome)

    def throw(self, kind: Any, value: Any = None, traceback: TracebackType | None = None, /) -> Any:
        """Part of the coroutine protocol, for event loops."""
        error = (kind() if isinstance(kind, type) else kind) if value is None else value
        return self._resume(None, error)

    def close(self) -> None:
        """Part of the coroutine protocol. It cancels the task."""
        self.cancel()

    def _resume(self, value: Any, error: BaseException | None) -> Any:
        awaiter = running_task()
        if self._awaits is None:
            self._awaits = {}
        generator = self._awaits.pop(awaiter, None)
        if generator is None:
            generator = self.__await__() if error is None else _thrown_at_start(self._state, error)
            yielded = generator.send(None)
        else:
            yielded = generator.send(value) if error is None else generator.throw(error)
        self._awaits[awaiter] = generator
        return yielded

    # The rest of what `asyncio.gather` asks of a future.

    @property
    def _asyncio_future_blocking(self) -> bool | None:
        return False if not self._gathering and gathering.may_be_child(self._state) else None

    def get_loop(self) -> Any:
        """Part of the future protocol, for `asyncio.gather`."""
        return sys.modules["asyncio"].get_running_loop()

    def _make_cancelled_error(self) -> Any:
        cancelled, message = sys.modules["asyncio"].CancelledError, self._cancel_message
        return cancelled() if message is None else cancelled(message)

    # anyio and trio inspect these on whatever they are given to run.
    cr_running = False
    cr_suspended = True
    cr_frame = None
    cr_await = None


Coroutine.register(Task)


def state_of(task: Task[Any]) -> TaskState:
    return task._state


def block_on(task: TaskState, timeout: float | None, observed: bool = True) -> None:
    """Block until `task` is done, in a way that cannot deadlock a pool."""
    timeout = seconds("timeout", timeout)
    unfollow = follow_parent(task)
    try:
        if observed:
            waiting.tell_observer(task)
        if current.worker and timeout is None and task.options.timeout is None:
            current.worker.run_inline(task)
        if task.phase < ABANDONED:
            task.check_blocking()
            task.expect_waiter(None)
            if not waiting.block(task, task, timeout):
                raise TimeoutError(f"task {task.name()!r} is still not done after {timeout} s")
    finally:
        if unfollow:
            unfollow()


def _future_for(task: TaskState, may_poll: bool = False) -> Any:
    """Prepare to await. Returns a future if the loop has them, which saves three generators."""
    if wait_observer.get():
        waiting.tell_observer(task)
    loop = running_loop() or waiting.require_loop()
    if current.worker or current.job:
        task.expect_waiter(None)  # a worker's loop stops between tasks
        return None
    return _POLL if task.expect_waiter(loop) and may_poll else loop.future_for(task)


def follow_parent(task: TaskState) -> Action | None:
    """While a task waits for its own subtask, cancelling it cancels the subtask."""
    job = current.job
    return job.when_stopped(task.cancel) if job is not None and job is task.parent else None


def _give_up(task: TaskState) -> Generator[Any, Any, None]:
    """The awaiter has been cancelled."""
    task.cancel()
    if task.phase < ABANDONED:
        yield from waiting.suspend(task, task, shield=True)


def _thrown_at_start(task: TaskState, error: BaseException) -> Generator[Any, Any, Any]:
    yield from _give_up(task)
    raise error


_Callback = tuple[Action, list[Action]]  # and what to call after it


def _holds(task: TaskState) -> list[Action]:
    """The task's pool and its scope wait for a done callback, until these are called."""
    scope = task.scope
    return [*filter(None, [task.hold_shutdown(), scope and scope.hold()])]


def _start_callbacks(task: TaskState, callbacks: deque[_Callback]) -> None:
    if current.role == APPLICATION:
        _run_callbacks(task, callbacks)
    else:
        background.callbacks.submit(partial(_run_callbacks, task, callbacks))


def _run_callbacks(task: TaskState, callbacks: deque[_Callback]) -> None:
    while True:
        try:
            callback, holds = callbacks.popleft()
        except IndexError:
            return
        outer, current.in_callback = current.in_callback, True
        try:
            callback()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and current.role == APPLICATION:
                raise
            log().exception("a done callback of task %r failed", task.name())
        finally:
            current.in_callback = outer
            for release in holds:
                release()
