"""Which CUDA device a task gets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

from towline.guards.context.snapshot import Snapshot
from towline.guards.cuda import devices
from towline.guards.cuda.driver import Driver, Selection, index_in
from towline.guards.cuda.snapshots import requested_index, with_device
from towline.guards.errors import DeviceError
from towline.guards.tasklocal import variables

_DEPTH, _WIDTH = 3, 64  # how far containers are searched for arrays


def leaves(values: Iterable[Any], depth: int = _DEPTH) -> Iterator[Any]:
    """`values`, with lists, tuples and dicts opened."""
    for value in values:
        if not isinstance(value, list | tuple | dict):
            yield value
        elif depth:
            inside = value.values() if isinstance(value, dict) else value
            yield from leaves(islice(inside, _WIDTH), depth - 1)


def devices_of_arrays(values: Iterable[Any]) -> Iterator[int]:
    found = map(devices.device_of, leaves(values) if devices.in_force() else ())
    return (index for index in found if index is not None)


def required(device: object, arguments: Iterable[Any], snapshot: Snapshot) -> int | None:
    """Its `device=`, else that of its arrays, else the enclosing guard's, else `None`."""
    if device is not None:
        return requested_index(snapshot, device)
    found = set(devices_of_arrays(arguments))
    if len(found) > 1:
        names = " and ".join(f"cuda:{index}" for index in sorted(found))
        raise DeviceError(f"the arguments are on {names}; copy them to one, or give `device=`")
    if found:
        return found.pop()
    index: int | None = snapshot[0].get(variables.device)
    return index


def preferred(driver: Driver, fn: Any, arguments: Iterable[Any], caller: Selection) -> int | None:
    """That of its model, else the caller's own, unless that is 0, where every thread starts."""
    for _ in range(_DEPTH):  # a loop's function is wrapped as a `partial`'s is
        arguments = *arguments, *(fn.args if type(fn) is partial else ())
        fn = getattr(fn, "func", fn)
    found = devices_of_models(driver, [getattr(fn, "__self__", fn), *arguments])
    return next(found, index_in(caller) or None)


def devices_of_models(driver: Driver, values: Iterable[Any]) -> Iterator[int]:
    for value in leaves(values):
        for library in driver.libraries:
            if (index := library.device_of_model(value)) is not None:
                yield index


def for_combining(snapshot: Snapshot, device: object, results: list[Any]) -> Snapshot:
    """A loop's snapshot, on `device`, or else on that of the results which it is to combine."""
    if device is None:
        device = next(devices_of_arrays(results), None)
    return snapshot if device is None else with_device(snapshot, device)


def least_busy(loads: Mapping[int, int], broken: Iterable[int]) -> int:
    return min(loads, key=lambda index: (index in broken, loads[index]))
