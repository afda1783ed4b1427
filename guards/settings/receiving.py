"""In a process worker: following the application's process-wide settings.

A key is written only when the application's value for it has changed, so what an initializer or a
task has set lasts until then. A library's table waits until the worker imports that library.

`follow` is called between tasks, and the import hook on whichever thread imports. There is no lock,
since one that was held during an import could deadlock. At worst a value is written twice.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

from towline.guards.context import libraries
from towline.guards.context.import_hooks import ImportWatcher
from towline.guards.errors import describe
from towline.guards.settings import of_process
from towline.guards.settings.of_process import ProcessSettings, Table, are_equal, copied

if TYPE_CHECKING:
    from towline.guards.settings.sending import Difference, Version

_ABSENT, _UNKNOWN = object(), object()


def updated(version: Version, changes: Difference) -> Version:
    """The application's next version."""
    version = version.copy()
    for name, change in changes.items():
        if change is None:
            del version[name]
            continue
        module, values, removed = change
        values = {**version[name][1], **values} if name in version else values
        for key in removed:
            del values[key]
        version[name] = module, values
    return version


class Follower:
    def __init__(self, loads: Callable[[bytes], Any], refuse: Callable[[str, str], None]) -> None:
        self._loads, self._refuse = loads, refuse
        self._fixed: frozenset[str] = frozenset()
        self.version: Version = {}
        self._applied: dict[str, Table] = {}  # the application's values, as last followed
        # Each library's own, from its import. An application that imports it later, and leaves a
        # setting at that value, has changed nothing.
        self._defaults: dict[str, Table] = {}
        self.is_unpickling = False
        self.before_imports: dict[str, Table] | None = None  # the worker's own, once one begins

    def start(self, version: Version, fixed: Collection[str]) -> None:
        """Before the initializer. `fixed` are the variables that the pool's `env` sets."""
        self._fixed, self.version = frozenset(fixed), version
        ImportWatcher(self._has_settings, self._imported).install()
        for module in filter(libraries.is_imported, libraries.with_settings):
            self._imported(module)
        self._apply_all(version.keys() - self._applied.keys())

    def resume(self, version: Version, fixed: Collection[str]) -> None:
        """`start` for a worker that has been forked from a template."""
        self._fixed, self.version = frozenset(fixed), version
        self._apply_all(version)

    def follow(self, version: Version) -> None:
        """Before the first task, and before each that has another version."""
        self.version = version
        self._apply_all(version)
        for name in self._applied.copy():
            of_process.active[name].before_tasks()

    def _apply_all(self, names: Iterable[str]) -> None:
        for name in names:
            module, values = self.version[name]
            if self._applied.get(name) is not values and libraries.is_imported(module):
                self._apply(name)

    def _has_settings(self, module: str) -> bool:
        if self.is_unpickling and self.before_imports is None:
            self.before_imports = {}
            self.before_imports.update({name: _own(name) for name in self._applied.copy()})
        return module in libraries.with_settings

    def _imported(self, module: str) -> None:
        libraries.wake_only(module)
        for name, settings in of_process.active.items():
            if settings.module == module and name not in self._defaults:
                self._defaults[name] = _own(name)
                if name in self.version:
                    self._apply(name)
                    if self.before_imports is not None:
                        self.before_imports[name] = _own(name)

    def _apply(self, name: str) -> None:
        values, last = self.version[name][1], self._applied.get(name)
        if name not in of_process.active:
            libraries.wake_only(name)
        if (settings := of_process.active.get(name)) is None:  # its check has failed, and warned
            return
        own = _own(name) if last is None or settings.has_fixed_keys else {}
        if last is None and settings.is_inherited:
            # The worker's may be newer. Where they differ, the first task's value is written.
            differ = [key for key in own | values if own.get(key) != values.get(key)]
            self._applied[name] = values | dict.fromkeys(differ, _UNKNOWN)
            return
        self._applied[name], defaults = values, self._defaults.get(name, own)
        for key in (last or {}).keys() - values.keys():
            self._write(settings, key, _ABSENT)
        for key, wire in values.items():
            if settings.has_fixed_keys and key not in own:
                continue
            if last is None:
                self._write(settings, key, wire, unless=defaults.get(key, own.get(key, _ABSENT)))
            elif last.get(key, _ABSENT) != wire:
                self._write(settings, key, wire)

    def _write(
        self, settings: ProcessSettings, key: Any, wire: Any, unless: object = _ABSENT
    ) -> None:
        if wire is _UNKNOWN or not self._fixed.isdisjoint(settings.variables(key)):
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
