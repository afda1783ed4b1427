"""`ThreadPool`, and the backend that runs calls on threads.

A thread needs one of the pool's slots to run a call. The slots are tokens in a deque, and each
thread takes and returns its own. A launch only wakes a thread or starts one, with no lock.

- A launch adds its call, then looks for a free slot. A thread that finds no call returns its slot,
  then looks at the queue again. So one of the two always sees the other.
- Only the newest idle thread is woken, so the oldest can time out. It takes a call, and wakes the
  next if more are queued. A burst of short calls does not set many threads fighting for the GIL.
- A thread whose call waits for another task returns its slot. Afterwards it is `resuming`, and gets
  a slot before any new call does. `nesting` decides which calls may start in the meantime.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import Context
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any

from towline.executors.core.admission import CLOSED, PoolState
from towline.executors.core.backend import Activity, Backend, Batches
from towline.executors.core.background import start_thread
from towline.executors.core.call import Call
from towline.executors.core.cpus import usable_cpus
from towline.executors.core.current import WORKER, current
from towline.executors.core.invoke import NO_KEYWORDS, close_loop, invoke
from towline.executors.core.options import optional_count
from towline.executors.core.queue import CallQueue
from towline.executors.core.state import TaskState
from towline.executors.loops.running import running_loop
from towline.executors.nesting import Nesting
from towline.executors.pool import Pool, WorkerSettings
from towline.guards.context.snapshot import keep_initial
from towline.guards.errors import WorkerCrashed, describe, log
from towline.guards.locks import new_lock

if TYPE_CHECKING:
    from towline.executors.core.stacks import Stack

try:
    from concurrent.futures import ThreadPoolExecutor
except RuntimeError:  # in an exit handler it cannot register its own, which we do not need
    threading._SHUTTING_DOWN = False  # type: ignore[attr-defined]
    try:
        from concurrent.futures import ThreadPoolExecutor
    finally:
        threading._SHUTTING_DOWN = True  # type: ignore[attr-defined]

_INLINE_DEPTH = 8  # beyond it a spare thread takes over, and brings a fresh stack
_EXIT_TIMEOUT = 10.0  # seconds more for a thread that has only its thread-locals left to free
_RESUME_TIMEOUT = 1.0  # seconds

_StartResults = SimpleQueue[BaseException | None]


# `ThreadPoolExecutor` is a base only because `loop.set_default_executor` checks for it.
class ThreadPool(Pool, ThreadPoolExecutor):  # type: ignore[override]
    """Runs tasks on threads of this process, which start as they are needed.

    Args:
        max_workers: The most tasks that run at once, not counting those that wait for other tasks.
            The default is the usable CPUs plus 4, and at least 32.
        max_queued: With this many more tasks unfinished, a launch raises `Overloaded`.
        idle_timeout: Seconds after which an idle thread exits, or `None` for never.
        max_tasks_per_worker: Tasks after which a thread is replaced.
        initializer: Called as `initializer(*initargs)` in each thread, before its first task.
        initargs: Its arguments.

    Raises:
        TypeError, ValueError: If an argument is of the wrong type or out of range.

    Example:
        >>> with towline.ThreadPool(2) as pool:
        ...     towline.launch.options(on=pool)(pow, 2, 5).result()
        32
    """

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
        settings = WorkerSettings(idle_timeout, max_tasks_per_worker, initializer, initargs)
        state = PoolState(
            type(self).__name__,
            lambda pool: ThreadBackend(pool, pool.queue, pool.size, settings, ThreadWorker),
            optional_count("max_workers", max_workers) or max(32, usable_cpus() + 4),
            sized_by_user=max_workers is not None,
            max_queued=max_queued,
        )
        Pool.__init__(self, state)


class ThreadBackend(Backend):
    def __init__(
        self,
        pool: PoolState,
        queue: CallQueue,
        size: int,
        settings: WorkerSettings,
        make_worker: Callable[[ThreadBackend], ThreadWorker],
    ) -> None:
        self.pool, self.queue, self.settings = pool, queue, settings
        self._size, self._make_worker = size, make_worker
        self._nesting = Nesting(queue, size, self.wake)
        self._slots: deque[None] = deque([None] * size)
        self._idle: list[ThreadWorker] = []
        self._resuming: list[ThreadWorker] = []
        self._workers: set[ThreadWorker] = set()
        self._not_waiting: set[ThreadWorker] = set()  # those that are not waiting or exiting
        self._exiting: set[threading.Thread] = set()  # they may still be freeing thread-locals
        self._adding = new_lock()  # a new thread counts `_not_waiting` under it

    def submit(self, call: Call) -> None:
        self.queue.add(call)
        if call.depth:
            self._nesting.add(call, call.depth)
        try:
            if self._idle[-1].alarm.empty():  # else it is waking, which saves the call
                self.wake()
        except IndexError:
            self.wake()

    def promote(self, call: Call) -> None:
        self._nesting.add(call, call.depth)

    def wake(self) -> None:
        while self._slots:
            resuming, idle = self._resuming, self._idle
            if not (resuming or idle):
                if len(self._not_waiting) < self._size and self._nesting.has_work():
                    self._start_thread(None)
                return
            try:
                alarm = (resuming[0] if resuming else idle[-1]).alarm
            except IndexError:  # it has woken just now
                continue
            if alarm.empty() and (resuming or self._nesting.subtasks or self.queue):
                alarm.put(None)
            return

    def _start_thread(self, results: _StartResults | None) -> None:
        try:
            start_thread(f"towline-{self.pool.name}", partial(self._run_thread, results))
        except RuntimeError as error:  # out of threads, or the interpreter is exiting
            self._could_not_start(error, results)

    def _run_thread(self, results: _StartResults | None) -> None:
        current.role, worker = WORKER, self._make_worker(self)
        with self._adding:
            # Several launches may each have started a thread for the same free slot.
            if wanted := len(self._not_waiting) < self._size and worker._take_slot():
                self._not_waiting.add(worker)
                self._workers.add(worker)
        if not wanted:
            if results:
                results.put(None)
            return
        try:
            self.wake()  # an initializer may be slow, so the threads run theirs side by side
            worker.prepare()
        except BaseException as error:
            worker._make_room()
            self._could_not_start(error, results)
        else:
            current.worker, worker.is_ready = worker, True
            if results:
                results.put(None)
            try:
                worker._serve()
            finally:
                current.worker = None
                worker._make_room()
                self.wake()
        finally:
            worker.close()
            self._exiting -= {thread for thread in self._exiting.copy() if not thread.is_alive()}
            self._exiting.add(worker.thread)
            self._workers.discard(worker)

    def _could_not_start(self, cause: BaseException, results: _StartResults | None) -> None:
        def failure() -> WorkerCrashed:
            error = WorkerCrashed(
                f"pool {self.pool.name!r} cannot start a worker: {describe(cause)}"
            )
            error.__cause__ = cause
            return error

        if results:
            results.put(failure())
        # A thread that is at work will get to the queue. One that waits for it never would.
        if not any(worker.is_ready for worker in self._not_waiting.copy()):
            while call := self.queue.take():
                call.fail(failure())

    def batches(self) -> Batches | None:
        from towline.executors.thread_batches import ThreadBatches

        return None if self.settings.max_tasks else ThreadBatches()  # which counts calls

    def running(self) -> list[Call]:
        return [call for worker in self._workers.copy() for call in worker.calls.copy()]

    def activities(self) -> dict[Call, Activity]:
        return {
            call: Activity(f"thread {worker.thread.native_id}", call.started)
            for worker in self._workers.copy()
            for call in worker.calls.copy()
        }

    def stacks(self, deadline: float) -> dict[Call, tuple[str | None, Stack]]:
        from towline.executors.core.stacks import stack_at

        frames = sys._current_frames()
        return {
            call: (None, stack_at(frames.get(worker.thread.ident or 0)))
            for worker in self._workers.copy()
            for call in worker.calls.copy()
        }

    def worker_count(self) -> int:
        return len(self._workers)

    def start(self) -> None:
        wanted = self._size if self.pool.sized_by_user and self.settings.initializer else 1
        results: _StartResults = SimpleQueue()
        starts = range(wanted - len(self._workers))
        for _ in starts:
            self._start_thread(results)
        for error in filter(None, [results.get() for _ in starts]):
            raise error

    def stop(self) -> None:
        for worker in self._workers.copy():
            worker.alarm.put(None)

    def join(self, timeout: float | None) -> None:
        deadline = None if timeout is None else monotonic() + timeout
        _join([worker.thread for worker in self._workers.copy()], deadline)
        # Python aborts if it stops a thread inside C++ code, such as a tensor's destructor.
        _join(self._exiting.copy(), deadline + _EXIT_TIMEOUT if deadline and timeout else deadline)


def _join(threads: Iterable[threading.Thread], deadline: float | None) -> None:
    for thread in threads:
        if thread.ident != threading.get_ident():
            thread.join(None if deadline is None else max(deadline - monotonic(), 0))


class ThreadWorker:
    """One thread of a pool. Other threads only read its fields and ring its alarm."""

    def __init__(self, backend: ThreadBackend) -> None:
        self.backend = backend
        self.thread = threading.current_thread()
        self.alarm: SimpleQueue[None] = SimpleQueue()
        self.calls: list[Call] = []  # its call, and the subtasks that it runs inline
        self.is_ready = False
        self._has_slot = False
        self._waits = 0  # an `async def` may wait for several things at once
        self._waiting_depth: int | None = None

    # What a kind of worker may replace.

    def prepare(self) -> None:
        settings = self.backend.settings
        if settings.initializer:
            invoke(Context(), (), settings.initializer, settings.initargs, NO_KEYWORDS)
            keep_initial()

    execute: Callable[[Call], object] = staticmethod(Call.run)  # gives the outcome

    def close(self) -> None:
        close_loop()

    # Taking calls.

    def _serve(self) -> None:
        backend, nesting = self.backend, self.backend._nesting
        queue, idle, resuming = backend.queue, backend._idle, backend._resuming
        calls_left = backend.settings.max_tasks or sys.maxsize
        while calls_left:
            if resuming or not self._has_slot:
                call = None
            elif nesting.subtasks or nesting.full:
                call = nesting.take()
            elif call := queue.take():
                call.depth = 0
            if call is None:
                if not self._sleep():
                    return
                continue
            try:
                if not idle or idle[-1].alarm.empty():  # as in `submit`
                    backend.wake()
            except IndexError:
                backend.wake()
            self._run(call)
            calls_left -= 1

    def _run(self, call: Call) -> None:
        self.calls.append(call)
        try:
            call.end(self.execute(call))
        except BaseException:  # not the task's own error, and no reason to lose the thread
            log().exception("an action after the end of task %r failed", call.name())
        self.calls.pop()
        del call  # as in `Call.run`

    def _take_slot(self) -> bool:
        try:
            self.backend._slots.pop()
        except IndexError:
            return False
        self._has_slot = True
        return True

    def _return_slot(self) -> None:
        if self._has_slot:
            self._has_slot = False
            self.backend._slots.append(None)

    def _make_room(self) -> None:
        """Make room for another thread."""
        self.backend._not_waiting.discard(self)
        self._return_slot()

    def _sleep(self) -> bool:
        """True when there is work and a slot for it, false to exit."""
        backend = self.backend
        backend._idle.append(self)
        self._return_slot()
        try:
            while backend.pool.phase != CLOSED:
                if backend._resuming:
                    backend.wake()
                elif backend._nesting.has_work() and self._take_slot():
                    return True
                self.alarm.get(timeout=backend.settings.idle_timeout)
        except Empty:
            pass
        finally:
            backend._idle.remove(self)
        return False

    # Waiting for other tasks.

    def begin_wait(self, task: TaskState | None) -> None:
        if task is not None and self.calls:
            task.promote(self.calls[-1].depth + 1)
        self._waits += 1
        if self._waits == 1:
            # A wait that is not for a task, as in `on_loop`, may need any queued call to run.
            if task is not None and self.calls:
                self._waiting_depth = self.calls[0].depth
                self.backend._nesting.count_waiting(self._waiting_depth, 1)
            self._make_room()
        self.backend.wake()

    def end_wait(self, wait_for_slot: bool) -> None:
        self._waits -= 1
        if self._waits:
            return
        backend = self.backend
        backend._resuming.append(self)
        # The slots' holders may be blocked on a lock that this task holds. So in the end it goes
        # on without one.
        deadline = monotonic() + _RESUME_TIMEOUT
        try:
            while not self._take_slot() and wait_for_slot:
                self.alarm.get(timeout=max(deadline - monotonic(), 0))
        except Empty:
            pass
        backend._not_waiting.add(self)
        backend._resuming.remove(self)
        if self._waiting_depth is not None:
            backend._nesting.count_waiting(self._waiting_depth, -1)
            self._waiting_depth = None
        backend.wake()

    def run_inline(self, task: TaskState) -> None:
        """This saves a thread for each call. An `async def` could not run under another, though."""
        if len(self.calls) > _INLINE_DEPTH or task.parent is not current.job or running_loop():
            return
        for call in task.queued_calls():
            if not isinstance(call, Call) or call.pool.backend is not self.backend:
                return
            if call.claim():
                self._run(call)
                self.backend._nesting.ran_inline(call.depth)
