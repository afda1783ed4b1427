"""`PoolState`: what all pools share. It admits calls, counts them, and knows when it may close.

A pool is OPEN, then DRAINING (only its tasks' own subtasks get in), then CLOSED. A launch takes
`_lock` only if the pool has a `max_queued`, and a task's lock is never taken under it.
"""

from __future__ import annotations

import os
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from towline.executors.core import interrupts
from towline.executors.core.backend import Backend
from towline.executors.core.call import Call
from towline.executors.core.cpus import usable_cpus
from towline.executors.core.current import current
from towline.executors.core.options import optional_count
from towline.executors.core.outcome import Failure
from towline.executors.core.queue import CallQueue
from towline.executors.core.retries import Attempts
from towline.executors.core.state import DONE, Counts, TaskState
from towline.executors.core.waiting import Signal
from towline.executors.loops.interface import Action
from towline.executors.loops.running import running_loop
from towline.guards.errors import Overloaded, RuntimeClosed
from towline.guards.locks import new_lock

OPEN, DRAINING, CLOSED = range(3)

all_pools: weakref.WeakSet[PoolState] = weakref.WeakSet()


class ShutDown(RuntimeClosed, RuntimeError):
    """What a closed pool raises, since users of `Executor` expect a `RuntimeError`."""


class PoolState:
    def __init__(
        self,
        name: str,
        make_backend: Callable[[PoolState], Backend],
        size: int,
        *,
        sized_by_user: bool = True,
        max_queued: int | None = None,
    ) -> None:
        self.name = name
        self.size = size  # the most calls that run at once
        self.sized_by_user = sized_by_user
        self.phase = OPEN
        self.observers: tuple[Callable[[Call], None], ...] = ()  # hear of each call that ends
        self._max_queued = optional_count("max_queued", max_queued, least=0)
        self._make_backend = make_backend
        self._lock = new_lock()
        self._reset()
        all_pools.add(self)

    def _reset(self) -> None:
        """Make everything that a forked child must not share with its parent."""
        self.queue = CallQueue()
        self.counts = Counts()
        # For `batched`: the counted calls that share batches, and what the backend has for them.
        self.members: set[Call] = set()
        self.uncounted = Counts()
        self.batchers: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        self.groups: set[TaskState] = set()  # loops and the like, which are between calls at times
        self.callbacks: set[object] = set()  # futures and done callbacks that are still to run
        self.changed = Signal()
        self._rejected = 0
        self._close_when_empty = False
        self._ready_queues: dict[object, OrderedDict[Signal, None]] = {}  # by event loop
        self.backend = self._make_backend(self)

    def wrap_backend(self, wrap: Callable[[Backend], Backend]) -> None:
        """Put `wrap(backend)` in the backend's place, in a forked child too."""
        make = self._make_backend
        self._make_backend, self.backend = lambda pool: wrap(make(pool)), wrap(self.backend)

    def parallelism(self) -> int:
        """How many calls a loop runs at once, unless it is told."""
        return self.size if self.sized_by_user else usable_cpus()

    # Admission.

    def submit(self, call: Call, admitted: bool = False) -> None:
        """Take on a call. `admitted` is for the parts of a group that got in as a whole."""
        backend, options, unfinished = self.backend, call.options, self.counts.unfinished
        if options.device is not None or backend.places_calls:
            backend.place(call)
        if options.retry_on:
            call.attempts = Attempts(call.snapshot)
        try:
            if self._max_queued is None or admitted:
                unfinished[call] = None
            else:
                with self._lock:
                    self._check_room()
                    unfinished[call] = None
            # Only now, so that a shutdown either sees the call or is seen by it.
            if self.phase != OPEN and self._refuses(admitted):
                unfinished.pop(call, None)
                self._note_change()
                raise self.closed_error()
            backend.submit(call)
            if options.timeout is not None and not options.from_start:
                call.start_clock(monotonic() - call.created)
        except BaseException:
            if call in unfinished:  # and the launcher gets no handle on it
                interrupts.recover(partial(self._repair, call))
            raise

    def admit(self, call: Call, start: Action) -> None:
        """Take on a call that will run in a batch. `start` stands for the backend's `submit`."""
        try:
            with self._lock:
                self._check_room()
                self.members.add(call)
                self.counts.unfinished[call] = None
            if self._refuses(False):
                self.counts.unfinished.pop(call, None)
                self.members.discard(call)
                self._note_change()
                raise self.closed_error()
            call.start_clock()
            start()
        except BaseException:
            if call in self.counts.unfinished:
                interrupts.recover(call.cancel)
            raise

    def submit_uncounted(self, call: Call) -> None:
        """Give the backend a call that stands for admitted ones, such as their batch."""
        call.counts = self.uncounted
        if call.options.device is not None or self.backend.places_calls:
            self.backend.place(call)
        self.uncounted.unfinished[call] = None
        self.backend.submit(call)

    def free_workers(self) -> int:
        """An estimate, which is negative if calls are queued."""
        alone = len(self.counts.unfinished) - len(self.members)
        return self.size - max(alone, 0) - len(self.uncounted.unfinished)

    def _repair(self, call: Call) -> None:
        call.cancel()
        self.backend.repair()

    def add_group(self, group: TaskState) -> None:
        with self._lock:
            self._check_room()
            self.groups.add(group)
        if self._refuses(False):
            self.remove_group(group)
            raise self.closed_error()

    def remove_group(self, group: TaskState) -> None:
        self.groups.discard(group)
        self._note_change()

    def _refuses(self, admitted: bool) -> bool:
        return self.phase == CLOSED or (self.phase == DRAINING and not (admitted or current.job))

    def closed_error(self) -> RuntimeClosed:
        return ShutDown(f"pool {self.name!r} has been shut down, and takes no new work")

    def _has_room(self) -> bool:
        limit = self._max_queued
        return limit is None or len(self.counts.unfinished) < self.size + limit

    def _check_room(self) -> None:
        if not self._has_room() and current.job is None:
            self._rejected += 1
            raise Overloaded(
                f"pool {self.name!r} is full (max_queued={self._max_queued}); "
                "try later, or `await pool.ready()` before launching"
            )

    def refuse_if_full(self) -> None:
        """Ahead of `admit`, so that a refusal is cheap."""
        if not self._has_room():
            with self._lock:
                self._check_room()

    async def ready(self) -> None:
        if current.job is None and (self._ready_queues or not self._has_room()):
            await self._wait_for_room()
        if self._refuses(False):
            raise self.closed_error()

    async def _wait_for_room(self) -> None:
        """Only the first caller watches the pool, so a finished task wakes one of them, not all.

        Each event loop has a queue of its own, so that one that has stopped holds up no other.
        """
        loop, turn, queues = running_loop(), Signal(), self._ready_queues
        queue = queues.setdefault(loop, OrderedDict())
        queue[turn] = None
        try:
            await turn.until(lambda: next(iter(queue)) is turn)
            await self.changed.until(lambda: self._has_room() or self.phase != OPEN)
        finally:
            del queue[turn]
            if queue:
                next(iter(queue)).notify()
            else:
                del queues[loop]

    # Calls that end.

    def retire(self, call: Call) -> None:
        for observer in self.observers:
            observer(call)
        if not call.started:
            self.queue.note_stale(self.backend.wake)
        if self.changed.watchers or self._close_when_empty:
            self._note_change()

    def hold_shutdown(self) -> Action | None:
        """For a done callback. As with the standard pools, those of thread tasks are waited for."""
        return _ShutdownHold(self) if self.backend.in_process else None

    def callback_ran(self, token: object) -> None:
        self.callbacks.discard(token)
        if self.phase != OPEN:
            self.changed.notify()

    def _note_change(self) -> None:
        self.changed.notify()
        if self._close_when_empty and self.is_empty():
            self.close()

    def unfinished(self) -> list[TaskState]:
        return [*self.groups.copy(), *self.counts.unfinished.copy()]

    def calls(self) -> list[Call]:
        """The unfinished calls that the backend has been given."""
        calls = *self.counts.unfinished.copy(), *self.uncounted.unfinished.copy()
        return [call for call in calls if call not in self.members]

    def is_empty(self) -> bool:
        return not self.counts.unfinished and not self.groups

    def is_settled(self) -> bool:
        return self.is_empty() and self.has_run_callbacks()

    def has_run_callbacks(self) -> bool:
        return current.in_callback or not self.callbacks  # a callback would wait for itself

    def stats(self) -> dict[str, int]:
        calls = self.counts.unfinished.copy()
        running = sum(task in calls for call in self.backend.running() for task in call.tasks())
        return {
            "workers": self.backend.worker_count(),
            "max_workers": self.size,
            "queued": len(calls) - running,
            "running": running,
            **self.counts.ended,
            "rejected": self._rejected,
            **self.backend.stats(),
        }

    # The life cycle.

    def drain(self) -> None:
        with self._lock:
            self.phase = max(self.phase, DRAINING)
        self.changed.notify()
        for key in self.batchers.keyrefs():  # a copy, since another thread may add one
            if batcher := self.batchers.get(key() or self):
                batcher.stop_waiting()

    def close_when_empty(self) -> None:
        self._close_when_empty = True
        self._note_change()

    def close(self) -> None:
        with self._lock:
            self.phase = CLOSED
        self.backend.stop()

    def _after_fork(self) -> None:
        self.backend.after_fork()
        for task in self.unfinished():
            # Their waiters are the parent's, and their workers do not exist here.
            task.waiters.clear()
            task.outcome = failure = Failure(RuntimeClosed("this task is the parent process's"))
            task.phase = DONE
            failure.mark_seen()
        self._reset()


class _ShutdownHold:
    """The pool refers to it weakly, so that a callback which Ctrl-C has lost holds up nothing."""

    def __init__(self, pool: PoolState) -> None:
        self._pool = pool
        pool.callbacks.add(weakref.ref(self, pool.callback_ran))

    def __call__(self) -> None:
        self._pool.callback_ran(weakref.ref(self))


def _after_fork() -> None:
    for pool in list(all_pools):
        pool._after_fork()


os.register_at_fork(after_in_child=_after_fork)
