"""The thread that starts a pool's workers, listens to them, and buries them.

    launcher --> queue --> dispatcher --> channel --> worker
    waiter <---- Task <--- dispatcher <-- channel <------'

One lock guards the workers' handles. The supervisor's thread takes it for each turn. Another thread
takes it through `act`, so that a call can go straight to an idle worker without waking anyone in
between. Whoever holds it never blocks and runs no users' code. Task's lock is taken inside it.
"""

from __future__ import annotations

import _socket
import math
import selectors
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from towline.executors import helpers, waiting
from towline.executors.call import Call
from towline.executors.here import here
from towline.executors.pool import CLOSED
from towline.executors.process import channel as words
from towline.executors.process import policy
from towline.executors.process.channel import Message
from towline.executors.process.dispatcher import Dispatcher
from towline.executors.process.handle import Handle, Life
from towline.executors.process.helm import TICK, Helm
from towline.executors.process.orders import open_error
from towline.executors.task import RUNNING
from towline.guards.errors import WorkerCrashed, describe, log

if TYPE_CHECKING:
    from towline.executors.process.pool import ProcessPool

_GOODBYE = 3.0  # seconds for a leaving worker's exit handlers
_POLL = 0.05  # seconds between looks at a process, where its exit cannot be waited on
_TRIES = 3  # starts that may fail in a row, and workers that may die before they start one call
_BACK_OFF = 1.0  # seconds without new starts, when some workers are fine and one cannot start


