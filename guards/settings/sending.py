"""In the application: the process-wide settings of this moment, packed for workers.

A *version* is never changed. It is the same object for as long as no setting changes, and it shares
the unchanged libraries' tables with the one before. So a worker is sent only what differs from the
version that it has. The memo is replaced whole, and any thread may call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from towline.guards.context import export, libraries
from towline.guards.errors import describe
from towline.guards.locks import new_lock
from towline.guards.settings import of_process
from towline.guards.settings.of_process import ProcessSettings, Table, are_equal, copied
from towline.guards.settings.reloads import reloads

# By name: the module to wait for, and the values. Each is an atom, or a pickle alone in a tuple.
Version = dict[str, tuple[str, Table]]
# By name: the module, the new values and the removed keys, or `None` if it is no longer sent.
Difference = dict[str, tuple[str, Table, list[Any]] | None]

_ABSENT = object()


class Packed(NamedTuple):
    """One library's settings."""

    raw: Any
    table: Table
    wire: tuple[str, Table]
    stays: dict[Any, str]  # by key: why


class _Memo(NamedTuple):
    packed: dict[str, Packed]
    version: Version


class Packer:
    def __init__(self, dumps: export.Dumps) -> None:
        self._dumps = dumps
        self._memo = _Memo({}, {})
        self._lock = new_lock()

    def probes(self) -> list[Callable[[], Any]]:
        """While these give equal values, and no settings are added, `version` stays the same."""
        return [probe for settings in _sent() for probe in settings.probes()]

    def version(self) -> Version:
        libraries.wake_for_export()
        while True:
            memo = self._renewed(last := self._memo)
            if memo is last:
                return last.version
            with self._lock:
                if self._memo is last:  # else another thread's version may already be this one
                    self._memo = memo
                    break
        for name, packed in memo.packed.items():
            for key, reason in packed.stays.items():
                export.warn_stays(label(name, key), reason)
        return memo.version

    def packed(self) -> dict[str, Packed]:
        """For `explain`, which has activated the integrations and gives no warnings."""
        return self._renewed(self._memo).packed

    def _renewed(self, last: _Memo) -> _Memo:
        packed = {each.name: self._pack(each, last.packed.get(each.name)) for each in _sent()}
        if [*map(id, packed.values())] == [*map(id, last.packed.values())]:
            return last
        return _Memo(packed, {name: each.wire for name, each in packed.items()})

    def _pack(self, settings: ProcessSettings, last: Packed | None) -> Packed:
        try:
            if last and are_equal(settings.read(), last.raw):
                return last
            raw = copied(settings.read())
            table = settings.table(raw)
        except Exception as error:  # a test may have put a mock in the library's place
            wire = last.wire if last else (settings.module, {})
            reason = f"it cannot be read ({describe(error)})"
            return Packed(_ABSENT, last.table if last else {}, wire, {"all": reason})
        values, stays = {}, {}
        for key, value in table.items():
            if type(value) in export.PLAIN:
                values[key] = value
            elif last and key in last.wire[1] and are_equal(last.table[key], value):
                values[key] = last.wire[1][key]
            else:
                try:
                    values[key] = (self._dumps(value, export.LIMIT),)
                except OverflowError:
                    stays[key] = export.TOO_LARGE
                except Exception as error:
                    stays[key] = f"it cannot be pickled ({describe(error)})"
        return Packed(raw, table, (settings.module, values), stays)


def _sent() -> list[ProcessSettings]:
    return [settings for name, settings in of_process.active.items() if name not in export.kept]


def label(name: str, key: object) -> str:
    return f"{name}[{'.'.join(map(str, key)) if isinstance(key, tuple) else key}]"


def for_new_worker(first: Version, now: Version) -> Version:
    """Each of a pool's workers starts from its `first` version, so that they all agree later.

    But a new worker imports the latest code, so none of the reloads so far makes it outdated.
    """
    return {name: (now if name == reloads.name else first)[name] for name in first if name in now}


def difference(old: Version, new: Version) -> Difference:
    """It compares only built-in values, so it runs no users' code."""
    changes: Difference = dict.fromkeys(old.keys() - new.keys())
    for name, wire in new.items():
        if old.get(name) is not wire:
            before, (module, now) = old[name][1] if name in old else {}, wire
            values = {key: value for key, value in now.items() if before.get(key, _ABSENT) != value}
            changes[name] = module, values, [key for key in before if key not in now]
    return changes
