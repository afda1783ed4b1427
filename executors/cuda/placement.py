"""Which CUDA device a task gets."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from towline.guards.context.carriers import Carrier
from towline.guards.context.snapshot import Snapshot
from towline.guards.cuda import devices
from towline.guards.errors import DeviceError

_DEPTH, _WIDTH = 3, 64  # how far containers are searched for arrays


def leaves(values: Iterable[Any], depth: int = _DEPTH) -> Iterator[Any]:
    """`values`, with lists, tuples and dicts opened."""
    for value in values:
        if not isinstance(value, list | tuple | dict):
            yield value
        elif depth:
            inside = value.values() if isinstance(value, dict) else value
            yield from leaves(islice(inside, _WIDTH), depth - 1)


def value_in(state: Snapshot, carrier: Carrier, default: Any = None) -> Any:
    return next((value for c, value in state[1] if c is carrier), default)


def replaced(state: Snapshot, index: int, values: Mapping[Carrier, Any]) -> Snapshot:
    """`state`, as inside a guard of device `index`. Its context is changed in place."""
    from towline.guards.tasklocal import variables

    state[0].run(variables.device.set, index)
    return state[0], tuple({**dict(state[1]), **values}.items())


def asked_for(device: object, state: Snapshot) -> int:
    return devices.index_of(device, value_in(state, devices.driver().device) or 0)


def under_device(state: Snapshot, device: object) -> Snapshot:
    index = asked_for(device, state)
    return replaced(state, index, {devices.driver().device: index})


def required(device: object, arguments: Iterable[Any], state: Snapshot) -> int | None:
    """Its `device=`, else that of its arrays, else the enclosing guard's, else `None`."""
    if device is not None:
        return asked_for(device, state)
    found = {index for index in map(devices.device_of, leaves(arguments)) if index is not None}
    if len(found) > 1:
        names = " and ".join(f"cuda:{index}" for index in sorted(found))
        raise DeviceError(f"the arguments are on {names}; copy them to one, or give `device=`")
    if found:
        return found.pop()
    guarded = getattr(sys.modules.get("towline.guards.tasklocal.variables"), "device", None)
    return None if guarded is None else state[0].get(guarded)


def least_busy(loads: Mapping[int, int], broken: Iterable[int]) -> int:
    return min(loads, key=lambda index: (index in broken, loads[index]))
