"""`Task`: the state machine of an outcome, and the ways to wait for it.

    QUEUED --_claim--> RUNNING --_end--> DONE         (`_unclaim` goes back to QUEUED)
    QUEUED --_stop--> DONE
    RUNNING --_stop--> STOPPING or ABANDONED --_end--> DONE      (`_abandon` joins those two)

The first of `_stop` and `_end` decides the outcome. Waiters are released on reaching ABANDONED or
DONE. Any thread may make a transition. `_lock` guards only the change of state, and nothing is
called under it, so it is the innermost lock and a signal handler cannot run inside it.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable
from functools import partial
from time import monotonic
from types import CodeType, TracebackType
from typing import Any, Generic, Self, TypeVar

from towline.executors.core import waiting
from towline.executors.core.current import here
from towline.executors.core.options import Options, check_callable, seconds
from towline.executors.core.timers import Timer, after
from towline.executors.core.waiting import Wake
from towline.executors.loops.running import current as current_home
from towline.executors.loops.running import patron, stalls
from towline.guards.context.snapshot import Snapshot, run_under, snapshot
from towline.guards.errors import TaskCancelled, log, note
from towline.guards.tasklocal import debug

T = TypeVar("T", covariant=True)
Site = tuple[CodeType, int]  # the caller's code and instruction: a line number costs more
QUEUED, RUNNING, STOPPING, ABANDONED, DONE = range(5)

_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def describe_site(site: Site) -> str:
    code, offset = site
    line = next((n for start, end, n in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line} in {code.co_name}"


class Failure:
    """An outcome that is an error. If nobody has looked at it when it is dropped, it is logged."""

    __slots__ = ("__weakref__", "cancelled", "error", "seen", "traceback")

    def __init__(self, error: BaseException, cancelled: bool = False) -> None:
        self.error = error
        self.traceback = error.__traceback__
        self.seen = self.cancelled = cancelled
        if not cancelled:
            _failures[id(self)] = self

    @property
    def kind(self) -> str:
        return "cancelled" if self.cancelled else "failed"

    def look(self) -> BaseException:
        self.seen = True
        return self.error.with_traceback(self.traceback)

    def report(self) -> None:
        if not self.seen:
            log().error("a task failed, and nobody looked at its error", exc_info=self.look())

    __del__ = report


_failures: weakref.WeakValueDictionary[int, Failure] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_failures.clear)  # they are the parent's to report


def report_unseen() -> None:
    """Log the errors of tasks that are still held at exit, while logging still works."""
    for reference in _failures.valuerefs():
        if failure := reference():
            failure.report()


class Deferred:
    """An outcome that is still to be unpacked, by a thread that may run users' code."""

    __slots__ = ()

    def open(self) -> object:
        """The result or a `Failure`: the same object every time."""
        raise NotImplementedError


def in_user_thread(action: Callable[[], object]) -> None:
    """Run `action` here, or on a helper thread if this one must not run users' code."""
    if here.serving:
        from towline.executors.core.background import errands

        errands.do(action)
    else:
        action()


