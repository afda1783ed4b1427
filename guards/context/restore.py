"""Rebuilding a caller's state in a worker process.

A worker imports nothing just to carry state. An entry whose module is missing waits, and an import
hook applies it if and when the task imports that module.
"""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any

from towline.guards.context import carriers, libraries
from towline.guards.context.carriers import Captured, Carrier, Undo
from towline.guards.context.import_hooks import ImportWatcher
from towline.guards.context.snapshot import Snapshot
from towline.guards.errors import describe

# (name, module to wait for, the pickled function that sets it, its arguments or their pickle)
Entry = tuple[str, str, bytes, tuple[Any, ...] | bytes]
Setters = dict[bytes, Callable[..., Any]]  # those that have been unpickled


class _Waiting(threading.local):
    entries: tuple[Entry, ...] = ()
    undos: list[Undo] | None = None


class Restorer(Carrier):
    """Rebuilds snapshots. It is also the carrier of the waiting entries, for nested launches."""

    name = "towline.waiting_state"
    module = __name__

    def __init__(self, loads: Callable[[bytes], Any], refuse: Callable[[str, str], None]) -> None:
        self.loads = loads
        self._refuse = refuse
        self._waiting = _Waiting()
        global _restorer
        _restorer = self

    def install(self) -> None:
        carriers.activate(self)
        ImportWatcher(self._is_awaited, self.catch_up).install()

    def rebuild(self, entries: Iterable[Entry], setters: Setters) -> Snapshot:
        libraries.wake()
        context = Context()
        # Blanks first, so that a mode which one task leaves behind does not reach the next.
        blanks = tuple([(c, c.blank) for c in carriers.active if hasattr(c, "blank")])
        return context, self.add(context.run, blanks, entries, setters)

    def add(
        self,
        run: Callable[..., Any],
        captured: Captured,
        entries: Iterable[Entry],
        setters: Setters,
    ) -> Captured:
        """Set further entries: in the context of `run`, or in the `captured` that is returned.

        They are unpickled in the current context, which on a cluster has the task's back channel.
        """
        values = None
        for entry in entries:
            name, module, setter, args = entry
            if module not in sys.modules:
                values = values or dict(captured)
                values[self] = (*values.pop(self, ()), entry)
                continue
            try:
                if (function := setters.get(setter)) is None:
                    function = setters[setter] = self.loads(setter)
                found = run(function, *(self.loads(args) if type(args) is bytes else args))
            except Exception as error:
                self._refuse(name, f"it cannot be unpickled in the worker ({describe(error)})")
                continue
            if type(found) is tuple:
                values = values or dict(captured)
                carrier, value = found
                # The caller may be a worker itself, with waiting entries of its own.
                values[carrier] = (*values.pop(self, ()), *value) if carrier is self else value
        return captured if values is None else tuple(values.items())

    def capture(self) -> tuple[Entry, ...]:
        return self._waiting.entries

    def apply(self, value: tuple[Entry, ...]) -> Undo:
        waiting = self._waiting
        before = waiting.entries, waiting.undos
        undos: list[Undo] = []
        waiting.entries, waiting.undos = value, undos
        for entry in value:
            if entry[1] in sys.modules:
                self.catch_up()
                break

        def undo() -> None:
            waiting.entries, waiting.undos = before
            if undos:
                carriers.undo_all(undos)

        return undo

    def catch_up(self, just_imported: str = "") -> None:
        """Apply the waiting entries whose modules have been imported, by any thread."""
        waiting = self._waiting
        ready = [e for e in waiting.entries if e[1] == just_imported or libraries.is_imported(e[1])]
        if ready and waiting.undos is not None:
            waiting.entries = tuple(e for e in waiting.entries if e not in ready)
            libraries.wake(just_imported)
            for carrier, value in self.add(operator.call, (), ready, {}):
                waiting.undos.append(carrier.apply(value))

    def _is_awaited(self, module: str) -> bool:
        return any(entry[1] == module for entry in self._waiting.entries)


_restorer: Restorer


def find_carrier(name: str, accessors: bytes | None, value: object) -> tuple[Carrier, Any]:
    if accessors is None and not carriers.named(name):
        libraries.wake(launching=True)  # an entry point may register it
    carrier = carriers.named(name)
    if carrier is None:
        if accessors is None:
            raise LookupError("its getter and setter cannot be pickled, and no import registers it")
        carrier = _restorer.loads(accessors)
        carriers.activate(carrier)
    return carrier, value
