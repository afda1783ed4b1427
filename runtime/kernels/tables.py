"""Tables of registrations, which can be undone, read without a lock, and sent to a process."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar

K = TypeVar("K")
V = TypeVar("V")

lock = threading.RLock()  # orders all changes
_SENT = "<sent>"


class _Entry(NamedTuple):
    key: Any
    value: Any
    module: str | None  # the module whose import made it, if one did


class Registration:
    """Undoes a registration: by `remove()`, or at the end of a `with` block.

    It can be called like the function that was registered.
    """

    def __init__(self, remove: Callable[[], None]) -> None:
        self.remove = remove
        self._given: Any = None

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


def importing() -> str | None:
    """The importable module whose top level is running the current registration."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    spec = frame and frame.f_globals.get("__spec__")
    return spec.name if getattr(spec, "_initializing", False) else None


class Table(Generic[K, V]):
    """The newest registration for a key counts. Removing it brings the one before back."""

    def __init__(self, changed: Callable[[], object]) -> None:
        self._entries: list[_Entry] = []
        self._changed = changed
        self.now: dict[K, V] = {}  # replaced whole

    def _publish(self, entries: list[_Entry]) -> None:
        self._entries = entries
        self.now = {entry.key: entry.value for entry in entries}
        self._changed()

    def add(self, key: K, value: V) -> Registration:
        entry = _Entry(key, value, importing())

        def remove() -> None:
            with lock:
                self._publish([other for other in self._entries if other is not entry])

        with lock:
            self._publish([*self._entries, entry])
        return Registration(remove)

    def export(self, whole: bool = False) -> tuple[list[str], list[tuple[K, V]]]:
        """The modules that another process must import, and what no import would register."""
        entries = self._entries
        if whole:
            return [], list(self.now.items())
        modules = dict.fromkeys(e.module for e in entries if e.module and e.module != _SENT)
        return list(modules), [(e.key, e.value) for e in entries if e.module in (None, _SENT)]

    def adopt(self, modules: list[str], pairs: list[tuple[K, V]]) -> None:
        """Take what `export` gave, in place of what an earlier one did."""
        for module in modules:
            importlib.import_module(module)
        with lock:
            own = [entry for entry in self._entries if entry.module != _SENT]
            if pairs or len(own) < len(self._entries):
                self._publish([*own, *(_Entry(key, value, _SENT) for key, value in pairs)])
