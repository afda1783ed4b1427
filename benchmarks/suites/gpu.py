"""Launches and fused kernels on a real GPU. Without one, this suite has no rows."""

import asyncio
import operator
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import formulas
import numpy as np
from rows import OURS, Bench, Contenders, Row, Sample, faster, within
from trials import US, timed

import towline

COPY = "`x.copy()`"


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


async def model_requests(bench: Bench) -> Contenders:
    import torch

    clients, each, streams = 8, bench.size(50), 2
    layers = [m for _ in range(4) for m in (torch.nn.Linear(4096, 4096), torch.nn.GELU())]
    model, x = torch.nn.Sequential(*layers).half().cuda(), torch.randn(512, 4096).half().cuda()

    @torch.inference_mode()
    def predict(x):
        return model(x).argmax(-1)

    def on_own_stream(x):
        out = predict(x)
        torch.cuda.current_stream().synchronize()
        return out

    async def serve(call) -> bool:
        async def client():
            return [await call(x) for _ in range(each)][-1]

        answers = await asyncio.gather(*[client() for _ in range(clients)])
        return all(torch.equal(answer, expected) for answer in answers)

    expected, loop = on_own_stream(x), asyncio.get_running_loop()
    threads = ThreadPoolExecutor(
        streams, initializer=lambda: torch.cuda.set_stream(torch.cuda.Stream())
    )
    calls = {
        OURS: partial(towline.launch.options(on="cuda"), predict),
        "asyncio.to_thread": partial(asyncio.to_thread, on_own_stream),
        "a stream for each of two threads": partial(
            loop.run_in_executor, bench.stack.enter_context(threads), on_own_stream
        ),
    }
    scale = US / (clients * each)
    return {name: timed(partial(serve, call), True, scale) for name, call in calls.items()}


def compilers(name: str, args: list) -> dict:
    """Each takes its own kind of array, which shares the memory of CuPy's."""
    import cupy

    plain = formulas.written_for(cupy)[name]
    calls = {"CuPy": partial(plain, *args)}
    if name in ("polynomial", "gelu"):  # it has no `keepdims`, and nothing after a reduction
        calls["cupy.fuse"] = partial(cupy.fuse(plain), *args)
    if "torch" in cuda_libraries():
        import torch

        compiled = torch.compile(formulas.written_for(torch)[name], dynamic=False)
        calls["torch.compile"] = partial(compiled, *map(torch.from_dlpack, args))
    return calls


async def fused(name: str, side: int, bench: Bench) -> Contenders:
    import cupy

    args = list(map(cupy.asarray, formulas.arguments(name, (side, side))))
    ours = partial(towline.fuse(formulas.written_for(np)[name]), *args)
    calls, count = {OURS: ours, **compilers(name, args)}, 50

    async def trial(call) -> Sample:
        start = time.perf_counter()
        for _ in range(count):
            call()
        cupy.cuda.Device().synchronize()
        return Sample((time.perf_counter() - start) * US / count)

    expected = formulas.written_for(cupy)[name](*[arg.astype("f8") for arg in args])
    for peer, call in calls.items():
        error = abs(cupy.from_dlpack(call()) - expected).max() / abs(expected).max()
        assert error < 1e-5, f"{peer} is wrong by {error}"
    return {peer: partial(trial, call) for peer, call in {**calls, COPY: args[0].copy}.items()}


LIBRARIES = cuda_libraries()
ROWS = [
    Row(
        f"tiny-kernel-{library}",
        f"`await` a tiny kernel of {library}'s",
        "µs",
        partial(tiny_kernel, library),
        (faster(1),),
    )
    for library in LIBRARIES
]
if "torch" in LIBRARIES:
    text = "a request to a torch model, from 8 clients"
    ROWS.append(Row("model", text, "µs", model_requests, (faster(1),)))
if "cupy" in LIBRARIES:
    targets = faster(1), within(1 / 0.85, COPY)
    ROWS += [
        Row(
            f"fused-{name}",
            f"{name}, 4096 by 4096",
            "µs",
            partial(fused, name, 4096),
            targets,
            (COPY,),
        )
        for name in formulas.NAMES
    ]
