"""`DaskRequest`: a call, packed for the cluster. And the values that stay there."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from towline.executors.core.call import Call
from towline.executors.dask import worker
from towline.executors.remote import pickling
from towline.executors.remote.payload import Payload
from towline.executors.remote.request import Request, SharedFunction
from towline.executors.remote.small_values import SCALARS
from towline.guards.context.snapshot import Snapshot

SMALL = 16 * 1024  # bytes that are quicker to send again than to ask about


class _Packing(threading.local):
    needs: list[Remote] | None = None


_packing = _Packing()


def unique_key() -> str:
    return f"towline-{os.urandom(12).hex()}"


def _joined(payload: Payload) -> bytes:
    data = payload.joined()
    if payload.blocks:
        raise TypeError("a shared_array cannot be written from a cluster; pass a copy of it")
    return data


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


def upload(value: object) -> object:
    """What to pass in place of an argument of many calls, so that it is sent only once."""
    if isinstance(value, Remote) or type(value) in SCALARS:
        return value
    wire = pickling.dumps(value)
    return Remote(wire=wire) if len(wire) > SMALL else value


class DaskFunction(SharedFunction):
    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(fn, in_band=True, may_defer=True)
        self.name = unique_key()  # other clients have keys too
        self.data = b"" if self.payload.is_deferred() else _joined(self.payload)


class DaskRequest(Request):
    def __init__(self, keep: bool = False) -> None:
        self.keep = keep  # its result is a `Remote`
        self.key = unique_key()
        self.needs: list[Remote] = []
        self.waiter: Any = None  # the asyncio task that waits for Dask

    def pack_for_cluster(self, call: Call, state: Snapshot) -> None:
        for value in (*call.args, *call.kwargs.values()):
            if type(value).__module__ == "distributed.client" and type(value).__name__ == "Future":
                raise TypeError(
                    "a Dask future is not resolved here; pass its result, or use a graph"
                )
        with self._collecting():
            self.pack(call, state, None, in_band=True, may_defer=True)
        if not (isinstance(self.arguments, Payload) and self.arguments.is_deferred()):
            self._join_arguments()

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        outer, _packing.needs = _packing.needs, self.needs
        try:
            yield
        finally:
            _packing.needs = outer

    def _join_arguments(self) -> None:
        if isinstance(self.arguments, Payload):
            self.arguments = _joined(self.arguments)

    def is_finished(self) -> bool:
        return not isinstance(self.arguments, Payload) and getattr(self.function, "data", 1) != b""

    def finish(self) -> None:
        """What the launch has left undone, since it was on an event loop."""
        with self._collecting():
            self._join_arguments()
        if isinstance(self.function, DaskFunction) and not self.function.data:
            self.function.data = _joined(self.function.payload)

    def message(self, client: str) -> worker.Message:
        function: Any = self.function
        if isinstance(function, DaskFunction):
            function = function.name, function.data if len(function.data) <= SMALL else None
        # The deadline goes as the time left, since another machine has another clock.
        limits = self.limits and (self.limits[0] - monotonic(), *self.limits[1:])
        parts = function, self.arguments, self.state, self.changes, self.recording, limits
        return worker.Message(self.key, client, worker.PROCESS, self.keep, *parts)
