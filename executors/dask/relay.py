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
_PATIENCE = 3.0  # seconds for an answer: Dask would try to reach a dead worker for much longer


class Relay:
    def __init__(self, client: Any, call: GeneratorCall, key: str) -> None:
        self._client, self._call, self._key = client, call, key
        self._count = 0
        self._patience = _PATIENCE
        self._source: tuple[str, bytes] | None = None  # the worker and the run that it reads

    async def until(self, future: Any) -> Any:
        """The result of the generator's task. Its last items are in that, for `deliver`."""
        result, relay = asyncio.ensure_future(_awaited(future)), asyncio.create_task(self._run())
        try:
            await asyncio.wait([result, relay], return_when=asyncio.FIRST_COMPLETED)
            return await (result if result.done() else relay)
        finally:
            result.cancel()
            relay.cancel()

    def deliver(self, items: generators.Items) -> None:
        call = self._call
        for kind, wire in items[1][self._count - items[0] :]:
            self._count += 1
            call.note_item()
            is_large = kind == reply.PICKLED and len(wire) >= LARGE
            call.buffer.put(Packed(partial(_unpack, kind, wire, call.request.kept), is_large))

    async def _ask(self, *request: Any, **options: Any) -> dict[str, Any] | None:
        try:
            async with asyncio.timeout(self._patience):
                return dict(await self._client.run(*request, on_error="ignore", **options))
        except TimeoutError:
            self._patience *= 1.5  # the items may be large, or the worker busy
            return None

    async def _run(self) -> None:
        """It ends only by raising."""
        pause = _FIRST_PAUSE
        while True:
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
            if (answers := await self._ask(generators.find, self._key, not self._count)) is None:
                continue
            found = [(address, run) for address, run in answers.items() if run]
            if not self._count:
                self._source = found[0] if found else None
            elif self._source and (self._source[0] not in answers or {*found} - {self._source}):
                await self._ask(worker.signal, {self._key: STOP})  # Dask would run it again
                raise ConnectionError(f"Dask worker {self._source[0]} has gone in mid-stream")
            if self._source in found:
                await self._take_all(*self._source)

    async def _take_all(self, address: str, run: bytes) -> None:
        """Until that run has ended, or its worker does not answer."""
        buffer = self._call.buffer
        while True:
            with suppress(TimeoutError):  # the worker must still hear from its client
                async with asyncio.timeout(generators.LONGEST_POLL):
                    await buffer.room.until(buffer.may_go_on)
            request = generators.take, self._key, run, self._count, buffer.taken
            answers = await self._ask(*request, workers=[address])
            if not (answers and (items := answers.get(address))):
                return
            self.deliver(items)


async def _awaited(future: Any) -> Any:
    return await future


def _unpack(kind: int, wire: Any, kept: object) -> tuple[Any, BaseException | None]:
    """`kept` is what the pickle may refer to."""
    return reply.unpack(kind, wire, "item")
