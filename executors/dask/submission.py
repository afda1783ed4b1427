"""The driver's half of a call on the cluster: its order, and the values that stay there."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from towline.executors.core.call import Call
from towline.executors.core.invoke import name_of
from towline.executors.dask import worker
from towline.executors.remote import pickling, record_callbacks, request
from towline.executors.remote.forwarding import capture
from towline.guards.context.snapshot import Snapshot
from towline.guards.profiler import records

SMALL = 16 * 1024  # bytes that are quicker to send again than to ask about


class _Packing(threading.local):
    needs: list[Remote] | None = None


_packing = _Packing()


def _joined(parcel: pickling.Parcel) -> bytes:
    if parcel.blocks:
        raise TypeError("a shared_array cannot be written from a cluster; pass a copy of it")
    return b"".join(parcel.pieces)


class Remote:
    """A value on the cluster. Among a call's arguments it becomes a dependency."""

    def __init__(self, future: Any = None, wire: bytes = b"") -> None:
        self.future, self.wire = future, wire  # `wire` is sent when a call first needs it

    def __reduce__(self) -> tuple[Any, ...]:
        needs = _packing.needs
        assert needs is not None
        if self not in needs:
            needs.append(self)
        return worker.kept_value, (needs.index(self),)


class Shared:
    """A loop's function, packed once."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.func, self.key = fn, os.urandom(8).hex()
        self.parcel = request.pack_or_explain(fn, f"the function {name_of(fn)!r}", in_band=True)
        self.wire = _joined(self.parcel)
        self.deliveries: dict[str, Any] = {}  # to each worker, while under way

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)


class Ticket:
    """What the pool knows of a call."""

    def __init__(self, keep: bool = False) -> None:
        self.keep = keep  # its result is a `Remote`
        self.key = f"towline-{os.urandom(12).hex()}"
        self.needs: list[Remote] = []
        self.shared: Shared | None = None
        self.call: tuple[Any, ...] = ()
        self.classes: list[type] = []  # kept alive, as the reply may refer to them
        self.waiter: Any = None  # the asyncio task that waits for Dask

    def pack(self, call: Call[Any], state: Snapshot) -> None:
        for value in (*call._args, *call._kwargs.values()):
            if type(value).__module__ == "distributed.client" and type(value).__name__ == "Future":
                raise TypeError(
                    "a Dask future is not resolved here; pass its result, or use a graph"
                )
        self.shared = call._fn if type(call._fn) is Shared else None
        parts = None if self.shared else call._fn, call._args, call._kwargs
        outer, _packing.needs = _packing.needs, self.needs
        try:
            parcel = request.pack_call(*parts, in_band=True)
            arguments, self.classes = _joined(parcel), parcel.classes
        finally:
            _packing.needs = outer
        brief = record_callbacks.brief(call) if records.ceiling else None
        # After the function, which reveals the variables that it closes over.
        entries = request.exporter.export(state).entries
        self.call = arguments, entries, capture.draw_up(call._snapshot[0]), brief
