"""Splitting chunks that overrun, since a loop's items may be far slower than those measured.

A pool has one watchdog for all its loops, and that looks only at the calls that are running. So
its cost does not grow with the number of loops.
"""

from __future__ import annotations

import weakref
from functools import partial

from towline.executors.core.backend import Backend
from towline.executors.core.state import TaskState
from towline.executors.core.timers import Timer
from towline.guards.locks import new_lock

_lock = new_lock()


class Watchdog:
    def __init__(self) -> None:
        self._looks: dict[TaskState, int] = {}  # how often each chunk has been found running
        self._timer: Timer | None = None

    def watch(self, chunk: TaskState, backend: Backend, period: float) -> None:
        """Until `forget`."""
        self._looks[chunk] = 0
        self._look_later(backend, period)

    def _look_later(self, backend: Backend, period: float) -> None:
        with _lock:
            if self._looks and not self._timer:
                self._timer = Timer(period, partial(self._look, backend, period))

    def _look(self, backend: Backend, period: float) -> None:
        overdue = []
        with _lock:
            self._timer = None
            for chunk in backend.running():
                if chunk in self._looks:
                    self._looks[chunk] += 1
                    if self._looks[chunk] > 2:
                        overdue.append(chunk)
        self._look_later(backend, period)
        for chunk in overdue:
            chunk.split()

    def forget(self, chunk: TaskState) -> None:
        with _lock:
            self._looks.pop(chunk, None)


_watchdogs: weakref.WeakKeyDictionary[Backend, Watchdog] = weakref.WeakKeyDictionary()


def watchdog_of(backend: Backend) -> Watchdog:
    return _watchdogs.get(backend) or _watchdogs.setdefault(backend, Watchdog())
