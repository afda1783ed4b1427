"""Which modules the application has reloaded, so that workers with the old code can be replaced.

The counts travel as process-wide settings. Any thread may import, so each change to a table is one
operation on it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from towline.guards.context.import_hooks import ImportWatcher
from towline.guards.settings.of_process import ProcessSettings, Table


class Reloads(ProcessSettings):
    name = "reloads"
    module = "os"
    summary = "after you reload a module, tasks run its new code"
    has_fixed_keys = False

    def __init__(self) -> None:
        self.observers: list[Callable[[], object]] = []
        self.is_outdated = False  # this worker has a module that has been reloaded since
        self._counts: dict[str, int] = {}
        self._known: set[str] = set()  # also if they have been taken out of `sys.modules`
        self._has_imported = True  # since `_known` was brought up to date

    # In the application.

    def read(self) -> Table:
        if self._has_imported:
            self._has_imported = False
            self._known.update(sys.modules.copy())
        return self._counts

    def probes(self) -> list[Callable[[], Any]]:
        return [self._counts.copy]  # `read` follows any import, as that may bring new settings

    def note(self, module: str) -> None:
        self._counts[module] = self._counts.get(module, 0) + 1
        for observer in self.observers:
            observer()

    def is_known(self, module: str) -> bool:
        self._has_imported = True
        return module in self._known or module in sys.modules

    # In a worker.

    def write(self, key: str, value: Any) -> None:
        if value > self._counts.get(key, 0):  # a task from before the reload may come later
            self._counts[key] = value
            self.is_outdated = self.is_outdated or key in sys.modules


reloads = Reloads()


@functools.cache
def watch() -> None:
    """From now on. Both `importlib.reload` and a second import ask the finders again."""
    ImportWatcher(reloads.is_known, reloads.note).install()
