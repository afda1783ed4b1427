"""A registry's values in this process, and their passage from one owner to the next.

    a live thread's slot --it ends--> the estate --the heir calls get()--> the heir's slot
    a worker's slots --it retires or dies--^         a fold that raises --> stranded

Only its own thread changes a live thread's value. The estate belongs to nobody, so any thread may
fold into it. The heir is the oldest live thread, and readers count the estate as the heir's.

A thread that ends only joins `ended`: it takes no lock and runs no users' code, because that also
happens inside `fork`. Whoever next holds the ledger settles the rest. Values move only under the
ledger's lock and readers hold it too, so they see each value exactly once. A slot's lock makes
`add` and `set` whole, and is taken inside the ledger's.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from towline.guards.context import back_channel
from towline.guards.errors import describe, log
from towline.guards.registry import folding
from towline.guards.registry.folding import Fold, plus

GONE: Any = object()
NO_HEIR = "retired"

# In a worker: the ledgers with something to send home.
changed: dict[Ledger, None] = {}
_everywhere: weakref.WeakSet[Ledger] = weakref.WeakSet()


def _in_worker() -> bool:
    channel = back_channel.current()
    return channel is not None and not channel.per_task


class Slot:
    """One value. A worker clears `quick` and `exposed` when it has sent the value home."""

    __slots__ = (
        "added",
        "bare",
        "due",
        "exposed",
        "lent",
        "lock",
        "news",
        "number",
        "owner",
        "quick",
        "value",
    )

    def __init__(self, owner: Hashable, value: Any, number: int) -> None:
        self.owner, self.value, self.number = owner, value, number
        self.lock = threading.RLock()
        self.due = False  # the estate is waiting for this slot's thread
        self.quick = False  # `add` has nothing to do but `+=`
        self.bare = False  # nor even to lock: the value is a number, and no worker has to send it
        self.exposed = False  # `get` has nothing to do but return the value
        self.lent = False  # users' code has had the value itself, at some time
        self.news = True  # it has changed since it was sent home
        self.added: Any = None  # if not `None`, the whole of that change


class _Life:
    """Only a thread's own locals hold this, so it goes when the thread ends."""

    __slots__ = ("_ended", "_keeps", "_slot")

    def __init__(self, slot: Slot, ended: deque[Slot], keeps: Callable[[Any], bool]) -> None:
        self._slot, self._ended, self._keeps = slot, ended, keeps

    def __del__(self, gone: object = GONE, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if exiting():  # the modules that `keeps` needs may already be empty
            return
        if not self._keeps(self._slot.value):
            self._slot.value = gone  # now, since it may be as large as a model
        self._ended.append(self._slot)


class Ledger:
    def __init__(self, factory: Callable[[], Any], fold: bool | Fold, label: str) -> None:
        self.factory, self.label = factory, label
        self.folds = fold is not False
        self.fold: Fold = plus if isinstance(fold, bool) else folding.checked(fold)
        self.keeps = folding.outlives_thread if fold is True else lambda _: fold is not False
        self.ended: deque[Slot] = deque()
        self.threads: dict[Slot, None] = {}  # oldest first
        self.workers: dict[back_channel.Sender, dict[tuple[Hashable, int], Slot]] = {}
        self._estate: Slot | None = None
        self._stranded: list[Slot] = []
        self._lock = threading.RLock()
        self._depth = 0
        self._complaint: Exception | None = None
        self._count = 0
        _everywhere.add(self)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the ledger, with the values of the threads that have ended settled."""
        with self._lock:
            self._depth += 1
            try:
                # Not from inside a fold, as when it reads the registry or a finalizer does.
                while self.ended and self._depth == 1:
                    slot = self.ended.popleft()
                    self.threads.pop(slot, None)
                    self.bequeath(slot)
                yield
            finally:
                self._depth -= 1
                if self._estate and self.threads:
                    next(iter(self.threads)).due = True
            complaint, self._complaint = self._complaint, None
        if complaint:  # outside the lock, since a log handler may use this registry
            log().error(
                "%s could not fold two values (%s). Both are kept: see its snapshot()",
                *(self.label, describe(complaint)),
                exc_info=complaint,
            )

    # For a slot's own thread.

    def join(self, local: threading.local, value: Any) -> Slot:
        thread = threading.current_thread()
        with self.held():
            slot = self.new_slot(thread, value)
            self.threads[slot] = None
            local.slot, local.life = slot, _Life(slot, self.ended, self.keeps)
        return slot

    def add(self, slot: Slot, x: Any) -> None:
        """The slow half of `add`, under the slot's lock."""
        added, slot.added = slot.added, None  # if this fails halfway, the whole value is sent
        self._mark(slot)
        size = len(slot.value) if type(added) is list else 0
        slot.value = self.fold(slot.value, x)
        if added is not None:
            slot.added = plus(added, slot.value[size:] if type(added) is list else x)
        elif self.fold is plus:
            slot.bare = type(slot.value) in folding.NUMBERS and not _in_worker()
            slot.quick = not (slot.bare or folding.counts_like_counter(slot.value))

    def expose(self, slot: Slot) -> None:
        """Users' code has the value itself, and may change it in any way."""
        with slot.lock:
            slot.exposed = slot.lent = True
            slot.added = None
            self._mark(slot)

    def inherit(self, slot: Slot) -> None:
        with self.held():
            if self._depth > 1:
                return
            slot.due = False
            if self._estate and slot is next(iter(self.threads)):
                estate, self._estate = self._estate, None
                if self.keeps(slot.value):
                    self._absorb(slot, estate)
                else:  # it would be dropped along with the heir's own value
                    self._strand(estate)

    def _mark(self, slot: Slot) -> None:
        slot.news = True
        self.touch()

    def touch(self) -> None:
        if self.folds and _in_worker():
            changed[self] = None

    def was_used(self) -> bool:
        return self._count > 0

    # While it is held.

    def new_slot(self, owner: Hashable, value: Any) -> Slot:
        self._count += 1
        return Slot(owner, value, self._count)

    def slots(self) -> list[Slot]:
        workers = (slot for slots in self.workers.values() for slot in slots.values())
        return [*self.threads, *filter(None, [self._estate]), *workers, *self._stranded]

    def owner_of(self, slot: Slot) -> Hashable:
        heir = next(iter(self.threads), None) if slot is self._estate else None
        return (heir or slot).owner

    def bequeath(self, slot: Slot) -> None:
        """The owner of `slot` is gone."""
        if slot.value is GONE or not self.keeps(slot.value):
            return
        if self._estate is None:
            try:  # not the value itself, which users' code may still have
                self._estate = self.new_slot(NO_HEIR, self.factory())
            except Exception as error:
                self._strand(slot, error)
                return
            if not self._absorb(self._estate, slot):
                self._estate = None
        else:
            self._absorb(self._estate, slot)

    def _absorb(self, into: Slot, other: Slot) -> bool:
        with into.lock:
            into.added, into.quick, into.bare = None, False, False
            self._mark(into)
            try:
                merge(self.fold, into, other)
            except BaseException as error:
                self._strand(other, error if isinstance(error, Exception) else None)
                if not isinstance(error, Exception):
                    raise
                return False
        return True

    def _strand(self, slot: Slot, error: Exception | None = None) -> None:
        if not self._stranded:
            self._complaint = error
        slot.owner, slot.added = f"unfolded {len(self._stranded) + 1}", None
        self._mark(slot)
        self._stranded.append(slot)

    def _after_fork(self) -> None:
        """The threads that held these locks are gone, and the workers are the parent's."""
        self._lock, self._depth = threading.RLock(), 0
        for slot in self.slots():
            slot.lock = threading.RLock()
        for slots in self.workers.values():
            self.ended.extend(slots.values())
        self.workers = {}


def merge(fold: Fold, into: Slot, other: Slot) -> None:
    """Fold `other` into `into`. If that raises, each still holds what it did."""
    backup = None
    if not folding.is_all_or_nothing(fold, into.value, other.value):
        try:
            backup = folding.duplicate(into.value), folding.duplicate(other.value)
        except Exception:  # values that cannot be copied can still be folded
            pass
    try:
        into.value = fold(into.value, other.value)
    except BaseException:
        if backup:
            into.value, other.value = backup
        raise


def _after_fork() -> None:
    changed.clear()
    for ledger in list(_everywhere):
        ledger._after_fork()


os.register_at_fork(after_in_child=_after_fork)
