"""The embedding server under load and overload, and the cost of the middleware."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from rows import OURS, Bench, Contenders, Row, Sample, faster, under, within
from trials import MS, US

from suites.service.clients import EMBED, HEALTH, Server

EXAMPLE = Path(__file__).parents[3] / "examples" / "embedding_server.py"
OTHERS = Path(__file__).with_name("servers.py")
CLIENTS = 16  # Enough to keep every core busy, and too few to be refused.
CROWD = 128  # Far more than the server admits.
PEAK, BARE = "peak", "no middleware"


def duration(bench: Bench) -> float:
    return 0.5 if bench.quick else 4.0


async def throughput(server: Server, seconds: float) -> Sample:
    return Sample(MS * await server.load(EMBED, CLIENTS, seconds))


async def health(server: Server, seconds: float) -> Sample:
    load, times = asyncio.create_task(server.load(EMBED, CLIENTS, seconds)), []
    async with server.connect() as ask:
        while not load.done():
            start = time.perf_counter()
            await ask(HEALTH)
            times.append(time.perf_counter() - start)
            await asyncio.sleep(0.005)
    await load
    return Sample(MS * statistics.quantiles(times, n=100, method="inclusive")[-1])


async def both(trial: Callable[[Server, float], Awaitable[Sample]], bench: Bench) -> Contenders:
    servers = {
        OURS: await Server.start(bench, EXAMPLE, "--port=0"),
        "asyncio.to_thread": await Server.start(bench, OTHERS, "to_thread"),
    }
    return {name: partial(trial, server, duration(bench)) for name, server in servers.items()}


async def overloaded(bench: Bench) -> tuple[Server, Callable[[], Awaitable[float]]]:
    server = await Server.start(bench, EXAMPLE, "--port=0")
    await server.load(EMBED, CLIENTS, duration(bench) / 2)
    capacity = 1 / await server.load(EMBED, CLIENTS, duration(bench))
    return server, partial(server.load, EMBED, CROWD, duration(bench), 10 * capacity)


async def overload(bench: Bench) -> Contenders:
    server, flood = await overloaded(bench)

    async def trial() -> Sample:
        return Sample(MS * await flood())

    return {OURS: trial, PEAK: partial(throughput, server, duration(bench))}


async def overload_memory(bench: Bench) -> Contenders:
    server, flood = await overloaded(bench)

    async def trial() -> Sample:
        sizes = []
        for _ in range(6):
            await flood()
            sizes.append(server.megabytes())
        return Sample(max(sizes) - sizes[0])

    return {OURS: trial}


async def middleware(bench: Bench) -> Contenders:
    async def trial(server: Server) -> Sample:
        return Sample(US * await server.load(HEALTH, CLIENTS, 0.1))

    return {
        OURS: partial(trial, await Server.start(bench, OTHERS, "middleware")),
        BARE: partial(trial, await Server.start(bench, OTHERS, "bare")),
    }


ROWS = [
    Row(
        "embed",
        "a request of eight sentences, at full load",
        "ms",
        partial(both, throughput),
        (faster(1),),
        loop="uvloop",
    ),
    Row(
        "health",
        "99th percentile of `/health`, at full load",
        "ms",
        partial(both, health),
        (faster(1),),
        loop="uvloop",
    ),
    Row(
        "overload",
        "a request served, with ten times as many offered",
        "ms",
        overload,
        (within(1 / 0.9, PEAK),),
        yardsticks=(PEAK,),
        loop="uvloop",
    ),
    Row(
        "overload-memory",
        "memory growth of the server and its workers under that overload",
        "MB",
        overload_memory,
        (under(5, "MB"),),
        loop="uvloop",
        once=True,
    ),
    Row(
        "middleware",
        "an empty FastAPI request over HTTP",
        "µs",
        middleware,
        (within(1.1, BARE),),
        yardsticks=(BARE,),
        loop="uvloop",
    ),
]
