"""CuPy: its device, streams, allocator and error state are thread-locals."""

from __future__ import annotations

from typing import Any

import cupy
from cupy.cuda import memory
from cupyx import _ufunc_config

from towline.guards.context import carriers
from towline.guards.context.compatibility import checking, require
from towline.guards.cuda import devices
from towline.guards.cuda.cupy_library import CuPy
from towline.guards.settings.of_thread import ThreadSettings

_DEFAULTS = {"allocator": None, "linalg": "ignore"}


def activate() -> None:
    if cupy.cuda.runtime.is_hip:
        raise RuntimeError("it was built for ROCm")
    require(cupy.cuda, "get_current_stream", "runtime.getDevice", "Stream.ptds")
    devices.add_library(CuPy)
    with checking("cupy", "its `using_allocator` and `errstate` will not reach tasks"):
        _write(dict(zip(_DEFAULTS, _read(), strict=True)))
        settings = ThreadSettings("cupy.settings", "cupy", _DEFAULTS, _read, _write, ["allocator"])
        carriers.activate(settings)


def _read() -> list[Any]:
    return [memory._get_thread_local_allocator(), _ufunc_config.get_config_linalg()]


def _write(table: dict[str, Any]) -> None:
    memory._set_thread_local_allocator(table["allocator"])
    _ufunc_config.seterr(linalg=table["linalg"])
