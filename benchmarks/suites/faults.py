"""What dying workers cost the tasks around them."""

import asyncio
import os
import signal
import time
from functools import partial

import peers
import psutil
import work
from rows import OURS, Bench, Contenders, Row, Sample, faster
from trials import MS, check

import towline

TASK = 0.01
SECONDS = 4
UNHARMED = "no kills"


def kill_oldest_worker() -> None:
    oldest = min(psutil.Process().children(), key=psutil.Process.create_time)
    os.kill(oldest.pid, signal.SIGKILL)


async def killed(bench: Bench) -> Contenders:
    call, seconds = await peers.ours("process"), bench.size(SECONDS)

    async def trial(kills: bool) -> Sample:
        await peers.on_every_worker(call, workers=peers.CORES)
        loop, start = asyncio.get_running_loop(), time.perf_counter()
        for second in range(seconds if kills else 0):
            loop.call_later(second + 0.5, kill_oldest_worker)
        done = lost = 0

        async def client() -> None:
            nonlocal done, lost
            while time.perf_counter() - start < seconds:
                try:
                    check(await call(work.burn, TASK), TASK)
                    done += 1
                except towline.WorkerCrashed:
                    lost += 1

        await asyncio.gather(*(client() for _ in range(4 * peers.CORES)))
        if lost > kills * seconds:
            raise AssertionError(f"{kills * seconds} kills cost {lost} tasks")
        return Sample((time.perf_counter() - start) * MS / done)

    return {OURS: partial(trial, True), UNHARMED: partial(trial, False)}


ROWS = [
    Row(
        "killed",
        "10 ms tasks on processes, with a worker killed every second; time for each result",
        "ms",
        killed,
        (faster(0.7, UNHARMED),),
        yardsticks=(UNHARMED,),
    )
]
