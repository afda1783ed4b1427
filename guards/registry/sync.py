"""Keeping one registry the same across processes: its name, and when its updates are sent.

A registry that an import makes is named by its location, since every process makes its own. Any
other is named by a token, and a worker makes a copy when it first meets that.

A worker process sends an update with each reply that follows a change. On a shared worker each task
has `Shards` of its own, which it sends once, so a task that is lost has added nothing.

Any thread may call this module. Its tables are changed one entry at a time, and copied to be read.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from towline.guards.context import back_channel, tokens
from towline.guards.context.back_channel import BackChannel, Sender
from towline.guards.errors import TowlineError, describe, log
from towline.guards.registry import locations, updates
from towline.guards.registry.locations import Location, Origin
from towline.guards.registry.shards import DROPPED, Shards

_by_registry: weakref.WeakValueDictionary[int, SyncedShards] = weakref.WeakValueDictionary()
_changed: dict[SyncedShards, None] = {}  # in a worker process: those with something to send
# In the application: which of its registries each of a worker's located ones reports to.
_targets: dict[Sender, dict[tuple[Location, str], weakref.ref[SyncedShards]]] = {}
_warned: set[tuple[str, str]] = set()


class SyncedShards(Shards):
    """The shards of `registry`. With `channel`, those of one task of a shared worker."""

    def __init__(
        self, registry: Any, arguments: Any, origin: Origin, channel: BackChannel | None = None
    ) -> None:
        super().__init__(*arguments)
        self.registry, self.origin = weakref.ref(registry), origin
        self.source = None if channel else os.urandom(8).hex()
        self.name: str | Location | None = None  # what the application knows it by
        self._location: Location | None = None
        self._has_searched = self._has_warned = self._is_used = False
        if not channel:
            _by_registry[id(registry)] = self
            if _targets:  # it may be about to take another's place in a module
                back_channel.before_launch[_find_replaced] = None

    def for_this_task(self) -> SyncedShards:
        """These shards, or on a shared worker the running task's own."""
        channel = back_channel.current()
        if channel is None or not channel.per_task or not self.folds:
            return self
        if (own := channel.storage.get(self)) is None:
            made = SyncedShards(self.registry(), self.arguments, self.origin, channel)
            made.name = tokens.existing(self.registry()) or self._find_name()
            if not (made.name or self.origin.importing):  # the application may be this process
                made.name = tokens.token_of(self.registry())
            if (own := channel.storage.setdefault(self, made)) is made:
                channel.add_collector(lambda _: made.send(channel, True))
        return own

    def note_change(self) -> bool:
        channel = back_channel.current()
        if channel is None or channel.per_task or not (self.folds and self.source):
            return False
        self._is_used = True
        _changed[self] = None
        channel.add_collector(_collect)
        return True

    def reduce(self, kind: type) -> tuple[Any, ...]:
        """How to pickle the registry. A copy is of the class `kind`."""
        registry = self.registry()
        if self.origin.importing:
            if not (self._location and locations.follow(self._location) is registry):
                self._location = locations.locate(registry, self.origin)
            if self._location:
                return _imported, (self._location,)
        return _copy, (tokens.token_of(registry), kind, self.arguments)

    def _find_name(self) -> str | Location | None:
        if not (self.name or self._has_searched) and (registry := self.registry()) is not None:
            self._has_searched, self.name = True, locations.locate(registry, self.origin)
        return self.name

    def send(self, channel: BackChannel, is_last: bool) -> None:
        if not self._is_used and self.source:
            return
        reason = remedy = ""
        if name := self._find_name():
            try:
                updates.send(self, is_last, partial(channel.post, _receive, name, self.source))
            except Exception as error:
                # A value that another thread was changing goes with the next reply.
                if is_last or "during iteration" not in str(error):
                    reason = f"a value cannot be pickled ({describe(error)})"
                    remedy = "If it is meant to stay there, make the registry with fold=False"
        elif self.origin.importing:
            reason = f"no global of module {self.origin.importing!r} leads to it"
            remedy = "Keep it in one, or pass it to the task"
        if reason and not self._has_warned:
            self._has_warned = True
            channel.post(_warn_once, self.label, reason, remedy)


