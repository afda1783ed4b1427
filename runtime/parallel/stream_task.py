"""`StreamTask`: the running half of a stream. Items are fed in, and their outcomes come out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from towline.executors.core.call import Call
from towline.executors.core.invoke import NO_KEYWORDS
from towline.executors.core.outcome import Failure
from towline.executors.core.state import RUNNING
from towline.executors.core.waiting import Signal
from towline.parallel.chunk_runner import note_item
from towline.parallel.group import Group
from towline.parallel.options import Plan


class StreamTask(Group):
    def __init__(self, plan: Plan, fn: Callable[[Any], Any], ordered: bool) -> None:
        super().__init__(plan.pool, plan.whole, plan.site)
        self._plan = plan
        self._fn: Any = plan.pool.backend.share(fn)
        self._ordered = ordered
        # When the pool is the tighter limit, it gets every item at once and can send them ahead.
        self._limit = plan.concurrency if plan.concurrency < plan.pool.size else float("inf")
        self._backlog: deque[tuple[int, Any]] = deque()
        self._early: dict[int, Any] = {}
        self._emitted = 0
        self._sealed = False
        self._last: BaseException | None = None
        self.fed = 0
        self.out: deque[Any] = deque()  # results, in the order they are due
        self.changed = Signal(self)
        self.subscribe(self.changed.notify)

    def feed(self, item: object) -> None:
        self._backlog.append((self.fed, item))
        self.fed += 1
        self.update()

    def seal(self, error: BaseException | None = None) -> None:
        """The source has ended. Its error, if any, follows the results of what it gave."""
        self.update(partial(self._seal, error))

    def _seal(self, error: BaseException | None) -> None:
        self._sealed, self._last = True, error

    def advance(self) -> None:
        while self._backlog and len(self.calls) < self._limit and self.phase == RUNNING:
            tag = self._backlog.popleft()
            self.spawn(tag, self.pool, self._fn, (tag[1],), NO_KEYWORDS, self._plan.part)
        if self._sealed and not self.calls and not self._backlog:
            self.end(self._last and Failure(self._last))

    def collect(self, tag: tuple[int, Any], call: Call) -> None:
        outcome = call.open()
        if type(outcome) is Failure:
            self.locate(tag, outcome.error)
            if self._plan.catch and not outcome.cancelled:
                outcome = outcome.take()
            else:
                self._backlog.clear()  # all later than the item that failed
                self._limit = 0
        self._early[tag[0] if self._ordered else self._emitted] = outcome
        while self._emitted in self._early and self.phase == RUNNING:
            outcome = self._early.pop(self._emitted)
            self._emitted += 1
            if type(outcome) is Failure:
                self.fail_with(outcome.take())
            else:
                self.out.append(outcome)
                self.changed.notify()

    def locate(self, tag: tuple[int, Any], error: BaseException) -> None:
        note_item(error, *tag)

    def retire(self) -> object:
        early, self._early = self._early, {}
        for outcome in early.values():
            if type(outcome) is Failure:
                self.fail_with(outcome.take())
        references = super().retire(), early, self._backlog, self._fn
        self._backlog, self._fn = deque(), None
        self.changed.task = None  # a cycle would keep the results alive
        return references
