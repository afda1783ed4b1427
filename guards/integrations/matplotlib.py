"""Matplotlib: its `rcParams`, which are the whole process's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import matplotlib

from towline.guards.settings import of_process
from towline.guards.settings.of_process import Table

# A worker has no window or notebook to draw in.
_FILE_BACKENDS = "agg", "cairo", "pdf", "pgf", "ps", "svg"


def activate() -> None:
    dict.keys(matplotlib.rcParams)  # fails now, if it is no longer a dictionary underneath
    of_process.activate(_Params())


class _Params(of_process.ProcessSettings):
    name, module = "matplotlib.rcParams", "matplotlib"

    def read(self) -> list[Any]:
        return [*dict.values(matplotlib.rcParams)]  # its own methods would choose a back end

    def table(self, raw: list[Any]) -> Table:
        table = dict(zip(dict.keys(matplotlib.rcParams), raw, strict=False))
        del table["interactive"]
        if str(table["backend"]).lower() not in _FILE_BACKENDS:
            table["backend"] = None
        return table

    def write(self, key: str, value: Any) -> None:
        if key != "backend":
            dict.__setitem__(matplotlib.rcParams, key, value)  # it has been validated
        elif value:
            matplotlib.use(value)

    def variables(self, key: str) -> Sequence[str]:
        return ("MATPLOTLIBRC", "MPLBACKEND") if key == "backend" else ("MATPLOTLIBRC",)
