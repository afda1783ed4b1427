"""`ScopeState`: the work that belongs to one scope, and the errors of it that nobody has seen.

A task joins the innermost open scope of its context before it is submitted, and leaves when its
work is over. A scope is a member of the one around it for as long as it has members itself, so a
task joins only one. One lock guards all scopes, and no task is called under it.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from threading import get_ident
from time import monotonic
from typing import Any

from towline.executors.core import background
from towline.executors.core.call import Part
from towline.executors.core.current import Job, current, current_scope
from towline.executors.core.finalizers import do_nothing
from towline.executors.core.outcome import Failure, describe_site, log_unseen_error
from towline.executors.core.state import DONE, QUEUED, RUNNING, TaskState
from towline.executors.core.task import block_on
from towline.executors.core.timers import Timer
from towline.executors.core.waiting import Signal, suspend, tell_observer
from towline.executors.loops.interface import Action
from towline.guards.errors import TaskCancelled, log
from towline.guards.locks import new_lock
from towline.guards.tasklocal.running import running_task

_PATIENCE = 1.0  # seconds for which stopped work may hold up a scope's end without a warning
_HELD_UP = (
    "the end of a scope is waiting for task %r, launched at %s, which goes on running after its "
    "cancellation; have long work call towline.checkpoint(), and give blocking calls a timeout"
)
_lock = new_lock()
os.register_at_fork(after_in_child=partial(current_scope.set, None))


def _whereabouts() -> tuple[object, ...]:
    """What tells a scope's body from other code that has inherited its context."""
    return get_ident(), running_task(), current.job


