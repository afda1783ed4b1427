"""`Relay`: brings a generator's items from its Dask worker to its call, on the client's loop."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from towline.executors.core.current import STOP
from towline.executors.dask import generators, worker
from towline.executors.generators.buffer import Packed
from towline.executors.generators.call import GeneratorCall
from towline.executors.remote import reply
from towline.executors.remote.payload import LARGE

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25  # seconds between looks for a generator


class Relay:
    def __init__(self, client: Any, call: GeneratorCall, key: str) -> None:
        self._client, self._call, self._key = client, call, key
        self._count = 0
        self._is_attached = False

    async def until(self, future: Any) -> Any:
        """The result of the generator's task, once all its items are here."""
        result, relay = asyncio.ensure_future(_awaited(future)), asyncio.create_task(self._run())
        try:
            await asyncio.wait([result, relay], return_when=asyncio.FIRST_COMPLETED)
            if self._is_attached or relay.done():
                await relay
            return await result
        finally:
            result.cancel()
            relay.cancel()

    async def _run(self) -> None:
        while True:
            address = await self._find()
            self._is_attached = True
            if await self._take_all(address) or self._call.flag[0] == STOP:
                return
            if self._count:  # Dask would run it again
                await self._client.run(worker.signal, {self._key: STOP}, on_error="ignore")
                raise ConnectionError(f"Dask worker {address} has gone in mid-stream")
            self._is_attached = False

    async def _find(self) -> str:
        pause = _FIRST_PAUSE
        while True:
            await asyncio.sleep(pause)
            answers = await self._client.run(generators.find, self._key, on_error="ignore")
            if address := next((address for address, has in answers.items() if has), None):
                return str(address)
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    async def _take_all(self, address: str) -> bool:
        """False if the worker has gone."""
        call, buffer = self._call, self._call.buffer
        while True:
            with suppress(TimeoutError):  # the worker must still hear from its client
                async with asyncio.timeout(generators.LONGEST_POLL):
                    await buffer.room.until(buffer.may_go_on)
            asked = generators.take, self._key, buffer.taken
            answers = await self._client.run(*asked, workers=[address], on_error="ignore")
            if (answer := answers.get(address)) is None:
                return False
            for kind, wire in answer[0]:
                self._count += 1
                call.note_item()
                is_large = kind == reply.PICKLED and len(wire) >= LARGE
                buffer.put(Packed(partial(_unpack, kind, wire, call.request.kept), is_large))
            if answer[1]:
                return True


async def _awaited(future: Any) -> Any:
    return await future


def _unpack(kind: int, wire: Any, kept: object) -> tuple[Any, BaseException | None]:
    """`kept` is what the pickle may refer to."""
    return reply.unpack(kind, wire)
