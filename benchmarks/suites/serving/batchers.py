"""The batchers that `batched` is compared with."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from typing import Any

import model
from rows import Bench

Call = Callable[[str], Awaitable[Any]]


def by_hand(bench: Bench, executor: Executor, workers: int, size: int, wait: float) -> Call:
    """The usual one: a queue, and for each worker a task that empties it."""
    loop, queue = asyncio.get_running_loop(), asyncio.Queue()

    async def serve() -> None:
        while True:
            batch = [await queue.get()]
            if wait and queue.qsize() < size - 1:
                await asyncio.sleep(wait)
            while len(batch) < size and not queue.empty():
                batch.append(queue.get_nowait())
            texts, futures = zip(*batch, strict=True)
            vectors = await loop.run_in_executor(executor, model.embed, list(texts))
            for future, vector in zip(futures, vectors, strict=True):
                future.set_result(vector)

    def call(text: str) -> Awaitable[Any]:
        queue.put_nowait((text, future := loop.create_future()))
        return future

    for _ in range(workers):
        bench.stack.callback(loop.create_task(serve()).cancel)
    return call


class Package:
    """The `batched` package. Its task polls for ever, so it is stopped between trials."""

    def __init__(self, size: int, wait: float) -> None:
        self._settings = {"batch_size": size, "timeout_ms": wait * 1000}

    def __enter__(self) -> Call:
        from batched.aio import AsyncBatchProcessor

        self._processor = AsyncBatchProcessor(lambda xs: list(model.embed(xs)), **self._settings)
        return self._processor

    def __exit__(self, *exc_info: object) -> None:
        self._processor._task.cancel()