class ScopeState:
    def __init__(self, deadline: float, outer: ScopeState | None, job: Job | None) -> None:
        """`job` is the task whose code has opened it."""
        self.deadline, self.job = deadline, job
        self.outer = next(open_scopes(outer), None)
        self.is_open = True
        self.is_stopping = False
        self.stopping = Signal()  # for the body's own blocking waits
        self._body: tuple[object, ...] | None = _whereabouts()
        self._members: dict[Any, None] = {}  # tasks, inner scopes, and done callbacks
        self._member_of: ScopeState | None = None
        self._emptied = Signal()
        self._unfollow: dict[TaskState, Action] = {}
        self._unread: set[TaskState] = set()  # streams that the body has opened
        self._failures: list[Failure] = []
        self._prune_at = 64
        self._watchdog: Timer | None = None

    # Joining and leaving.

    def start(self, task: TaskState, submit: Callable[[Any], object]) -> None:
        """Call `submit(task)`, with `task` as a member of the innermost scope that is open."""
        scope = None
        try:
            if (scope := self._add(task)) is None:
                submit(task)
                return
            if task.needs_reader:  # its state may have been taken before the scope began
                task.snapshot[0].run(current_scope.set, scope)
                if scope._body == _whereabouts():
                    scope._unread.add(task)
            if not (scope.is_stopping and task.cancel()):
                submit(task)
        except BaseException:
            was_admitted = task.counts is not None and task in task.counts.unfinished
            if scope and task.phase == QUEUED and not was_admitted:
                scope.leave(task)
                scope = None
            raise
        finally:
            if scope:
                scope._own(task)

    def _own(self, task: TaskState) -> None:
        """Only now may the scope cancel it. Whatever has happened meanwhile is made up for."""
        parent = task.parent
        if parent is not None and parent is not self.job and not isinstance(task, Part):
            self._unfollow[task] = parent.when_stopped(task.cancel)
        task.scope = self
        if task.phase == DONE:
            self.leave(task)
        elif self.is_stopping:
            task.cancel()

    def _add(self, member: object) -> ScopeState | None:
        with _lock:
            if self.is_open and self._members:  # the usual case
                self._members[member] = None
                return self
            chain = []  # of scopes that get a member
            for scope in open_scopes(self):
                chain.append(scope)
                if scope._members:
                    break
            outer = None
            for scope in reversed(chain):
                if not scope._members:
                    scope._member_of = outer
                if outer:
                    outer._members[scope] = None
                    scope.is_stopping |= outer.is_stopping  # a stop reaches only members
                outer = scope
            if outer:
                outer._members[member] = None
            return outer

    def hold(self) -> Action:
        """Keep the scope from ending until the returned function is called."""
        scope = self._add(token := object())
        return partial(scope._remove, token) if scope else do_nothing

    def leave(self, task: TaskState) -> None:
        """This may be repeated."""
        outcome = task.outcome
        if self._unfollow and (unfollow := self._unfollow.pop(task, None)):
            unfollow()
        if self._unread:
            self._unread.discard(task)
        if type(outcome) is Failure and task in self._members:
            self._keep_errors_of(task, outcome)
        self._remove(task)
        task.scope = None

    def _remove(self, member: object) -> None:
        emptied = []
        with _lock:
            scope: ScopeState | None = self
            while scope and scope._members.pop(member, ...) is None and not scope._members:
                emptied.append(scope._emptied)
                member, scope = scope, scope._member_of
        for signal in emptied:
            if signal.watchers:
                signal.notify()

    def contains(self, task: TaskState) -> bool:
        scope = task.scope
        while scope and scope is not self:
            scope = scope.outer
        return scope is self

    def _tasks(self) -> list[TaskState]:
        """Those of inner scopes too."""
        tasks, scopes = [], [self]
        while scopes:
            for member in scopes.pop()._members.copy():
                if isinstance(member, ScopeState):
                    scopes.append(member)
                elif isinstance(member, TaskState):
                    tasks.append(member)
        return tasks

    # Errors.

    def _keep_errors_of(self, task: TaskState, outcome: Failure) -> None:
        if not outcome.is_seen():
            self._keep(outcome)
        for error in getattr(task, "raised", ()):
            if error is outcome.error:
                continue
            if self.is_stopping:
                self._keep(Failure(error))
            else:  # someone has given up on this one task, and on its errors
                self._log_soon(error)
        task.raised = []

    def _keep(self, failure: Failure) -> None:
        with _lock:
            failures = self._failures  # what is pruned is freed after the lock
            failures.append(failure)
            if len(failures) > self._prune_at:
                self._failures = [each for each in failures if not each.is_seen()]
                self._prune_at = 64 + 2 * len(self._failures)

    def _log_soon(self, error: BaseException) -> None:
        release = self.hold()

        def write() -> None:
            try:
                log_unseen_error(error, error.__traceback__)
            finally:
                release()

        background.call_unless_service(write)

    def take_errors(self) -> list[BaseException]:
        """Those that nobody has seen, once the scope has ended."""
        failures, self._failures = self._failures, []
        errors = {id(each.error): each.take() for each in failures if not each.is_seen()}
        is_expected = TaskCancelled if self.is_stopping else ()
        return [error for error in errors.values() if not isinstance(error, is_expected)]

    # Stopping.

    def stop(self, interrupt: Action = do_nothing) -> None:
        """Cancel the work, and any that is launched from now on.

        `interrupt` is called when no more can start, and before the body could see any end.
        """
        scopes, tasks = [self], []
        for scope in scopes:
            with _lock:
                scope.is_stopping = True
                members = scope._members.copy()
            scopes += [each for each in members if isinstance(each, ScopeState)]
            tasks += [each for each in members if getattr(each, "scope", None) is scope]
        interrupt()
        # A group cancels its own parts. Queued tasks go first, so that none starts in between, but
        # a subtask goes after its parent, which then knows why it has been cancelled.
        tasks = [task for task in tasks if not isinstance(task, Part)]
        for task in sorted(tasks, key=lambda t: t.phase != QUEUED or t.parent is not self.job):
            task.cancel()
        for scope in scopes:
            scope.stopping.notify()

    def interrupting(self, task: TaskState) -> list[ScopeState]:
        """The scopes whose stop must end this thread's wait, since it would not cancel `task`."""
        scopes = [each for each in open_scopes(self) if not each.contains(task)]
        here = scopes and task.phase != DONE and _whereabouts()
        return [each for each in scopes if each._body == here]

    def has_stopped_this_body(self) -> bool:
        stopped = [each for each in open_scopes(self) if each.is_stopping]
        return bool(stopped) and _whereabouts() in [each._body for each in stopped]

    # Ending.

    def is_ending(self) -> bool:
        return self._body is None

    def end_body(self) -> None:
        self._body = None
        for task in self._unread.copy():
            task.cancel()

    def close_if_empty(self) -> bool:
        with _lock:
            if self._members:
                return False
            self.is_open = False
        return True

    def close(self) -> None:
        """Work that is left, as after a second Ctrl-C, still holds up the scopes around it."""
        self.is_open, self.job = False, None
        if self._watchdog:
            self._watchdog.cancel()

    def block_until_ended(self) -> None:
        while not self.close_if_empty():
            self._watch()
            tasks = self._tasks()
            for task in tasks:
                self._check_blocking(task)
            for task in tasks if current.worker else ():  # its pool must know what it waits for
                if not (task.is_done() or isinstance(task, Part)):
                    block_on(task, None, observed=False)
            self._emptied.block_until(self._is_empty, monotonic() + _PATIENCE)  # then check again

    def _check_blocking(self, task: TaskState) -> None:
        if task.phase != DONE:
            try:
                task.check_blocking()
            except RuntimeError:  # it cannot end while this thread waits
                scope = task.scope
                task.cancel()
                if scope:
                    scope.leave(task)
                raise
            self._expect_waiter(task)

    def _expect_waiter(self, task: TaskState) -> None:
        task.expect_waiter(None)
        if task.parent is None and not isinstance(task, Part):
            tell_observer(task)

    async def wait_until_ended(self, shield: bool) -> None:
        while not self.close_if_empty():
            self._watch()
            for task in self._tasks():
                if not (task.is_done() or isinstance(task, Part)):
                    self._expect_waiter(task)
                    if current.worker:
                        await suspend(task, task, shield)
            await self._emptied.until(self._is_empty, shield=shield)

    def _is_empty(self) -> bool:
        return not self._members

    def _watch(self) -> None:
        if not self._watchdog:
            stopped = {task for task in self._tasks() if task.phase > RUNNING}
            self._watchdog = Timer(_PATIENCE, partial(self._look, stopped, set()))

    def _look(self, stopped: set[TaskState], named: set[tuple[str, int]]) -> None:
        tasks = self._tasks()
        for task in stopped.intersection(tasks):
            if task.phase == DONE and task.scope:  # this is a forked child, and that the parent's
                task.scope.leave(task)
            elif (key := (task.name(), id(task.site))) not in named:  # a loop's parts share one
                named.add(key)
                log().warning(_HELD_UP, task.name(), describe_site(task.site))
        if self.is_open:
            stopped = {task for task in tasks if task.phase > RUNNING}
            self._watchdog = Timer(_PATIENCE, partial(self._look, stopped, named))


