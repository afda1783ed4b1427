"""One identity for a registry across processes.

A registry that an import makes is known by its whereabouts, since every process makes its own. Any
other is known by a token: a worker makes a twin when it first meets the token, and keeps the twin
until the parent's registry has been collected.

`_lock` guards the tables of tokens, and nothing is called under it.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from towline.guards.context import back_channel
from towline.guards.errors import TowlineError, describe, log
from towline.guards.registry import locations, sync
from towline.guards.registry import shards as ledgers
from towline.guards.registry.locations import Birth, Whereabouts
from towline.guards.registry.shards import Ledger

Name = str | Whereabouts

_by_token: weakref.WeakValueDictionary[str, Identity] = weakref.WeakValueDictionary()
_of_ledger: weakref.WeakKeyDictionary[Ledger, weakref.ref[Identity]] = weakref.WeakKeyDictionary()
_twins: dict[str, Any] = {}  # in a worker
_guests: dict[
    back_channel.Sender, set[str]
] = {}  # in a parent: the registries that each worker knows
# In a parent: the token of the registry that each of a worker's import-made ones reports to.
_pairs: dict[back_channel.Sender, dict[tuple[Whereabouts, str], str]] = {}
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
os.register_at_fork(after_in_child=_guests.clear)
os.register_at_fork(after_in_child=_pairs.clear)


class Identity:
    def __init__(self, registry: object, ledger: Ledger, born: Birth) -> None:
        self.registry = weakref.ref(registry)
        self.ledger = ledger
        self.token = os.urandom(8).hex()
        self.home: Name | None = None  # what the parent knows it by
        self._born = born
        self._where: Whereabouts | None = None
        self._looked = self._published = self._warned = False
        if _pairs:  # it may be about to take another's place in a module
            back_channel.before_launch[_find_replaced] = None
        if (channel := back_channel.current()) and not channel.per_task:
            with _lock:
                _of_ledger[ledger] = weakref.ref(self)
            channel.add_collector(_collect)

    def reduce(self, make: Callable[..., Any], *recipe: Any) -> tuple[Any, ...]:
        """How to pickle the registry. `make(*recipe)` makes a twin."""
        registry = self.registry()
        if self._born.importing:
            if not (self._where and locations.follow(self._where) is registry):
                self._where = locations.locate(registry, self._born)
            if self._where:
                return _imported, (self._where,)
        self.publish()
        return _twin, (self.token, make, recipe)

    def publish(self) -> None:
        with _lock:
            if not self._published:
                self._published = True
                _by_token[self.token] = self
                weakref.finalize(self, _collected, self.token).atexit = False

    def send_home(self, retiring: bool) -> None:
        if not (self.home or self._looked):
            self._looked, self.home = True, locations.locate(self.registry(), self._born)
            if self._born.importing and not self.home:
                self._warn(
                    f"no global of module {self._born.importing!r} leads to it",
                    "Keep it in one, or pass it to the task",
                )
        if self.home:
            try:
                post = partial(_post, _receive, self.home, self.token)
                sync.remit(self.ledger, retiring, post)
            except Exception as error:
                # A value that another thread was changing goes with the next reply.
                if retiring or "during iteration" not in str(error):
                    self._warn(
                        f"a value cannot be pickled ({describe(error)})",
                        "If it is meant to stay there, make the registry with fold=False",
                    )

    def _warn(self, reason: str, remedy: str) -> None:
        if not self._warned:
            self._warned = True
            _post(_warn_once, self.ledger.label, reason, remedy)


# In a worker.


def _post(fn: Callable[..., object], *args: Any) -> None:
    if channel := back_channel.current():
        channel.post(fn, *args)


def _imported(where: Whereabouts) -> Any:
    registry = locations.follow(where)
    if _identity(registry) is None:
        path = ".".join(map(str, (where.holder, *where.path)))
        raise TowlineError(f"importing {where.importing!r} here does not make the registry {path}")
    return registry


def _twin(token: str, make: Callable[..., Any], recipe: tuple[Any, ...]) -> Any:
    with _lock:
        known = _by_token.get(token)
    if registry := known and known.registry():
        return registry
    registry = make(*recipe)
    identity: Identity = registry._identity
    if not back_channel.current() and identity.ledger.folds:
        raise TowlineError(
            f"{identity.ledger.label} belongs to another process, which could not learn what is "
            "added here. Only towline's workers can be given a registry; otherwise pass its total()"
        )
    identity.token = identity.home = token
    identity._born = Birth((), None)
    channel = back_channel.current()
    if (
        channel and channel.per_task and identity.ledger.folds
    ):  # its values go with each task: nothing lasts
        identity.publish()
        return registry
    if (first := _twins.setdefault(token, registry)) is registry:
        identity.publish()
        if channel and not channel.per_task:
            _post(_enrol, token)
    return first


class StandIn:
    """A task's own registry on a shared worker, so that a task which is lost has added nothing."""

    def __init__(self, registry: Any) -> None:
        factory, name, fold = registry._recipe
        self._original, self.registry = registry, type(registry)(factory, name=name, fold=fold)
        self.registry._is_stand_in = True
        if channel := back_channel.current():
            channel.add_collector(lambda _: self.send_home())

    def send_home(self) -> None:
        try:
            _post(_credit, self._original, [slot.value for slot in self.registry._copies()])
        except Exception as error:
            reason = f"a value cannot be pickled ({describe(error)})"
            remedy = "If it is meant to stay there, make the registry with fold=False"
            _post(_warn_once, self._original._ledger.label, reason, remedy)


