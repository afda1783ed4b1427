"""What counting and recording cost the code that does them."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from peers import CORES
from prometheus_client import Counter
from rows import OURS, Bench, Contenders, Row, faster
from trials import NS, timed

import towline

CALLS = 200_000
PROMETHEUS, ONE_THREAD = "prometheus-client", "one thread"
FREE_THREADED = not getattr(sys, "_is_gil_enabled", lambda: True)()


def repeat(add: Callable[[int], object], calls: int) -> None:
    for _ in range(calls):
        add(1)


async def count(add: Callable[[int], object], read: Callable[[], float], calls: int) -> float:
    before = read()
    repeat(add, calls)
    return read() - before


async def add(bench: Bench) -> Contenders:
    calls = bench.size(CALLS)
    registry, counter = towline.ThreadDataRegistry(int), Counter("calls", "", registry=None)
    counters = {
        OURS: (registry.add, registry.total),
        PROMETHEUS: (counter.inc, lambda: next(iter(counter.collect())).samples[0].value),
    }
    return {
        name: timed(partial(count, *pair, calls), calls, NS / calls)
        for name, pair in counters.items()
    }


async def add_on_threads(bench: Bench) -> Contenders:
    calls = 5 * CORES * bench.size(CALLS)

    def spread(size: int) -> int:
        registry = towline.ThreadDataRegistry(int)
        share = registry.add, calls // size
        threads = [threading.Thread(target=repeat, args=share) for _ in range(size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return registry.total()

    return {
        name: timed(partial(asyncio.to_thread, spread, size), calls, NS / calls)
        for name, size in ((OURS, CORES), (ONE_THREAD, 1))
    }


@contextlib.contextmanager
def empty(name: str) -> Iterator[None]:
    yield


async def enter(block: Callable[[str], Any], calls: int) -> int:
    entered = 0
    for _ in range(calls):
        with block("step"):
            entered += 1
    return entered


async def record(sample: float | None, bench: Bench) -> Contenders:
    calls = bench.size(CALLS)
    if sample:
        bench.stack.enter_context(towline.add_callback(id, id, sample))
    blocks = {OURS: towline.record_function, "contextlib.contextmanager": empty}
    return {
        name: timed(partial(enter, block, calls), calls, NS / calls)
        for name, block in blocks.items()
    }


ROWS = [
    Row("add", "`registry.add(1)`", "ns", add, (faster(1),)),
    Row("record", "`record_function` with no callback", "ns", partial(record, None), (faster(1),)),
    Row(
        "record-sampled",
        "`record_function` with a callback on one record in 10,000",
        "ns",
        partial(record, 1e-4),
        (faster(1),),
    ),
]
if FREE_THREADED:  # With a GIL, threads take turns whatever the registry does.
    ROWS.append(
        Row(
            "add-threads",
            "`registry.add(1)` on a thread for each core, free-threaded",
            "ns",
            add_on_threads,
            (faster(0.85 * CORES, ONE_THREAD),),
            yardsticks=(ONE_THREAD,),
        )
    )
