"""What the runtime holds and burns: memory for queued and streamed work, CPU at rest."""

import asyncio
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import peers
import psutil
import work
from rows import OURS, Bench, Contenders, Row, Sample, under
from trials import check

import towline


async def queued(on: str, bench: Bench) -> Contenders:
    count = bench.size(10_000)

    async def trial(call: peers.Call) -> Sample:
        # The only worker is held for as long as this file exists.
        with tempfile.NamedTemporaryFile() as gate:
            holder = call(work.wait_while_exists, gate.name)
            await asyncio.sleep(0.1)
            tracemalloc.start()
            tasks = [call(work.increment, i) for i in range(count)]
            await asyncio.sleep(0.1)
            held, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        await holder
        check(await asyncio.gather(*tasks), list(range(1, count + 1)))
        return Sample(held / count)

    pool = towline.ThreadPool(1) if on == "thread" else towline.ProcessPool(1)
    await bench.stack.enter_async_context(towline.Runtime({on: pool}))
    contenders: Contenders = {OURS: partial(trial, await peers.ours(on, workers=1))}
    executor = ThreadPoolExecutor(1) if on == "thread" else ProcessPoolExecutor(1, peers.SPAWN)
    bench.stack.enter_context(executor)
    call = partial(asyncio.get_running_loop().run_in_executor, executor)
    await call(work.increment, 0)
    return {**contenders, type(executor).__name__: partial(trial, call)}


async def streamed(bench: Bench) -> Contenders:
    count = 100_000 if bench.quick else 10_000_000
    await peers.ours("thread")

    async def trial() -> Sample:
        process, sizes, seen, step = psutil.Process(), [], 0, count // 20
        async with towline.stream(work.increment, range(count), ordered=True, window=1024) as ys:
            async for y in ys:
                seen += 1
                check(y, seen)
                if seen % step == 0:
                    sizes.append(process.memory_info().rss)
        check(seen, count)
        return Sample((max(sizes) - sizes[0]) / 1e6)

    return {OURS: trial}


async def idle(bench: Bench) -> Contenders:
    for on in ("thread", "process"):
        await peers.ours(on)
    await asyncio.sleep(0.3)
    workers = psutil.Process().children(recursive=True)
    seconds = 1.0 if bench.quick else 3.0

    def workers_cpu() -> float:
        return sum(sum(worker.cpu_times()[:2]) for worker in workers)

    async def trial() -> Sample:
        theirs, own = workers_cpu(), time.process_time()
        await asyncio.sleep(seconds)
        own = time.process_time() - own
        return Sample(100 * (own + (workers_cpu() - theirs)) / seconds)

    return {OURS: trial}


ROWS = [
    *(
        Row(
            f"{on}-queued",
            "memory for a queued task",
            "bytes",
            partial(queued, on),
            (under(2000, "bytes"),),
            once=True,
        )
        for on in ("thread", "process")
    ),
    Row(
        "stream-memory",
        "memory growth over a `stream` of ten million items",
        "MB",
        streamed,
        (under(2, "MB"),),
        once=True,
    ),
    Row("idle", "share of a core that idle pools use", "%", idle, (under(0.1, "%"),), once=True),
]
