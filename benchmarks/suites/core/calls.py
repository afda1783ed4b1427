"""What one call costs: alone, in a crowd, and as a program's first."""

import asyncio
import compileall
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import first_result
import peers
import work
from rows import OURS, Bench, Contenders, Row, Sample, faster, on_both_loops, within
from trials import MS, US, check, timed

import towline

TENTH = "a tenth of the tasks"


async def one_by_one(call: peers.Call, count: int) -> list[int]:
    return [await call(work.increment, i) for i in range(count)]


async def gathered(call: peers.Call, count: int) -> list[int]:
    return await asyncio.gather(*[call(work.increment, i) for i in range(count)])


async def per_call(
    drive: Callable[[peers.Call, int], Awaitable[list[int]]], on: str, count: int, bench: Bench
) -> Contenders:
    count = bench.size(count)
    calls = {OURS: await peers.ours(on), **await peers.calls(bench, on)}
    expected = list(range(1, count + 1))
    return {
        name: timed(partial(drive, call, count), expected, US / count)
        for name, call in calls.items()
    }


async def scaling(on: str, count: int, bench: Bench) -> Contenders:
    call, count = await peers.ours(on), bench.size(count)
    return {
        name: timed(partial(gathered, call, n), list(range(1, n + 1)), MS)
        for name, n in ((OURS, count), (TENTH, count // 10))
    }


async def start_up(bench: Bench) -> Contenders:
    loop = type(asyncio.get_running_loop()).__module__.partition(".")[0]
    # As pip does for an installed package. The peer's modules are compiled too.
    compileall.compile_dir(towline.__path__[0], quiet=1)

    async def trial(name: str) -> Sample:
        command = [sys.executable, first_result.__file__, name, loop]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as program:
            assert program.stdout
            answer = program.stdout.readline()
            elapsed = time.perf_counter() - start
        check((answer, program.returncode), ("42\n", 0))
        return Sample(elapsed * MS)

    return {name: partial(trial, name) for name in (OURS, "ProcessPoolExecutor")}


ROWS = [
    *on_both_loops(
        Row(
            "thread-await",
            "one `await` after another, a call",
            "µs",
            partial(per_call, one_by_one, "thread", 500),
            (faster(1, "asyncio.to_thread"),),
        ),
        Row(
            "thread-gather",
            "`gather` of 5,000, a task",
            "µs",
            partial(per_call, gathered, "thread", 5_000),
            (faster(4),),
        ),
        Row(
            "process-await",
            "one `await` after another, a call",
            "µs",
            partial(per_call, one_by_one, "process", 250),
            (faster(1, "anyio.to_process"), faster(2.5, "ProcessPoolExecutor")),
        ),
        Row(
            "process-gather",
            "`gather` of 2,000, a task",
            "µs",
            partial(per_call, gathered, "process", 2_000),
            (faster(4),),
        ),
        Row("start-up", "a new interpreter to its first result", "ms", start_up, (faster(1),)),
    ),
    *(
        Row(
            f"{on}-scaling",
            f"`gather` of {count:,} against {count // 10:,}",
            "ms",
            partial(scaling, on, count),
            (within(12, TENTH),),
            yardsticks=(TENTH,),
        )
        for on, count in (("thread", 50_000), ("process", 20_000))
    ),
]
