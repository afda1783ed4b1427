"""The queue of calls that wait for a worker: highest priority first, then oldest first.

Adding takes no lock, so it is safe from a signal handler or `__del__`. Takers lock only while
priorities are in use. A call that is cancelled stays in place, and `take` skips it.
"""

from __future__ import annotations

import heapq
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from towline.executors.core.call import Call
from towline.executors.core.task import QUEUED


class CallQueue:
    def __init__(self) -> None:
        self._plain: deque[Call[Any]] = deque()
        self._unsorted: deque[Call[Any]] = deque()
        self._ranked: list[tuple[float, float, int, Call[Any]]] = []
        self._lock = threading.RLock()
        self._dropped = 0

    def __len__(self) -> int:
        return len(self._plain) + len(self._unsorted) + len(self._ranked)

    def add(self, call: Call[Any]) -> None:
        (self._unsorted if call._options.priority else self._plain).append(call)

    def put_back(self, calls: Iterable[Call[Any]]) -> None:
        """Return calls to the front, the last to run first in `calls`."""
        for call in calls:
            (self._unsorted if call._options.priority else self._plain).appendleft(call)

    def take(self) -> Call[Any] | None:
        """Claim the next call."""
        while True:
            call = self._take_ranked() if self._unsorted or self._ranked else None
            if call is None:
                try:
                    call = self._plain.popleft()
                except IndexError:
                    if self._unsorted or self._ranked:
                        continue
                    return None
            if call._claim():
                return call

    def _take_ranked(self) -> Call[Any] | None:
        with self._lock:
            self._sort()
            if self._ranked and (self._ranked[0][0] < 0 or not self._plain):
                return heapq.heappop(self._ranked)[-1]
        return None

    def _sort(self) -> None:
        while self._unsorted:
            call = self._unsorted[0]
            heapq.heappush(self._ranked, (-call._options.priority, call._born, id(call), call))
            self._unsorted.remove(call)  # only now, so that the queue never looks empty

    def dropped_one(self) -> bool:
        """Note a call that left without `take`, and sweep once such calls are the most.

        True after a sweep, during which a worker may have found the queue empty.
        """
        self._dropped += 1
        if self._dropped < 256 + len(self) // 2:
            return False
        self._dropped = 0
        live: list[Call[Any]] = []
        try:
            for _ in range(len(self._plain)):
                if (call := self._plain.popleft())._state == QUEUED:
                    live.append(call)
        except IndexError:
            pass
        self._plain.extendleft(reversed(live))
        with self._lock:
            self._sort()
            self._ranked[:] = sorted(e for e in self._ranked if e[-1]._state == QUEUED)
        return True
