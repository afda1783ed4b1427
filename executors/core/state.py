"""`TaskState`: the state machine behind every `Task`.

    QUEUED --claim--> RUNNING --end--> DONE            (`unclaim` goes back to QUEUED)
    QUEUED --stop--> DONE
    RUNNING --stop--> STOPPING or ABANDONED --end--> DONE       (`abandon` joins those two)

The first of `stop` and `end` decides the outcome. Waiters are woken in ABANDONED and in DONE.

Any thread may make a transition. It is made under `_lock`, together with the pool's counts, so a
task that is done never counts as unfinished. Nothing is called under that lock. The effects of the
new phase run after its release, and may run more than once: see `interrupts`.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import Context
from time import monotonic
from typing import Any

from towline.executors.core import interrupts
from towline.executors.core.current import Job, current, current_scope
from towline.executors.core.options import Options
from towline.executors.core.outcome import Deferred, Failure, Site, task_failure
from towline.executors.core.timers import Timer
from towline.executors.loops.interface import Action, EventLoop
from towline.executors.loops.running import running_loop
from towline.guards.context.snapshot import Snapshot
from towline.guards.errors import TaskCancelled
from towline.guards.locks import new_fork_blocking_lock
from towline.guards.tasklocal import debug

QUEUED, RUNNING, STOPPING, ABANDONED, DONE = range(5)
PHASE_NAMES = "queued", "running", "stopping", "abandoned", "done"

# The phase that each event leads to, from each phase.
# fmt: off
#                   QUEUED  RUNNING    STOPPING   ABANDONED  DONE
_UNCLAIM =          QUEUED, QUEUED,    STOPPING,  ABANDONED, DONE
_STOP_AND_WAIT =    DONE,   STOPPING,  STOPPING,  ABANDONED, DONE
_STOP_AND_ABANDON = DONE,   ABANDONED, STOPPING,  ABANDONED, DONE
_STOP_IF_QUEUED =   DONE,   RUNNING,   STOPPING,  ABANDONED, DONE
_ABANDON =          QUEUED, RUNNING,   ABANDONED, ABANDONED, DONE
_END =              DONE,   DONE,      DONE,      DONE,      DONE
# fmt: on

NO_SNAPSHOT: Snapshot = Context(), ()
NO_WAITERS: list[Action] = []
_lock = new_fork_blocking_lock()


class Counts:
    """A pool's calls: those that are unfinished, and how the others ended."""

    def __init__(self) -> None:
        self.unfinished: dict[Any, None] = {}  # oldest first
        self.ended = {"done": 0, "failed": 0, "cancelled": 0}


