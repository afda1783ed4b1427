"""Reading and setting the CUDA device in a snapshot, for a task that has the `device` option."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from towline.guards.context.carriers import Carrier
from towline.guards.context.snapshot import Snapshot
from towline.guards.cuda import devices
from towline.guards.cuda.driver import index_in
from towline.guards.tasklocal import variables


def requested_index(snapshot: Snapshot, device: object) -> int:
    """The device that `device` names, where "cuda" is the snapshot's own."""
    return devices.index_of(device, index_in(dict(snapshot[1]).get(devices.driver().device)))


def with_values(snapshot: Snapshot, index: int, values: Mapping[Carrier, Any]) -> Snapshot:
    """`snapshot` as inside a guard of device `index`, with these carriers' values."""
    context = snapshot[0].copy()
    context.run(variables.device.set, index)
    return context, tuple({**dict(snapshot[1]), **values}.items())


def with_device(snapshot: Snapshot, device: object) -> Snapshot:
    index = requested_index(snapshot, device)
    return with_values(snapshot, index, {devices.driver().device: index})
