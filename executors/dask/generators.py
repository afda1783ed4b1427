"""A generator's items on a Dask worker, where they wait until the client's `Relay` has them.

A generator starts only when its client has found it. So when Dask runs a lost task again, the
client can refuse. An item is kept until the client says that it has it, so a request may be lost
or repeated. Those that are left at the end go with the task's result.

The generator's thread puts, and the Dask worker's event loop takes.
"""

from __future__ import annotations

import os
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
from towline.guards.locks import new_lock

LONGEST_POLL = 1.0  # seconds between two of the client's requests
_LEASE = 60.0  # seconds without one, after which the client is taken to have gone
_TICK = 0.05  # seconds between looks at that, and at the task's flag

Items = tuple[int, list[reply.Packed]]  # the number of the first, and the items

_outlets: dict[str, DaskOutlet] = {}
_lock = new_lock()


class DaskOutlet(Outlet):
    def __init__(self, key: str, window: int) -> None:
        assert current.job
        self._key, self._flag = key, current.job.flag
        self.run = os.urandom(8)  # which tells this run of the task from another
        self.heard, self.may_start = monotonic(), False
        self.changed = Signal()
        self.buffer = Buffer(window, self.changed, self._is_stopped)
        self._unconfirmed: Items = 0, []
        _outlets[key] = self
        self._tick()
        self.buffer.room.block_until(lambda: self.may_start or self._is_stopped())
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
            Timer(_TICK, self._tick)

    def put(self, item: Any) -> bool:
        return self.buffer.put(reply.pack(item, what="item"))

    def wait(self) -> bool:
        may_go_on = self.buffer.wait()
        self._check_client()
        return may_go_on

    async def wait_async(self) -> bool:
        may_go_on = await self.buffer.wait_async()
        self._check_client()
        return may_go_on

    def items_after(self, received: int) -> Items:
        with _lock:
            first, items = self._unconfirmed
            dropped = max(received - first, 0)
            self._unconfirmed = first + dropped, items[dropped:] + self.buffer.remove()
            return self._unconfirmed


def close(key: str) -> Items | None:
    """The task has ended. `None` if it was no generator."""
    if (outlet := _outlets.pop(key, None)) is None:
        return None
    outlet.changed.notify()
    return outlet.items_after(0)


# Called through `client.run`.


def find(key: str, may_start: bool) -> bytes | None:
    """Its run, if it is here."""
    if (outlet := _outlets.get(key)) is None:
        return None
    outlet.heard = monotonic()
    outlet.may_start |= may_start
    outlet.buffer.room.notify()
    return outlet.run


async def take(key: str, run: bytes, received: int, taken: int) -> Items | None:
    """`received` are at the client, whose reader has `taken`. `None` if that run is not here."""
    import asyncio

    if (outlet := _outlets.get(key)) is None or outlet.run != run:
        return None
    outlet.heard, buffer = monotonic(), outlet.buffer
    buffer.set_taken(max(taken, buffer.taken))
    if not outlet.items_after(received)[1]:
        with suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_POLL):
                await outlet.changed.until(lambda: buffer.has_items() or key not in _outlets)
    return outlet.items_after(received)
