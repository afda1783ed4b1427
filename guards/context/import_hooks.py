"""Acting right after a module has been imported, on the thread that imported it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class ImportWatcher:
    """A finder for `sys.meta_path` that calls `then(name)` after each module that is `wanted`."""

    def __init__(self, wanted: Callable[[str], bool], then: Callable[[str], object]) -> None:
        self._wanted, self._then = wanted, then

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self._wanted(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Watched(spec, self)  # type: ignore[assignment]
                return spec
        return None

    def execute(self, name: str, run: Callable[[], object]) -> None:
        """`run` executes the module."""
        run()
        self._then(name)


class _Watched:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, watcher: ImportWatcher) -> None:
        self._spec, self._watcher = spec, watcher
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._watcher.execute(self._spec.name, partial(self._loader.exec_module, module))
