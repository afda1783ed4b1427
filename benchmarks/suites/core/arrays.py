"""A 100 MB array's journey to a process, and from one."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

import numpy
import peers
import work
from rows import OURS, Bench, Contenders, Row, Sample, faster, on_both_loops, stall_under
from trials import MS, check, watch_loop


async def send(call: peers.Call, length: int) -> Sample:
    # A new view, since joblib would not write an object that it has seen before.
    array = work.big_array(length)[:]
    array[0] += 1  # So that a stale copy gives a wrong answer.
    async with watch_loop() as stalls:
        start = time.perf_counter()
        total = await call(work.sum_pages, array)
        elapsed = time.perf_counter() - start
    check(total, work.sum_pages(array))
    return Sample(elapsed * MS, max(stalls))


async def receive(call: peers.Call, length: int) -> Sample:
    async with watch_loop() as stalls:
        start = time.perf_counter()
        array = await call(work.big_array, length)
        elapsed = time.perf_counter() - start
    # The first read counts as time, but not as a stall: the caller chooses where to do it.
    start = time.perf_counter()
    work.sum_pages(array)
    elapsed += time.perf_counter() - start
    check(numpy.array_equal(array, work.big_array(length)), True)
    return Sample(elapsed * MS, max(stalls))


async def journey(
    trial: Callable[[peers.Call, int], Awaitable[Sample]], bench: Bench
) -> Contenders:
    length = bench.size(100_000_000) // 8
    calls = {OURS: await peers.ours("process"), **await peers.calls(bench, "process")}
    calls["joblib"] = peers.joblib_call(bench)
    # Reach every worker, so that none imports NumPy or makes its array on the clock.
    prepare = partial(work.big_array, length if trial is receive else 1)
    await asyncio.gather(*(peers.on_every_worker(call, prepare) for call in calls.values()))
    return {name: partial(trial, call, length) for name, call in calls.items()}


TARGETS = (faster(4), stall_under(10))
ROWS = on_both_loops(
    Row("array-argument", "a 100 MB array as argument", "ms", partial(journey, send), TARGETS),
    Row("array-result", "a 100 MB array as result", "ms", partial(journey, receive), TARGETS),
)