def _release(token: str) -> None:
    _twins.pop(token, None)


def _start_again(where: Whereabouts, token: str) -> None:
    registry = locations.follow(where)
    if (old := _identity(registry)) and old.token == token:
        factory, name, fold = registry._recipe
        registry.__init__(factory, name=name, fold=fold)
        registry._identity._born = old._born


def _collect(retiring: bool) -> None:
    if not (ledgers.changed or retiring):
        return
    with _lock:
        due = [(k, _of_ledger.get(k)) for k in (_of_ledger if retiring else ledgers.changed.copy())]
    for ledger, reference in due:
        ledgers.changed.pop(ledger, None)
        identity = reference and reference()
        if identity and ledger.folds and (not retiring or ledger.was_used()):
            identity.send_home(retiring)


# In the parent, as errands.

_warned: set[tuple[str, str]] = set()


def _warn_once(label: str, reason: str, remedy: str) -> None:
    if (label, reason) not in _warned and len(_warned) < 1024:
        _warned.add((label, reason))
        log().warning("%s stays in its worker, and is not counted: %s. %s.", label, reason, remedy)


def _identity(registry: object) -> Identity | None:
    found = locations.parts(registry).get("_identity")
    return found if isinstance(found, Identity) else None


def _enrol(name: Name) -> Identity | None:
    """Note that the sender knows this registry."""
    sender = back_channel.sender()
    assert sender is not None
    if isinstance(name, str):
        with _lock:
            identity = _by_token.get(name)
        if identity is None:
            sender.tell(_release, name)
    else:  # one that no import makes may well be the worker's alone
        identity = _identity(_imported(name) if name.importing else locations.follow(name))
    if identity:
        identity.publish()
        _guests.setdefault(sender, set()).add(identity.token)
        sender.on_exit(_farewell)
    return identity


def _receive(name: Name, source: str, statement: sync.Statement) -> None:
    sender = back_channel.sender()
    if not (sender and (identity := _enrol(name))):
        return
    if not isinstance(name, str):
        token = _pairs.setdefault(sender, {}).setdefault((name, source), identity.token)
        if token != identity.token:  # what it has counted so far is the replaced registry's
            sender.tell(_start_again, name, source)
            identity = _by_token.get(token)
    if identity:
        sync.receive(identity.ledger, sender, source, statement)


def _find_replaced() -> None:
    for sender, pairs in _pairs.copy().items():
        latest = {where: (source, token) for (where, source), token in pairs.copy().items()}
        for where, (source, token) in latest.items():
            now = _identity(locations.follow(where))
            if now and now.token != token:
                sender.tell(_start_again, where, source)


def _credit(registry: Any, values: list[Any]) -> None:
    registry._identity.publish()
    sender = back_channel.sender()
    if sender and _enrol(registry._identity.token):
        sync.credit(registry._ledger, sender, values)


def _farewell(sender: back_channel.Sender) -> None:
    _pairs.pop(sender, None)
    for token in _guests.pop(sender, set()).copy():
        with _lock:
            identity = _by_token.get(token)
        if identity:
            sync.close_account(identity.ledger, sender)


def _collected(token: str) -> None:
    for sender, tokens in _guests.copy().items():
        if token in tokens:
            tokens.discard(token)
            sender.tell(_release, token)