class LazyScope(ScopeState):
    """For a call in a worker. Most launch nothing, so the rest of it is made on first use."""

    is_open, is_used, is_stopping, outer = True, False, False, None

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline

    def __getattr__(self, name: str) -> Any:
        with _lock:
            if not self.is_used:
                self.is_used = True
                rest = vars(ScopeState(self.deadline, None, None))
                vars(self).update(rest, is_open=self.is_open, _body=None)
        return object.__getattribute__(self, name)


def open_scopes(innermost: ScopeState | None) -> Iterator[ScopeState]:
    while innermost:
        if innermost.is_open:
            yield innermost
        innermost = innermost.outer


def hand_over(errors: Iterable[BaseException], innermost: ScopeState | None) -> None:
    """Leave errors that nobody has seen to the nearest open scope, or else to the log."""
    scope = innermost and innermost._add(token := object())
    for error in errors:
        if scope:
            scope._keep(Failure(error))
        else:
            log_unseen_error(error, error.__traceback__)
    if scope:
        scope._remove(token)


def nearest_deadline(scope: ScopeState | None, job: Job | None) -> float:
    """Of the scopes and tasks around some code, on the clock of `time.monotonic`."""
    nearest = math.inf
    while scope:
        if scope.is_open and scope.deadline < nearest:
            nearest = scope.deadline
        scope = scope.outer
    while job:
        nearest, job = min(nearest, job.deadline()), job.parent
    return nearest
