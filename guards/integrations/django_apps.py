"""Django's apps: a worker loads them, if the application has, as soon as it has imported Django.

Loading them imports the project, which fails if any of its modules is half loaded. So it waits for
the end of the outermost import. If that import fails, as a model's does without the apps, they are
loaded and it is made again. This file does not import Django, since a worker may never need it.
"""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from towline.guards.context.import_hooks import ImportWatcher
from towline.guards.errors import describe, log
from towline.guards.settings import of_process

_NOT_OF_A_PROJECT = sys.stdlib_module_names | {"towline"}


def activate() -> None:
    of_process.activate(_Apps())


def _registry() -> Any:
    return getattr(sys.modules.get("django.apps"), "apps", None)


class _Apps(of_process.ProcessSettings):
    name, module = "django.apps", "os"
    summary = "a worker loads the apps when it has imported Django"

    def __init__(self) -> None:
        self._loader: _Loader | None = None

    def read(self) -> dict[str, bool]:
        return {"loaded": bool(getattr(_registry(), "ready", False))}

    def write(self, key: str, value: bool) -> None:
        if value and not self._loader:
            self._loader = _Loader()
            self._loader.install()

    def before_tasks(self) -> None:
        if self._loader:
            self._loader.is_serving = True
            self._loader.load()

    def variables(self, key: str) -> Sequence[str]:
        return ("DJANGO_SETTINGS_MODULE",)


class _Loader(ImportWatcher):
    def __init__(self) -> None:
        super().__init__(self._is_outermost, lambda _: None)
        self.is_serving = False  # until then, the initializer may set Django up in its own way
        self._is_due = True
        self._importing: set[int] = set()  # threads

    def _is_outermost(self, name: str) -> bool:
        return (
            self._is_due
            and threading.get_ident() not in self._importing
            and name.partition(".")[0] not in _NOT_OF_A_PROJECT
        )

    def execute(self, name: str, run: Callable[[], object]) -> None:
        self._importing.add(threading.get_ident())
        try:
            run()
        except Exception:
            if not self._can_load():
                raise
            sys.modules.pop(name, None)
        finally:
            self._importing.discard(threading.get_ident())
        if name not in sys.modules:
            self.load()
            importlib.import_module(name)  # the import system takes what it finds in `sys.modules`
        elif self.is_serving:
            parent, _, child = name.rpartition(".")
            if parent and self._can_load():  # which the import system would do only later
                setattr(sys.modules[parent], child, sys.modules[name])
            self.load()

    def _can_load(self) -> bool:
        is_imported = "django" in sys.modules
        return self._is_due and is_imported and not getattr(_registry(), "loading", False)

    def load(self) -> None:
        if not self._can_load():
            return
        self._is_due = False
        try:
            from django.apps import apps
            from django.conf import settings

            # Not `django.setup`, which also configures logging: that is the application's.
            apps.populate(settings.INSTALLED_APPS)
        except Exception as error:  # the task may well do without them
            log().warning(
                "Django's apps cannot be loaded in a worker (%s). Load them in the pool's "
                "initializer, or call towline.keep_local('django.apps') if tasks do not need them.",
                describe(error),
            )
