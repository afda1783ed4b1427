"""Starting a pool's workers, and ending them when their time has come.

Everything here runs under the supervisor's lock.
"""

from __future__ import annotations

import math
import selectors
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from towline.executors.core import background
from towline.executors.pool import CLOSED
from towline.executors.process import channel as words
from towline.executors.process import policy, recovery
from towline.executors.process.channel import Message
from towline.executors.process.child import Handle, Life, no_fork
from towline.executors.remote.request import open_error
from towline.guards.errors import WorkerCrashed, describe, log

if TYPE_CHECKING:
    from towline.executors.process.supervisor import Supervisor

_GOODBYE = 3.0  # seconds for a leaving worker's exit handlers
_POLL = 0.05  # seconds between looks at a process, where its exit cannot be waited on
_BACK_OFF = 1.0  # seconds without new starts, when some workers are fine and one cannot start


class Crew:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._pool = supervisor.pool
        self._workers = supervisor.workers
        self._dispatcher = supervisor.dispatcher
        self._write = supervisor.switchboard.write
        self._review_at = supervisor.review_at
        self.buried: set[Handle] = set()  # dead workers whose errands are still to run
        self.warm = 0  # workers to start although no call is waiting for them
        self.start_error: Callable[[], BaseException] | None = None
        self._failed_starts = 0
        self._no_starts_before = 0.0

    def hear(self, worker: Handle, message: Message) -> None:
        if message[0] == words.READY:
            worker.was_ready, worker.progress = True, monotonic()
            self._failed_starts = 0
            if worker.life is Life.STARTING:
                worker.life = Life.SERVING
                self._dispatcher.rest(worker)
            self._pool._changed.notify()
        elif message[0] == words.UNFIT:
            worker.was_ready = True  # so that its death is not taken for a second failure
            self.let_go(worker)
            self._start_failed(f"its initializer raised {message[1][0]}", message[1])
        elif message[0] == words.LEAVING:
            self.let_go(worker)
            self._dispatcher.recall(worker)

    def let_go(self, worker: Handle) -> None:
        if worker.life is Life.LEAVING:
            return
        worker.life = Life.LEAVING
        if worker in self._dispatcher.idle:
            self._dispatcher.idle.remove(worker)
        self._supervisor.switchboard.resume(worker)  # it has only so long to say the rest
        worker.kill_at = min(worker.kill_at or math.inf, monotonic() + _GOODBYE)
        self._review_at(0)

    # What comes due.

    def review(self) -> None:
        now = monotonic()
        for worker in self._workers.copy():
            if worker.exit_fd is None:
                if worker.process.poll() is not None:
                    recovery.bury(self._supervisor, worker)
                    continue
                if worker.sent or worker.life is not Life.SERVING:
                    self._review_at(now + _POLL)
            for when, action in self._deadlines(worker):
                if when <= now:
                    action(worker)
                else:
                    self._review_at(when)
        self._start_workers(now)

    def _deadlines(self, worker: Handle) -> list[tuple[float, Callable[[Handle], None]]]:
        due: list[tuple[float, Callable[[Handle], None]]] = []
        idle = worker in self._dispatcher.idle
        if worker.kill_at is not None:
            due.append((worker.kill_at, self._kill))
        if len(worker.sent) > 1 and not worker.stalled:
            due.append((worker.progress + policy.STALL, self._unstall))
        if worker.trim_at is not None:
            due.append((worker.trim_at, self._trim))
        if self._pool._phase == CLOSED and worker.life is not Life.LEAVING:
            due.append((0, self._dismiss if idle else self._kill))
        elif idle and self._pool._idle_timeout is not None:
            due.append((worker.progress + self._pool._idle_timeout, self._dismiss))
        return due

    def _kill(self, worker: Handle) -> None:
        self.let_go(worker)
        worker.kill_at = None
        worker.kill()

    def _dismiss(self, worker: Handle) -> None:
        self._write(worker, [(words.EXIT,)])
        self.let_go(worker)

    def _unstall(self, worker: Handle) -> None:
        worker.stalled = True
        self._dispatcher.recall(worker)

    def _trim(self, worker: Handle) -> None:
        if worker in self._dispatcher.idle:
            worker.trim_at = None
            if worker.channel.dock:
                worker.channel.dock.forget()
                self._write(worker, [(words.TRIM,)])
        else:
            worker.trim_at = monotonic() + 1
            self._review_at(worker.trim_at)

    # Starting.

    def want_workers(self) -> None:
        if len(self._workers) < self._pool._size:
            self._review_at(self._no_starts_before)

    def _start_workers(self, now: float) -> None:
        starting = sum(worker.life is Life.STARTING for worker in self._workers)
        wanted = max(len(self._pool._queue) - starting - len(self._dispatcher.idle), self.warm)
        wanted = min(wanted, self._pool._size - len(self._workers))
        if self._pool._phase == CLOSED or wanted <= 0:
            self.warm = 0
            self._pool._changed.notify()
        elif now < self._no_starts_before:
            self._review_at(self._no_starts_before)
        else:
            self._start_worker()
            self.warm = max(self.warm - 1, 0)
            self._review_at(0)  # one a turn, so that replies are not kept waiting

    def _start_worker(self) -> None:
        switchboard = self._supervisor.switchboard
        index = min(set(range(self._pool._size)) - {worker.index for worker in self._workers})
        try:
            with no_fork:
                worker = Handle(index, self._pool._environment(index), switchboard.write_soon)
                self._workers.append(worker)
        except Exception as error:
            self._start_failed(describe(error), error)
            return
        switchboard.connect(worker)
        if worker.exit_fd is not None:
            self._supervisor.selector.register(worker.exit_fd, selectors.EVENT_READ, worker)
        self._write(worker, [self._pool._setup])

    def died_starting(self, cause: str) -> None:
        self._failed_starts += 1
        if self._failed_starts >= policy.TRIES:
            self._start_failed(cause)
        else:
            self.warm += 1

    def _start_failed(self, reason: str, cause: Any = None) -> None:
        def failure() -> BaseException:
            error = WorkerCrashed(f"pool {self._pool._label!r} cannot start a worker: {reason}")
            error.__cause__ = open_error(cause) if isinstance(cause, tuple) else cause
            return error

        self.warm, self._failed_starts, self.start_error = 0, 0, failure
        self._pool._changed.notify()
        if any(worker.was_ready and worker.life is not Life.LEAVING for worker in self._workers):
            self._no_starts_before = monotonic() + _BACK_OFF
            background.errands.do(lambda: log().error("%s", failure()))
            return
        while call := self._pool._queue.take():
            background.errands.do(partial(lambda call: call._fail(failure()), call))
            call._ticket.landed = True
