"""`Batcher`: gathers the calls of one function on one pool, and sends them as batches.

Its bookkeeping is done in updates, which a `Serial` runs one at a time, as a `Group`'s are.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from towline.executors.core import background, interrupts
from towline.executors.core.admission import PoolState
from towline.executors.core.call import Part
from towline.executors.core.invoke import NO_KEYWORDS
from towline.executors.core.options import Options
from towline.executors.core.outcome import Failure, deliverable
from towline.executors.core.serial import Serial
from towline.executors.core.state import NO_SNAPSHOT, QUEUED, RUNNING
from towline.executors.core.timers import Timer
from towline.executors.loops.interface import Action
from towline.guards.context.snapshot import fresh_copy
from towline.serving.batch_calls import Batch, Member, Turn
from towline.serving.batch_runner import BatchRunner

_LONGEST_HOLD = 0.005  # seconds
_NO_WAIT = 1e-9  # seconds; with 0, the waiting calls would be split among the workers
_FRONT = 1e-9  # added to the priority of a batch that has waited for its turn


class Limits(NamedTuple):
    max_size: int
    max_wait: float


def batch_size(limits: Limits, calls: int, workers: int) -> int:
    """`calls` wait or run on `workers`. A batch takes only its share, so that all of them work."""
    return limits.max_size if limits.max_wait else min(limits.max_size, -(-calls // workers))


class _Waiting:
    """The members that have one key, oldest first."""

    def __init__(self, key: object) -> None:
        self.key = key
        self.members: OrderedDict[Member, None] = OrderedDict()
        self.timer: Timer | None = None


class Batcher:
    def __init__(
        self, pool: PoolState, fn: Callable[..., Any], limits: Limits, options: Options
    ) -> None:
        self._pool, self._limits = pool, limits
        self._runner = BatchRunner(fn, not pool.backend.in_process)
        # Timeouts and retries are the members' own.
        self._options = options.replace(timeout=None, retries=0, retry_on=(), backoff=0, wait=True)
        self._updates = Serial()
        self._by_key: dict[object, _Waiting] = {}
        self._by_member: dict[Member, _Waiting] = {}
        self._ready: OrderedDict[_Waiting, None] = OrderedDict()  # full, or past `max_wait`
        self._batches: set[Batch] = set()  # each holds a worker
        self._turn: Turn | None = None
        self._has_turn = False
        self._depth = 0  # if waiting members are needed by tasks that hold threads

    # On any thread.

    def add(self, member: Member) -> None:
        self._update(partial(self._add, member))

    def stopped(self, member: Member) -> None:
        self._update_soon(partial(self._stopped, member))

    def promoted(self, member: Member) -> None:
        self._update_soon(partial(self._promoted, member))

    def stop_waiting(self) -> None:
        """The pool is draining, so no further calls are to be expected."""
        self._update(self._stop_waiting)

    def _update(self, action: Action) -> None:
        self._updates.actions.append(partial(self._apply, action))
        self._updates.run()

    def _update_soon(self, action: Action) -> None:
        background.call_unless_service(partial(self._update, action))

    # The rest is within updates, which Ctrl-C can repeat.

    def _apply(self, action: Action) -> None:
        try:
            action()
            if len(self._updates.actions) == 1:  # else the last one will
                self._advance()
        except Exception as error:  # such as a `MemoryError`, which a repeat would only raise again
            for member in [*self._by_member, *(m for b in self._batches for m in b.members)]:
                member.stop(member.failure(copy.copy(error)))

    def _add(self, member: Member) -> None:
        key = member if member.is_alone else getattr(member, "key", None)
        if member.phase != QUEUED:
            return
        waiting = self._by_key.get(key) or self._by_key.setdefault(key, _Waiting(key))
        waiting.members[member], self._by_member[member] = None, waiting
        self._review(waiting)
        ancestor: Any = member.parent
        while ancestor is not None:
            if ancestor in self._batches:
                ancestor.is_waiting = True
            ancestor = getattr(ancestor, "parent", None)

    def _review(self, waiting: _Waiting) -> None:
        """Bring `_ready` and the timer into line with the members."""
        if waiting.members:
            oldest = next(iter(waiting.members))
            left = oldest.created + self._limits.max_wait - monotonic()
            if left <= 0 or oldest.is_alone or len(waiting.members) >= self._limits.max_size:
                self._ready[waiting] = None
                return
            if not waiting.timer:
                waiting.timer = Timer(left, partial(self._update, partial(self._time_up, waiting)))
        else:
            if self._by_key.get(waiting.key) is waiting:
                del self._by_key[waiting.key]
            if waiting.timer:
                waiting.timer.cancel()
        self._ready.pop(waiting, None)

    def _stop_waiting(self) -> None:
        self._limits = self._limits._replace(max_wait=min(self._limits.max_wait, _NO_WAIT))
        for waiting in list(self._by_key.values()):
            self._review(waiting)

    def _time_up(self, waiting: _Waiting) -> None:
        waiting.timer = None
        self._review(waiting)

    def _stopped(self, member: Member) -> None:
        if waiting := self._by_member.pop(member, None):
            waiting.members.pop(member, None)
            self._review(waiting)
        elif batch := member.batch:
            is_wanted = any(each.phase == RUNNING for each in batch.members)
            batch.withdraw() if is_wanted else batch.cancel()

    def _promoted(self, member: Member) -> None:
        self._depth = max(self._depth, member.depth)
        if call := member.batch or self._turn:
            call.promote(member.depth)

    # Sending batches.

    def _advance(self) -> None:
        pool = self._pool
        while self._ready:
            own = [batch for batch in self._batches if not batch.is_waiting]
            if (room := pool.parallelism() - len(own)) <= 0:
                return
            free = min(room, pool.free_workers() + bool(self._turn))
            if free <= 0 and not self._has_turn:
                self._wait_for_turn()
                return
            running = sum(len(batch.members) for batch in own if not batch.is_done())
            calls, workers = len(self._by_member) + running, len(own) + max(free, 1)
            self._send(next(iter(self._ready)), batch_size(self._limits, calls, workers))
        self._has_turn, self._depth = False, 0
        if self._turn:
            self._turn.cancel()

    def _wait_for_turn(self) -> None:
        if not self._turn:
            first, state = next(iter(next(iter(self._ready)).members)), fresh_copy(NO_SNAPSHOT)
            turn = Turn(first, self._pool, int, (), NO_KEYWORDS, state, self._options)
            turn.parent, turn.depth, turn.needed = None, self._depth, bool(self._depth)
            self._submit(
                turn, partial(self._take_turn, turn), partial(setattr, self, "_turn", turn)
            )

    def _take_turn(self, turn: Turn) -> None:
        if type(turn.outcome) is Failure:
            turn.outcome.mark_seen()
        if self._turn is turn:
            self._turn, self._has_turn = None, True

    def _send(self, waiting: _Waiting, size: int) -> None:
        members: list[Member] = []
        try:
            while waiting.members and len(members) < size:
                member = next(iter(waiting.members))
                members.append(member)
                if not member.claim():
                    members.pop()
                del waiting.members[member]
                self._by_member.pop(member, None)
            self._ready.pop(waiting, None)  # other keys go next
            self._review(waiting)
            if members:
                self._send_batch(members)
        except BaseException:
            for member in members:
                interrupts.recover(partial(self._update, partial(self._repair, member)))
            self._review(waiting)
            raise

    def _repair(self, member: Member) -> None:
        if member.batch is None and member.phase != QUEUED:
            member.wait_again()

    def _send_batch(self, members: list[Member]) -> None:
        options = self._options
        if self._has_turn:
            self._has_turn, options = False, options.replace(priority=options.priority + _FRONT)
        batch = Batch(members, self._runner, members[0].key.state_for(members), options)

        def record() -> None:
            self._batches.add(batch)
            for member in members:
                member.batch = batch

        self._submit(batch, partial(self._reap, batch), record)

    def _submit(self, call: Part, when_done: Action, record: Action) -> None:
        call.subscribe(partial(self._update_soon, when_done))
        try:
            record()
            self._pool.submit_uncounted(call)
        except Exception as error:
            call.fail(deliverable(error))
        except BaseException:
            interrupts.recover(call.cancel)
            raise

    def _reap(self, batch: Batch) -> None:
        if batch not in self._batches:
            return
        batch.hand_out()
        members, batch.members = batch.members, []
        release = partial(self._update, partial(self._batches.discard, batch))
        # A few calls would take the worker from the many whose callers are about to call again.
        is_worth_holding = 2 * len(self._by_member) < len(members) > 2 and not self._limits.max_wait
        loop = members[-1].loop if is_worth_holding else None
        if loop and not loop.is_blocked and _after_waiters(loop, release):
            Timer(_LONGEST_HOLD, release)
        else:
            self._batches.discard(batch)


def _after_waiters(loop: Any, action: Action) -> bool:
    """The first turn of the loop resolves the waiters' futures, and the next resumes them."""
    return bool(loop.call_soon(partial(loop.call_soon, action)))
