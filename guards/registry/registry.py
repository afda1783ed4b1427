"""`ThreadDataRegistry`: a value for each thread and worker, whose total outlives them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, Self, TypeVar

from towline.guards.context import back_channel
from towline.guards.errors import note
from towline.guards.registry import folding, locations
from towline.guards.registry.shards import DROPPED
from towline.guards.registry.sync import SyncedShards

T = TypeVar("T")


class ThreadDataRegistry(Generic[T]):
    """Give each thread and each worker process a value of its own, with an exact total.

    When a thread or a worker ends, its value is folded into another's. What a worker adds is
    counted before its task completes.

    Args:
        factory: Makes a thread's value on first use. It must give the fold's identity, such as `0`.
        name: Shown in errors and warnings.
        fold: `True` folds with `+=`. A function `fold(a, b)` returns the combined value, and may
            change `a`. With `False`, a value is dropped with its thread and stays in its process.

    Raises:
        TypeError: If an argument has the wrong type.

    Example:
        >>> hits = towline.ThreadDataRegistry(int)
        >>> towline.parallel_for(hits.add, range(10)).result()
        >>> hits.total()
        45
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
        origin = locations.origin_of(sys._getframe(1))
        self._shards = SyncedShards(self, (factory, name, fold), origin)
        self._local = self._shards.local  # saves `add` a tenth of its time

    @property
    def name(self) -> str | None:
        """The name that it was given."""
        return self._shards.arguments[1]

    def get(self) -> T:
        """Return this thread's own value, with what it has inherited from threads that ended."""
        shards = self._shards.for_this_task() if back_channel.any_per_task else self._shards
        shard = getattr(shards.local, "shard", None) or shards.join(shards.factory())
        if shard.must_inherit or shards.ended:
            shards.inherit(shard)
        value: T = shard.value  # before the test: a worker sends a value that someone holds
        if not shard.is_exposed:
            shards.expose(shard)
        return value

    def add(self, x: Any) -> None:
        """Fold `x` into this thread's value. Readers see all of it or none."""
        try:
            shard = (
                self._shards.for_this_task().local if back_channel.any_per_task else self._local
            ).shard
        except AttributeError:
            shard = None
        if shard is None:  # outside the handler, which would clutter the factory's traceback
            shard = self._shards.for_this_task().join(self._shards.factory())
        # Two fast paths, which touch nothing shared. The first saves the lock, since a number is
        # replaced in one store. The second saves two calls.
        if shard.is_lock_free and (type(x) is int or type(x) is float):
            shard.value += x
            return
        with shard.lock:
            if shard.can_add:
                shard.value += x
            else:
                self._shards.for_this_task().add(shard, x)

    def set(self, x: T) -> None:
        """Replace this thread's value with `x`. What it has yet to inherit is kept."""
        shards = self._shards.for_this_task()
        shard = getattr(shards.local, "shard", None) or shards.join(x)
        with shard.lock:
            shard.value, shard.can_add, shard.is_lock_free = x, False, False
            shards.expose(shard)

    def refs(self) -> dict[threading.Thread, T]:
        """Return the values themselves, by thread, for the live threads of this process."""
        shards = self._shards.for_this_task()
        if own := getattr(shards.local, "shard", None):
            shards.inherit(own)
        with shards.locked():
            values: dict[Any, T] = {shard.owner: shard.value for shard in shards.threads}
            for shard in shards.threads:
                shards.expose(shard)
        return {thread: value for thread, value in values.items() if value is not DROPPED}

    def snapshot(self) -> dict[Hashable, T]:
        """Return a deep copy of each value, by thread or by a worker's name.

        Raises:
            TypeError: If a value cannot be copied.
        """
        shards = self._shards.for_this_task()
        values: dict[Hashable, T] = {}
        for number, (owner, value) in enumerate(shards.copies()):
            if owner in values and shards.keeps(values[owner]) and shards.keeps(value):
                backup = folding.backup(shards.fold, values[owner], value)
                try:
                    values[owner] = shards.fold(values[owner], value)
                    continue
                except Exception:  # `total` raises it; here the two are shown apart
                    values[owner], value = backup
            values[(owner, number) if owner in values else owner] = value
        return values

    def total(self) -> T:
        """Return all the values folded into a new one, or `factory()` if there is none.

        Raises:
            TypeError: If a value cannot be copied, or has no `+=` and there is no fold function.
        """
        shards = self._shards.for_this_task()
        values: list[T] = [value for _, value in shards.copies()] or [shards.factory()]
        total = values[0]
        if shards.fold is folding.plus and not folding.has_plus(total):
            raise TypeError(
                f"{shards.label} has no total, since {type(total).__name__} has no `+=`. "
                "Give it a function of two values as `fold`, or read its snapshot()"
            )
        try:
            for value in values[1:]:
                total = shards.fold(total, value)
        except Exception as error:
            note(error, f"While folding the values of {shards.label}; snapshot() still has them")
            raise
        return total

    def __reduce__(self) -> tuple[Any, ...]:
        return self._shards.reduce(ThreadDataRegistry)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<towline.{self._shards.label}>"
