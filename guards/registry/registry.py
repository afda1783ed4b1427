"""`ThreadDataRegistry`: a value for each thread and worker, whose total outlives them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, Self, TypeVar

from towline.guards.context import back_channel
from towline.guards.errors import describe, note
from towline.guards.registry import folding, locations
from towline.guards.registry.identity import Identity, StandIn
from towline.guards.registry.shards import GONE, Ledger, Slot, merge

T = TypeVar("T")


class ThreadDataRegistry(Generic[T]):
    """Gives each thread a value of its own, made by `factory()` on first use.

    When a thread or worker ends, its value is folded into another's: with `+=`, or with
    `fold(a, b)`. With `fold=False` it is dropped, and never leaves its process.
    """

    def __init__(
        self,
        factory: Callable[[], T],
        *,
        name: str | None = None,
        fold: bool | Callable[[T, T], T] = True,
    ) -> None:
        if not callable(factory):
            raise TypeError(
                f"factory must make a value, as int or Counter does, not be {factory!r}"
            )
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, not {name!r}")
        if not (isinstance(fold, bool) or callable(fold)):
            raise TypeError(f"fold must be True, False or a function of two values, not {fold!r}")
        self._recipe = factory, name, fold
        made_by = getattr(factory, "__name__", type(factory).__name__)
        label = f"ThreadDataRegistry({made_by}" + (")" if name is None else f", name={name!r})")
        self._local = threading.local()
        self._ledger = Ledger(factory, fold, label)
        self._ended = self._ledger.ended
        self._identity = Identity(self, self._ledger, locations.birth(sys._getframe(1)))

    _is_stand_in = False

    def _of_this_task(self) -> ThreadDataRegistry[T] | None:
        tray = back_channel.current()
        if tray is None or not tray.per_task or self._is_stand_in or not self._ledger.folds:
            return None
        stand_in = tray.storage.get(self) or tray.storage.setdefault(self, StandIn(self))
        return stand_in.registry  # type: ignore[no-any-return]

    @property
    def name(self) -> str | None:
        return self._recipe[1]

    def get(self) -> T:
        """This thread's own value, with what it has inherited from threads that have ended."""
        if back_channel.any_per_task and (own := self._of_this_task()):
            return own.get()
        try:
            slot = self._local.slot
        except AttributeError:
            slot = None
        if slot is None:  # outside the handler, which would clutter the factory's traceback
            slot = self._ledger.join(self._local, self._ledger.factory())
        if slot.due or self._ended:
            self._ledger.inherit(slot)
        value: T = slot.value  # before the test: a worker sends home a value that someone holds
        if not slot.exposed:
            self._ledger.expose(slot)
        return value

    def add(self, x: Any) -> None:
        """Fold `x` into this thread's value. Readers see all of it or none."""
        if back_channel.any_per_task and (own := self._of_this_task()):
            return own.add(x)
        try:
            slot = self._local.slot
        except AttributeError:
            slot = None
        if slot is None:
            slot = self._ledger.join(self._local, self._ledger.factory())
        # Two fast paths, which touch nothing shared. The first saves the lock, since a number is
        # replaced in one store. The second saves two calls.
        if slot.bare and (type(x) is int or type(x) is float):
            slot.value += x
            return
        with slot.lock:
            if slot.quick:
                slot.value += x
            else:
                self._ledger.add(slot, x)

    def set(self, x: T) -> None:
        """Replace this thread's value. What it has yet to inherit is kept."""
        if back_channel.any_per_task and (own := self._of_this_task()):
            return own.set(x)
        slot = getattr(self._local, "slot", None) or self._ledger.join(self._local, x)
        with slot.lock:
            slot.value, slot.quick, slot.bare = x, False, False
            self._ledger.expose(slot)

    def refs(self) -> dict[threading.Thread, T]:
        """The values themselves, of the live threads of this process."""
        if own := getattr(self._local, "slot", None):
            self._ledger.inherit(own)
        with self._ledger.held():
            values: dict[Any, T] = {slot.owner: slot.value for slot in self._ledger.threads}
            for slot in self._ledger.threads:
                self._ledger.expose(slot)
        return {thread: value for thread, value in values.items() if value is not GONE}

    def snapshot(self) -> dict[Hashable, T]:
        """A copy of each thread's and each worker's value. Together they make up the total."""
        ledger = self._ledger
        entries: dict[Hashable, Slot] = {}
        for copy in self._copies():
            first = entries.setdefault(copy.owner, copy)
            if first is copy:
                continue
            try:
                if ledger.keeps(first.value) and ledger.keeps(copy.value):
                    merge(ledger.fold, first, copy)
                    continue
            except Exception:  # `total` raises it; here the two are shown apart
                pass
            entries[copy.owner, copy.number] = copy
        return {owner: slot.value for owner, slot in entries.items()}

    def total(self) -> T:
        """All the values folded into a new one. With none, `factory()`."""
        ledger = self._ledger
        values: list[T] = [copy.value for copy in self._copies()] or [ledger.factory()]
        total = values[0]
        if ledger.fold is folding.plus and not folding.has_plus(total):
            raise TypeError(
                f"{ledger.label} has no total, since {type(total).__name__} has no `+=`. "
                "Give it a function of two values as `fold`, or read its snapshot()"
            )
        try:
            for value in values[1:]:
                total = ledger.fold(total, value)
        except Exception as error:
            note(error, f"While folding the values of {ledger.label}; snapshot() still has them")
            raise
        return total

    def _copies(self) -> list[Slot]:
        ledger = self._ledger
        copies: list[Slot] = []
        with ledger.held():
            for slot in ledger.slots():
                with slot.lock:
                    if (value := slot.value) is GONE:
                        continue
                    try:
                        value = folding.duplicate(value)
                    except Exception as error:
                        raise TypeError(
                            f"a value of {ledger.label} cannot be copied ({describe(error)}); "
                            "refs() gives the values themselves"
                        ) from error
                copies.append(Slot(ledger.owner_of(slot), value, len(copies)))
        return copies

    def __reduce__(self) -> tuple[Any, ...]:
        return self._identity.reduce(_make, *self._recipe)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<towline.{self._ledger.label}>"


def _make(factory: Callable[[], T], name: str | None, fold: Any) -> ThreadDataRegistry[T]:
    return ThreadDataRegistry(factory, name=name, fold=fold)
