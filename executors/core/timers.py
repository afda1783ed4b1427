"""Actions at deadlines. One thread keeps the time, and background threads run the actions.

That thread owns the heap. Others only append to the inbox and wake it, both of which are safe in
signal handlers. It sleeps until the next deadline, so an idle runtime uses no CPU.
"""

from __future__ import annotations

import heapq
import math
import os
from collections import deque
from queue import Empty, SimpleQueue
from time import monotonic

from towline.executors.core import background
from towline.executors.loops.interface import Action


class Timer:
    __slots__ = ("_action", "when")

    def __init__(self, delay: float, action: Action) -> None:
        """Call `action` in `delay` seconds."""
        self.when = monotonic() + delay
        self._action: Action | None = action
        _clock.add(self)

    def __lt__(self, other: Timer) -> bool:
        return self.when < other.when

    def cancel(self) -> None:
        self._action = None

    def _fire(self) -> None:
        action, self._action = self._action, None
        if action:
            action()


class _Clock:
    def __init__(self) -> None:
        self._inbox: deque[Timer] = deque()
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._wakes_at = math.inf
        self._permit = [None]  # taken for good by the first thread that starts

    def add(self, timer: Timer) -> None:
        self._inbox.append(timer)
        if timer.when < self._wakes_at or len(self._inbox) % 1024 == 0:
            self._wake.put(None)
        if self._permit:
            background.start_thread("towline-timers", self._run)

    def _run(self) -> None:
        try:
            self._permit.pop()
        except IndexError:
            return
        heap: list[Timer] = []
        sweep_at = 1024
        while True:
            self._wakes_at = math.inf  # from here on, whoever adds a timer wakes this thread
            while self._inbox:
                heapq.heappush(heap, self._inbox.popleft())
            if len(heap) > sweep_at:
                heap = sorted(timer for timer in heap if timer._action)
                sweep_at = 1024 + 2 * len(heap)
            while heap and heap[0].when <= monotonic():
                if (timer := heapq.heappop(heap))._action:
                    background.submit(timer._fire)
            self._wakes_at = heap[0].when if heap else math.inf
            try:
                pause = min(max(self._wakes_at - monotonic(), 0), 86400) if heap else None
                self._wake.get(timeout=pause)
            except Empty:
                pass


_clock = _Clock()
os.register_at_fork(after_in_child=_clock.__init__)  # type: ignore[misc]
