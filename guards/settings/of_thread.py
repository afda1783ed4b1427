"""`ThreadSettings`: a carrier for a table of settings that a library keeps for each thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from towline.guards.context import restore
from towline.guards.context.carriers import Settable, Setter, Undo

Changes = tuple[tuple[str, Any], ...] | None


class _Initial(threading.local):
    changes: Changes = None


class ThreadSettings(Settable):
    """Its value is the settings that differ from their defaults, or `None`.

    A task gets those on top of what its worker's initializer has set.

    Args:
        defaults: The settings of a new thread, by key.
        read: Gives this thread's values, as a list in the order of `defaults`.
        write: Takes a whole table like `defaults`.
        local: The keys whose values mean nothing in another process.
        export: Gives what is sent to another process for a value, if not the value itself.
        store: The library's thread-local, if it is empty while the thread has the defaults.
    """

    blank = None

    def __init__(
        self,
        name: str,
        module: str,
        defaults: Mapping[str, Any],
        read: Callable[[], list[Any]],
        write: Callable[[dict[str, Any]], object],
        local: Sequence[str] = (),
        export: Callable[[Any], Any] = lambda value: value,
        store: threading.local | None = None,
    ) -> None:
        self.name, self.module = name, module
        self._defaults, self._default_values = dict(defaults), [*defaults.values()]
        self._read, self._write, self._local, self._export = read, write, local, export
        self._store, self._initial = store, _Initial()
        self._last: tuple[list[Any], Changes] = [], None

    def capture(self) -> Changes:
        if self._store is not None and not self._store.__dict__:
            return None
        values = self._read()
        if values == self._default_values:
            return None
        last = self._last
        if values != last[0]:  # else the same object again, whose pickle is kept
            pairs = zip(self._defaults.items(), values, strict=False)
            changes = tuple([(key, value) for (key, default), value in pairs if value != default])
            last = self._last = values, changes or None
        return last[1]

    def apply(self, value: Changes) -> Undo:
        if self._store is None or (own := self._store.__dict__):
            return super().apply(value)
        if value is not None:
            self.set(value)
        return own.clear  # saves reading the table before and after the task

    def set(self, value: Changes) -> None:
        self._write({**self._defaults, **dict(self._initial.changes or ()), **dict(value or ())})

    def keep_initial(self) -> None:
        self._initial.changes = self.capture()

    def exportable(self, value: Changes) -> Changes:
        sent = [(key, self._export(item)) for key, item in value or () if key not in self._local]
        return tuple(sent) or None

    def setters(self, value: Changes) -> list[Setter]:
        changes = self.exportable(value)
        return [(self.module, restore.find_carrier, (self.name, None, changes))] if changes else []

    def stays(self, value: Changes) -> str:
        keys = [key for key, _ in value or () if key in self._local]
        return f"its {' and '.join(keys)} would mean nothing in another process" if keys else ""
