"""`Pool`: the public handle on a `PoolState`, with the interface of an `Executor`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

from towline.executors import executor_map
from towline.executors.core.admission import PoolState
from towline.executors.core.call import Call
from towline.executors.core.current import current
from towline.executors.core.invoke import NO_KEYWORDS, name_of
from towline.executors.core.options import (
    DEFAULT,
    Options,
    check_callable,
    check_no_generator,
    count,
    optional_count,
    seconds,
)
from towline.executors.core.outcome import site_of_caller
from towline.executors.future import CallFuture, submit_future
from towline.guards.context.snapshot import fresh_copy, snapshot

P = ParamSpec("P")
T = TypeVar("T")


class WorkerSettings:
    """The arguments that thread pools and process pools have in common, checked."""

    def __init__(
        self,
        idle_timeout: float | None = None,
        max_tasks_per_worker: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        preload: Callable[[], object] | None = None,
    ) -> None:
        if preload is not None:
            check_callable(preload, "preload")
            check_no_generator(preload, "preload")
        if initializer is not None:
            check_callable(initializer, "initializer")
        self.idle_timeout = seconds("idle_timeout", idle_timeout)
        self.max_tasks = optional_count("max_tasks_per_worker", max_tasks_per_worker)
        self.preload = preload
        self.initializer = initializer
        self.initargs = tuple(initargs)


class _Mapped(Call):
    __slots__ = ("process_state",)


class Pool(Executor):
    """The base of towline's pools. It is a `concurrent.futures.Executor` that carries state."""

    def __init__(self, state: PoolState) -> None:
        self._state = state

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Like `launch` on this pool, but returns a `concurrent.futures.Future`.

        Raises:
            Overloaded: If the pool is at `max_queued`.
            RuntimeClosed: If it has been shut down. This is also a `RuntimeError`.
        """
        check_callable(fn)
        pool = self._state
        return submit_future(
            pool, Call(pool, fn, args, kwargs, snapshot(), DEFAULT, site_of_caller())
        )

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """`Executor.map` as of Python 3.14. Every call has the state of this moment.

        Args:
            timeout: Seconds from now, after which reading a result raises `TimeoutError`.
            chunksize: Calls that go to another process as one task.
            buffersize: The most tasks that are submitted ahead of the reader.
        """
        check_callable(fn)
        pool, site = self._state, site_of_caller()
        state, options = snapshot(), Options(name=name_of(fn))
        process_state = pool.backend.process_state()

        def submitter(work: Callable[..., Any]) -> executor_map.Submit:
            shared = pool.backend.share(work)

            def submit(args: tuple[Any, ...]) -> Future[Any]:
                call = _Mapped(pool, shared, args, NO_KEYWORDS, fresh_copy(state), options, site)
                call.process_state = process_state
                return submit_future(pool, call)

            return submit

        rows = zip(*iterables, strict=False)
        if pool.backend.in_process or count("chunksize", chunksize) == 1:
            return executor_map.in_order(submitter(fn), rows, timeout, buffersize)
        return executor_map.in_chunks(submitter, fn, rows, chunksize, timeout, buffersize)

    async def ready(self) -> None:
        """Wait until the pool has room, so that a `launch` right after is not refused.

        Raises:
            RuntimeClosed: If the pool has been shut down.
        """
        await self._state.ready()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no new work. The workers exit once the work that got in is finished.

        Args:
            wait: Block until they have.
            cancel_futures: Cancel the tasks that have not started.

        Raises:
            RuntimeError: If one of the pool's own tasks would wait.
        """
        pool = self._state
        if wait and isinstance(current.job, Call) and current.job.pool is pool:
            raise RuntimeError("a task cannot wait for its own pool to shut down; use wait=False")
        if wait and not pool.is_empty():
            pool.backend.check_blocking()
        pool.drain()
        if cancel_futures:
            # Newest first, so that none moves up and starts.
            for call in reversed(pool.counts.unfinished.copy()):
                call.withdraw()
            for future in pool.callbacks.copy():
                if isinstance(future, CallFuture):
                    future.cancel()  # the news from its call may still be on its way
        pool.close_when_empty()
        if wait:
            pool.changed.block_until(pool.is_settled)
            pool.close()
            pool.backend.join(None)

    @property
    def _max_workers(self) -> int:
        """Where libraries that are given an executor, such as Dask, look for its size."""
        return self._state.size

    def __reduce__(self) -> Any:
        raise TypeError("a pool cannot be sent to another process; there, use on='thread'")

    def __repr__(self) -> str:
        return f"<towline.{type(self).__name__} of {self._state.size} workers>"


def pool_state(pool: Pool) -> PoolState:
    return pool._state
