"""`ThreadPool`.

A thread needs one of `max_workers` slots to run a call. The slots are tokens in a deque, the idle
threads are a stack (the newest is reused, so the oldest can time out), and there is no lock:

- A launcher adds its call, then looks for a slot. A thread that finds no call returns its slot,
  then looks at the queue again. So one of the two always sees the other.
- Only one thread is woken at a time. It clears `_waking`, takes a call, and wakes the next if
  more are queued. A burst of short calls therefore does not set many threads fighting for the GIL.
- A thread whose call waits for another task returns its slot. Afterwards it queues in `_returning`,
  which goes before new calls.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import Context
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from towline.executors.core import waiting
from towline.executors.core.call import Call
from towline.executors.cpus import usable_cpus
from towline.executors.core.current import here
from towline.executors.core.invoke import close_loop, invoke
from towline.executors.pool import CLOSED, Pool
from towline.executors.core.task import Task
from towline.guards.errors import WorkerCrashed, describe

try:
    from concurrent.futures import ThreadPoolExecutor
except RuntimeError:  # in an exit handler it cannot register its own, which we do not need
    threading._SHUTTING_DOWN = False  # type: ignore[attr-defined]
    try:
        from concurrent.futures import ThreadPoolExecutor
    finally:
        threading._SHUTTING_DOWN = True  # type: ignore[attr-defined]

_INLINE_DEPTH = 8  # beyond it a spare thread takes over, and brings a fresh stack
_RESUME_PATIENCE = 1.0  # seconds


class ThreadPool(Pool, ThreadPoolExecutor):  # type: ignore[override]
    """Runs tasks on threads of this process, which start as they are needed."""

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        max_queued: int | None = None,
        idle_timeout: float | None = 60.0,
        max_tasks_per_worker: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
    ) -> None:
        # `ThreadPoolExecutor` is a base only because `loop.set_default_executor` checks for it.
        Pool.__init__(
            self,
            max_workers,
            max(32, usable_cpus() + 4),
            max_queued,
            idle_timeout,
            max_tasks_per_worker,
            initializer,
            initargs,
        )

    def _reset(self) -> None:
        super()._reset()
        self._slots: deque[None] = deque([None] * self._size)
        self._idle: deque[Worker] = deque()
        self._returning: deque[threading.Lock] = deque()
        self._workers: set[Worker] = set()
        self._waking = False

    def _enqueue(self, call: Call[Any]) -> None:
        self._queue.add(call)
        if not self._waking and self._slots:
            self._kick()

    def _kick(self) -> None:
        while self._returning or (not self._waking and self._queue):
            try:
                self._slots.pop()
            except IndexError:
                return
            try:
                self._returning.popleft().release()
                continue
            except IndexError:
                pass
            try:
                worker = self._idle.pop()
            except IndexError:
                self._spawn()
            else:
                self._waking = True
                worker.bell.put(None)
            return

    def _vacate(self) -> None:
        self._slots.append(None)
        self._kick()

    def _new_worker(self) -> Worker:
        return Worker(self)

    def _spawn(self, report: SimpleQueue[BaseException | None] | None = None) -> None:
        """Start a thread on a slot that the caller has taken."""
        worker = self._new_worker()
        worker.report = report
        self._workers.add(worker)
        try:
            worker.thread.start()
        except RuntimeError as error:  # out of threads, or the interpreter is exiting
            self._workers.discard(worker)
            self._slots.append(None)
            self._could_not_start(error, report)

    def _could_not_start(
        self, cause: BaseException, report: SimpleQueue[BaseException | None] | None
    ) -> None:
        def failure() -> WorkerCrashed:
            error = WorkerCrashed(f"pool {self._label!r} cannot start a worker: {describe(cause)}")
            error.__cause__ = cause
            return error

        if report:
            report.put(failure())
        # A worker that is at work will get to the queue. One that waits for it never would.
        if not any(worker.working for worker in self._workers.copy()):
            while call := self._queue.take():
                call._fail(failure())

    def _start(self) -> None:
        wanted = self._size if self._sized and self._init else 1
        report: SimpleQueue[BaseException | None] = SimpleQueue()
        started = 0
        for _ in range(wanted - len(self._workers)):
            try:
                self._slots.pop()
            except IndexError:
                break
            self._spawn(report)
            started += 1
        for error in filter(None, [report.get() for _ in range(started)]):
            raise error

    def _stop_workers(self) -> None:
        for worker in self._workers.copy():
            worker.bell.put(None)

    def _join(self, timeout: float | None) -> None:
        deadline = None if timeout is None else monotonic() + timeout
        for worker in self._workers.copy():
            if worker.thread.is_alive() and worker is not here.worker:
                worker.thread.join(None if deadline is None else max(deadline - monotonic(), 0))

    def _worker_count(self) -> int:
        return len(self._workers)


class Worker:
    """One thread of a pool. Other threads only ring its bell."""

    def __init__(self, pool: ThreadPool) -> None:
        self.pool = pool
        self.bell: SimpleQueue[None] = SimpleQueue()
        self.report: SimpleQueue[BaseException | None] | None = None
        self.working = False
        self._waits = 0
        self._depth = 0
        # A daemon, so that a hung task cannot keep the interpreter from exiting. The empty context
        # is for builds whose threads inherit their starter's.
        self.thread = threading.Thread(
            target=Context().run, args=(self._main,), name=f"towline-{pool._label}", daemon=True
        )

    def _main(self) -> None:
        pool = self.pool
        try:
            try:
                self.prepare()
            except BaseException as error:
                pool._could_not_start(error, self.report)
                pool._slots.append(None)
                # A call that came just now found no slot, so it is this thread's to answer.
                pool._could_not_start(error, None)
                return
            here.worker = self
            self.working = True
            if self.report:
                self.report.put(None)
            self._serve()
        finally:
            self.working = False
            here.worker = None
            close_loop()
            pool._workers.discard(self)

    def prepare(self) -> None:
        if self.pool._init:
            invoke(Context(), (), self.pool._init, self.pool._init_args, {})

    def execute(self, call: Call[Any]) -> None:
        call._started = monotonic()
        try:
            call._end(call._run())
        finally:
            del call  # as in `Call._run`

    def _serve(self) -> None:
        pool = self.pool
        queue, returning = pool._queue, pool._returning
        calls_left = pool._max_tasks or sys.maxsize
        while calls_left:
            call = None if returning else queue.take()
            if call is None:
                if not self._rest():
                    return
                continue
            if not pool._waking and pool._slots:
                pool._kick()
            self.execute(call)
            calls_left -= 1
        self.working = False
        pool._vacate()

    def _rest(self) -> bool:
        """Give up the slot and sleep. True when woken with a slot, false to retire."""
        pool = self.pool
        pool._idle.append(self)
        pool._vacate()
        timeout = pool._idle_timeout
        while pool._phase != CLOSED:
            try:
                self.bell.get(timeout=timeout)
            except Empty:
                try:
                    pool._idle.remove(self)
                    return False
                except ValueError:  # someone has just picked this thread, and is about to ring
                    timeout = None
            else:
                pool._waking = False
                return pool._phase != CLOSED
        return False

    def lend(self) -> None:
        self._waits += 1
        if self._waits == 1:
            self.working = False
            self.pool._vacate()

    def resume(self, patient: bool) -> None:
        self._waits -= 1
        if self._waits:
            return
        gate = threading.Lock()
        gate.acquire()
        self.pool._returning.append(gate)
        self.pool._kick()
        # The slots' holders may be blocked on a lock that this task holds. So in the end it goes on
        # without one, and the gate that it leaves behind swallows the next slot to come free.
        if patient:
            gate.acquire(timeout=_RESUME_PATIENCE)
        self.working = True

    def run_inline(self, task: Task[Any]) -> None:
        """Run the calls that `task` is waiting for, which saves a thread for each."""
        if self._depth >= _INLINE_DEPTH or task._parent is not here.job:
            return
        if waiting.asyncio_loop() or waiting.in_trio():  # an `async def` could not run here
            return
        self._depth += 1
        try:
            for call in task._unstarted():
                if not isinstance(call, Call) or call._pool is not self.pool:
                    return
                if call._claim():
                    self.execute(call)
                    if self.pool._queue.dropped_one():
                        self.pool._kick()
        finally:
            self._depth -= 1
