"""Dask: its configuration, which is the whole process's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dask

from towline.guards.settings import of_process
from towline.guards.settings.of_process import Table

# These describe the application's client or pool, which a worker does not have.
_LOCAL_KEYS = "distributed", "pool"
_LOCAL_SCHEDULERS = "distributed", "dask.distributed"


def activate() -> None:
    of_process.activate(_Config())


class _Config(of_process.ProcessSettings):
    name, module = "dask.config", "dask"
    has_fixed_keys = False

    def read(self) -> dict[str, Any]:
        config: dict[str, Any] = dask.config.config.copy()
        for key in _LOCAL_KEYS:
            config.pop(key, None)
        return config

    def table(self, raw: dict[str, Any]) -> Table:
        table = of_process.flatten(raw)
        if table.get(("scheduler",)) in _LOCAL_SCHEDULERS:
            del table["scheduler",]
        return table

    def write(self, key: tuple[str, ...], value: Any) -> None:
        if value != {}:
            _section(key)[key[-1]] = value

    def remove(self, key: tuple[str, ...]) -> None:
        _section(key).pop(key[-1], None)
        while (key := key[:-1]) and not _section(key)[key[-1]]:
            del _section(key)[key[-1]]

    def variables(self, key: tuple[str, ...]) -> Sequence[str]:
        return ["DASK_" + "__".join(map(str, key)).upper().replace("-", "_")]


def _section(key: tuple[str, ...]) -> dict[str, Any]:
    section: dict[str, Any] = dask.config.config
    for part in key[:-1]:
        if not isinstance(section.get(part), dict):
            section[part] = {}
        section = section[part]
    return section
