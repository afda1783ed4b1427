"""What the current thread is doing for towline, and how running work learns of a cancellation."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Protocol

from towline.guards.errors import TaskCancelled

# Values of a job's flag. A loop's chunk tests it between items, so it is a bare `flag[0]`.
GIVE_WAY = 1  # hand back the items not yet begun
STOP = 2


class Flag(Protocol):
    def __getitem__(self, index: int, /) -> int: ...


class Job(Protocol):
    """A task as its own code sees it."""

    @property
    def _flag(self) -> Flag: ...

    def _when_stopped(self, action: Callable[[], object]) -> Callable[[], object]:
        """Have `action` called if the job is told to stop. Returns how to take that back."""

    def _report(self, value: object) -> None:
        """Hand in part of the result early, so that it survives a crash of the worker."""


class Lender(Protocol):
    """A worker, which gives up its place in the pool while its task waits for another."""

    def lend(self) -> None: ...

    def resume(self, patient: bool) -> None: ...

    def run_inline(self, task: Any) -> None: ...


class _Here(threading.local):
    job: Job | None = None
    worker: Lender | None = None
    serving = False  # one of towline's own threads, which must never run users' code
    blocked = 0  # the depth of blocking waits
    loop: Any = None  # the event loop that runs this thread's `async def` tasks
    mailbox: Any = None


here = _Here()


def cancelled() -> bool:
    """Whether the task that this code runs in has been cancelled or has timed out."""
    job = here.job
    return job is not None and job._flag[0] == STOP


def checkpoint() -> None:
    """Raise `TaskCancelled` if the task that this code runs in has been cancelled."""
    if cancelled():
        raise TaskCancelled("this task was cancelled, or its time ran out")
