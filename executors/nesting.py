"""Which call a thread takes next, when tasks wait for other tasks.

A task that waits gives up its slot but keeps its thread. If new tasks took those slots, every one
of them could come to wait, each on a thread of its own. So there are two rules:

- Subtasks go before new tasks, and the deepest go first.
- A depth of nesting is *full* while `size` of its tasks wait. No more of its tasks start then.

Threads therefore grow with the depth, not with the number of tasks. Nothing deadlocks, because
whatever a task waits for is promoted to a greater depth than the waiter's, and the greatest depth
is never full. For tasks that depend on each other in ways that we cannot see, the limit is raised
for as long as it keeps the oldest call from starting.

Every call is in the pool's queue, and a subtask has a second entry here. `add` takes no lock. The
counts are changed under `_lock`, and only by worker and background threads.
"""

from __future__ import annotations

from collections import Counter
from operator import attrgetter

from towline.executors.core.call import Call
from towline.executors.core.queue import CallQueue
from towline.executors.core.timers import Timer
from towline.executors.loops.interface import Action
from towline.guards.locks import new_lock

_RAISE_AFTER = (
    0.25  # seconds before the limit is first raised; each further raise takes this longer
)


class Nesting:
    def __init__(self, queue: CallQueue, size: int, wake: Action) -> None:
        self._queue, self._size, self._wake = queue, size, wake
        self.subtasks: dict[int, CallQueue] = {}  # by depth
        self.full: frozenset[int] = frozenset()
        self._waiting: Counter[int] = Counter()
        self._extra = 0
        self._watching = False
        self._lock = new_lock()

    def add(self, call: Call, depth: int) -> None:
        while True:
            level = self.subtasks.get(depth)
            if level is None:
                level = self.subtasks.setdefault(depth, CallQueue())
            level.add(call)
            if self.subtasks.get(depth) is level:  # or `take` dropped it just then, as empty
                return

    def has_work(self) -> bool:
        full = self.full
        if self._queue and 0 not in full:
            return True
        levels = self.subtasks and self.subtasks.copy()
        return bool(levels) and any(level and depth not in full for depth, level in levels.items())

    def take(self) -> Call | None:
        """Claim the next call, and set its depth to the one that it counts against."""
        full = self.full
        for depth, level in sorted(self.subtasks.copy().items(), reverse=True):
            while level and depth not in full:
                if 0 not in full and self._queue.top_priority() > max(level.top_priority(), 0):
                    break
                call = level.pop()
                parent = call and call.parent  # read once, since a cancellation clears it
                # One whose parent has ended waits its turn, or a chain of them would starve others.
                if call and (call.needed or (parent and not parent.is_done())):  # noqa: SIM102
                    if call.claim():
                        call.depth = depth
                        self._queue.note_stale(self._wake)
                        return call
            if not level and (dropped := self.subtasks.pop(depth, None)):
                for late in dropped.calls():  # added just now, perhaps to a newer queue
                    self.add(late, depth)
        call = None if 0 in full else self._queue.take()
        if call:
            call.depth = 0
        return call

    def ran_inline(self, depth: int) -> None:
        """A subtask has been claimed without `take`."""
        self._queue.note_stale(self._wake)
        if (level := self.subtasks.get(depth)) is not None:
            level.note_stale(self._wake)

    def count_waiting(self, depth: int, change: int) -> None:
        with self._lock:
            self._waiting[depth] += change
            if not self._waiting[depth]:
                del self._waiting[depth]
            if (self._waiting[depth] >= self._size + self._extra) != (depth in self.full):
                self.full ^= {depth}
            watch = bool(self.full) and not self._watching
            self._watching |= watch
        if watch:
            self._watch_later(None)

    def _watch_later(self, oldest: float | None) -> None:
        Timer(_RAISE_AFTER * (self._extra + 1), lambda: self._watch(oldest))

    def _watch(self, oldest_before: float | None) -> None:
        oldest = min(map(attrgetter("created"), self._queue.calls()), default=None)
        with self._lock:
            if self.full and oldest is not None and oldest_before in (oldest, None):
                self._extra += 1
            elif not self._waiting:
                self._extra = 0
            limit = self._size + self._extra
            self.full = frozenset(depth for depth, n in self._waiting.items() if n >= limit)
            again = self._watching = bool(self.full or self._extra)
        if again:
            self._watch_later(oldest)
        self._wake()
