"""Django: its settings and apps, and the language, time zone and URLs of a request.

A worker sets Django up as late as it can, so that its own code may do so first: the settings when
one is read, and the apps when one's package is imported or Django needs them.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

from django import conf
from django.apps import apps
from django.conf import global_settings, settings
from django.utils.functional import empty

from towline.guards.context import export
from towline.guards.context.compatibility import require
from towline.guards.context.import_hooks import ImportWatcher
from towline.guards.context.libraries import Export
from towline.guards.errors import describe, log
from towline.guards.integrations import asgiref
from towline.guards.locks import new_lock
from towline.guards.settings import of_process
from towline.guards.settings.of_process import Table

_TRANSLATION = "django.utils.translation.trans_real"
_NAMES = {
    "django.utils.timezone._active": "django.timezone",
    "django.urls.base._prefixes": "django.script_prefix",
    "django.urls.base._urlconfs": "django.urlconf",
}
_APPS, _MODULE = "apps", "SETTINGS_MODULE"  # keys
_VARIABLE = conf.ENVIRONMENT_VARIABLE


def activate() -> None:
    require(conf, "LazySettings._setup", "UserSettingsHolder")
    asgiref.special[_export] = None
    of_process.activate(_Settings())


# The state of a request.


def _export(name: str, var: ContextVar[Any], contents: dict[str, Any]) -> Export | None:
    if name in _NAMES:
        module = name.rpartition(".")[0]
        return Export(_NAMES[name], [(module, asgiref.set_contents, (var, contents))])
    if name == f"{_TRANSLATION}._active":
        language = contents["value"].to_language() and contents["value"].language()
        return Export("django.language", [(_TRANSLATION, _set_language, (language,))])
    if name.startswith("django.") and name.endswith("._connections"):
        return Export("django.caches", stays="a worker makes its own connections")
    return Export("") if contents.keys() == {"populating"} else None  # a resolver's own flag


def _set_language(language: str | None) -> None:
    module = sys.modules[_TRANSLATION]
    if language is None:
        module.deactivate_all()
    else:
        module._active.value = _Translation(language)


class _Translation:
    """Loads its catalog on first use, since it may be set while the apps are still loading."""

    def __init__(self, language: str) -> None:
        self._language = language

    def language(self) -> str:
        return self._language

    def to_language(self) -> Any:
        return sys.modules[_TRANSLATION].to_language(self._language)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules[_TRANSLATION].translation(self._language), name)


# The settings.


class _Settings(of_process.ProcessSettings):
    name = "django.settings"
    summary = "the settings and the loaded apps"
    has_fixed_keys = False

    def __init__(self) -> None:
        self._set_up: _LateSetUp | None = None

    @property
    def modules(self) -> tuple[str, ...]:  # type: ignore[override]
        return "django.conf", "django.apps", *(_app_packages() or ())

    def read(self) -> list[Any]:
        """Whether the apps are loaded, then each layer of overrides, then the settings module's."""
        raw, layer = [apps.ready], vars(settings)["_wrapped"]
        while layer is not empty and layer is not global_settings and layer is not None:
            raw.append(fields := vars(layer))
            layer = fields.get("default_settings")
        return raw

    def table(self, raw: list[Any]) -> Table:
        table: Table = {}
        for layer in reversed(raw[1:]):
            table |= {key: value for key, value in layer.items() if key.isupper()}
            table = {k: value for k, value in table.items() if k not in layer.get("_deleted", ())}
        # A worker gets the settings module's other objects by importing it.
        module = sys.modules.get(table.get(_MODULE, ""))
        for key, value in table.copy().items():
            original = getattr(module, key, getattr(global_settings, key, empty))
            if module and not _is_data(value) and of_process.are_equal(value, original):
                del table[key]
        return {**table, _MODULE: table.get(_MODULE), _APPS: _app_packages()} if raw[1:] else {}

    def write(self, key: str, value: Any) -> None:
        if self._set_up is None:
            self._set_up = _LateSetUp()
        if key == _APPS:
            self._set_up.expect_apps(value)
        elif not settings.configured:
            self._set_up.values[key] = value
        elif key != _MODULE and not of_process.are_equal(getattr(settings, key, empty), value):
            _change(key, value)

    def remove(self, key: str) -> None:
        if not settings.configured and self._set_up:
            self._set_up.values.pop(key, None)
        elif key.isupper() and key != _MODULE:
            module = sys.modules.get(getattr(settings, _MODULE, None) or "")
            _change(key, getattr(module, key, getattr(global_settings, key, empty)))

    def variables(self, key: str) -> Sequence[str]:
        return (_VARIABLE,)


