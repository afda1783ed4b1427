"""`Group`: a task made of many calls, which stop together.

Its bookkeeping is done in steps, one at a time and in order, by whichever thread brings the first.
A thread that finds another at work leaves its step behind and goes on, so nobody waits for a lock,
and a step may cause further steps. Steps may run users' code.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self, TypeVar

from towline import runtimes
from towline.executors.core.call import Call
from towline.executors.core.invoke import deliverable
from towline.executors.core.options import Options
from towline.executors.pool import Pool
from towline.executors.core.task import QUEUED, RUNNING, Failure, Site, Task, in_user_thread
from towline.guards.context.snapshot import fresh_copy, snapshot
from towline.guards.errors import TaskCancelled, describe, note
from towline.parallel.progress import Progress

T = TypeVar("T")
_MOST_NOTES = 10


class Group(Task[T]):
    _progress: Progress
    _spares = True  # its first error kills no worker

    def __init__(self, pool: Pool, options: Options, site: Site) -> None:
        super().__init__(options, site)
        self._pool = pool
        self._snapshot = snapshot()
        self._calls: dict[Call[Any], Any] = {}  # those under way, each with the subclass's tag
        self._steps: deque[Callable[[], object]] = deque()
        self._stepping = threading.Lock()
        self._further = 0

    # What a kind of group provides. All are called within a step.

    def _advance(self) -> None:
        """Start what can start, or call `_end` if all is done."""
        raise NotImplementedError

    def _collect(self, tag: Any, call: Call[Any]) -> None:
        """Take in a call that is done."""
        raise NotImplementedError

    def _explain(self, tag: Any, error: BaseException) -> None:
        """Add a note that says which part failed."""

    # The machinery.

    def _launch_now(self) -> Self:
        """Begin a group that shows progress, and whose launcher may be an exit handler."""
        try:
            self._begin()
        except BaseException:
            self._progress.close()
            raise
        if runtimes.exiting:
            runtimes.finish_late(self)
        return self

    def _begin(self) -> None:
        self._pool._join_group(self)
        self._claim()
        self._start_clock()
        if self._waiters:  # a stream, whose consumer waits for it from the start
            self._tell_patron()
        self._step(lambda: None)

    def _step(self, action: Callable[[], object]) -> None:
        self._steps.append(action)
        while self._steps and self._stepping.acquire(blocking=False):
            try:
                while self._steps:
                    self._guarded(self._steps.popleft())
                if self._state == RUNNING:
                    self._guarded(self._advance)
                if self._state > RUNNING and not self._calls:
                    self._end(None)
            finally:
                self._stepping.release()

    def _guarded(self, action: Callable[[], object]) -> None:
        try:
            action()
        except BaseException as error:
            self._fail(deliverable(error))
            if isinstance(error, KeyboardInterrupt) and not self._calls:
                self._end(None)
            if isinstance(error, KeyboardInterrupt) and _on_main_thread():
                raise

    def _spawn(
        self,
        tag: Any,
        pool: Pool,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Options,
        reports: bool = False,
        ticket: object = None,
    ) -> Call[Any]:
        call: Call[Any] = Call(
            pool, fn, args, kwargs, fresh_copy(self._snapshot), options, self._site
        )
        call._flag, call._home = [0], self._home
        if reports:
            call._reports = []
        call._ticket = ticket
        self._adopt(tag, call)
        return call

    def _adopt(self, tag: Any, call: Call[Any]) -> None:
        call._pool._submit(call, admitted=True)
        self._calls[call] = tag
        call._subscribe(partial(in_user_thread, partial(self._step, partial(self._reap, call))))

    def _reap(self, call: Call[Any]) -> None:
        tag = self._calls.pop(call)
        if self._state == RUNNING:
            self._collect(tag, call)
        elif type(outcome := call._late or call._open()) is Failure:
            self._explain(tag, outcome.error)
            self._fail(outcome.look())

    def _fail(self, error: BaseException) -> None:
        """The first error stops the group. Further ones become its notes."""
        if self._state == RUNNING:
            for call in self._calls if self._spares else ():
                call._options.kill = False
            if self._stop(self._failure(error)):
                return
        first = self._outcome
        if isinstance(error, TaskCancelled) or type(first) is not Failure or error is first.error:
            return
        self._further += 1
        if self._further <= _MOST_NOTES:
            where = [n for n in getattr(error, "__notes__", ()) if str(n).startswith("On ")]
            note(first.error, " ".join([f"Also failed: {describe(error)}.", *where]))

    def _interrupt(self) -> None:
        self._cancel_calls()  # at once, so that nothing queued starts after `cancel` returns
        in_user_thread(partial(self._step, self._cancel_calls))

    def cancel(self) -> bool:
        if self._state > RUNNING:
            self._insist()
        return super().cancel()

    def _nudge(self) -> None:
        self._step(lambda: None)

    def _insist(self) -> None:
        for call in self._calls.copy():
            call._insist()

    def _cancel_calls(self) -> None:
        for call in reversed(self._calls.copy()):
            call.cancel()

    def _ended(self, started: bool) -> None:
        self._pool._leave_group(self)

    def _unstarted(self) -> Iterator[Task[Any]]:
        while self._state == RUNNING:
            queued = [c for c in self._calls.copy() if c._state == QUEUED and c._unstarted()]
            if not queued:
                return
            yield queued[0]

    def _about_to_wait(self, loop: Any) -> None:
        self._pool._expect_waiter(None)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
