"""`Batches`: a group that is handed callables one by one, and answers each through a `Future`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from towline.executors.core.call import Call
from towline.executors.core.invoke import NO_KEYWORDS
from towline.executors.core.options import Options
from towline.executors.core.outcome import Failure, Site
from towline.executors.core.state import RUNNING
from towline.parallel.group import Group
from towline.pools import Target


class Batches(Group):
    """At most `limit` run at once, all under the state in which the group was made.

    Its pool knows of it only while it has work, so one that is forgotten holds up no shutdown.
    """

    def __init__(self, target: Target, limit: int, name: str, site: Site) -> None:
        super().__init__(target, Options(name=name), site)
        self._limit = limit
        self._backlog: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._unanswered: set[Future[Any]] = set()
        self.claim()

    def add(self, batch: Callable[[], Any], future: Future[Any]) -> None:
        self.update(partial(self._add, batch, future))

    def _add(self, batch: Callable[[], Any], future: Future[Any]) -> None:
        if future.done() or future in self._unanswered:  # Ctrl-C can repeat an update
            return
        if self.phase != RUNNING:
            future.set_exception(self.outcome.take())
            return
        self._unanswered.add(future)
        self._backlog.append((batch, future))
        if self not in self.pool.groups:
            self.join_pool()

    def advance(self) -> None:
        while self._backlog and len(self.calls) < self._limit and self.phase == RUNNING:
            batch, future = self._backlog.popleft()
            self.spawn(future, self.pool, batch, (), NO_KEYWORDS, self.options)
        if not self._unanswered:
            self.pool.remove_group(self)

    def collect(self, tag: Future[Any], call: Call) -> None:
        outcome = call.open()
        self._unanswered.remove(tag)
        if type(outcome) is Failure:
            tag.set_exception(outcome.take())
        else:
            tag.set_result(outcome)

    def retire(self) -> object:
        self._backlog.clear()
        while self._unanswered:
            self._unanswered.pop().set_exception(self.outcome.take())
        return super().retire()
