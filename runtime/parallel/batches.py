"""`Batches`: a group that is handed callables one by one, and answers each through a `Future`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from towline.executors.core.call import Call
from towline.executors.core.options import Options
from towline.executors.pool import Pool
from towline.executors.core.task import RUNNING, Failure, Site
from towline.parallel.group import Group


class Batches(Group[None]):
    """At most `limit` run at once, all under the state in which the group was made.

    Its pool knows of it only while it has work, so one that is forgotten holds up no shutdown.
    """

    def __init__(self, pool: Pool, limit: int, name: str, site: Site) -> None:
        super().__init__(pool, Options(name=name), site)
        self._limit = limit
        self._backlog: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._unanswered: set[Future[Any]] = set()
        self._claim()

    def add(self, batch: Callable[[], Any], future: Future[Any]) -> None:
        self._step(partial(self._add, batch, future))

    def _add(self, batch: Callable[[], Any], future: Future[Any]) -> None:
        if self._state != RUNNING:
            future.set_exception(self._outcome.look())
            return
        self._unanswered.add(future)
        self._backlog.append((batch, future))
        if self not in self._pool._groups:
            self._pool._join_group(self)

    def _advance(self) -> None:
        while self._backlog and len(self._calls) < self._limit and self._state == RUNNING:
            batch, future = self._backlog.popleft()
            self._spawn(future, self._pool, batch, (), {}, self._options.copy())
        if not self._unanswered:
            self._pool._leave_group(self)

    def _collect(self, tag: Future[Any], call: Call[Any]) -> None:
        outcome = call._open()
        self._unanswered.remove(tag)
        if type(outcome) is Failure:
            tag.set_exception(outcome.look())
        else:
            tag.set_result(outcome)

    def _ended(self, started: bool) -> None:
        self._backlog.clear()
        while self._unanswered:
            self._unanswered.pop().set_exception(self._outcome.look())
        super()._ended(started)
