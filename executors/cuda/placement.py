"""Which CUDA device a task gets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from towline.guards.context.snapshot import Snapshot
from towline.guards.cuda import devices
from towline.guards.cuda.snapshots import requested_index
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


def required(device: object, arguments: Iterable[Any], snapshot: Snapshot) -> int | None:
    """Its `device=`, else that of its arrays, else the enclosing guard's, else `None`."""
    if device is not None:
        return requested_index(snapshot, device)
    found = {index for index in map(devices.device_of, leaves(arguments)) if index is not None}
    if len(found) > 1:
        names = " and ".join(f"cuda:{index}" for index in sorted(found))
        raise DeviceError(f"the arguments are on {names}; copy them to one, or give `device=`")
    if found:
        return found.pop()
    index: int | None = snapshot[0].get(variables.device)
    return index


def least_busy(loads: Mapping[int, int], broken: Iterable[int]) -> int:
    return min(loads, key=lambda index: (index in broken, loads[index]))
