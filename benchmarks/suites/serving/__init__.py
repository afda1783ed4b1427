"""Batching, streaming and `preload`, with MiniLM where a model is needed."""

import asyncio
import os
import signal
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import model
import peers
import psutil
import work
from rows import OURS, Bench, Contenders, Row, Sample, Target, Trial, faster, on_both_loops, within
from trials import MS, US, check, timed

import towline
from suites.serving import batchers

CLIENTS, REQUESTS = 32, 24  # Each client's, in a turn.
PAUSE = 0.002  # Seconds before a lone item, and before a lone call.
UNBATCHED, PLAIN, ROUND_TRIP = "no batching", "a plain launch", "a round trip"
INITIALIZER, ONE_WORKER, QUEUE = (
    "initializer",
    "one worker with initializer",
    "multiprocessing.Queue",
)


async def started(bench: Bench, workers: int, **options: Any) -> towline.ProcessPool:
    pool = towline.ProcessPool(workers, **options)
    await bench.stack.enter_async_context(towline.Runtime({"model": pool}))
    return pool


def clients(batcher: Any, count: int, requests: int) -> Trial:
    """Each client sends its next sentence when it has the last one's vector."""

    async def client(call: batchers.Call, number: int) -> None:
        for turn in range(requests):
            vector = await call(f"Ferry {number} left the harbour at {turn}, and was late.")
            check(len(vector), model.WIDTH)

    async def trial() -> Sample:
        await asyncio.sleep(0.05)  # For the last contender's threads to stop spinning.
        with batcher as call:
            start = time.perf_counter()
            await asyncio.gather(*(client(call, number) for number in range(count)))
            return Sample((time.perf_counter() - start) * MS / count / requests)

    return trial


async def best_of(candidates: list[Any]) -> Any:
    """Sweep a peer's settings on a short load."""
    trials = [clients(batcher, CLIENTS, 4) for batcher in candidates]
    values = [min([(await trial()).value for _ in range(3)]) for trial in trials]
    return candidates[values.index(min(values))]


async def many_clients(bench: Bench) -> Contenders:
    pool = await started(bench, peers.CORES, preload=model.load)
    model.load()
    thread = bench.stack.enter_context(ThreadPoolExecutor(1))
    processes = bench.stack.enter_context(
        ProcessPoolExecutor(peers.CORES, peers.SPAWN, model.load, (1,))
    )
    load = partial(clients, count=CLIENTS, requests=2 if bench.quick else REQUESTS)
    settings = list(product([16, 32], [0, 0.001, 0.005]))

    def by_hand(executor: Any, workers: int) -> list[Any]:
        return [nullcontext(batchers.by_hand(bench, executor, workers, *s)) for s in settings]

    return {
        OURS: load(nullcontext(towline.batched(model.embed, on=pool))),
        UNBATCHED: load(nullcontext(partial(towline.launch.options(on=pool), model.embed_one))),
        "batched": load(await best_of([batchers.Package(*s) for s in settings])),
        "by hand, on a thread": load(await best_of(by_hand(thread, 1))),
        "by hand, on processes": load(await best_of(by_hand(processes, peers.CORES))),
    }


async def one_client(bench: Bench) -> Contenders:
    pool = await started(bench, peers.CORES, preload=model.load)
    calls = {
        OURS: towline.batched(model.embed, on=pool),
        PLAIN: partial(towline.launch.options(on=pool), model.embed_one),
    }
    return {name: clients(nullcontext(call), 1, 10) for name, call in calls.items()}


async def tiny_items(bench: Bench) -> Contenders:
    count, go = bench.size(50_000), await peers.ours("process")
    queue, counts = peers.SPAWN.Queue(), peers.SPAWN.Queue()
    (process := peers.SPAWN.Process(target=model.fill, args=(queue, counts))).start()
    bench.stack.callback(process.join)
    bench.stack.callback(counts.put, 0)

    async def ours() -> int:
        async with go.iter(model.tokens, count) as tokens:
            return len([token async for token in tokens])

    async def theirs() -> int:
        counts.put(count)
        return len(list(iter(queue.get, None)))

    return {OURS: timed(ours, count, US / count), QUEUE: timed(theirs, count, US / count)}


