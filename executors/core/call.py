"""`Call`: a task that is one call of a function on a pool."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Protocol

from towline.executors.core import background, interrupts, retries
from towline.executors.core.current import SPLIT, STOP, current
from towline.executors.core.invoke import NO_KEYWORDS, invoke, name_of, recorded, run_carrying
from towline.executors.core.options import Options
from towline.executors.core.outcome import Failure, Site, deliverable
from towline.executors.core.retries import Attempts
from towline.executors.core.state import (
    DONE,
    NO_SNAPSHOT,
    NO_WAITERS,
    QUEUED,
    RUNNING,
    Counts,
    TaskState,
)
from towline.executors.loops.interface import Action, EventLoop
from towline.executors.loops.running import running_loop
from towline.guards.context.snapshot import Snapshot
from towline.guards.errors import TaskCancelled
from towline.guards.profiler import records

_UNFLAGGED = (0,)  # saves a list for each call; only a part of a group needs a flag of its own


class CallPool(Protocol):
    """What a call needs of its pool."""

    counts: Counts
    backend: Any
    phase: int
    observers: Any
    changed: Any

    def retire(self, call: Call) -> None: ...

    def hold_shutdown(self) -> Action | None: ...


class Call(TaskState):
    """It is also the `Job` that the function's own code sees, on a thread."""

    __slots__ = (
        "_on_stop",
        "args",
        "attempts",
        "flag",
        "fn",
        "kwargs",
        "launched_at",
        "pool",
        "request",
        "started",
    )
    # The script's globals as they were when this call's group was launched.
    script_globals: dict[str, Any] | None = None
    process_state: Any = None  # the same for the settings and streams of the whole process
    reports: Sequence[Any] = ()  # for items sent early: functions that give (result, error)
    on_flag: Action | None  # only a `Part` has it: called when its flag has been set
    attempts: Attempts  # only once a retry is in view
    group_deadline = inf
    report = None  # a thread cannot crash

    def __init__(
        self,
        pool: CallPool,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        snapshot: Snapshot,
        options: Options,
        site: Site,
    ) -> None:
        # `TaskState.__init__` in line, which saves a twentieth of a launch.
        self.snapshot = snapshot
        self.options = options
        self.site = site
        self.counts = pool.counts
        self.phase = QUEUED
        self.waiters = NO_WAITERS
        self.needed = False
        self.outcome = self.timer = self.scope = None
        self.parent = parent = current.job
        if parent is None:
            self.depth = 0
            self.loop = running_loop()
        else:
            self.depth, self.loop = parent.depth + 1, parent.loop or running_loop()
        self.created = monotonic()
        self.pool = pool
        self.fn = fn
        self.args = args
        self.kwargs = kwargs
        self.flag: Any = _UNFLAGGED
        self.started = 0.0  # when its function was called
        self.request: Any = None  # the backend's own record of this call
        self.launched_at = records.current_place() if records.ceiling else None
        self._on_stop: dict[Action, None] | None = None

    def name(self) -> str:
        return self.options.name or name_of(self.fn)

    def deadline(self) -> float:
        if self.phase == DONE:
            return inf
        options = self.options
        if options.timeout is None:
            return self.group_deadline
        began = self.started if options.from_start else self.created
        return min((began or inf) + options.timeout, self.group_deadline)

    def tasks(self) -> Sequence[Call]:
        """The counted calls that run when this one does."""
        return (self,)

    def run(self) -> object:
        """Make a claimed call on this thread. Returns what to `end` it with."""
        outer, current.job = current.job, self
        self.started = monotonic()
        try:
            if self.options.from_start:
                self.start_clock()
            context, captured = self.snapshot
            if records.ceiling and self.options.recorded:
                parts = self.name(), self.launched_at, self.fn, self.args, self.kwargs
                return invoke(context, captured, recorded, parts, NO_KEYWORDS)
            if captured:  # `invoke` in line
                return context.run(run_carrying, captured, self.fn, self.args, self.kwargs)
            return invoke(context, captured, self.fn, self.args, self.kwargs)
        except BaseException as error:
            return self.failure(deliverable(error))
        finally:
            current.job = outer
            del self  # a traceback keeps this frame, and the cycle would delay the error's log

    def withdraw(self) -> bool:
        """Cancel the call only if it has not begun. True if it is now cancelled."""
        error = TaskCancelled(f"task {self.name()!r} was cancelled before it started")
        cancel = partial(self.stop, Failure(error, cancelled=True), only_if_queued=True)
        try:
            if not cancel() and self.phase == RUNNING:
                self.pool.backend.recall(self)
                cancel()
        except BaseException:
            interrupts.recover(cancel)
            raise
        return self.is_done() and self.cancel()

    # Retries.

    def failure(self, error: BaseException) -> Failure:
        if attempts := getattr(self, "attempts", None):
            attempts.add_notes(error)
        return super().failure(error)

    def retry_after(self, failure: Failure) -> bool:
        error = failure.error
        if self.started and retries.is_named(error, self.options) and self.retry(error):
            failure.mark_seen()
            return True
        if attempts := getattr(self, "attempts", None):
            attempts.add_notes(error)
        return False

    def lose(self, error: BaseException) -> None:
        """Its worker has died in it, or was killed since the call had been stopped."""
        if records.ceiling:
            reason = self.outcome.error if self.phase > RUNNING else error
            records.note_lost(self.snapshot[0], self.name(), self.created, self.started, reason)
        if self.phase > RUNNING:
            self.end(None)
        elif not self.retry(error):
            self.fail(error)

    def retry(self, error: BaseException) -> bool:
        """False if it has no further attempt."""
        self.attempts = getattr(self, "attempts", None) or Attempts()
        # What it has reported cannot be taken back. A loop runs the other items itself.
        if self.phase != RUNNING or self.reports or self.attempts.failures >= self.options.retries:
            return False
        self.attempts.retry(self, error)
        return True

    def begin_backoff(self, resume: Action) -> Action:
        """Returns what to call when the backoff is over."""
        return resume

    def resubmit(self) -> None:
        self.pool.backend.resubmit(self)

    # Stopping.

    def split(self) -> None:
        """Ask a loop's chunk to return after its current item."""
        if not self.flag[0]:
            self.flag[0] = SPLIT
            if self.phase > RUNNING:  # a `stop` ran in between
                self.flag[0] = STOP
            self._announce_flag()

    def _announce_flag(self) -> None:
        if on_flag := getattr(self, "on_flag", None):
            on_flag()
        self.pool.backend.signal(self)

    def interrupt(self) -> None:
        if self.flag is _UNFLAGGED:
            self.flag = (STOP,)
        elif self.flag[0] != STOP:
            self.flag[0] = STOP
        self._announce_flag()
        if actions := self._on_stop:
            for action in actions.copy():
                # Cancelling a subtask comes back here, so a long chain needs fresh stacks.
                background.submit(action) if self.depth % 16 == 15 else action()
                actions.pop(action, None)

    def when_stopped(self, action: Action) -> Action:
        if self._on_stop is None:
            self._on_stop = {}
        action = partial(action)  # a key of its own, should the same task be awaited twice
        self._on_stop[action] = None
        if self.flag[0] == STOP:
            action()
        return partial(self._on_stop.pop, action, None)

    def retire(self) -> object:
        pool = self.pool
        if pool.observers or pool.changed.watchers or pool.phase or not self.started:
            pool.retire(self)  # which otherwise has nothing to do
        references = self.args, self.kwargs, self.snapshot, self.request
        self.args, self.kwargs = (), NO_KEYWORDS
        self.snapshot, self.request = NO_SNAPSHOT, None
        return references

    def queued_calls(self) -> Iterable[TaskState]:
        return (self,) if self.phase == QUEUED and self.options.timeout is None else ()

    def expect_waiter(self, loop: EventLoop | None) -> bool:
        return not (backend := self.pool.backend).in_process and backend.expect_waiter(loop)

    def poll(self) -> None:
        self.pool.backend.poll(self)

    def check_blocking(self) -> None:
        self.pool.backend.check_blocking()

    def promote(self, depth: int) -> None:
        if not self.needed or depth > self.depth:
            super().promote(depth)
            if self.phase == QUEUED:
                self.pool.backend.promote(self)

    def hold_shutdown(self) -> Action | None:
        return self.pool.hold_shutdown()


