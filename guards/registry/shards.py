"""A registry's values in this process: one shard for each thread, and copies of workers' shards.

    a thread ends, or a worker exits --> the retired shard --the heir calls get()--> the heir's
                                         a fold raises     --> kept apart, as unfolded

Only its own thread changes a live thread's value. Any thread may fold into the retired shard. The
heir is the oldest live thread, and readers count the retired shard as the heir's.

A thread that ends only joins `ended`: it takes no lock and runs no users' code, because that also
happens inside `fork`. Whoever next takes the lock of the `Shards` does the rest. Values move only
under that lock and readers hold it too, so they see each value exactly once. A shard's own lock
makes `add` and `set` whole, and is taken inside the other.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from towline.guards.errors import describe, log
from towline.guards.locks import is_held_here, new_lock
from towline.guards.registry import folding
from towline.guards.registry.folding import Fold, plus

DROPPED: Any = object()


class Shard:
    """One value. A worker clears `can_add` and `is_exposed` when it has sent the value."""

    def __init__(self, owner: Hashable, value: Any, number: int) -> None:
        self.owner, self.value, self.number = owner, value, number
        self.lock = new_lock()
        self.must_inherit = False  # the retired shard is waiting for this one's thread
        self.can_add = False  # `add` has nothing to do but `+=`
        self.is_lock_free = False  # nor even to lock: it is a number that no worker has to send
        self.is_exposed = False  # `get` has nothing to do but return the value
        self.was_exposed = False  # users' code has had the value itself, at some time
        self.is_changed = True  # since it was last sent
        self.added: Any = None  # if not `None`, the whole of that change


class _ThreadEnd:
    """Only a thread's own locals hold this, so it is freed when the thread ends."""

    def __init__(self, shard: Shard, ended: deque[Shard], keeps: Callable[[Any], bool]) -> None:
        self._shard, self._ended, self._keeps = shard, ended, keeps

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if exiting():  # the modules that `keeps` needs may already be empty
            return
        if not self._keeps(self._shard.value):
            self._shard.value = DROPPED  # now, since it may be as large as a model
        self._ended.append(self._shard)


