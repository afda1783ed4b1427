"""What guards cost a task, and a launch on a GPU."""

import asyncio
import contextlib
import operator
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from rows import OURS, Bench, Contenders, Row, Sample, faster, within
from trials import US, check, timed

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


async def tiny_kernel(library: str, bench: Bench) -> Contenders:
    count, on_cuda = bench.size(1000), towline.launch.options(on="cuda")
    if library == "cupy":
        import cupy

        x, stream = cupy.zeros(16), cupy.cuda.Stream(non_blocking=True)
        use_stream, synchronize = lambda: stream, cupy.cuda.Device().synchronize
    else:
        import torch

        x, stream = torch.zeros(16, device="cuda"), torch.cuda.Stream()
        use_stream, synchronize = partial(torch.cuda.stream, stream), torch.cuda.synchronize

    def by_hand() -> None:
        with use_stream():
            operator.iadd(x, 1)
        stream.synchronize()

    async def repeat(call) -> float:
        x[:] = 0
        synchronize()
        for _ in range(count):
            await call()
        return float(x[0])

    return {
        OURS: timed(lambda: repeat(lambda: on_cuda(operator.iadd, x, 1)), count, US / count),
        "asyncio.to_thread": timed(
            lambda: repeat(lambda: asyncio.to_thread(by_hand)), count, US / count
        ),
    }


def cuda_libraries() -> list[str]:
    """Those that are installed, if there is a GPU. Importing torch here would slow other rows."""
    try:
        towline.current_device()
    except towline.DeviceError:
        return []
    torch = find_spec("torch")
    has_torch = torch and Path(torch.origin).with_name("lib").joinpath("libtorch_cuda.so").exists()
    return [name for name, has in [("cupy", find_spec("cupy")), ("torch", has_torch)] if has]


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
ROWS += [
    Row(
        f"tiny-kernel-{library}",
        f"`await` a tiny kernel of {library}'s",
        "µs",
        partial(tiny_kernel, library),
        (faster(1),),
    )
    for library in cuda_libraries()
]