class Part(Call):
    """A call that is a part of a group, such as a loop's chunk."""

    __slots__ = (
        "cpu_seconds",
        "earlier",
        "group_deadline",
        "on_backoff",
        "on_flag",
        "own_failure",
        "process_state",
        "reports",
        "script_globals",
        "seconds",
    )
    on_backoff: Callable[[Call, Action], Action]  # only with a backoff: see `begin_backoff`

    def __init__(
        self,
        group: TaskState,
        pool: CallPool,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        snapshot: Snapshot,
        options: Options,
    ) -> None:
        Call.__init__(self, pool, fn, args, kwargs, snapshot, options, group.site)
        self.flag = bytearray(1)
        self.parent, self.depth, self.needed = group.parent, group.depth, group.needed
        self.loop = group.loop
        self.own_failure = self.on_flag = None
        self.group_deadline = inf
        self.seconds = self.cpu_seconds = 0.0  # of its function, where the backend measures them
        self.earlier: tuple[list[Any], float] = [], 0.0  # of a batch: results, and its seconds
        self.reports: list[Any] = []
        self.script_globals = self.process_state = None

    def work_failed(self, failure: Failure) -> None:
        self.own_failure = failure

    def begin_backoff(self, resume: Action) -> Action:
        return self.on_backoff(self, resume)
