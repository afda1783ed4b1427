"""`Call`: a task that is one call of a function on a pool."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from towline.executors.core.current import GIVE_WAY, STOP, here
from towline.executors.core.invoke import deliverable, invoke, recorded
from towline.executors.core.invoke import name_of as name_of
from towline.executors.core.options import Options
from towline.executors.core.task import QUEUED, RUNNING, Failure, Site, Task
from towline.guards.context.snapshot import Snapshot
from towline.guards.errors import TaskCancelled
from towline.guards.profiler import records

if TYPE_CHECKING:
    from towline.executors.pool import Pool

T = TypeVar("T")
_UNFLAGGED = (0,)  # saves a list for each call; only a loop's chunk needs a flag of its own
_NO_STATE: Any = (None, ())


@functools.cache
def _helpers() -> type:
    from towline.executors.core.background import (
        Helpers,  # not earlier, since that module imports this
    )

    return Helpers


class Call(Task[T]):
    __slots__ = (
        "_args",
        "_flag",
        "_fn",
        "_kwargs",
        "_late",
        "_launch",
        "_on_stop",
        "_pool",
        "_reports",
        "_started",
        "_ticket",
    )

    def __init__(
        self,
        pool: Pool,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        state: Snapshot,
        options: Options,
        site: Site,
    ) -> None:
        Task.__init__(self, options, site)
        self._pool = pool
        self._fn = fn
        self._args = args
        self._kwargs = kwargs
        self._snapshot = state
        self._flag: Any = _UNFLAGGED
        self._started = 0.0
        self._late: Failure | None = None
        self._on_stop: list[Callable[[], object]] | None = None
        self._reports: list[Any] | None = None  # a list, if the launcher wants early results
        self._ticket: Any = None  # the pool's own record of this call
        if records.ceiling:
            self._launch = records.current_place()

    def _launched(self) -> tuple[int, int, str, float] | None:
        """Where and when, if a record callback existed at the time."""
        return getattr(self, "_launch", None)

    def _name(self) -> str:
        return self._options.name or name_of(self._fn)

    def _run(self) -> object:
        """Make the call on this thread, once it is claimed. Returns the outcome."""
        outer, here.job = here.job, self
        try:
            if self._options.from_start:
                self._start_clock()
            context, captured = self._snapshot
            if records.ceiling and not self._is_chore():
                parts = self._name(), self._launched(), self._fn, self._args, self._kwargs
                return invoke(context, captured, recorded, parts, {})
            return invoke(context, captured, self._fn, self._args, self._kwargs)
        except BaseException as error:
            return self._failure(deliverable(error))
        finally:
            here.job = outer
            del self  # a traceback keeps this frame, and the cycle would delay the error's log

    def _is_chore(self) -> bool:
        """Whether this is towline's own work, which is no record."""
        return isinstance(self._pool, _helpers())

    def _fail(self, error: BaseException) -> None:
        """End a call that could not be made."""
        self._end(self._failure(error))

    def _unsendable(self, error: BaseException) -> None:
        """End a queued call that could not be packed. Ctrl-C goes on to the launcher."""
        if self._claim():
            self._fail(error)
        if not isinstance(error, Exception):
            raise error

    def _withdraw(self) -> bool:
        """Cancel the call only if it has not begun."""
        self._pool._recall(self)
        return self._cancel_if_queued() or self.cancelled()

    def _cancel_if_queued(self) -> bool:
        error = TaskCancelled(f"task {self._name()!r} was cancelled before it started")
        return self._stop(Failure(error, cancelled=True), only_queued=True)

    def _interrupt(self) -> None:
        if self._flag is _UNFLAGGED:
            self._flag = (STOP,)
        else:
            self._flag[0] = STOP
        self._pool._interrupt(self)
        for action in tuple(self._on_stop or ()):
            action()

    def _give_way(self) -> None:
        """Ask a loop's chunk to end after its current item."""
        if not self._flag[0]:
            self._flag[0] = GIVE_WAY
            if self._state > RUNNING:  # a `_stop` ran in between
                self._flag[0] = STOP
            self._pool._signal(self)

    def _when_stopped(self, action: Callable[[], object]) -> Callable[[], object]:
        if self._on_stop is None:
            self._on_stop = []
        actions = self._on_stop
        actions.append(action)
        if self._flag[0] == STOP:
            action()
        return lambda: actions.remove(action)

    def _report(self, value: object) -> None:
        assert self._reports is not None
        self._reports.append(value)

    def _too_late(self, failure: Failure) -> None:
        self._late = failure

    def _ended(self, started: bool) -> None:
        self._pool._retire(self, started)
        self._args, self._ticket = (), None
        self._snapshot = _NO_STATE
        if self._kwargs:
            self._kwargs = {}

    def _unstarted(self) -> Iterable[Task[Any]]:
        return (self,) if self._state == QUEUED and self._options.timeout is None else ()

    def _about_to_wait(self, loop: Any) -> None:
        self._pool._expect_waiter(loop)
