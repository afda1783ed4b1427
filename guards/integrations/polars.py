"""Polars: its `Config`, which is the whole process's. Most of it is in environment variables."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from polars import config

from towline.guards.settings import of_process
from towline.guards.settings.of_process import Table


def activate() -> None:
    of_process.activate(_Config())


class _Config(of_process.ProcessSettings):
    name, module = "polars.Config", "polars"

    def __init__(self) -> None:
        self._variables = sorted(config._POLARS_CFG_ENV_VARS)
        self._encoded = [name.encode() for name in self._variables]
        self._getters = dict(config._POLARS_CFG_DIRECT_VARS)  # by the name of the setter

    def read(self) -> list[Any]:
        variables = getattr(os.environ, "_data", {})  # `os.getenv` would take 20 times as long
        return [*map(variables.get, self._encoded), *[get() for get in self._getters.values()]]

    def table(self, raw: list[Any]) -> Table:
        return dict(zip([*self._variables, *self._getters], raw, strict=True))

    def write(self, key: str, value: Any) -> None:
        if key in self._getters:
            getattr(config.Config, key)(value)
            return
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = os.fsdecode(value)
        if reload := getattr(config.plr, "config_reload_env_var", None):  # else it reads each time
            reload(key)

    def variables(self, key: str) -> Sequence[str]:
        return (key,)