class Task(Generic[T]):
    """Work that has started: await it, or block on `result()`."""

    __slots__ = (
        "__weakref__",
        "_born",
        "_drivers",
        "_home",
        "_options",
        "_outcome",
        "_parent",
        "_site",
        "_snapshot",
        "_state",
        "_timer",
        "_waiters",
    )
    _snapshot: Snapshot  # each kind of task sets it

    def __init__(self, options: Options, site: Site) -> None:
        self._options = options
        self._site = site
        self._state = QUEUED
        self._outcome: Any = None
        self._waiters: list[Wake] = []
        self._drivers: dict[object, Generator[Any, Any, T]] | None = None
        self._timer: Timer | None = None
        self._parent = parent = here.job
        self._home: Any = (parent and getattr(parent, "_home", None)) or current_home()
        self._born = monotonic()

    # What kinds of task differ in.

    def _name(self) -> str:
        return self._options.name or "task"

    def _interrupt(self) -> None:
        """Tell the running work to stop."""

    def _ended(self, started: bool) -> None:
        """The work is over. Called once, before waiters are released (unless abandoned)."""

    def _too_late(self, failure: Failure) -> None:
        """The work failed after it was told to stop, while someone was waiting for it."""

    def _unstarted(self) -> Iterable[Task[Any]]:
        """The queued calls that a waiting worker could run itself."""
        return ()

    def _nudge(self) -> None:
        """Its pool has grown."""

    def _about_to_wait(self, loop: Any) -> None:
        """A waiter is going to sleep: on this asyncio loop, or in some other way."""

    # Transitions.

    def _claim(self) -> bool:
        with _lock:
            if self._state != QUEUED:
                return False
            self._state = RUNNING
        return True

    def _unclaim(self) -> bool:
        """Take back work that has not begun. False if it was stopped, which now ends it."""
        with _lock:
            if self._state == RUNNING:
                self._state = QUEUED
                return True
        self._end(None)
        return False

    def _stop(self, reason: Failure, only_queued: bool = False) -> bool:
        stopped = STOPPING if self._options.wait else ABANDONED
        with _lock:
            before = self._state
            won = before == QUEUED or (before == RUNNING and not only_queued)
            if won:
                self._outcome = reason
                self._state = DONE if before == QUEUED else stopped
        if not won:
            reason.seen = True
            return False
        if before == QUEUED:
            self._ended(False)
        else:
            self._interrupt()
        if before == QUEUED or stopped == ABANDONED:
            self._release()
        return True

    def _end(self, outcome: object) -> None:
        with _lock:
            before = self._state
            if before <= RUNNING:
                self._outcome = outcome
            self._state = DONE
        if before == DONE:
            return
        if before > RUNNING and type(outcome) is Failure:
            outcome.seen = outcome.seen or isinstance(outcome.error, TaskCancelled)
            if before == STOPPING:
                self._too_late(outcome)
        try:
            self._ended(before != QUEUED)
        finally:
            if before != ABANDONED:
                self._release()

    def _insist(self) -> None:
        """Work that was told to stop, but spared, has now been cancelled or run out of time."""
        if self._state in (STOPPING, ABANDONED) and not self._options.kill:
            self._options = self._options.copy()
            self._options.kill = True
            self._interrupt()

    def _abandon(self) -> None:
        """Release those who are waiting for work that was told to stop, and has not."""
        with _lock:
            if self._state != STOPPING:
                return
            self._state = ABANDONED
        self._release()

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._parent = None
        waiters = self._waiters
        while waiters:
            try:
                wake = waiters.pop(0)
            except IndexError:
                return
            wake()

    def _failure(self, error: BaseException) -> Failure:
        note(error, f"Task {self._name()!r} was launched at {describe_site(self._site)}")
        debug.add_note(error, debug.info_in(self._snapshot[0]))
        return Failure(error)

    def _start_clock(self) -> None:
        if self._options.timeout is not None:
            self._timer = after(self._options.timeout, self._time_out)
            if self._state >= ABANDONED:
                self._timer.cancel()

    def _time_out(self) -> None:
        limit = "item_timeout" if self._options.from_start else "timeout"
        text = (
            f"task {self._name()!r} did not finish within its {limit} of {self._options.timeout} s"
        )
        if not self._stop(self._failure(TimeoutError(text))):
            self._insist()

    # Waiting.

    def _subscribe(self, wake: Wake) -> None:
        """Have `wake` called once the task is done, by any thread. It must be quick."""
        self._waiters.append(wake)
        # Whoever takes `wake` out of the list calls it, so it is called exactly once.
        if self._state >= ABANDONED and self._unsubscribe(wake):
            wake()

    def _unsubscribe(self, wake: Wake) -> bool:
        try:
            self._waiters.remove(wake)
        except ValueError:
            return False
        return True

    def _open(self) -> Any:
        """The result or `Failure` of a task that is done."""
        outcome = self._outcome
        return outcome.open() if isinstance(outcome, Deferred) else outcome

    def _unwrap(self) -> T:
        outcome = self._outcome
        if isinstance(outcome, Deferred):
            outcome = outcome.open()
        if type(outcome) is Failure:
            raise outcome.look()
        return outcome  # type: ignore[no-any-return]

    def _follow_parent(self) -> Callable[[], object] | None:
        """While a task waits for its own child, cancelling it cancels the child."""
        job = here.job
        return job._when_stopped(self.cancel) if job is not None and job is self._parent else None

    def _tell_patron(self) -> None:
        """A task's own children are left to that task, which may want to clean up with them."""
        if (waiter := patron.get()) and here.job is None:
            waiter.waits_for(self)

    def _block(self, timeout: float | None) -> None:
        timeout = seconds("timeout", timeout)
        unfollow = self._follow_parent()
        self._tell_patron()
        here.blocked += 1
        try:
            if here.worker and timeout is None and self._options.timeout is None:
                here.worker.run_inline(self)
            if self._state < ABANDONED and not self._sleep(timeout):
                raise TimeoutError(f"task {self._name()!r} is still not done after {timeout} s")
        finally:
            here.blocked -= 1
            if unfollow:
                unfollow()

    @stalls
    def _sleep(self, timeout: float | None) -> bool:
        self._about_to_wait(None)
        return waiting.block(self._subscribe, self._unsubscribe, timeout)

    def __await__(self) -> Generator[Any, Any, T]:
        if self._state < ABANDONED:
            unfollow = None
            try:
                if future := self._promise():
                    yield future
                else:
                    unfollow = self._follow_parent()
                    self._about_to_wait(None)
                    yield from waiting.suspend(self._subscribe, self._unsubscribe)
            except GeneratorExit:
                self.cancel()
                raise
            except BaseException:
                yield from self._give_up()
                raise
            finally:
                if unfollow:
                    unfollow()
        return self._unwrap()

    def _promise(self) -> Any:
        """Fast path, which saves three generators: an asyncio future, if no worker is waiting."""
        if patron.get():
            self._tell_patron()
        loop = waiting.asyncio_loop()
        if loop is None or here.worker:
            return None
        self._about_to_wait(loop)
        return waiting.promise(loop, self._subscribe)

    def _give_up(self) -> Generator[Any, Any, None]:
        """The awaiter has been cancelled."""
        self.cancel()
        if self._state < ABANDONED:
            yield from waiting.suspend(self._subscribe, self._unsubscribe, shield=True)

    # The coroutine protocol, which `create_task` and task groups insist on. Several of their tasks
    # may drive this object at once, so each gets a generator of its own.

    def send(self, value: Any) -> Any:
        if self._drivers:
            return self._drive(value, None)
        if self._state < ABANDONED:
            return self._promise() or self._drive(value, None)
        raise StopIteration(self._unwrap())

    def throw(self, kind: Any, value: Any = None, traceback: TracebackType | None = None, /) -> Any:
        return self._drive(
            None, (kind() if isinstance(kind, type) else kind) if value is None else value
        )

    def _drive(self, value: Any, error: BaseException | None) -> Any:
        driver = waiting.running_task()
        if self._drivers is None:
            self._drivers = {}
        steps = self._drivers.pop(driver, None)
        if steps is None:
            steps = self.__await__() if error is None else self._thrown_at_start(error)
            step = steps.send(None)
        else:
            step = steps.send(value) if error is None else steps.throw(error)
        self._drivers[driver] = steps
        return step

    def _thrown_at_start(self, error: BaseException) -> Generator[Any, Any, T]:
        yield from self._give_up()
        raise error

    def close(self) -> None:
        self.cancel()

    # anyio and trio inspect these on whatever they are given to run.
    cr_running = False
    cr_suspended = True
    cr_frame = None
    cr_await = None

    # The public face.

    def done(self) -> bool:
        """Whether `result()` would return or raise at once."""
        return self._state >= ABANDONED

    def cancelled(self) -> bool:
        return self.done() and type(self._outcome) is Failure and self._outcome.cancelled

    def cancel(self) -> bool:
        """Cancel the task. False if it already has another outcome."""
        if self._state <= RUNNING:
            error = TaskCancelled(f"task {self._name()!r} was cancelled")
            if self._stop(Failure(error, cancelled=True)):
                return True
        return type(self._outcome) is Failure and self._outcome.cancelled

    def result(self, timeout: float | None = None) -> T:
        """Block until the task is done. Running out of `timeout` does not cancel it."""
        if self._state < ABANDONED:
            self._block(timeout)
        return self._unwrap()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Like `result`, but returns the error. A cancelled task raises `TaskCancelled`."""
        if self._state < ABANDONED:
            self._block(timeout)
        outcome = self._open()
        if type(outcome) is not Failure:
            return None
        if outcome.cancelled:
            raise outcome.look()
        return outcome.look()

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Call `fn(task)` under the current state once the task is done, on any thread."""
        check_callable(fn)
        state = snapshot()

        def call() -> None:
            try:
                run_under(state, fn, self)
            except BaseException:
                log().exception("a done callback of task %r failed", self._name())

        self._subscribe(partial(in_user_thread, call))

    def __repr__(self) -> str:
        state = ("queued", "running", "stopping", "abandoned", "done")[self._state]
        return f"<towline.Task {self._name()!r} {state}>"


Coroutine.register(Task)
