"""Large values: what they add to a launch, the memory that they take, and the loop's stalls."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import peers
import psutil
import work
from rows import OURS, Bench, Contenders, Row, Sample, faster, under, within
from trials import MS, US, check, timed, watch_loop

import towline

EMPTY, ONE_COPY = "an empty launch", "the array's size"


def squares(bench: Bench) -> dict[int, int]:
    return {n: n * n for n in range(bench.size(300_000))}


def array(bench: Bench) -> Any:
    import numpy

    return numpy.arange(bench.size(500_000_000) // 8) ** 2


async def launch_with_broadcast(make: Callable[[Bench], Any], bench: Bench) -> Contenders:
    call, calls = await peers.ours("process"), bench.size(500)
    table = towline.broadcast(make(bench))
    await peers.on_every_worker(call, partial(work.look_up, table, 0))

    async def each(fn: Callable[..., Any], *args: Any) -> int:
        return sum([await call(fn, *args, n) for n in range(calls)])

    total, scale = sum(n * n for n in range(calls)), US / calls
    return {
        OURS: timed(partial(each, work.look_up, table), total, scale),
        EMPTY: timed(partial(each, work.square), total, scale),
    }


async def broadcast_memory(bench: Bench) -> Contenders:
    await bench.stack.enter_async_context(towline.Runtime({"process": towline.ProcessPool(4)}))
    call, values = await peers.ours("process", workers=4), array(bench)
    await peers.on_every_worker(call, partial(work.big_array, 1), workers=4)
    workers = psutil.Process().children()

    def held() -> int:
        return sum(worker.memory_full_info().pss for worker in workers)

    async def trial() -> Sample:
        before, table = held(), towline.broadcast(values)
        await peers.on_every_worker(call, partial(work.sum_all, table), workers=4)
        check(await call(work.sum_all, table), values.sum())
        return Sample((held() - before) / 1e6)

    async def size() -> Sample:
        return Sample(values.nbytes / 1e6)

    return {OURS: trial, ONE_COPY: size}


async def script_global(bench: Bench) -> Contenders:
    import cloudpickle

    script = vars(sys.modules["__main__"])
    exec("import numpy\nweights = numpy.arange(625_000.0)\ndef read(n): return weights[n]", script)
    read, calls = script["read"], bench.size(300)
    executor = bench.stack.enter_context(ProcessPoolExecutor(peers.CORES, peers.SPAWN))
    run = partial(asyncio.get_running_loop().run_in_executor, executor)

    def by_value(fn: Callable[[int], Any], n: int) -> Awaitable[Any]:
        return run(work.call_pickled, cloudpickle.dumps(fn), n)

    async def gather(call: peers.Call) -> list[Any]:
        return await asyncio.gather(*[call(read, n) for n in range(calls)])

    contenders = {OURS: await peers.ours("process"), "ProcessPoolExecutor": by_value}
    return {n: timed(partial(gather, call), [*range(calls)], MS) for n, call in contenders.items()}


async def stall_of(run: Callable[[], Awaitable[Any]], expected: object) -> Sample:
    async with watch_loop() as stalls:
        got = await run()
    check(got, expected)
    return Sample(max(stalls))


async def many_dicts(bench: Bench) -> Contenders:
    rows = [{"id": n, "name": f"user{n}", "score": n / 2} for n in range(bench.size(500_000))]
    executor = bench.stack.enter_context(ProcessPoolExecutor(peers.CORES, peers.SPAWN))
    run = partial(asyncio.get_running_loop().run_in_executor, executor)
    calls = {OURS: await peers.ours("process"), "ProcessPoolExecutor": run}
    return {n: partial(stall_of, partial(call, len, rows), len(rows)) for n, call in calls.items()}


async def new_graph(bench: Bench) -> Contenders:
    await peers.ours("thread")
    nodes = bench.size(100_000)

    async def trial() -> Sample:
        graph = towline.TaskGraph()
        last = graph.input("x")
        for _ in range(nodes):
            last = graph.add(work.increment, last)
        return await stall_of(partial(graph.run, last, x=0), nodes)

    return {OURS: trial}


async def long_generator(on: str, bench: Bench) -> Contenders:
    await peers.ours(on)
    items = bench.size(2_000_000)

    async def run() -> list[int]:
        return await towline.parallel_map(work.increment, (2 * n for n in range(items)), on=on)

    return {OURS: partial(stall_of, run, [*range(1, 2 * items, 2)])}


def _launch_row(name: str, what: str, make: Callable[[Bench], Any]) -> Row:
    trials, targets = partial(launch_with_broadcast, make), (within(2, EMPTY),)
    text = f"a process call with a `broadcast` of {what}"
    return Row(name, text, "µs", trials, targets, (EMPTY,))


def _stall_row(name: str, what: str, trials: Callable[[Bench], Awaitable[Contenders]]) -> Row:
    return Row(name, f"the loop's longest stall for {what}", "ms", trials, (under(100, "ms"),))


ROWS = [
    _launch_row("broadcast-dict", "300,000 entries", squares),
    _launch_row("broadcast-array", "a 500 MB array", array),
    Row(
        "broadcast-memory",
        "what four workers hold of that array, between them",
        "MB",
        broadcast_memory,
        (within(1.05, ONE_COPY),),
        (ONE_COPY,),
        once=True,
    ),
    Row(
        "script-global",
        "300 process calls that read a script's 5 MB array",
        "ms",
        script_global,
        (faster(1),),
    ),
    _stall_row("stall-argument", "an argument of 500,000 dicts", many_dicts),
    _stall_row("stall-graph", "the first run of a graph of 100,000 nodes", new_graph),
    *(
        _stall_row(
            f"stall-{on}-map",
            "a map over a generator of two million items",
            partial(long_generator, on),
        )
        for on in ("thread", "process")
    ),
]
