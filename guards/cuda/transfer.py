"""Pickling CUDA arrays and tensors, so that another process gets them on the same device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from towline.guards.context.carriers import Captured
from towline.guards.cuda import devices
from towline.guards.errors import DeviceError


def reduce(array: Any, callers_state: Captured) -> Any:
    """This may run on another thread than the caller's, as for the later chunks of a loop."""
    if (index := devices.device_of(array)) is None:
        return NotImplemented
    driver = devices.driver()
    for stream in driver.streams_on(dict(callers_state), index):
        driver.synchronize(driver.record(stream))
    with driver.on(index):
        make, args, *rest = array.__reduce_ex__(5)
    # In this order, unpickling imports the library, checks the device, and only then uses it.
    return _rebuild, (make, _Device(index), args), *rest


class _Device:
    def __init__(self, index: int) -> None:
        self._index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return _checked, (self._index,)


def _checked(index: int) -> int:
    if index >= (total := devices.driver().count()):
        raise DeviceError(
            f"an array is on cuda:{index}, but the process that gets it sees {total} device(s); "
            "check its CUDA_VISIBLE_DEVICES, or send a copy on the host"
        )
    return index


def _rebuild(make: Callable[..., Any], index: int, args: tuple[Any, ...]) -> Any:
    driver = devices.driver()
    with driver.on(index):
        array = make(*args)
        for stream in driver.current_streams(index):  # whoever uses it may have another stream
            driver.synchronize(driver.record(stream))
    return array
