"""`DaskPool` beside Dask's own client, on a local cluster with a process for each core."""

import asyncio
import os
from functools import partial

import peers
import work
from rows import OURS, Bench, Contenders, Row, faster, within
from trials import MS, US, timed

import towline

SUBMIT = "client.submit"


async def connect(bench: Bench):
    from distributed import Client, LocalCluster

    workers = len(os.sched_getaffinity(0))
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    cluster = LocalCluster(n_workers=workers, asynchronous=True, **options)
    await bench.stack.enter_async_context(cluster)
    client = await bench.stack.enter_async_context(Client(cluster, asynchronous=True))
    pool = towline.DaskPool(client)
    return client, pool, await peers.ours(pool)


async def calls(together: bool, bench: Bench) -> Contenders:
    client, _, ours = await connect(bench)
    count = bench.size(1000 if together else 50)

    async def drive(call) -> list[int]:
        if together:
            return await asyncio.gather(*[call(work.increment, i) for i in range(count)])
        return [await call(work.increment, i) for i in range(count)]

    expected = list(range(1, count + 1))
    contenders = {OURS: ours, SUBMIT: partial(client.submit, pure=False)}
    return {n: timed(partial(drive, call), expected, MS / count) for n, call in contenders.items()}


async def small_items(bench: Bench) -> Contenders:
    client, pool, _ = await connect(bench)
    items = range(bench.size(100_000))
    maps = {
        OURS: lambda: towline.parallel_map(work.increment, items, on=pool),
        "client.map": lambda: client.gather(client.map(work.increment, items, pure=False)),
    }
    return {name: timed(run, [i + 1 for i in items], US / len(items)) for name, run in maps.items()}


ROWS = [
    Row(
        "round-trip", "one call after another", "ms", partial(calls, False), (within(1.15, SUBMIT),)
    ),
    Row("gather", "`gather` of 1,000 calls", "ms a call", partial(calls, True), ()),
    Row("map", "100,000 small items", "µs an item", small_items, (faster(20),), once=True),
]