def _shards_of(registry: object) -> SyncedShards | None:
    shards = _by_registry.get(id(registry))
    return shards if shards and registry is not None and shards.registry() is registry else None


def _all_shards() -> list[SyncedShards]:
    return [shards for reference in _by_registry.valuerefs() if (shards := reference())]


def _imported(location: Location) -> Any:
    if not _shards_of(registry := locations.follow(location)):
        path = ".".join(map(str, (location.module, *location.path)))
        raise TowlineError(
            f"importing {location.importing!r} here does not make the registry {path}"
        )
    return registry


def _after_fork() -> None:
    """The workers are the parent's, and so is what a worker had yet to send."""
    _changed.clear()
    _targets.clear()
    for shards in _all_shards():
        while shards.workers:
            shards.ended.extend(shards.workers.popitem()[1].values())


os.register_at_fork(after_in_child=_after_fork)


# In a worker.


def _copy(token: str, kind: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    factory, name, fold = arguments
    channel = back_channel.current()

    def make() -> Any:
        shards = _by_registry[id(registry := kind(factory, name=name, fold=fold))]
        if not channel and shards.folds:
            raise TowlineError(
                f"{shards.label} belongs to another process, which could not learn what is added "
                "here. Only towline's workers can be given a registry; otherwise pass its total()"
            )
        shards.name, shards.origin = token, Origin((), None)
        return registry

    # Where the values go with each task, the copy has nothing to keep.
    return tokens.copy_for(token, make, keep=fold is False or not (channel and channel.per_task))


def _collect(is_last: bool) -> None:
    if (_changed or is_last) and (channel := back_channel.current()):
        for shards in {*_changed.copy(), *_all_shards()} if is_last else _changed.copy():
            _changed.pop(shards, None)
            shards.send(channel, is_last)


def start_from_nothing() -> None:
    """In a worker that has just been forked from a template, which has sent its own totals."""
    for shards in _all_shards():
        with shards.locked():
            for shard in shards.every_shard():
                if shard.value is not DROPPED and shards.keeps(shard.value):
                    shards.reset(shard)


def _start_again(location: Location, source: str) -> None:
    """The application has replaced its registry, so this one starts from nothing too."""
    registry = locations.follow(location)
    if (old := _shards_of(registry)) and old.source == source:
        factory, name, fold = old.arguments
        registry.__init__(factory, name=name, fold=fold)
        _by_registry[id(registry)].origin = old.origin


# In the application.


def _receive(name: str | Location, source: str | None, update: updates.Update) -> None:
    sender = back_channel.sender()
    if isinstance(name, str):
        shards = _shards_of(tokens.find(name))
    else:  # one that no import makes may well be the worker's alone
        shards = _shards_of(_imported(name) if name.importing else locations.follow(name))
    if not (sender and shards):
        return
    sender.on_exit(_retire)
    if source and not isinstance(name, str):
        first = _targets.setdefault(sender, {}).setdefault((name, source), weakref.ref(shards))()
        if first is not shards:  # what it has counted so far is the replaced registry's
            sender.tell(_start_again, name, source)
            shards = first
    if shards:
        updates.receive(shards.for_this_task(), sender, source, update)


def _find_replaced() -> None:
    for sender, targets in _targets.copy().items():
        latest = {key[0]: (key[1], target) for key, target in targets.copy().items()}
        for location, (source, target) in latest.items():
            if _shards_of(locations.follow(location)) not in (None, target()):
                sender.tell(_start_again, location, source)


def _retire(sender: Sender) -> None:
    _targets.pop(sender, None)
    for shards in _all_shards():
        if sender in shards.workers:
            with shards.locked():
                for shard in shards.workers.pop(sender, {}).values():
                    shards.retire(shard)


def _warn_once(label: str, reason: str, remedy: str) -> None:
    if (label, reason) not in _warned and len(_warned) < 1024:
        _warned.add((label, reason))
        log().warning("%s stays in its worker, and is not counted: %s. %s.", label, reason, remedy)
