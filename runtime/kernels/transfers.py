"""Copying arrays between the host and CUDA devices."""

from __future__ import annotations

from typing import Any

from towline.guards.cuda import devices
from towline.kernels.arrays import mask_of
from towline.kernels.keys import CPU_BIT


def _is_tensor(value: object) -> bool:
    return hasattr(value, "is_cuda")


def to_host(value: Any) -> Any:
    if devices.device_of(value) is None:
        return value
    return value.cpu() if _is_tensor(value) else value.get()


def to_device(value: Any, index: int, from_host: bool) -> Any:
    """Queue a copy on the current stream of device `index`, which is the current one."""
    where = devices.device_of(value)
    if where is None:
        dimensions = getattr(value, "ndim", 0)
        if not (from_host and dimensions and mask_of([value]) & CPU_BIT):
            return value
    if where == index:
        return value
    return value.to(f"cuda:{index}") if _is_tensor(value) else devices.driver().copy_here(value)
