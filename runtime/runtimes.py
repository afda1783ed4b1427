"""`Runtime`: named pools with one life cycle. And `run`, which gives a program one."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from types import TracebackType
from typing import Self, TypeVar, TypeVarTuple

from towline import pools as tables
from towline.executors.core.admission import CLOSED, OPEN, ShutDown
from towline.executors.core.options import check_callable, seconds
from towline.executors.core.outcome import site_of_caller
from towline.executors.core.task import Task
from towline.executors.core.waiting import off_loop
from towline.executors.pool import Pool, pool_state
from towline.inspection import TaskInfo, unfinished_tasks
from towline.pools import PoolTable
from towline.shutdown import drain

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Runtime:
    """The pools that `on=` names. Inside its `with` or `async with` block, launches use them.

    Entering starts the pools' workers. Leaving waits for their tasks, and then stops the workers.

    Args:
        pools: Pools by name. "thread", "process" and "cuda" are made on first use if not given.
        drain_timeout: Seconds that leaving waits before it cancels the tasks, or `None` for ever.

    Raises:
        WorkerCrashed: On entering, if a worker cannot start.
        RuntimeClosed: On entering a second time, or with a pool that has been shut down.

    Example:
        >>> with towline.Runtime({"io": towline.ThreadPool(8)}) as runtime:
        ...     towline.launch.options(on="io")(len, "four").result()
        ...     runtime.stats()["io"]["done"]
        4
        1
    """

    def __init__(
        self, pools: Mapping[str, Pool] | None = None, *, drain_timeout: float | None = 30
    ) -> None:
        if not isinstance(pools, Mapping | None):
            raise TypeError(f"pools must map names to pools, like {{'thread': {pools!r}}}")
        self._table = PoolTable(seconds("drain_timeout", drain_timeout))
        self._entered = False
        for name, pool in (pools or {}).items():
            if not isinstance(name, str) or not isinstance(pool, Pool):
                raise TypeError(f"pools must map names to towline's pools, not {name!r}: {pool!r}")
            self._table.add(name, pool)

    def stats(self) -> dict[str, dict[str, int]]:
        """For each pool, counts of its workers and of its tasks in each state."""
        return self._table.stats()

    def tasks(self) -> list[TaskInfo]:
        """The unfinished tasks, oldest first.

        Each has `name`, `pool`, `state`, `age`, `site`, `debug_info`, `worker`, `time_queued` and
        `time_running`.
        """
        return unfinished_tasks(self._table.all())

    def dump(self) -> str:
        """What is stuck, and where: all that `tasks` gives, with each running task's Python stack.

        It works from any thread or a signal handler, and also for a worker process that hangs in C
        code. It blocks for about two seconds at most, if workers do not answer.

        Example:
            >>> with towline.Runtime() as runtime:
            ...     print(runtime.dump())
            No unfinished tasks.
        """
        from towline.dumping import dump

        return dump(self._table.all(), self._table.describe_replacements())

    def replace(self, name: str, pool: Pool) -> Task[None]:
        """Put `pool` in the place of the one with this name, with no task lost or refused.

        The new pool's workers start first. Then launches go to it, and the old pool finishes its
        tasks and is shut down. If the start fails, the old pool goes on serving.

        Args:
            name: A pool's name. If it is new, the pool is added.
            pool: A pool that this runtime does not have yet.

        Returns:
            A `Task` that is done when the old pool's workers have exited. It raises `WorkerCrashed`
            if the new ones cannot start.

        Raises:
            TypeError, ValueError: If an argument is of the wrong type, or the pool is already here.
            RuntimeClosed: If the runtime or the pool has been shut down.

        Example:
            >>> with towline.Runtime({"io": towline.ThreadPool(2)}) as runtime:
            ...     runtime.replace("io", towline.ThreadPool(8)).result()
            ...     runtime.stats()["io"]["max_workers"]
            8
        """
        from towline.replacing import Replacement

        if not isinstance(name, str) or not isinstance(pool, Pool):
            raise TypeError(
                f"replace takes a name and one of towline's pools, not {name!r}, {pool!r}"
            )
        if self._table.draining:
            raise ShutDown("this Runtime has been shut down, so its pools cannot be replaced")
        if (new := pool_state(pool)).phase != OPEN:
            raise ShutDown("that pool has been shut down, and cannot start again; make a new one")
        if new in self._table.all():
            raise ValueError(f"this runtime already has that pool, as {new.name!r}; make a new one")
        replacement = Replacement(self._table, name, new, site_of_caller())
        replacement.begin()
        return Task(replacement)

    def _claim(self) -> None:
        if self._entered:
            raise ShutDown("a Runtime can be entered only once; make a new one")
        self._entered = True

    def _start(self) -> None:
        for pool in self._table.all():
            if pool.phase == CLOSED:
                raise pool.closed_error()
            pool.backend.start()

    def _open(self) -> Self:
        tables.set_open(self._table, True)
        tables.enclosing.set((*tables.enclosing.get(), self._table))
        return self

    def _leave(self, error: BaseException | None) -> Callable[[], None]:
        """Returns the rest, which blocks. After Ctrl-C or a cancellation nobody wants the work."""
        self._table.draining = True
        tables.enclosing.set(tuple(t for t in tables.enclosing.get() if t is not self._table))
        return partial(self._finish, not isinstance(error, Exception | SystemExit | None))

    def _finish(self, hurry: bool) -> None:
        self._table.draining = True
        try:
            drain(self._table.all, 0 if hurry else self._table.drain_timeout, quietly=hurry)
        finally:
            tables.set_open(self._table, False)

    def __enter__(self) -> Self:
        self._claim()
        try:
            self._start()
        except BaseException:
            self._finish(True)
            raise
        return self._open()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leave(error)()

    async def __aenter__(self) -> Self:
        self._claim()
        try:
            await off_loop(self._start, defer_cancel=False)  # `_finish` ends the start too
        except BaseException:
            await off_loop(partial(self._finish, True))
            raise
        return self._open()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await off_loop(self._leave(error))


def table_of(runtime: Runtime) -> PoolTable:
    return runtime._table


def run(main: Callable[[*Ts], Awaitable[T]], /, *args: *Ts) -> T:
    """Run `main(*args)` on uvloop, inside a new `Runtime`, and return its result.

    Args:
        main: An `async def`.
        *args: Its arguments.

    Raises:
        RuntimeError: If an event loop is running on this thread. `main`'s errors pass through.

    Example:
        >>> async def main(text):
        ...     return await towline.launch(str.upper, text)
        >>> towline.run(main, "hello")
        'HELLO'
    """
    import anyio

    check_callable(main, "main")

    async def inside() -> T:
        async with Runtime():
            return await main(*args)

    return anyio.run(inside, backend_options={"use_uvloop": True})
