"""One thread that runs short actions at deadlines.

The thread owns the heap. Others only append to the inbox and ring the bell, both of which are safe
in signal handlers. It sleeps until the next deadline, so an idle runtime uses no CPU.
"""

from __future__ import annotations

import heapq
import math
import os
import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from time import monotonic

from towline.executors.core.current import here
from towline.guards.errors import log


class Timer:
    __slots__ = ("action", "when")

    def __init__(self, when: float, action: Callable[[], object]) -> None:
        self.when = when
        self.action: Callable[[], object] | None = action

    def __lt__(self, other: Timer) -> bool:
        return self.when < other.when

    def cancel(self) -> None:
        self.action = None


class _Clock:
    def __init__(self) -> None:
        self._inbox: deque[Timer] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._wakes_at = math.inf
        self._unstarted = threading.Lock()

    def add(self, timer: Timer) -> None:
        self._inbox.append(timer)
        if timer.when < self._wakes_at or len(self._inbox) % 1024 == 0:
            self._bell.put(None)
        if self._unstarted.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, name="towline-timers", daemon=True).start()
            except BaseException:
                self._unstarted.release()
                raise

    def _run(self) -> None:
        here.serving = True
        heap: list[Timer] = []
        sweep_at = 1024
        while True:
            self._wakes_at = math.inf  # from here on, anyone who adds a timer rings
            while self._inbox:
                heapq.heappush(heap, self._inbox.popleft())
            if len(heap) > sweep_at:
                heap = sorted(timer for timer in heap if timer.action)
                sweep_at = 1024 + 2 * len(heap)
            while heap and heap[0].when <= monotonic():
                _fire(heapq.heappop(heap))
            self._wakes_at = heap[0].when if heap else math.inf
            try:
                pause = min(max(self._wakes_at - monotonic(), 0), 86400) if heap else None
                self._bell.get(timeout=pause)
            except Empty:
                pass


def _fire(timer: Timer) -> None:
    action, timer.action = timer.action, None
    try:
        if action:
            action()
    except Exception:
        log().exception("a timer failed")


_clock = _Clock()


def after(delay: float, action: Callable[[], object]) -> Timer:
    """Call `action` in `delay` seconds. It must be quick, and must not be users' code."""
    timer = Timer(monotonic() + delay, action)
    _clock.add(timer)
    return timer


def _restart() -> None:
    global _clock
    _clock = _Clock()


os.register_at_fork(after_in_child=_restart)