async def lone_item(bench: Bench) -> Contenders:
    go = await peers.ours("process")

    async def item() -> Sample:
        async with go.iter(model.clock, 30, PAUSE) as times:
            delays = [time.perf_counter() - made async for made in times]
        return Sample(US * statistics.median(delays))

    async def round_trip() -> Sample:
        delays = []
        for _ in range(30):
            await asyncio.sleep(PAUSE)
            start = time.perf_counter()
            check(await go(work.increment, 1), 2)
            delays.append(time.perf_counter() - start)
        return Sample(US * statistics.median(delays))

    return {OURS: item, ROUND_TRIP: round_trip}


async def after_a_kill(bench: Bench) -> Contenders:
    async def trial(go: Any) -> Sample:
        pid = await go(model.embed_and_wait, 0)
        start = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        check(len(await go(model.embed_one, "Is anybody there?")), model.WIDTH)
        return Sample(MS * (time.perf_counter() - start))

    pools = {
        OURS: await started(bench, 1, preload=model.load),
        INITIALIZER: await started(bench, 1, initializer=model.load),
    }
    return {
        name: partial(trial, towline.launch.options(on=pool, retries=1))
        for name, pool in pools.items()
    }


async def memory(bench: Bench) -> Contenders:
    async def trial(workers: int, **options: Any) -> Sample:
        """Each pool is alone, since two would share their libraries' pages."""
        before = set(psutil.Process().children(recursive=True))
        async with towline.Runtime({"model": towline.ProcessPool(workers, **options)}):
            go, used = towline.launch.options(on="model"), set()
            while len(used) < workers:
                used |= {*await asyncio.gather(*(go(model.embed_and_wait, 0.2) for _ in range(8)))}
            family = set(psutil.Process().children(recursive=True)) - before
            return Sample(sum(each.memory_full_info().pss for each in family) / 1e6)

    return {
        OURS: partial(trial, 4, preload=model.load),
        ONE_WORKER: partial(trial, 1, initializer=model.load),
    }


AS_MUCH = Target(
    f"< 1.5 times as much as {ONE_WORKER}",
    lambda result: result.median(OURS) / result.median(ONE_WORKER),
    lambda times: times < 1.5,
    ONE_WORKER,
)

ROWS = [
    Row(
        "batched",
        "MiniLM, 32 clients, one sentence a request",
        "ms",
        many_clients,
        (faster(3, UNBATCHED), faster(1)),
        yardsticks=(UNBATCHED,),
        loop="uvloop",
        seconds=90,
    ),
    Row(
        "batched-alone",
        "the same, with one client",
        "ms",
        one_client,
        (within(1.05, PLAIN),),
        yardsticks=(PLAIN,),
        loop="uvloop",
        seconds=10,
    ),
    *on_both_loops(
        Row("items", "a tiny item from a generator in a process", "µs", tiny_items, (faster(5),)),
        Row(
            "lone-item",
            "a lone item, from its `yield` to its reader",
            "µs",
            lone_item,
            (within(2, ROUND_TRIP),),
            yardsticks=(ROUND_TRIP,),
        ),
    ),
    Row(
        "after-kill",
        "MiniLM's first answer after its worker is killed, with `preload`",
        "ms",
        after_a_kill,
        (faster(50, INITIALIZER),),
        yardsticks=(INITIALIZER,),
    ),
    Row(
        "preload-memory",
        "four workers of MiniLM with `preload`, and their template",
        "MB",
        memory,
        (AS_MUCH,),
        yardsticks=(ONE_WORKER,),
        once=True,
    ),
]
