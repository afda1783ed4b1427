"""xarray: its options, which are the whole process's."""

from __future__ import annotations

import warnings
from typing import Any

from xarray.core import options

from towline.guards.context.compatibility import require
from towline.guards.settings import of_process


def activate() -> None:
    require(options, "OPTIONS")
    of_process.activate(_Options())


class _Options(of_process.ProcessSettings):
    name, module = "xarray.options", "xarray"

    def read(self) -> Any:
        return options.OPTIONS

    def write(self, key: str, value: Any) -> None:
        with warnings.catch_warnings(action="ignore"):  # the application has had them
            options.set_options(**{key: value})
