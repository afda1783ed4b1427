"""What the current thread is doing for towline, and how running work learns of a cancellation."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

from towline.executors.loops.interface import Action, EventLoop
from towline.executors.loops.running import running_loop
from towline.guards.context import carriers
from towline.guards.errors import TaskCancelled
from towline.guards.tasklocal.running import asyncio_loop

# Values of a job's flag. A loop's chunk tests it between items, so it is a bare `flag[0]`.
SPLIT = 1  # return early, and leave the items not yet begun to other chunks
STOP = 2

# A thread's role decides which of the users' code it may run.
APPLICATION = 0  # the user's own thread: any
WORKER = 1  # tasks, and the bookkeeping of loops; but no done callbacks
SERVICE = 2  # none, since other tasks depend on this thread


class Flag(Protocol):
    def __getitem__(self, index: int, /) -> int: ...


class Job(Protocol):
    """A running task, as its own code sees it."""

    depth: int  # of nesting: its subtasks are one deeper
    loop: EventLoop | None  # the one that launched it, if that is in this process
    parent: Job | None  # the task that launched it, likewise

    @property
    def flag(self) -> Flag: ...

    def is_done(self) -> bool: ...

    def deadline(self) -> float:
        """When its own time runs out, on the clock of `time.monotonic`. It may be infinite."""

    def when_stopped(self, action: Action) -> Action:
        """Have `action` called if the job is told to stop. Returns how to take that back."""

    @property
    def report(self) -> Callable[[object, BaseException | None], None] | None:
        """Sends one item's result or error early, so that it survives a crash of the worker."""


class Worker(Protocol):
    """The worker that runs the job, which may give up its slot while the job waits."""

    def begin_wait(self, task: Any) -> None:
        """The job is about to wait: for this `TaskState`, or for something else if `None`."""

    def end_wait(self, wait_for_slot: bool) -> None:
        """With `wait_for_slot` false, go on at once even if no slot is free."""

    def run_inline(self, task: Any) -> None:
        """Run the calls that `task` waits for on this thread, if that is possible."""


class _Current(threading.local):
    job: Job | None = None
    worker: Worker | None = None
    role = APPLICATION
    in_callback = False  # a done callback is running, so a shutdown must not wait for those
    own_loop: Any = None  # the asyncio loop that runs this thread's `async def` tasks


current = _Current()
os.register_at_fork(after_in_child=lambda: vars(current).clear())
# The innermost `ScopeState`, which may have ended since this context was copied.
current_scope: ContextVar[Any] = ContextVar("towline.scope", default=None)
carriers.never_exported.add(current_scope)


def callers_loop(inherited: EventLoop | None) -> EventLoop | None:
    """What `on="loop"` means here. A worker's own loop counts only if no loop launched its task."""
    if inherited and current.own_loop and current.own_loop is asyncio_loop():
        return inherited
    return running_loop() or inherited


def start_in_scope(task: Any, submit: Callable[[Any], object]) -> None:
    """Call `submit(task)`. The task joins the scope of the running code, if there is one."""
    if scope := current_scope.get():
        scope.start(task, submit)
    else:
        submit(task)


def cancelled() -> bool:
    """Whether the task that this code runs in has been cancelled or has timed out.

    A thread cannot be killed, so long work should ask now and then. In the body of a `scope`, it
    also tells whether that has been stopped. Outside both it is `False`.

    Example:
        >>> def search(numbers):
        ...     for number in numbers:
        ...         if towline.cancelled() or number % 7 == 0:
        ...             return number
        >>> towline.launch(search, range(1, 100)).result()
        7
    """
    job = current.job
    if job is not None and job.flag[0] == STOP:
        return True
    return (scope := current_scope.get()) is not None and bool(scope.has_stopped_this_body())


def checkpoint() -> None:
    """End the task that this code runs in, if it has been cancelled or has timed out.

    Raises:
        TaskCancelled: If `cancelled()` is true.

    Example:
        >>> def total(numbers):
        ...     return sum(towline.checkpoint() or number for number in numbers)
        >>> towline.launch(total, range(5)).result()
        10
    """
    if cancelled():
        raise TaskCancelled("this task was cancelled, or its time ran out")
