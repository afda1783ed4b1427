"""Tables of registrations, which can be undone, read without a lock, and sent to a process.

One lock orders the changes of all tables. The carriers' lock may be taken while it is held.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar

from towline.guards.context import carriers
from towline.guards.context.carriers import Carrier, Setter, Undo
from towline.guards.locks import new_fork_blocking_lock

Exported = tuple[list[str], list[tuple[Any, Any]]]
K = TypeVar("K")
V = TypeVar("V")

lock = new_fork_blocking_lock()
_SENT = "<sent>"  # the `module` of an entry that another process has sent
_PACKAGE = __name__.rpartition(".")[0]


class _Entry(NamedTuple):
    key: Any
    value: Any
    module: str | None  # the module whose import made it, if one did


class Registration:
    """Undoes a registration: by `remove()`, or at the end of a `with` block.

    It can be called like the function that was registered.
    """

    def __init__(self, remove: Callable[[], None], given: Any) -> None:
        self.remove, self._given = remove, given

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._given(*args, **kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self._given,)  # another kernel may call it by the decorated name


def _same(value: object) -> object:
    return value


def unwrapped(kernel: Any) -> Any:
    """The function under a stack of `@op.impl` decorators."""
    return kernel._given if isinstance(kernel, Registration) else kernel


def _follow(start: Any, names: tuple[str, ...]) -> Any:
    return functools.reduce(lambda found, name: getattr(found, name, None), names, start)


def importing() -> str | None:
    """The importable module whose top level is running the current registration."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    spec = frame and frame.f_globals.get("__spec__")
    return spec.name if getattr(spec, "_initializing", False) else None


class Table(Generic[K, V]):
    """The newest registration for a key counts. Removing it brings the one before back."""

    def __init__(self, changed: Callable[[], object], *path: str) -> None:
        self.path = path  # a module, and the attributes that lead from it to this table
        self._entries: list[_Entry] = []
        self._changed = changed
        self.current: dict[K, V] = {}  # replaced whole

    def defining_module(self) -> str | None:
        """The module whose import gives another process a table like this one."""
        module = sys.modules.get(self.path[0]) if self.path[0] != "__main__" else None
        return self.path[0] if _follow(module, self.path[1:]) is self else None

    def _publish(self, entries: list[_Entry]) -> None:
        self._entries = entries
        self.current = {entry.key: entry.value for entry in entries}
        self._changed()

    def add(self, key: K, value: V, given: Any = None) -> Registration:
        """`given` is the function that the returned handle calls."""
        entry = _Entry(key, value, importing())

        def remove() -> None:
            with lock:
                self._publish([other for other in self._entries if other is not entry])
                self._announce()

        with lock:
            self._publish([*self._entries, entry])
            if entry.module not in (self.defining_module(), _PACKAGE):
                self._announce()
        return Registration(remove, given)

    def _announce(self) -> None:
        if self.defining_module():
            _late.note(self)

    def export(self) -> Exported:
        """The other modules that a process must import, and what no import would register."""
        entries, own = self._entries, self.defining_module()
        modules = dict.fromkeys(e.module for e in entries if e.module not in (None, _SENT, own))
        pairs = [(e.key, e.value) for e in entries if e.module in (None, _SENT)]
        return [*map(str, modules)], pairs

    def restore(self, modules: list[str], pairs: list[tuple[K, V]]) -> None:
        """Take what `export` gave, in place of what an earlier one did."""
        for module in modules:
            importlib.import_module(module)
        with lock:
            own = [entry for entry in self._entries if entry.module != _SENT]
            if pairs or len(own) < len(self._entries):
                self._publish([*own, *(_Entry(key, value, _SENT) for key, value in pairs)])


class LateRegistrations(Carrier):
    """Takes to other processes what importing a table's own module would not register there."""

    name = "towline.kernel_registrations"
    module = __name__

    def __init__(self) -> None:
        self._tables: weakref.WeakSet[Table[Any, Any]] = weakref.WeakSet()
        self._version = ""

    def note(self, table: Table[Any, Any]) -> None:
        self._tables.add(table)
        self._version = os.urandom(8).hex()
        carriers.activate(self)

    def capture(self) -> str:
        return self._version

    def apply(self, value: str) -> Undo:
        return int  # threads share the tables

    def setters(self, value: str) -> list[Setter]:
        with lock:  # a table that has become empty is sent too, so that workers drop what it had
            found = [(each.defining_module(), each.path, each.export()) for each in self._tables]
        return [(module, _restore, (path, data)) for module, path, data in found if module]


_late = LateRegistrations()


def _restore(path: tuple[str, ...], exported: Exported) -> None:
    _follow(sys.modules[path[0]], path[1:]).restore(*exported)
