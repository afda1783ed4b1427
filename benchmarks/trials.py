"""Turn a piece of work into a trial: time it, watch the event loop, check the answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

from rows import Sample, Trial

MS, US, NS = 1e3, 1e6, 1e9
SETTLE = 0.03  # seconds for the last contender's threads to stop spinning
TICK = 0.001


def check(got: object, expected: object) -> None:
    if got != expected:
        raise AssertionError(f"wrong answer: {got!r:.200} instead of {expected!r:.200}")


def timed(work: Callable[[], Awaitable[Any]], expected: object, scale: float) -> Trial:
    """A trial whose value is the seconds that `work` takes, times `scale`."""

    async def trial() -> Sample:
        start = time.perf_counter()
        got = await work()
        elapsed = time.perf_counter() - start
        check(got, expected)
        return Sample(elapsed * scale)

    return trial


async def tuned(make: Callable[[int], Trial], settings: Iterable[int]) -> Trial:
    """Sweep a peer's setting, such as its chunk size, and keep the best."""
    trials = [make(setting) for setting in sorted(set(settings))]
    values = [(await trial()).value for trial in trials]
    return trials[values.index(min(values))]


@asynccontextmanager
async def watch_loop() -> AsyncIterator[list[float]]:
    """Collect how late, in milliseconds, the event loop runs a short timer."""
    stalls = [0.0]

    async def tick() -> None:
        while True:
            due = time.perf_counter() + TICK
            await asyncio.sleep(TICK)
            stalls.append((time.perf_counter() - due) * MS)

    watcher = asyncio.create_task(tick())
    await asyncio.sleep(0)
    try:
        yield stalls
        await asyncio.sleep(2 * TICK)  # A stall is recorded only after it ends.
    finally:
        watcher.cancel()
