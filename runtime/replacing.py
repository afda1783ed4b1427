"""`Replacement`: the task behind `Runtime.replace`. It does its work on a background thread."""

from __future__ import annotations

from functools import partial
from threading import Event

from towline.executors.core import background
from towline.executors.core.admission import OPEN, PoolState, ShutDown
from towline.executors.core.call import Call
from towline.executors.core.current import current
from towline.executors.core.options import Options
from towline.executors.core.outcome import Site, deliverable
from towline.executors.core.state import RUNNING, TaskState
from towline.executors.loops.interface import EventLoop
from towline.guards.context.snapshot import snapshot
from towline.guards.locks import new_event, new_lock
from towline.pools import PoolTable


class Replacement(TaskState):
    def __init__(self, table: PoolTable, name: str, new: PoolState, site: Site) -> None:
        super().__init__(snapshot(), Options(name=f"replace {name!r}"), site)
        self._table, self._name, self._new = table, name, new
        self._old = table.by_name.get(name)
        self._lock, self._has_switched = new_lock(), False  # which a cancellation races with
        self._decided = new_event()

    def begin(self) -> None:
        self.claim()
        self._table.add_starting(self._name, self._new)
        # They switch in the order of their calls, whichever pool is the quicker to start.
        earlier = self._table.last_replacement.get(self._name)
        self._table.last_replacement[self._name] = self._decided
        background.submit(partial(self._run, earlier))

    def _run(self, earlier: Event | None) -> None:
        try:
            try:
                self._new.backend.start()
            finally:
                if earlier:
                    earlier.wait()
            self._switch()
        except BaseException as error:
            self._decided.set()
            self._shut_down(self._new)
            self.fail(deliverable(error))
            return
        self._decided.set()
        if self._old and self._old not in self._table.by_name.copy().values():
            self._shut_down(self._old)
        self.end(None)

    def _switch(self) -> None:
        with self._lock:
            if self.phase != RUNNING or self._table.draining or self._new.phase != OPEN:
                raise ShutDown(f"pool {self._name!r} was not replaced: its runtime is shut down")
            self._old, self._has_switched = self._table.switch(self._name, self._new), True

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
        with self._lock:
            if not self._has_switched:
                self._new.drain()
                self._new.close_when_empty()

    def expect_waiter(self, loop: EventLoop | None) -> bool:
        if isinstance(current.job, Call) and current.job.pool is self._old:
            raise RuntimeError(
                "a task cannot wait for its own pool to be replaced; do not await it"
            )
        return False
