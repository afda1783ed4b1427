"""`Replacement`: the task behind `Runtime.replace`. It does its work on a background thread."""

from __future__ import annotations

from towline.executors.core import background
from towline.executors.core.admission import DRAINING, OPEN, PoolState, ShutDown
from towline.executors.core.call import Call
from towline.executors.core.current import current
from towline.executors.core.options import Options
from towline.executors.core.outcome import Site, deliverable
from towline.executors.core.state import RUNNING, TaskState
from towline.executors.loops.interface import EventLoop
from towline.guards.context.snapshot import snapshot
from towline.guards.locks import new_lock
from towline.pools import PoolTable

_lock = new_lock()  # orders switches, and the cancellations that race with them


class Replacement(TaskState):
    def __init__(self, table: PoolTable, name: str, new: PoolState, site: Site) -> None:
        super().__init__(snapshot(), Options(name=f"replace {name!r}"), site)
        self._table, self._name, self._new = table, name, new
        self._old = table.by_name.get(name)
        self._has_switched = False

    def begin(self) -> None:
        self.claim()
        self._table.add_starting(self._name, self._new, self.cancel)
        background.submit(self._run)

    def _run(self) -> None:
        try:
            self._new.backend.start()
            self._switch()
        except BaseException as error:
            if self._new.phase == DRAINING and not self._table.draining:  # it has been overtaken
                self.cancel()
            self._shut_down(self._new)
            if self._table.draining:  # which is the real cause, and no news
                text = f"pool {self._name!r} was not replaced, since its runtime was shut down"
                (failure := self.failure(ShutDown(text))).mark_seen()
                self.end(failure)
            else:
                self.fail(deliverable(error))
            return
        if self._old and self._old not in self._table.by_name.copy().values():
            self._shut_down(self._old)
        self.end(None)

    def _switch(self) -> None:
        with _lock:
            if self.phase != RUNNING or self._table.draining or self._new.phase != OPEN:
                raise self._new.closed_error()
            overtaken = self._table.started_before(self._new)
            for pool in overtaken:  # so that none can undo this switch later
                pool.drain()
            self._old, self._has_switched = self._table.switch(self._name, self._new), True
        for cancel in overtaken.values():
            cancel()

    def _shut_down(self, pool: PoolState) -> None:
        """However long its tasks take, since none is to be lost."""
        pool.drain()
        pool.close_when_empty()
        pool.changed.block_until(pool.is_settled)
        pool.close()
        pool.backend.join(None)
        self._table.forget(pool)

    def interrupt(self) -> None:
        """Before the switch, the old pool goes on serving. After it, the old pool still drains."""
        with _lock:
            if not self._has_switched:
                self._new.drain()
                self._new.close_when_empty()

    def expect_waiter(self, loop: EventLoop | None) -> bool:
        if isinstance(current.job, Call) and current.job.pool is self._old:
            raise RuntimeError(
                "a task cannot wait for its own pool to be replaced; do not await it"
            )
        return False