def _app_packages() -> tuple[str, ...] | None:
    return tuple(app.name for app in apps.get_app_configs()) if apps.ready else None


def _is_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, [*value, *value.values()]))
    if isinstance(value, list | tuple | set):
        return all(map(_is_data, value))
    return type(value) in export.PLAIN or isinstance(value, PurePath)


def _change(key: str, value: Any) -> None:
    """As `override_settings` does, so that Django drops what it has cached."""
    if key == "DATABASES":  # connections refer to these dictionaries
        for alias, options in value.items():
            settings.DATABASES.setdefault(alias, {}).update(options)
        if database := sys.modules.get("django.db"):
            database.connections.close_all()
        return
    delattr(settings, key) if value is empty else setattr(settings, key, value)
    if key == "INSTALLED_APPS" and apps.ready:
        apps.set_installed_apps(value)
    from django.test.signals import setting_changed  # with the receivers that clear the caches

    sender, value = type(settings._wrapped), getattr(settings, key, None)
    setting_changed.send(sender=sender, setting=key, value=value, enter=True)


class _LateSetUp:
    """In a worker: does what the application has done, if the worker's own code has not."""

    def __init__(self) -> None:
        self.values: Table = {}
        self._made: object = None
        self._packages: tuple[str, ...] | None = None  # while the apps are to be loaded
        self._lock = new_lock()  # so that no thread finds the apps half loaded
        lazy = conf.LazySettings
        self._setup, self._configure = lazy._setup, lazy.configure
        lazy._setup = lambda owner, name=None: self._load_settings(owner, name)
        lazy.configure = lambda owner, *args, **options: self._own_settings(owner, args, options)
        for name in "check_apps_ready", "check_models_ready":
            setattr(apps, name, self._loading_first(getattr(apps, name)))
        # Before any of the app's modules has begun, since another app may import that.
        ImportWatcher(self._is_app, self._load_apps).install()

    def _load_settings(self, owner: Any, name: str | None) -> None:
        module = self.values.get(_MODULE)
        if _MODULE not in self.values or os.getenv(_VARIABLE, module) != module:
            return self._setup(owner, name)  # type: ignore[no-any-return]
        made = conf.Settings(module) if module else conf.UserSettingsHolder(global_settings)
        vars(made).update(self.values)
        owner._wrapped = self._made = made

    def _own_settings(self, owner: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        if owner._wrapped is self._made:
            owner._wrapped = empty
        self._configure(owner, *args, **options)

    def expect_apps(self, packages: tuple[str, ...] | None) -> None:
        self._packages = packages
        if any(name in sys.modules for name in packages or () if not name.startswith("__")):
            self._load_apps()

    def _is_app(self, module: str) -> bool:
        return not apps.ready and module in (self._packages or ())

    def _loading_first(self, check: Any) -> Any:
        def load_and_check() -> None:
            if not apps.ready:
                self._load_apps()
            check()

        return load_and_check

    def _load_apps(self, _: str = "") -> None:
        with self._lock:
            if self._packages is None or apps.loading:
                return
            self._packages = None
            try:
                # Not `django.setup`, which also configures logging: that is the application's.
                apps.populate(settings.INSTALLED_APPS)
            except Exception as error:
                log().warning(  # the task may well do without them
                    "Django's apps cannot be loaded in a worker (%s). Give the pool "
                    "`initializer=django.setup`, or call towline.keep_local('django.settings').",
                    describe(error),
                )
