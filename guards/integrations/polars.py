"""Polars: its `Config`, and pickling large columns as Arrow's buffers, which needs PyArrow.

The `Config` is the whole process's. Most of it is in environment variables.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import polars as pl
from polars import config

from towline.guards.context import libraries
from towline.guards.settings import of_process
from towline.guards.settings.of_process import Table

_LEAST = 64 * 1024  # bytes in a column, below which Polars' own pickling is as quick


def activate() -> None:
    of_process.activate(_Config())
    if hasattr(pl, "CompatLevel") and importlib.util.find_spec("pyarrow"):
        libraries.import_first[__name__] = "polars"
        libraries.reducers.update({pl.DataFrame: _reduce_frame, pl.Series: _reduce_column})


def _reduce_frame(frame: pl.DataFrame) -> tuple[Any, ...] | None:
    is_large = frame.width and frame.estimated_size() >= _LEAST * frame.width
    # By name, since a frame made from a list renames a column whose name is empty.
    return (pl.DataFrame, (frame.to_dict(),)) if is_large else None


def _reduce_column(column: pl.Series) -> tuple[Any, ...] | None:
    size = column.estimated_size()
    if size < _LEAST or "Object" in str(column.dtype):
        return None
    try:
        table = column.to_frame("column").to_arrow(compat_level=pl.CompatLevel.newest())
        if _column(table.slice(0, 0), "", {}).dtype != column.dtype:
            return None
    except Exception:  # Arrow has no such type
        return None
    # A slice of strings or lists would bring all that it was cut from.
    is_flat = column.dtype.is_numeric() or column.dtype.is_temporal()
    if not is_flat and table.get_total_buffer_size() > 2 * size + 16 * len(column):
        return None
    return _column, (table, column.name, column.flags)


def _column(table: Any, name: str, flags: dict[str, bool]) -> pl.Series:
    frame: Any = pl.from_arrow(table, rechunk=False)
    column: pl.Series = frame.to_series().alias(name)
    if flags.get("SORTED_ASC") or flags.get("SORTED_DESC"):
        return column.set_sorted(descending=flags["SORTED_DESC"])
    return column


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
