"""A 100 MB torch tensor's journey to a process and from one, and a polars frame's both ways."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import peers
import work
from rows import OURS, Bench, Contenders, Row, Sample, faster, on_both_loops, stall_under
from trials import MS, check, watch_loop


async def with_executor(bench: Bench) -> dict[str, peers.Call]:
    executor = bench.stack.enter_context(ProcessPoolExecutor(peers.CORES, peers.SPAWN))
    run = partial(asyncio.get_running_loop().run_in_executor, executor)
    return {OURS: await peers.ours("process"), "ProcessPoolExecutor": run}


async def timed_call(call: peers.Call, read: Callable[[Any], object], *args: Any) -> Any:
    """The sample, with the time of the result's first `read`, and the result."""
    async with watch_loop() as stalls:
        start = time.perf_counter()
        result = await call(*args)
        elapsed = time.perf_counter() - start
    start = time.perf_counter()
    read(result)
    return Sample((elapsed + time.perf_counter() - start) * MS, max(stalls)), result


async def send(call: peers.Call, length: int) -> Sample:
    work.renew_tensor(length)
    tensor = work.big_tensor(length)
    tensor[0] = time.monotonic_ns() % 1000  # So that a stale copy gives a wrong answer.
    sample, total = await timed_call(call, float, work.sum_pages, tensor)
    check(total, work.sum_pages(tensor))
    return sample


async def receive(call: peers.Call, length: int) -> Sample:
    await peers.on_every_worker(call, partial(work.renew_tensor, length))
    sample, tensor = await timed_call(call, work.sum_pages, work.big_tensor, length)
    check(bool((tensor.numpy() == work.big_array(length)).all()), True)
    return sample


async def tensor(trial: Callable[[peers.Call, int], Awaitable[Sample]], bench: Bench) -> Contenders:
    import torch.multiprocessing  # noqa: F401  # It gives the executor torch's reducers.

    calls = await with_executor(bench)
    for call in calls.values():
        await peers.on_every_worker(call, partial(work.renew_tensor, 1))
    length = bench.size(100_000_000) // 8
    return {name: partial(trial, call, length) for name, call in calls.items()}


async def frame(bench: Bench) -> Contenders:
    import polars as pl

    index = pl.int_range(bench.size(100_000_000) // 48, eager=True)
    columns = {
        "id": index,
        "price": index * 0.25,
        "discount": (index * 0.01).set(index % 7 == 0, None),
        "time": index.cast(pl.Datetime("ms")),
        "code": (index % 100_000).cast(pl.String),  # 16 bytes each, in memory.
    }
    table = pl.DataFrame(columns)

    def read(result: pl.DataFrame) -> object:
        return result.gather_every(256).hash_rows()

    async def trial(call: peers.Call) -> Sample:
        sample, result = await timed_call(call, read, work.echo, table)
        check((result.schema, result.equals(table)), (table.schema, True))
        return sample

    calls = await with_executor(bench)
    for call in calls.values():
        await peers.on_every_worker(call, partial(work.echo, table.head(100_000)))
    return {name: partial(trial, call) for name, call in calls.items()}


TARGETS = (faster(4), stall_under(10))
ROWS = on_both_loops(
    Row("tensor-argument", "a 100 MB tensor as argument", "ms", partial(tensor, send), TARGETS),
    Row("tensor-result", "a 100 MB tensor as result", "ms", partial(tensor, receive), TARGETS),
    Row("polars-frame", "a 100 MB polars frame, both ways", "ms", frame, (faster(10),), seconds=6),
)
