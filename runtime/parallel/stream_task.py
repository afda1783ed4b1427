"""`Flow`: the running half of a stream. Items are fed in, and their outcomes come out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from towline.executors.core.call import Call
from towline.executors.core.task import RUNNING, Failure
from towline.executors.core.waiting import Signal
from towline.parallel.chunk_runner import locate
from towline.parallel.group import Group
from towline.parallel.options import Plan


class Flow(Group[None]):
    def __init__(self, plan: Plan, fn: Callable[[Any], Any], ordered: bool) -> None:
        super().__init__(plan.pool, plan.whole, plan.site)
        self._plan = plan
        self._fn = plan.pool._share(fn)
        self._ordered = ordered
        # When the pool is the tighter limit, it gets every item at once and can send them ahead.
        self._limit = plan.concurrency if plan.concurrency < plan.pool._size else float("inf")
        self._backlog: deque[tuple[int, Any]] = deque()
        self._early: dict[int, Any] = {}
        self._emitted = 0
        self._sealed = False
        self._last: BaseException | None = None
        self.fed = 0
        self.out: deque[Any] = deque()  # results and `Failure`s, in the order they are due
        self.changed = Signal()
        self._subscribe(self.changed.notify)

    def feed(self, item: object) -> None:
        self._backlog.append((self.fed, item))
        self.fed += 1
        self._step(_nothing)

    def seal(self, error: BaseException | None = None) -> None:
        """The source has ended. Its error, if any, follows the results of what it gave."""
        self._step(partial(self._seal, error))

    def _seal(self, error: BaseException | None) -> None:
        self._sealed, self._last = True, error

    def _advance(self) -> None:
        while self._backlog and len(self._calls) < self._limit and self._state == RUNNING:
            tag = self._backlog.popleft()
            self._spawn(tag, self._pool, self._fn, (tag[1],), {}, self._plan.part)
        if self._sealed and not self._calls and not self._backlog:
            self._end(self._last and Failure(self._last))

    def _collect(self, tag: tuple[int, Any], call: Call[Any]) -> None:
        outcome = call._open()
        if type(outcome) is Failure:
            self._explain(tag, outcome.error)
            if self._plan.catch and not outcome.cancelled:
                outcome = outcome.look()
            else:
                self._backlog.clear()  # all later than the item that failed
                self._limit = 0
        self._early[tag[0] if self._ordered else self._emitted] = outcome
        while self._emitted in self._early and self._state == RUNNING:
            outcome = self._early.pop(self._emitted)
            self._emitted += 1
            if type(outcome) is Failure:
                self._fail(outcome.look())
            else:
                self.out.append(outcome)
                self.changed.notify()

    def _explain(self, tag: tuple[int, Any], error: BaseException) -> None:
        locate(error, *tag)

    def _ended(self, started: bool) -> None:
        for outcome in self._early.values():
            if type(outcome) is Failure:
                self._fail(outcome.look())
        self._early.clear()
        self._backlog.clear()
        del self._fn
        super()._ended(started)


def _nothing() -> None:
    pass
