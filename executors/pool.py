"""What all pools share: admission, counts, the `Executor` interface, shutdown and fork.

A pool is OPEN, then DRAINING (only its tasks' own subtasks get in), then CLOSED. Submitting and
finishing use single operations on a dict and a deque, and `_lock` only around counts.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

from towline.executors import executor_map
from towline.executors.core.call import Call
from towline.executors.core.current import here
from towline.executors.future import CallFuture, is_settling
from towline.executors.core.invoke import name_of
from towline.executors.core.options import (
    DEFAULT,
    Options,
    check_callable,
    count,
    optional_count,
    seconds,
)
from towline.executors.core.queue import CallQueue
from towline.executors.core.task import DONE, QUEUED, Failure, Task
from towline.executors.core.waiting import Signal
from towline.executors.loops import running
from towline.guards.context.snapshot import Snapshot, fresh_copy, snapshot
from towline.guards.errors import Overloaded, RuntimeClosed

P = ParamSpec("P")
T = TypeVar("T")
OPEN, DRAINING, CLOSED = range(3)

everywhere: weakref.WeakSet[Pool] = weakref.WeakSet()


class ShutDown(RuntimeClosed, RuntimeError):
    """What `submit` raises, since users of `Executor` expect a `RuntimeError`."""


class Pool(Executor):
    """The base of towline's pools."""

    _in_process = True  # its tasks share this process's memory
    _is_remote = False  # its workers are on other machines, a round trip of milliseconds away
    _takes_reports = False  # it can lose a call halfway, and so takes parts of a result early

    def __init__(
        self,
        max_workers: int | None,
        default_workers: int,
        max_queued: int | None = None,
        idle_timeout: float | None = None,
        max_tasks_per_worker: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
    ) -> None:
        if initializer is not None:
            check_callable(initializer, "initializer")
        self._sized = max_workers is not None
        self._size = default_workers if max_workers is None else count("max_workers", max_workers)
        self._max_queued = optional_count("max_queued", max_queued, least=0)
        self._idle_timeout = seconds("idle_timeout", idle_timeout)
        self._max_tasks = optional_count("max_tasks_per_worker", max_tasks_per_worker)
        self._init = initializer
        self._init_args = tuple(initargs)
        self._label = type(self).__name__
        self._phase = OPEN
        self._observers: tuple[Callable[[Call[Any]], None], ...] = ()
        self._reset()
        everywhere.add(self)

    def _reset(self) -> None:
        """Make everything that a forked child must not share with its parent."""
        self._queue = CallQueue()
        self._calls: dict[Call[Any], None] = {}  # unfinished, oldest first
        self._groups: set[Task[Any]] = set()  # loops, which are between calls at times
        self._futures: set[Future[Any]] = set()  # until they are set, and their callbacks have run
        self._counts = {"done": 0, "failed": 0, "cancelled": 0, "rejected": 0}
        self._lock = threading.RLock()
        self._changed = Signal()
        self._lines: dict[object, OrderedDict[Signal, None]] = {}  # each loop's callers of `ready`

    # What each kind of pool provides.

    def _enqueue(self, call: Call[Any]) -> None:
        raise NotImplementedError

    def _kick(self) -> None:
        """See to it that queued calls get workers."""

    def _start(self) -> None:
        """Start the workers, and block until their initializers have run."""

    def _stop_workers(self) -> None:
        """Tell the workers of a closed pool to leave."""

    def _join(self, timeout: float | None) -> None:
        """Wait for the workers to leave."""

    def _worker_count(self) -> int:
        raise NotImplementedError

    def _interrupt(self, call: Call[Any]) -> None:
        """A claimed call has been told to stop."""

    def _signal(self, call: Call[Any]) -> None:
        """A claimed call's flag has changed."""

    def _recall(self, call: Call[Any]) -> None:
        """Put a claimed call back in the queue, if it has not begun."""

    def _expect_waiter(self, loop: Any) -> None:
        """Someone is about to sleep on a call of this pool."""

    def _share(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """A stand-in for a function that many calls will use, so that it is sent only once."""
        return fn

    def _check_blocking(self) -> None:
        """Raise if this thread would keep the pool from working by blocking on it."""

    def _sets_apart(self, items: Any) -> bool:
        """Whether a loop's items must each be a call, since they belong in different places."""
        return False

    def _outgoing(self, state: Snapshot) -> Snapshot:
        """The part of a caller's state that this pool would send."""
        return state

    def _open_report(self, report: Any) -> Any:
        """The result or error in one of a call's early reports."""
        raise NotImplementedError

    # Admission.

    def _submit(self, call: Call[Any], admitted: bool = False) -> None:
        """Take on a call. `admitted` is for the parts of a loop that got in as a whole."""
        if call._options.device is not None:
            self._place(call)
        if self._max_queued is None or admitted:
            self._calls[call] = None
        else:
            with self._lock:
                self._check_room()
                self._calls[call] = None
        # Only now, so that a shutdown either sees the call or is seen by it.
        if self._phase != OPEN and self._refuses(admitted):
            del self._calls[call]
            self._changed.notify()
            raise self._closed()
        if call._options.timeout is not None and not call._options.from_start:
            call._start_clock()
        self._enqueue(call)

    def _place(self, call: Call[Any]) -> None:
        from towline.executors.cuda.placement import under_device

        call._snapshot = under_device(call._snapshot, call._options.device)

    def _join_group(self, group: Task[Any]) -> None:
        with self._lock:
            self._check_room()
            self._groups.add(group)
        if self._refuses(False):
            self._leave_group(group)
            raise self._closed()

    def _leave_group(self, group: Task[Any]) -> None:
        self._groups.discard(group)
        self._changed.notify()

    def _refuses(self, admitted: bool) -> bool:
        return self._phase == CLOSED or (self._phase == DRAINING and not (admitted or here.job))

    def _closed(self) -> RuntimeClosed:
        return ShutDown(f"pool {self._label!r} has been shut down, and takes no new work")

    def _has_room(self) -> bool:
        return self._max_queued is None or len(self._calls) < self._size + self._max_queued

    def _check_room(self) -> None:
        if not self._has_room() and here.job is None:
            self._counts["rejected"] += 1
            raise Overloaded(
                f"pool {self._label!r} is full (max_queued={self._max_queued}); "
                "try later, or `await pool.ready()` before launching"
            )

    async def ready(self) -> None:
        """Wait until the pool has room, so that a `launch` right after is not refused."""
        if here.job is None and (self._lines or not self._has_room()):
            await self._wait_in_line()
        if self._refuses(False):
            raise self._closed()

    async def _wait_in_line(self) -> None:
        """Only the first in line watches the pool, so a finished task wakes one caller, not all.

        Each event loop has a line of its own, so that one that has stopped holds up no other.
        """
        home, turn, lines = running.current(), Signal(), self._lines
        line = lines.setdefault(home, OrderedDict())
        line[turn] = None
        try:
            await turn.until(lambda: next(iter(line)) is turn)
            await self._changed.until(lambda: self._has_room() or self._phase != OPEN)
        finally:
            del line[turn]
            if line:
                next(iter(line)).notify()
            else:
                del lines[home]

    def _retire(self, call: Call[Any], started: bool) -> None:
        outcome = call._outcome
        kind = "done" if type(outcome) is not Failure else outcome.kind
        with self._lock:
            self._counts[kind] += 1
        self._calls.pop(call, None)
        for observer in self._observers:
            observer(call)
        if not started and self._queue.dropped_one():
            self._kick()
        if self._changed.watchers:
            self._changed.notify()

    def _unfinished(self) -> list[Task[Any]]:
        return [*self._groups.copy(), *self._calls.copy()]

    def _is_empty(self) -> bool:
        return not self._calls and not self._groups

    def _is_settled(self) -> bool:
        return self._is_empty() and not self._futures

    def _stats(self) -> dict[str, int]:
        calls = self._calls.copy()
        running = sum(map(self._is_running, calls))
        return {
            "workers": self._worker_count(),
            "max_workers": self._size,
            "queued": len(calls) - running,
            "running": running,
            **self._counts,
        }

    def _is_running(self, call: Call[Any]) -> bool:
        return call._state != QUEUED

    # The `Executor` interface.

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Like `launch`, with the caller's state, but returns a `concurrent.futures.Future`."""
        check_callable(fn)
        frame = sys._getframe(1)
        site = frame.f_code, frame.f_lasti
        return self._submit_future(Call(self, fn, args, kwargs, snapshot(), DEFAULT, site))

    def _submit_future(self, call: Call[T]) -> Future[T]:
        future = CallFuture(call)
        self._futures.add(future)
        try:
            self._submit(call)
        except BaseException:
            self._settled(future)
            raise
        return future

    def _settled(self, future: Future[Any]) -> None:
        self._futures.discard(future)
        if self._phase != OPEN:
            self._changed.notify()

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """`Executor.map` as of Python 3.14. Every call has the state of this moment."""
        check_callable(fn)
        frame = sys._getframe(1)
        site = frame.f_code, frame.f_lasti
        state, options = snapshot(), Options(name=name_of(fn))

        def submitter(work: Callable[..., Any]) -> executor_map.Submit:
            shared = self._share(work)
            return lambda args: self._submit_future(
                Call(self, shared, args, {}, fresh_copy(state), options, site)
            )

        rows = zip(*iterables, strict=False)
        if self._in_process or count("chunksize", chunksize) == 1:
            return executor_map.in_order(submitter(fn), rows, timeout, buffersize)
        return executor_map.in_chunks(submitter, fn, rows, chunksize, timeout, buffersize)

    @property
    def _max_workers(self) -> int:
        """Where libraries that are given an executor, such as Dask, look for its size."""
        return self._size

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no new work. The workers leave once the work that got in is finished."""
        if wait and isinstance(here.job, Call) and here.job._pool is self:
            raise RuntimeError("a task cannot wait for its own pool to shut down; use wait=False")
        if wait and not self._is_empty():
            self._check_blocking()
        self._drain()
        if cancel_futures:
            # Newest first, so that none moves up and starts.
            for call in reversed(self._calls.copy()):
                call._withdraw()
            for future in self._futures.copy():
                future.cancel()  # its call's notice may still be on its way
        if wait:
            # A future's callback would be waiting for itself.
            finished = self._is_empty if is_settling() else self._is_settled
            running.stalls(self._changed.block_until)(finished)
        self._close_when_empty()
        if wait:
            self._join(None)

    def _drain(self) -> None:
        with self._lock:
            if self._phase == OPEN:
                self._phase = DRAINING
        self._changed.notify()

    def _close_when_empty(self) -> None:
        if self._is_empty():
            self._close()
        else:
            self._changed.watch(self._is_empty, self._close_when_empty)

    def _close(self) -> None:
        self._phase = CLOSED
        self._stop_workers()

    def _after_fork(self) -> None:
        for task in self._unfinished():
            # Their waiters are the parent's, and their workers do not exist here.
            task._waiters.clear()
            task._outcome = failure = Failure(RuntimeClosed("this task is the parent process's"))
            task._state, failure.seen = DONE, True
        self._reset()

    def __reduce__(self) -> Any:
        raise TypeError("a pool cannot be sent to another process; there, use on='thread'")

    def __repr__(self) -> str:
        return f"<towline.{type(self).__name__} of {self._size} workers>"


def _after_fork() -> None:
    here.job = here.worker = here.loop = here.mailbox = None
    for pool in list(everywhere):
        pool._after_fork()


os.register_at_fork(after_in_child=_after_fork)
