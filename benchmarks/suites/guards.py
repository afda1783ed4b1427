"""What guards cost a task."""

import asyncio
import contextlib
import time

from rows import OURS, Bench, Contenders, Row, Sample, within
from trials import US, check

import towline
from towline.testing import simulated_devices

UNTOUCHED = "an untouched loop"


def step_time(steps: int, use_guard: bool, stay_inside: bool) -> Sample:
    async def main() -> float:
        if use_guard:
            with towline.CUDAGuard(1):
                await asyncio.sleep(0)
        with towline.CUDAGuard(1) if stay_inside else contextlib.nullcontext():
            await asyncio.sleep(0)
            start = time.perf_counter()
            for _ in range(steps):
                await asyncio.sleep(0)
            elapsed = time.perf_counter() - start
            check(towline.current_device(), int(stay_inside))
        return elapsed

    return Sample(asyncio.run(main()) * US / steps)


def stepping(inside: bool):
    async def contenders(bench: Bench) -> Contenders:
        bench.stack.enter_context(simulated_devices(2))
        steps = bench.size(10_000)
        # Each turn has a new loop, on a thread, since a loop that has seen a guard stays hooked.
        return {
            OURS: lambda: asyncio.to_thread(step_time, steps, True, inside),
            UNTOUCHED: lambda: asyncio.to_thread(step_time, steps, False, False),
        }

    return contenders


ROWS = [
    Row(
        f"step-{name}",
        f"`await sleep(0)` {text}",
        "µs",
        stepping(name == "inside"),
        (within(limit, UNTOUCHED),),
        (UNTOUCHED,),
    )
    for name, text, limit in [
        ("inside", "inside a `CUDAGuard` of a simulated device", 1.6),
        ("outside", "outside a guard, on a loop that has had one", 1.2),
    ]
]
