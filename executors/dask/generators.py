"""A generator's items on a Dask worker, where they wait until the client's `Relay` takes them.

A generator starts only when its client has found it. So when Dask runs a lost task again, the
client can refuse. The generator's thread puts, and the Dask worker's event loop takes.
"""

from __future__ import annotations

from contextlib import suppress
from time import monotonic
from typing import Any

from towline.executors.core.current import STOP, checkpoint, current
from towline.executors.core.timers import Timer
from towline.executors.core.waiting import Signal
from towline.executors.generators.buffer import Buffer
from towline.executors.generators.producer import Outlet
from towline.executors.remote import reply
from towline.guards.errors import TowlineError

LONGEST_POLL = 1.0  # seconds between two of the client's requests
_LEASE = 60.0  # seconds without one, after which the client is taken to have gone
_TICK = 0.05  # seconds between looks at that, and at the task's flag

_outlets: dict[str, DaskOutlet] = {}


class DaskOutlet(Outlet):
    def __init__(self, key: str, window: int) -> None:
        assert current.job
        self._key, self._flag = key, current.job.flag
        self.heard, self.is_found, self.is_closed = monotonic(), False, False
        self.changed = Signal()
        self.buffer = Buffer(window, self.changed, self._is_stopped)
        _outlets[key] = self
        self._tick()
        self.buffer.room.block_until(lambda: self.is_found or self._is_stopped())
        checkpoint()
        self._check_client()

    def _is_forgotten(self) -> bool:
        return monotonic() - self.heard > _LEASE

    def _is_stopped(self) -> bool:
        return self._flag[0] == STOP or self._is_forgotten()

    def _check_client(self) -> None:
        if self._is_forgotten():
            raise TowlineError(f"the generator's Dask worker lost its client for {_LEASE:.0f} s")

    def _tick(self) -> None:
        self.buffer.room.notify()
        if _outlets.get(self._key) is self:
            if self.is_closed and self._is_stopped():
                del _outlets[self._key]
            else:
                Timer(_TICK, self._tick)

    def put(self, item: Any) -> bool:
        return self.buffer.put(reply.pack(item))

    def wait(self) -> bool:
        may_go_on = self.buffer.wait()
        self._check_client()
        return may_go_on

    async def wait_async(self) -> bool:
        may_go_on = await self.buffer.wait_async()
        self._check_client()
        return may_go_on


def close(key: str) -> None:
    """The task has ended, whether or not it was a generator."""
    if outlet := _outlets.get(key):
        outlet.is_closed = True
        outlet.changed.notify()


# Called through `client.run`.


def find(key: str) -> bool:
    if (outlet := _outlets.get(key)) and not outlet.is_closed:
        outlet.heard, outlet.is_found = monotonic(), True
        outlet.buffer.room.notify()
        return True
    return False


async def take(key: str, taken: int) -> tuple[list[reply.Packed], bool] | None:
    """The new items, and whether they are the last. `None` if the generator is not here."""
    import asyncio

    if (outlet := _outlets.get(key)) is None:
        return None
    outlet.heard, buffer = monotonic(), outlet.buffer
    buffer.set_taken(taken)
    with suppress(TimeoutError):
        async with asyncio.timeout(LONGEST_POLL):
            await outlet.changed.until(lambda: buffer.has_items() or outlet.is_closed)
    if is_over := outlet.is_closed:
        _outlets.pop(key, None)
    return buffer.remove(), is_over
