"""Finding the pool that `on=` means: each runtime's table of names, and which table is in force."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from itertools import takewhile

from towline.executors.core.admission import PoolState, ShutDown
from towline.executors.loops.interface import Action
from towline.executors.pool import Pool, pool_state
from towline.executors.threads import ThreadPool
from towline.guards.context import back_channel, carriers
from towline.guards.locks import new_lock

_BUILT_IN = ("thread", "process", "cuda", "loop")
OUTCOMES = "done", "failed", "cancelled", "rejected"
_ADDED_UP = *OUTCOMES, "workers", "queued", "running"


class PoolTable:
    """A runtime's pools. It makes the built-in ones when they are first named."""

    def __init__(self, drain_timeout: float | None = 30) -> None:
        self.by_name: dict[str, PoolState] = {}
        self.drain_timeout = drain_timeout
        self.draining = False
        self._on_pool: dict[Callable[[str, PoolState], object], None] = {}
        self._starting: dict[PoolState, Action] = {}  # each is to take its name, unless cancelled
        self._replaced: dict[PoolState, str] = {}  # each has lost this name, and is draining
        self._totals: dict[str, Counter[str]] = {}  # of the pools that a name has had before

    def all(self) -> list[PoolState]:
        with _lock:
            return [
                *dict.fromkeys([*self.by_name.copy().values(), *self._replaced, *self._starting])
            ]

    def for_each(self, action: Callable[[str, PoolState], object]) -> None:
        """Call `action`, at least once, on every name and pool that is here or comes later."""
        self._on_pool[action] = None
        for name, pool in self.by_name.copy().items():
            action(name, pool)

    def stats(self) -> dict[str, dict[str, int]]:
        """A name's counts include those of the pools that it has had before."""
        with _lock:
            named, replaced = self.by_name.copy(), self._replaced.copy()
            earlier = {name: totals.copy() for name, totals in self._totals.items()}
        for pool, name in replaced.items():
            counts = pool.stats()
            earlier.setdefault(name, Counter()).update({k: counts[k] for k in _ADDED_UP})
        return {
            name: {key: n + earlier.get(name, Counter())[key] for key, n in pool.stats().items()}
            for name, pool in named.items()
        }

    # Giving a name to another pool.

    def add_starting(self, name: str, pool: PoolState, cancel: Action) -> None:
        with _lock:
            pool.name, self._starting[pool] = name, cancel

    def started_before(self, new: PoolState) -> dict[PoolState, Action]:
        """The pools that were to take the same name earlier, and how to cancel each."""
        earlier = takewhile(lambda each: each[0] is not new, self._starting.copy().items())
        return {pool: cancel for pool, cancel in earlier if pool.name == new.name}

    def describe_replacements(self) -> list[str]:
        return [
            *(
                f"A new pool {pool.name!r} is starting its workers."
                for pool in self._starting.copy()
            ),
            *(f"An old pool {name!r} is draining." for name in self._replaced.copy().values()),
        ]

    def switch(self, name: str, new: PoolState) -> PoolState | None:
        """Returns the pool that had the name."""
        for action in self._on_pool.copy():
            action(name, new)
        with _lock:
            old, self.by_name[name] = self.by_name.get(name), new
            self._starting.pop(new, None)
            if old and old not in self.by_name.copy().values():
                self._replaced[old] = name
        return old

    def forget(self, pool: PoolState) -> None:
        """A pool that was replaced, or could not start, has closed."""
        counts = pool.stats()
        with _lock:
            self._starting.pop(pool, None)
            if (name := self._replaced.pop(pool, None)) is not None:
                self._totals.setdefault(name, Counter()).update({k: counts[k] for k in OUTCOMES})

    # Finding a pool.

    def find(self, on: str | Pool) -> PoolState:
        if isinstance(on, str):
            return self.by_name.get(on) or self._make(on)
        if not isinstance(on, Pool):
            raise TypeError(f"`on` must be a pool's name or one of towline's pools, not {on!r}")
        return pool_state(on)

    def add(self, name: str, pool: Pool) -> PoolState:
        pool_state(pool).name = name
        state = self.by_name.setdefault(name, pool_state(pool))
        for action in self._on_pool.copy():
            action(name, state)
        if self.draining:
            state.drain()
        return state

    def _make(self, name: str) -> PoolState:
        if name == "thread":
            return self.add(name, ThreadPool())
        if name == "process":
            if back_channel.current():  # a worker starts no processes of its own
                return self.find("thread")
            from towline.executors.process.pool import ProcessPool

            return self.add(name, ProcessPool())
        if name == "cuda":
            return self._make_cuda()
        if name == "loop":
            from towline.executors.loop_pool import LoopPool

            return self.add(name, LoopPool())
        known = ", ".join(map(repr, dict.fromkeys([*_BUILT_IN, *self.by_name])))
        raise ValueError(f"unknown pool {name!r}: `on` must be a pool, or one of {known}")

    def _make_cuda(self) -> PoolState:
        from towline.executors.cuda.pool import DevicePool
        from towline.guards.cuda import devices

        pool = DevicePool()

        def forget() -> None:
            if self.by_name.get("cuda") is pool_state(pool):
                del self.by_name["cuda"]
            pool.shutdown(wait=False)

        devices.driver().when_gone.append(forget)  # the next simulation has other devices
        return self.add("cuda", pool)


open_tables: list[PoolTable] = []  # of the runtimes that have been entered, oldest first
newest = _default = PoolTable()
# While several are open, a launch inside one's block goes to that one. `quick` is then empty.
enclosing: ContextVar[tuple[PoolTable, ...]] = ContextVar("towline.runtime", default=())
carriers.never_exported.add(enclosing)
quick = newest.by_name
# True from the start if an exit handler is the first user: one registered then is never called.
exiting = (
    threading.current_thread() is threading.main_thread() and not threading.main_thread().is_alive()
)
_lock = new_lock()


def set_open(table: PoolTable, is_open: bool) -> None:
    global newest, quick
    with _lock:
        if is_open:
            open_tables.append(table)
        elif table in open_tables:
            open_tables.remove(table)
        newest = open_tables[-1] if open_tables else _default
        quick = newest.by_name if len(open_tables) < 2 else {}


def start_afresh() -> None:
    """After the drain at exit, for the exit handlers that are still to come."""
    global _default, newest, quick, exiting
    open_tables.clear()
    newest = _default = PoolTable()
    quick, exiting = {}, True


def table_here() -> PoolTable:
    return next((table for table in reversed(enclosing.get()) if table in open_tables), newest)


class Target:
    """What `on=` means to work that starts later, by when a name may mean another pool."""

    def __init__(self, on: str | Pool | PoolState) -> None:
        self.pool = on if isinstance(on, PoolState) else pool_for(on)
        self._name = on if isinstance(on, str) else ""
        self._table = table_here() if isinstance(on, str) else None

    def follow_name(self) -> bool:
        """Move on to the pool that has taken this one's name. False if none has."""
        before = self.pool
        if self._table:
            self.pool = self._table.by_name.get(self._name, before)
        return self.pool is not before


def pool_for(on: str | Pool) -> PoolState:
    if exiting and sys.is_finalizing():  # a new thread would never run
        raise ShutDown("the interpreter is shutting down; launch from an `atexit` handler instead")
    return table_here().find(on)