class Shards:
    def __init__(self, factory: Callable[[], Any], name: str | None, fold: bool | Fold) -> None:
        self.arguments = factory, name, fold
        made_by = getattr(factory, "__name__", type(factory).__name__)
        named = "" if name is None else f", name={name!r}"
        self.factory, self.label = factory, f"ThreadDataRegistry({made_by}{named})"
        self.folds = fold is not False
        self.fold: Fold = plus if isinstance(fold, bool) else folding.checked(fold)
        self.keeps = folding.outlives_thread if fold is True else lambda _: fold is not False
        self.local = threading.local()  # its `shard` is the thread's
        self.ended: deque[Shard] = deque()
        self.threads: dict[Shard, None] = {}  # oldest first
        self.workers: dict[Any, dict[Hashable, Shard]] = {}
        self._retired: Shard | None = None
        self._unfolded: list[Shard] = []
        self._lock = new_lock()
        self._to_log: Exception | None = None
        self._count = 0

    def note_change(self) -> bool:
        """Called when a value has changed. True if the next change must be noted too."""
        return False

    @contextmanager
    def locked(self) -> Iterator[bool]:
        """Take the lock, and retire the shards of ended threads. Yields whether values may move."""
        # They may not inside a fold, as when it reads the registry or a finalizer does.
        is_outermost = not is_held_here(self._lock)
        with self._lock:
            try:
                while self.ended and is_outermost:
                    shard = self.ended.popleft()
                    self.threads.pop(shard, None)
                    self.retire(shard)
                yield is_outermost
            finally:
                if self._retired and self.threads:
                    next(iter(self.threads)).must_inherit = True
            error, self._to_log = self._to_log, None
        if error:  # outside the lock, since a log handler may use this registry
            text = "%s could not fold two values (%s). Both are kept: see its snapshot()"
            log().error(text, self.label, describe(error), exc_info=error)

    def copies(self) -> list[tuple[Hashable, Any]]:
        """Each shard's owner, and a deep copy of its value."""
        copies = []
        with self.locked():
            heir = next(iter(self.threads), None)
            for shard in self.every_shard():
                owner = heir.owner if heir and shard is self._retired else shard.owner
                with shard.lock:
                    try:
                        if (value := shard.value) is not DROPPED:
                            copies.append((owner, folding.duplicate(value)))
                    except Exception as error:
                        raise TypeError(
                            f"a value of {self.label} cannot be copied ({describe(error)}); "
                            "refs() gives the values themselves"
                        ) from error
        return copies

    # For a shard's own thread.

    def join(self, value: Any) -> Shard:
        thread = threading.current_thread()
        with self.locked():
            shard = self.new_shard(thread, value)
            self.threads[shard] = None
            self.local.shard, self.local.end = shard, _ThreadEnd(shard, self.ended, self.keeps)
        return shard

    def add(self, shard: Shard, x: Any) -> None:
        """The slow half of `add`, under the shard's lock."""
        added, shard.added = shard.added, None  # if this fails halfway, the whole value is sent
        is_watched = self._mark(shard)
        size = len(shard.value) if type(added) is list else 0
        shard.value = self.fold(shard.value, x)
        if added is not None:
            shard.added = plus(added, shard.value[size:] if type(added) is list else x)
        elif self.fold is plus:
            shard.is_lock_free = type(shard.value) in folding.NUMBERS and not is_watched
            shard.can_add = not (shard.is_lock_free or folding.counts_like_counter(shard.value))

    def expose(self, shard: Shard) -> None:
        """Users' code has the value itself, and may change it in any way."""
        with shard.lock:
            shard.is_exposed = shard.was_exposed = True
            shard.added = None
            self._mark(shard)

    def inherit(self, shard: Shard) -> None:
        with self.locked() as may_move:
            if not may_move:
                return
            shard.must_inherit = False
            if self._retired and shard is next(iter(self.threads)):
                retired, self._retired = self._retired, None
                if self.keeps(shard.value):
                    self.absorb(shard, retired)
                else:  # it would be dropped along with the heir's own value
                    self._keep_unfolded(retired)

    def _mark(self, shard: Shard) -> bool:
        shard.is_changed = True
        return self.note_change()

    # Under the lock.

    def new_shard(self, owner: Hashable, value: Any) -> Shard:
        self._count += 1
        return Shard(owner, value, self._count)

    def every_shard(self) -> list[Shard]:
        workers = (shard for shards in self.workers.values() for shard in shards.values())
        return [*self.threads, *filter(None, [self._retired]), *workers, *self._unfolded]

    def reset(self, shard: Shard) -> None:
        """Empty it: in place if it is a collection, which users' code may still have."""
        blank = self.factory()
        if isinstance(blank, list | dict | set) and not blank and type(shard.value) is type(blank):
            shard.value.clear()
        else:
            shard.value = blank
        shard.added, shard.can_add, shard.is_lock_free = None, False, False
        self._mark(shard)

    def retire(self, shard: Shard) -> None:
        """The owner of `shard` is gone."""
        if shard.value is DROPPED or not self.keeps(shard.value):
            return
        is_first = self._retired is None
        try:  # the first starts from a new value, since users' code may still have this one
            self._retired = self._retired or self.new_shard("retired", self.factory())
        except Exception as error:
            self._keep_unfolded(shard, error)
            return
        if not self.absorb(self._retired, shard) and is_first:
            self._retired = None

    def absorb(self, into: Shard, other: Shard) -> bool:
        """Fold `other` into `into`. If that raises, each keeps its value, and both are kept."""
        with into.lock:
            into.added, into.can_add, into.is_lock_free = None, False, False
            self._mark(into)
            backup = folding.backup(self.fold, into.value, other.value)
            try:
                into.value = self.fold(into.value, other.value)
            except BaseException as error:
                into.value, other.value = backup
                self._keep_unfolded(other, error if isinstance(error, Exception) else None)
                if not isinstance(error, Exception):
                    raise
                return False
        return True

    def _keep_unfolded(self, shard: Shard, error: Exception | None = None) -> None:
        if not self._unfolded:
            self._to_log = error
        shard.owner, shard.added = f"unfolded {len(self._unfolded) + 1}", None
        self._mark(shard)
        self._unfolded.append(shard)
