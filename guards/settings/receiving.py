"""In a process worker: following the application's process-wide settings.

A key is written only when the application's value for it has changed, so what an initializer or a
task has set lasts until then. A library's table waits until the worker imports that library.

`follow` is called between tasks, and the import hook on whichever thread imports. There is no lock,
since one that was held during an import could deadlock. At worst a value is written twice.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from towline.guards.context import libraries
from towline.guards.context.import_hooks import ImportWatcher
from towline.guards.errors import describe
from towline.guards.settings import of_process
from towline.guards.settings.of_process import ProcessSettings, Table, are_equal, copied

if TYPE_CHECKING:
    from towline.guards.settings.sending import Difference, Version

_ABSENT = object()


def updated(version: Version, changes: Difference) -> Version:
    """The application's next version."""
    version = version.copy()
    for name, change in changes.items():
        if change is None:
            del version[name]
            continue
        modules, values, removed = change
        values = {**version[name][1], **values} if name in version else values
        for key in removed:
            del values[key]
        version[name] = modules, values
    return version


class Follower:
    def __init__(self, loads: Callable[[bytes], Any], refuse: Callable[[str, str], None]) -> None:
        self._loads, self._refuse = loads, refuse
        self._fixed: frozenset[str] = frozenset()
        self.version: Version = {}
        self._applied: dict[str, Table] = {}  # the application's values, as last followed
        self._waiting: dict[str, str] = {}  # a table's name, by each module that it waits for
        self.is_unpickling = False
        self.before_imports: dict[str, Table] | None = None  # the worker's own, once one begins

    def install(self, fixed: Collection[str]) -> None:
        """`fixed` are the variables that the pool's `env` sets."""
        self._fixed = frozenset(fixed)
        ImportWatcher(self._is_awaited, self._imported).install()

    def follow(self, version: Version) -> None:
        self.version, self._waiting = version, {}
        for name, (modules, values) in version.items():
            if self._applied.get(name) is not values:
                if any(map(libraries.is_imported, modules)):
                    self._apply(name)
                else:
                    self._waiting |= dict.fromkeys(modules, name)

    def _is_awaited(self, module: str) -> bool:
        if self.is_unpickling and self.before_imports is None:
            self.before_imports = {}
            self.before_imports.update({name: _own(name) for name in self._applied.copy()})
        return module in self._waiting

    def _imported(self, module: str) -> None:
        if name := self._waiting.get(module):
            self._waiting = {key: other for key, other in self._waiting.items() if other != name}
            self._apply(name)
            if self.before_imports is not None and name in self._applied:
                self.before_imports[name] = _own(name)

    def _apply(self, name: str) -> None:
        modules, values = self.version[name]
        if name not in of_process.active:
            if modules[0] not in sys.modules:
                importlib.import_module(modules[0])
            libraries.wake_only(modules[0])
        if (settings := of_process.active.get(name)) is None:  # its check has failed, and warned
            return
        last, self._applied[name] = self._applied.get(name), values
        own = _own(name) if last is None or settings.has_fixed_keys else {}
        if last is None and settings.is_inherited:
            last = own
        for key in (last or {}).keys() - values.keys():
            self._write(settings, key, _ABSENT)
        for key, wire in values.items():
            if settings.has_fixed_keys and key not in own:
                continue
            if last is None:
                self._write(settings, key, wire, unless=own.get(key, _ABSENT))
            elif last.get(key, _ABSENT) != wire:
                self._write(settings, key, wire)

    def _write(
        self, settings: ProcessSettings, key: Any, wire: Any, unless: object = _ABSENT
    ) -> None:
        if not self._fixed.isdisjoint(settings.variables(key)):
            return
        try:
            if wire is _ABSENT:
                settings.remove(key)
            elif not are_equal(value := self._value(wire), unless):
                settings.write(key, value)
        except Exception as error:
            from towline.guards.settings.sending import label

            reason = f"it cannot be set in the worker ({describe(error)})"
            self._refuse(label(settings.name, key), reason)

    def _value(self, wire: Any) -> Any:
        return self._loads(wire[0]) if type(wire) is tuple else wire

    def undo_imports(self) -> None:
        """After unpickling has imported modules, which may have changed settings.

        The application is past those imports, and may have changed the settings since.
        """
        tables, self.before_imports = self.before_imports or {}, None
        for name, before in tables.items():
            now = _own(name)
            for key, wire in self._applied[name].items():
                if key in now and not are_equal(now[key], before.get(key, _ABSENT)):
                    self._write(of_process.active[name], key, wire, unless=now[key])


def _own(name: str) -> Table:
    settings = of_process.active[name]
    return settings.table(copied(settings.read()))
