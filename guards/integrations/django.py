"""Django: its settings, and the language, time zone and URLs of a request.

A worker takes the application's settings only when one is first read, so that its own code may
configure Django before that. `django_apps` loads the apps.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

from django import conf
from django.conf import global_settings, settings
from django.utils.connection import ConnectionProxy
from django.utils.functional import empty

from towline.guards.context import export, libraries, references
from towline.guards.context.compatibility import require
from towline.guards.context.libraries import Export
from towline.guards.integrations import asgiref
from towline.guards.settings import of_process
from towline.guards.settings.of_process import Table

_TRANSLATION = "django.utils.translation.trans_real"
_NAMES = {
    "django.utils.timezone._active": "django.timezone",
    "django.urls.base._prefixes": "django.script_prefix",
    "django.urls.base._urlconfs": "django.urlconf",
}
# Objects that stand for this process's own, and are pickled as the receiver's.
_PROXIES = {"django.conf": "settings", "django.core.cache": "cache", "django.db": "connection"}
_MODULE, _DELETED = "SETTINGS_MODULE", ...
_VARIABLE = conf.ENVIRONMENT_VARIABLE


def activate() -> None:
    require(conf, "LazySettings._setup", "UserSettingsHolder")
    asgiref.special[_export] = None
    libraries.reducers[conf.LazySettings] = libraries.reducers[ConnectionProxy] = _reduce
    of_process.activate(_Settings())


def _reduce(proxy: object) -> tuple[Any, ...] | None:
    for module, name in _PROXIES.items():
        if getattr(sys.modules.get(module), name, None) is proxy:
            return references.resolve, (module, (name,))
    return None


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
    # A URL resolver's own flag, or what is left of a `Local` that `override_settings` has replaced.
    owners = {type(value).__module__.partition(".")[0] for value in contents.values()}
    is_djangos = contents.keys() == {"populating"} or owners <= {"django", "gettext"}
    is_found = references.locate(var) or references.has_token(var)
    return Export("") if is_djangos and not is_found else None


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
    name, module = "django.settings", "django.conf"
    has_fixed_keys = False

    def __init__(self) -> None:
        self._late: _LateSettings | None = None

    def read(self) -> list[dict[str, Any]]:
        """Each layer of overrides, and then the settings module's."""
        raw, layer = [], vars(settings)["_wrapped"]
        while layer is not empty and layer is not global_settings and layer is not None:
            raw.append(fields := vars(layer))
            layer = fields.get("default_settings")
        return raw

    def table(self, raw: list[dict[str, Any]]) -> Table:
        table: Table = {}
        for layer in reversed(raw):
            table |= {key: value for key, value in layer.items() if key.isupper()}
            table |= dict.fromkeys(layer.get("_deleted", ()), _DELETED)
        if raw and "DATABASES" in raw[-1]:  # an override does not move the application's own
            table["DATABASES"] = raw[-1]["DATABASES"]
        # A worker gets the settings module's other objects by importing it.
        module = sys.modules.get(table.get(_MODULE, ""))
        for key, value in table.copy().items():
            original = getattr(module, key, getattr(global_settings, key, empty))
            if module and not _is_data(value) and of_process.are_equal(value, original):
                del table[key]
        return {**table, _MODULE: table.get(_MODULE)} if raw else {}

    def write(self, key: str, value: Any) -> None:
        if not settings.configured:
            self._late = self._late or _LateSettings()
            self._late.values[key] = value
        elif key != _MODULE:
            _change(key, value)

    def remove(self, key: str) -> None:
        if not settings.configured and self._late:
            self._late.values.pop(key, None)
        elif key != _MODULE:
            module = sys.modules.get(getattr(settings, _MODULE, None) or "")
            _change(key, getattr(module, key, getattr(global_settings, key, _DELETED)))

    def variables(self, key: str) -> Sequence[str]:
        return (_VARIABLE,)


def _is_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, [*value, *value.values()]))
    if isinstance(value, list | tuple | set):
        return all(map(_is_data, value))
    return type(value) in export.PLAIN or isinstance(value, PurePath)


def _change(key: str, value: Any) -> None:
    """As `override_settings` does, so that Django drops what it has cached."""
    if of_process.are_equal(getattr(settings, key, _DELETED), value):
        return
    if key == "DATABASES":  # connections refer to these dictionaries
        for alias, options in value.items():
            settings.DATABASES.setdefault(alias, {}).update(options)
        if database := sys.modules.get("django.db"):
            database.connections.close_all()
        return
    delattr(settings, key) if value is _DELETED else setattr(settings, key, value)
    from django.apps import apps
    from django.test.signals import setting_changed  # with the receivers that clear the caches

    if key == "INSTALLED_APPS" and apps.ready:
        apps.set_installed_apps(value)
    sender, value = type(settings._wrapped), getattr(settings, key, None)
    setting_changed.send(sender=sender, setting=key, value=value, enter=True)


class _LateSettings:
    """In a worker: has the application's settings ready, in case its own code configures none."""

    def __init__(self) -> None:
        self.values: Table = {}
        self._made: object = None
        lazy = conf.LazySettings
        self._setup, self._configure = lazy._setup, lazy.configure
        lazy._setup = lambda owner, name=None: self._load(owner, name)
        lazy.configure = lambda owner, *args, **options: self._configure_own(owner, args, options)

    def _load(self, owner: Any, name: str | None) -> None:
        module, zone = self.values.get(_MODULE), os.getenv("TZ")
        if _MODULE not in self.values or os.getenv(_VARIABLE, module) != module:
            return self._setup(owner, name)  # type: ignore[no-any-return]
        made = conf.Settings(module) if module else conf.UserSettingsHolder(global_settings)
        vars(made).update(self.values)
        for key in [key for key, value in self.values.items() if value is _DELETED]:
            delattr(made, key)
        if zone:  # the module's has just replaced the application's
            os.environ["TZ"] = zone
            time.tzset()
        owner._wrapped = self._made = made

    def _configure_own(self, owner: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        if owner._wrapped is self._made:
            owner._wrapped = empty
        self._configure(owner, *args, **options)