class Supervisor:
    def __init__(self, pool: ProcessPool) -> None:
        self.pool = pool
        self.workers: list[Handle] = []
        self.buried: set[Handle] = set()  # dead workers whose errands are still to run
        self.dispatcher = Dispatcher(self)
        self.lock = threading.Lock()
        self.holder = 0  # the thread that holds the lock
        self.warm = 0  # workers to start although no call is waiting for them
        self.start_error: Callable[[], BaseException] | None = None
        self._failed_starts = 0
        self._no_starts_before = 0.0
        self._next_review = 0.0
        self._requests: deque[Callable[[], object]] = deque()
        self._rung = False
        self._bell, self._rope = _socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._channels = selectors.DefaultSelector()  # apart, so that a loop can watch them too
        self._selector.register(self._channels, selectors.EVENT_READ, self)
        self._helm: Helm | None = None
        self._helm_asked = False  # since the last tick
        self.thread = threading.Thread(target=self._run, name="towline-supervisor", daemon=True)

    # From other threads.

    def ring(self) -> None:
        if not self._rung:
            self._rung = True
            try:
                self._rope.send(b".")
            except OSError:  # the pool has closed
                pass

    def request(self, action: Callable[[], object]) -> None:
        """Have the supervisor's thread run `action`."""
        self._requests.append(action)
        self.ring()

    def act(
        self, action: Callable[[], object] | None, wait: bool = True, dispatch: bool = True
    ) -> None:
        """Run `action` under the lock and dispatch, here and now if that is possible."""
        me = threading.get_ident()
        # Held by this very thread: we are in a signal handler or a finalizer.
        if self.holder == me or not self.lock.acquire(wait):
            self.request(action) if action else self.ring()
            return
        serving = here.serving
        try:
            self.holder, here.serving = me, True
            if action:
                action()
            if not dispatch:
                self.ring()
            elif self.pool._queue:
                self.dispatcher.dispatch()
        finally:
            self.holder, here.serving = 0, serving
            self.lock.release()

    def expect_waiter(self, loop: Any) -> None:
        helm = self._helm
        if loop is not None and helm is None:
            self.act(partial(self._give_helm, loop), wait=False)
        elif helm is not None and helm.loop() is loop:
            self._helm_asked = True
        elif loop is None and helm is not None:  # the helm's loop may be what is about to block
            self.request(self._take_helm)

    def _write_soon(self, worker: Handle, message: Message) -> None:
        self.request(lambda: None if worker.life is Life.DEAD else self.write(worker, [message]))

    def _read_for_helm(self) -> None:
        self._helm_asked = True
        self.act(self._read_replies)

    # Under the lock.

    def _give_helm(self, loop: Any) -> None:
        if self._helm is None and self.pool._phase != CLOSED and waiting.asyncio_loop() is loop:
            try:
                self._helm = Helm(loop, self._channels.fileno(), self._read_for_helm)
            except (OSError, NotImplementedError):  # the supervisor goes on reading, as ever
                return
            self._selector.unregister(self._channels)
            self._helm_asked = True
            self.review_at(monotonic() + TICK)

    def _take_helm(self) -> None:
        if self._helm is not None:
            self._helm.leave()
            self._helm = None
            self._selector.register(self._channels, selectors.EVENT_READ, self)

    def _read_replies(self) -> None:
        for key, mask in self._channels.select(0) if self.workers else ():
            self._serve(key.data, mask)

    def review_at(self, when: float) -> None:
        if when < self._next_review:
            self._next_review = when
            if self.holder != self.thread.ident:
                self.ring()

    def want_workers(self) -> None:
        if len(self.workers) < self.pool._size:
            self.review_at(self._no_starts_before)

    def write(self, worker: Handle, messages: list[Message]) -> None:
        channel = worker.channel
        stuck = bool(channel.unsent)
        try:
            channel.send(messages)
        except OSError:  # it has died, and its burial will recover the calls
            return
        if channel.unsent and not stuck:
            self._listen(worker, selectors.EVENT_READ | selectors.EVENT_WRITE)

    def _listen(self, worker: Handle, events: int) -> None:
        socket = worker.channel.socket
        if socket in self._channels.get_map():
            if events:
                self._channels.modify(socket, events, worker)
            else:
                self._channels.unregister(socket)

    def _run(self) -> None:
        here.serving = True
        while self.workers or self.pool._phase != CLOSED:
            pause = max(self._next_review - monotonic(), 0)
            events = self._selector.select(None if pause == math.inf else min(pause, 86400))
            with self.lock:
                self.holder = threading.get_ident()
                try:
                    self._turn(events)
                except Exception:
                    log().exception("the supervisor of pool %r failed", self.pool._label)
                self.holder = 0
            del events
        with self.lock:
            self._take_helm()
            self.close_descriptors()

    def _turn(self, events: list[tuple[selectors.SelectorKey, int]]) -> None:
        for key, _ in events:
            worker = key.data
            if worker is None:
                self._bell.recv(4096)
                self._rung = False
            elif worker is self:
                self._read_replies()
            elif worker.life is not Life.DEAD:
                self._bury(worker)
        while self._requests:
            self._requests.popleft()()
        self.dispatcher.dispatch()
        if self._next_review <= monotonic():
            self._review()
            self.dispatcher.dispatch()

    def _serve(self, worker: Handle, mask: int) -> None:
        try:
            if mask & selectors.EVENT_READ:
                self.dispatcher.receive(worker, worker.channel.receive())
            else:
                worker.channel.flush()
                if not worker.channel.unsent:
                    self._listen(worker, selectors.EVENT_READ)
        except BlockingIOError:
            pass
        except (EOFError, ConnectionError):
            if mask & selectors.EVENT_READ:
                self._listen(worker, 0)
                self._let_go(worker)

    def hear(self, worker: Handle, message: Message) -> None:
        if message[0] == words.READY:
            worker.was_ready, worker.progress = True, monotonic()
            self._failed_starts = 0
            if worker.life is Life.STARTING:
                worker.life = Life.SERVING
                self.dispatcher.rest(worker)
            self.pool._changed.notify()
        elif message[0] == words.UNFIT:
            worker.was_ready = True  # so that its death is not taken for a second failure
            self._let_go(worker)
            self._start_failed(f"its initializer raised {message[1][0]}", message[1])
        elif message[0] == words.LEAVING:
            self._let_go(worker)
            self.dispatcher.recall(worker)
        elif message[0] == words.HOME:
            worker.courier.carry(message[2], worker.sent.get(message[1]))

    def _let_go(self, worker: Handle) -> None:
        if worker.life is Life.LEAVING:
            return
        worker.life = Life.LEAVING
        if worker in self.dispatcher.idle:
            self.dispatcher.idle.remove(worker)
        worker.kill_at = min(worker.kill_at or math.inf, monotonic() + _GOODBYE)
        self.review_at(0)

    def _review(self) -> None:
        """Do what has come due."""
        self._next_review = math.inf
        now = monotonic()
        if self._helm:
            self._read_replies()
            if not self._helm_asked:
                self._take_helm()
            self._helm_asked = False
            self.review_at(now + TICK)
        for worker in self.workers.copy():
            if worker.exit_fd is None:
                if worker.process.poll() is not None:
                    self._bury(worker)
                    continue
                if worker.sent or worker.life is not Life.SERVING:
                    self.review_at(now + _POLL)
            for when, action in self._deadlines(worker):
                if when <= now:
                    action(worker)
                else:
                    self.review_at(when)
        self._start_workers(now)

    def _deadlines(self, worker: Handle) -> list[tuple[float, Callable[[Handle], None]]]:
        due: list[tuple[float, Callable[[Handle], None]]] = []
        idle = worker in self.dispatcher.idle
        if worker.kill_at is not None:
            due.append((worker.kill_at, self._kill))
        if len(worker.sent) > 1 and not worker.stalled:
            due.append((worker.progress + policy.STALL, self._unstall))
        if worker.trim_at is not None:
            due.append((worker.trim_at, self._trim))
        if self.pool._phase == CLOSED and worker.life is not Life.LEAVING:
            due.append((0, self._dismiss if idle else self._kill))
        elif idle and self.pool._idle_timeout is not None:
            due.append((worker.progress + self.pool._idle_timeout, self._dismiss))
        return due

    def _kill(self, worker: Handle) -> None:
        self._let_go(worker)
        worker.kill_at = None
        worker.kill()

    def _dismiss(self, worker: Handle) -> None:
        self.write(worker, [(words.EXIT,)])
        self._let_go(worker)

    def _unstall(self, worker: Handle) -> None:
        worker.stalled = True
        self.dispatcher.recall(worker)

    def _trim(self, worker: Handle) -> None:
        if worker in self.dispatcher.idle:
            worker.trim_at = None
            worker.channel.open_dock().forget()
            self.write(worker, [(words.TRIM,)])
        else:
            worker.trim_at = monotonic() + 1
            self.review_at(worker.trim_at)

    def forget(self, key: int) -> None:
        """A loop has ended, so workers can drop its function."""
        for worker in self.workers:
            if key in worker.functions:
                worker.functions.remove(key)
                self.write(worker, [(words.FORGET, key)])

    def _start_workers(self, now: float) -> None:
        starting = sum(worker.life is Life.STARTING for worker in self.workers)
        wanted = max(len(self.pool._queue) - starting - len(self.dispatcher.idle), self.warm)
        wanted = min(wanted, self.pool._size - len(self.workers))
        if self.pool._phase == CLOSED or wanted <= 0:
            self.warm = 0
            self.pool._changed.notify()
        elif now < self._no_starts_before:
            self.review_at(self._no_starts_before)
        else:
            self._start_worker()
            self.warm = max(self.warm - 1, 0)
            self.review_at(0)  # one a turn, so that replies are not kept waiting

    def _start_worker(self) -> None:
        index = min(set(range(self.pool._size)) - {worker.index for worker in self.workers})
        try:
            worker = Handle(index, self.pool._environment(index), self._write_soon)
        except Exception as error:
            self._start_failed(describe(error), error)
            return
        self.workers.append(worker)
        self._channels.register(worker.channel.socket, selectors.EVENT_READ, worker)
        if worker.exit_fd is not None:
            self._selector.register(worker.exit_fd, selectors.EVENT_READ, worker)
        self.write(worker, [self.pool._setup])

    def _start_failed(self, reason: str, cause: Any = None) -> None:
        def failure() -> BaseException:
            error = WorkerCrashed(f"pool {self.pool._label!r} cannot start a worker: {reason}")
            error.__cause__ = open_error(cause) if isinstance(cause, tuple) else cause
            return error

        self.warm, self._failed_starts, self.start_error = 0, 0, failure
        self.pool._changed.notify()
        if any(worker.was_ready and worker.life is not Life.LEAVING for worker in self.workers):
            self._no_starts_before = monotonic() + _BACK_OFF
            helpers.errands.do(partial(log().error, "%s", reason))
            return
        while call := self.pool._queue.take():
            helpers.errands.do(partial(lambda call: call._fail(failure()), call))

    def _bury(self, worker: Handle) -> None:
        worker.kill_group()  # its children, while the zombie still holds the group's number
        worker.process.wait()
        try:
            while True:  # replies that it wrote before it died
                self.dispatcher.receive(worker, worker.channel.receive())
        except (EOFError, OSError):
            pass
        self._let_go(worker)
        self._listen(worker, 0)
        if worker.exit_fd is not None:
            self._selector.unregister(worker.exit_fd)
        worker.life = Life.DEAD
        self.workers.remove(worker)
        cause = worker.cause_of_death()
        unstarted, started = worker.recall(), list(worker.sent.values())
        worker.close()
        self.review_at(0)
        self.pool._changed.notify()
        if not worker.was_ready and self.pool._phase != CLOSED:
            self._failed_starts += 1
            if self._failed_starts >= _TRIES:
                self._start_failed(cause)
            else:
                self.warm += 1
        self.warm += bool(started)
        if unstarted and not started and worker.process.returncode:
            # Perhaps it died of reading this call, which must not go round for ever.
            self._after_crash(worker, unstarted.pop(0), cause, _TRIES)
        self.dispatcher.requeue(unstarted)
        for call in started:
            self._after_crash(worker, call, cause, call._options.retries)
        self.buried.add(worker)
        worker.courier.dismiss(partial(self._laid_to_rest, worker))

    def _laid_to_rest(self, worker: Handle) -> None:
        self.buried.discard(worker)
        self.pool._changed.notify()

    def _after_crash(self, worker: Handle, call: Call[Any], cause: str, retries: int) -> None:
        if call._state != RUNNING:
            worker.courier.after(partial(call._end, None))
        elif call._ticket.crashes < retries:
            call._ticket.crashes += 1
            self.dispatcher.requeue([call])
        else:
            error = WorkerCrashed(f"task {call._name()!r} was lost: {cause}")
            worker.courier.after(partial(call._fail, error))

    def close_descriptors(self) -> None:
        """When the pool has closed, or in a forked child."""
        for worker in self.workers:
            worker.close()
            worker.process.returncode = 0  # not this process's child to wait for
        self.workers.clear()
        self._selector.close()
        self._channels.close()
        self._rope.close()
        self._bell.close()
