"""The streams of simulated devices. Each has a thread that runs its work, later than the call."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from towline.guards.locks import new_event, new_lock

_LATENCY = 0.001  # seconds before an idle stream starts, so that a missing wait shows


class WorkQueue:
    """What a stream's handle stands for. `faults` is shared by all the queues of a simulation."""

    def __init__(self, device: int, faults: dict[int, BaseException]) -> None:
        self.device, self._faults = device, faults
        self.is_destroyed = False
        self._work: deque[Callable[[], object]] = deque()
        self._lock = new_lock()
        self._busy = False

    def launch(self, kernel: Callable[[], object]) -> None:
        self._put(partial(self._execute, kernel))

    def _execute(self, kernel: Callable[[], object]) -> None:
        try:
            if self.device not in self._faults:
                kernel()
        except BaseException as error:
            self._faults[self.device] = error

    def _put(self, action: Callable[[], object]) -> None:
        self._check()
        with self._lock:
            self._work.append(action)
            idle, self._busy = not self._busy, True
        if idle:
            threading.Thread(target=self._run, name="simulated-stream", daemon=True).start()

    def _check(self) -> None:
        if self.is_destroyed:
            raise RuntimeError(f"a stream of cuda:{self.device} was used after it was destroyed")

    def _run(self) -> None:
        time.sleep(_LATENCY)
        while True:
            with self._lock:
                if not self._work:
                    self._busy = False
                    return
                action = self._work.popleft()
            action()
            del action

    def record(self) -> threading.Event:
        self._check()
        reached = new_event()
        with self._lock:
            if self._busy:
                self._put(reached.set)
            else:
                reached.set()
        return reached

    def wait_event(self, reached: threading.Event) -> None:
        if not reached.is_set():
            self._put(reached.wait)