class TaskState:
    """A kind of task overrides the methods that come before the transitions."""

    __slots__ = (
        "counts",
        "created",
        "depth",
        "loop",
        "needed",
        "options",
        "outcome",
        "parent",
        "phase",
        "raised",
        "scope",
        "site",
        "snapshot",
        "timer",
        "waiters",
    )
    own_failure: Failure | None = None  # kept by the parts of a group, which reports it
    raised: list[BaseException]  # only once `keep_for_scope` has kept one
    needs_reader = False  # it can end only if someone reads its items

    def __init__(self, snapshot: Snapshot, options: Options, site: Site) -> None:
        self.snapshot = snapshot
        self.options = options
        self.site = site
        self.counts: Counts | None = None
        self.phase = QUEUED
        self.outcome: Any = None
        self.waiters = NO_WAITERS  # many tasks end before anyone waits, which saves a list
        self.timer: Timer | None = None
        self.needed = False  # a task that holds a thread is waiting for this one
        self.scope: Any = None  # the `ScopeState` that it is a member of
        self.parent: Job | None
        self.parent = parent = current.job
        self.loop: EventLoop | None
        if parent is None:
            self.depth, self.loop = 0, running_loop()
        else:
            self.depth, self.loop = parent.depth + 1, parent.loop or running_loop()
        self.created = monotonic()

    def name(self) -> str:
        return self.options.name or "task"

    def interrupt(self) -> None:
        """Tell the running work to stop."""

    def retire(self) -> object:
        """The work is over. Returns the references to drop once the waiters have been woken."""
        return None

    def work_failed(self, failure: Failure) -> None:
        """A stop, before this or just after it, keeps `failure` from being the outcome."""

    def retry_after(self, failure: Failure) -> bool:
        """The work has failed, and `retry_on` is set. True if it is to run again."""
        return False

    def queued_calls(self) -> Iterable[TaskState]:
        """The calls that a waiting worker could run itself."""
        return ()

    def expect_waiter(self, loop: EventLoop | None) -> bool:
        """A task of `loop`, or else this thread, is about to sleep on this task.

        True if it is likely to end sooner than that task could sleep and wake, and so to `poll`.
        """
        return False

    def poll(self) -> None:
        """Wait for the outcome without sleeping, for a fraction of a millisecond at most."""

    def check_blocking(self) -> None:
        """Raise if this thread would keep the task from running by blocking on it."""

    def pool_grew(self) -> None:
        """Its pool can run more calls at once than before."""

    def promote(self, depth: int) -> None:
        """A task that holds a thread waits for this one, which must go before new work."""
        self.depth, self.needed = max(self.depth, depth), True

    def hold_shutdown(self) -> Action | None:
        """Keep the pool's shutdown waiting until the returned function is called, if it would."""
        return None

    # Transitions.

    def claim(self) -> bool:
        """Take a queued task to run it. This has no effects, so it skips `_move`."""
        with _lock:
            if self.phase != QUEUED:
                return False
            self.phase = RUNNING
        return True

    def unclaim(self) -> bool:
        """Take back work that has not begun. If it has been stopped, the caller must `end` it."""
        return self._move(_UNCLAIM, None)[0] == RUNNING

    def stop(self, reason: Failure, only_if_queued: bool = False) -> bool:
        """Make `reason` the outcome, unless there is one already."""
        moves = _STOP_AND_WAIT if self.options.wait else _STOP_AND_ABANDON
        self._move(_STOP_IF_QUEUED if only_if_queued else moves, reason)
        if self.outcome is not reason:
            reason.mark_seen()
        return self.outcome is reason

    def abandon(self) -> None:
        """Wake those who wait for work that was told to stop, and has not."""
        self._move(_ABANDON, None)

    def end(self, outcome: object) -> object:
        """The work has returned or raised.

        Returns the references that the task has let go of. A service thread must not drop them
        itself, since that may run finalizers.
        """
        if type(outcome) is not Failure:
            return self._move(_END, outcome, False)[1]
        if self.options.retry_on and self.retry_after(outcome):
            return outcome
        if self.phase < DONE:
            self.work_failed(outcome)
            self.keep_for_scope(outcome.error)
        references = self._move(_END, outcome)[1]
        if self.outcome is not outcome:  # it came after a cancellation, so nobody wants it
            outcome.mark_seen()
        return references

    def keep_for_scope(self, error: BaseException) -> None:
        """Its scope is to report `error` if its outcome does not. It may still be joining one."""
        in_scope = self.scope or self.snapshot[0].get(current_scope)
        if in_scope and not isinstance(error, TaskCancelled):
            self.raised = getattr(self, "raised", [])
            self.raised.append(error)

    def _move(
        self, moves: tuple[int, ...], outcome: object, failed: bool = True
    ) -> tuple[int, object]:
        """The one completion path. Returns the phase that was left, and the dropped references."""
        try:
            with _lock:
                before = self.phase
                after = moves[before]
                if before <= RUNNING < after:
                    self.outcome = outcome
                counts = self.counts
                if after == DONE and counts is not None and self in counts.unfinished:
                    del counts.unfinished[self]
                    if failed or before > RUNNING:
                        counts.ended["cancelled" if self.outcome.cancelled else "failed"] += 1
                    else:
                        counts.ended["done"] += 1
                self.phase = after  # last, since readers take no lock
            return before, self._run_effects(after) if after > before else None
        except BaseException:
            interrupts.recover(self.repair)
            raise

    def _run_effects(self, phase: int) -> object:
        try:
            if phase == DONE:
                return self.retire()
            self.interrupt()
            return None
        finally:
            if phase >= ABANDONED:
                if self.timer:
                    self.timer.cancel()
                self.parent = None
                if waiters := self.waiters:
                    for wake in waiters.copy():
                        wake()
                    waiters.clear()
                if phase == DONE and (scope := self.scope):
                    scope.leave(self)

    def repair(self) -> None:
        """Run the effects of the present phase again."""
        if (phase := self.phase) > RUNNING:
            self._run_effects(phase)

    # Reasons to stop.

    def cancel(self) -> bool:
        if self.phase <= RUNNING:
            self.stop(Failure(TaskCancelled(f"task {self.name()!r} was cancelled"), True))
        return type(self.outcome) is Failure and self.outcome.cancelled

    def failure(self, error: BaseException) -> Failure:
        return task_failure(error, self.name(), self.site, debug.info_in(self.snapshot[0]))

    def fail(self, error: BaseException) -> object:
        return self.end(self.failure(error))

    def start_clock(self, elapsed: float = 0.0) -> None:
        if self.options.timeout is not None:
            self.timer = Timer(self.options.timeout - elapsed, self.time_out)
            if self.phase >= ABANDONED:
                self.timer.cancel()

    def time_out(self) -> None:
        limit = "item_timeout" if self.options.from_start else "timeout"
        text = f"task {self.name()!r} did not finish within its {limit} of {self.options.timeout} s"
        if not self.stop(self.failure(TimeoutError(text))):
            self.allow_kill()

    def allow_kill(self) -> None:
        """Work that was told to stop, but spared, has now been cancelled or has timed out."""
        if RUNNING < self.phase < DONE and not self.options.kill:
            self.options = self.options.replace(kill=True)
            self.interrupt()

    # For waiters.

    def is_done(self) -> bool:
        return self.phase >= ABANDONED

    def subscribe(self, wake: Action) -> None:
        """Have `wake` called once the task is done: by any thread, and perhaps twice."""
        own = [wake]
        with _lock:
            if self.waiters is NO_WAITERS:
                self.waiters = own
            else:
                self.waiters += own
        if self.phase >= ABANDONED:
            self.unsubscribe(wake)
            wake()

    def unsubscribe(self, wake: Action) -> None:
        try:
            self.waiters.remove(wake)
        except ValueError:
            pass

    def open(self) -> Any:
        """The result or `Failure` of a task that is done."""
        outcome = self.outcome
        return outcome.open() if isinstance(outcome, Deferred) else outcome
