"""The queue of calls that wait for a worker: highest priority first, then oldest first.

Adding takes no lock, so it is safe in a signal handler or a finalizer. Takers lock only while
priorities are in use. A call that leaves in another way, as by a cancellation, stays in the queue
as a stale entry. So does a second entry for one call: only one taker can claim it.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Sequence
from functools import partial

from towline.executors.core import background
from towline.executors.core.call import Call
from towline.executors.core.state import QUEUED
from towline.executors.loops.interface import Action
from towline.guards.locks import new_lock

_lock = new_lock()


class CallQueue:
    def __init__(self) -> None:
        self._plain: deque[Call] = deque()
        self._unsorted: deque[Call] = deque()
        self._ranked: list[tuple[float, float, int, Call]] = []
        self._stale = 0
        # `bool(self)`, with no call of Python code.
        self.has_entries = partial(any, (self._plain, self._unsorted, self._ranked))

    def __len__(self) -> int:
        """With the stale entries."""
        return len(self._plain) + len(self._unsorted) + len(self._ranked)

    def add(self, call: Call) -> None:
        (self._unsorted if call.options.priority else self._plain).append(call)

    def put_back(self, calls: Sequence[Call]) -> None:
        """Return calls to the front, in their order."""
        for call in reversed(calls):
            (self._unsorted if call.options.priority else self._plain).appendleft(call)

    def take(self) -> Call | None:
        """Claim the next call."""
        while True:
            try:  # `pop` in line, for when there are no priorities
                call = self.pop() if self._unsorted or self._ranked else self._plain.popleft()
            except IndexError:
                call = self.pop() if self._unsorted or self._ranked else None
            if call is None or call.claim():
                return call

    def pop(self) -> Call | None:
        """The next entry, which may be stale."""
        while True:
            if self._unsorted or self._ranked:
                with _lock:
                    self._sort()
                    if self._ranked and (self._ranked[0][0] < 0 or not self._plain):
                        return heapq.heappop(self._ranked)[-1]
            try:
                return self._plain.popleft()
            except IndexError:
                if not (self._unsorted or self._ranked):
                    return None

    def top_priority(self) -> float:
        """That of the next entry."""
        if not (self._unsorted or self._ranked):
            return 0
        with _lock:
            self._sort()
            top = -self._ranked[0][0] if self._ranked else 0
        return max(top, 0) if self._plain else top

    def calls(self) -> list[Call]:
        """The entries that are not stale, in no set order."""
        entries = *self._plain.copy(), *self._unsorted.copy(), *(e[-1] for e in self._ranked.copy())
        return [call for call in entries if call.phase == QUEUED]

    def _sort(self) -> None:
        while self._unsorted:
            call = self._unsorted[0]
            heapq.heappush(self._ranked, (-call.options.priority, call.created, id(call), call))
            self._unsorted.remove(call)  # only now, so that the queue never looks empty

    def note_stale(self, wake: Action) -> None:
        """Sweep once most entries are stale. A worker may then find none, so `wake` follows."""
        self._stale += 1
        if self._stale >= 256 and self._stale >= len(self) // 2:
            self._stale = 0
            background.submit(lambda: (self._sweep(), wake()))

    def _sweep(self) -> list[Call]:
        """Returns all the entries, so that their finalizers run only after the wake."""
        entries: list[Call] = []
        try:
            for _ in range(len(self._plain)):
                entries.append(self._plain.popleft())
        except IndexError:
            pass
        self._plain.extendleft([call for call in reversed(entries) if call.phase == QUEUED])
        with _lock:
            self._sort()
            entries += [entry[-1] for entry in self._ranked]
            self._ranked[:] = sorted(entry for entry in self._ranked if entry[-1].phase == QUEUED)
        return entries
