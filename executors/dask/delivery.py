"""Sending a loop's function or a shared value to a Dask worker that has said that it lacks it.

All of this is on the client's loop. That may be the application's, so large values go in pieces.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any

from towline.executors.core import background
from towline.executors.dask import worker
from towline.executors.dask.request import DaskFunction
from towline.executors.remote import shared_values
from towline.executors.remote.shared_values import SharedValue

_PIECE = 4 * 2**20  # bytes


async def in_background(action: Callable[[], Any]) -> Any:
    future: Future[Any] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(action())
            except BaseException as error:
                future.set_exception(error)

    background.submit(run)
    return await asyncio.wrap_future(future)


class Deliveries:
    def __init__(
        self,
        client: Any,
        name: str,
        spawn: Callable[[Coroutine[Any, Any, Any]], asyncio.Task[None]],
        forget: Callable[[bytes], object],
    ) -> None:
        """`name` is the pool's, and `forget` has every worker drop a value."""
        self._client, self._name, self._spawn, self._forget = client, name, spawn, forget
        self._under_way: dict[tuple[object, str], asyncio.Task[None]] = {}

    async def function(self, shared: DaskFunction, address: str) -> None:
        send = partial(self._call, address, worker.share, shared.name, shared.data)
        await self._once((shared.name, address), send)

    async def value(self, key: bytes, address: str) -> None:
        await self._once(
            (key, address), partial(self._send, shared_values.find(key), address, set())
        )

    async def _once(self, what: tuple[object, str], send: Callable[[], Any]) -> None:
        if what not in self._under_way:
            self._under_way[what] = task = self._spawn(send())
            task.add_done_callback(lambda _: self._under_way.pop(what))
        await asyncio.shield(self._under_way[what])

    async def _call(self, address: str, fn: Callable[..., Any], *args: object) -> Any:
        """A worker that has gone gives `None`. The next attempt is then on another."""
        answers = await self._client.run(fn, *args, workers=[address], on_error="ignore")
        return answers.get(address)

    async def _send(self, value: SharedValue, address: str, seen: set[bytes]) -> None:
        seen.add(value.key)
        with await in_background(lambda: open(value.open(), "rb", 0)) as file:
            value.holders[self] = self._forget
            for inner in value.kept:  # first, as a running task could not ask for these
                if isinstance(inner, SharedValue) and inner.key not in seen:
                    await self._send(inner, address, seen)
            size = os.fstat(file.fileno()).st_size
            for at in range(0, size, _PIECE):
                parts = self._name, value.key, size, at, os.pread(file.fileno(), _PIECE, at)
                if not await self._call(address, worker.receive, *parts):
                    return
