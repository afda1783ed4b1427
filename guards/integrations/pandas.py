"""pandas: its options, which are the whole process's."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import pandas as pd
from pandas._config import config

from towline.guards.context.compatibility import require
from towline.guards.settings import of_process
from towline.guards.settings.of_process import Table


def activate() -> None:
    require(config, "_global_config")
    of_process.activate(_Options())


class _Options(of_process.ProcessSettings):
    name, module = "pandas.options", "pandas"

    def read(self) -> Any:
        return config._global_config

    def probes(self) -> list[Callable[[], Any]]:
        return [of_process.reader(config, "_global_config")]

    def table(self, raw: Any) -> Table:
        return of_process.flatten(raw)

    def write(self, key: tuple[str, ...], value: Any) -> None:
        with warnings.catch_warnings(action="ignore"):  # the application has had them
            pd.set_option(".".join(key), value)
