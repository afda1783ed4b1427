"""The thread that looks after a pool's workers, and the lock that all its parts work under.

    launcher --> queue --> dispatcher --> switchboard --> worker    crew: starts and dismisses it
    waiter <---- Task <--- dispatcher <-- switchboard <-----'       burial: settles what it owed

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

from towline.executors.core.current import here
from towline.executors.pool import CLOSED
from towline.executors.process import recovery
from towline.executors.process.child import Handle, Life
from towline.executors.process.lifecycle import Crew
from towline.executors.process.poller import Switchboard
from towline.executors.process.scheduler import Dispatcher

if TYPE_CHECKING:
    from towline.executors.process.pool import ProcessPool


class Supervisor:
    def __init__(self, pool: ProcessPool) -> None:
        self.pool = pool
        self.workers: list[Handle] = []
        # Never entered twice. An `RLock` knows its owner from the very moment that it is taken,
        # so Ctrl-C or a signal handler finds no gap in which it is held by nobody in particular.
        self.lock: Any = threading.RLock()
        self._next_review = 0.0
        self._requests: deque[Callable[[], object]] = deque()
        self._rung = False
        self._bell, self._rope = _socket.socketpair()
        self.selector = selectors.DefaultSelector()
        self.selector.register(self._bell, selectors.EVENT_READ)
        self.switchboard = Switchboard(self)
        self.dispatcher = Dispatcher(self)
        self.crew = Crew(self)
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
        lock = self.lock
        if lock._is_owned():  # we are in a signal handler or a finalizer
            self.request(action) if action else self.ring()
            return
        serving = here.serving
        held = True  # until known otherwise, since Ctrl-C can come just as `acquire` returns
        try:
            if not (held := lock.acquire(wait)):
                self.request(action) if action else self.ring()
                return
            here.serving = True
            if action:
                action()
            if not dispatch:
                self.ring()
            elif self.pool._queue:
                self.dispatcher.dispatch()
        except BaseException as error:
            self.recover(error)
            if not isinstance(error, Exception):
                raise
        finally:
            here.serving = serving
            if held:
                try:
                    lock.release()
                except RuntimeError:  # interrupted while it waited for the lock
                    pass

    def recover(self, error: BaseException) -> None:
        """A step was cut short: by a bug, a lack of memory or Ctrl-C."""
        self.request(partial(recovery.audit, self, error))

    # Under the lock.

    def run_requests(self) -> None:
        while self._requests:
            self._requests.popleft()()

    def review_at(self, when: float) -> None:
        if when < self._next_review:
            self._next_review = when
            if threading.get_ident() != self.thread.ident:
                self.ring()

    def _run(self) -> None:
        here.serving = True
        while self.workers or self.pool._phase != CLOSED:
            pause = max(self._next_review - monotonic(), 0)
            events = self.selector.select(None if pause == math.inf else min(pause, 86400))
            with self.lock:
                try:
                    self._turn(events)
                except Exception as error:
                    self.recover(error)
            del events
        with self.lock:
            self.switchboard.take_helm()
            self.close_descriptors()

    def _turn(self, events: list[tuple[selectors.SelectorKey, int]]) -> None:
        for key, _ in events:
            worker = key.data
            if worker is None:
                self._bell.recv(4096)
                self._rung = False
            elif worker is self.switchboard:
                worker.read_replies()
            elif worker.life is not Life.DEAD:
                recovery.bury(self, worker)
        self.run_requests()
        self.dispatcher.dispatch()
        if self._next_review <= monotonic():
            self._next_review = math.inf
            self.switchboard.review()
            self.crew.review()
            self.dispatcher.dispatch()

    def close_descriptors(self) -> None:
        """When the pool has closed, or in a forked child."""
        for worker in self.workers:
            worker.close()
            worker.process.returncode = 0  # not this process's child to wait for
        self.workers.clear()
        self.selector.close()
        self.switchboard.close()
        self._rope.close()
        self._bell.close()
