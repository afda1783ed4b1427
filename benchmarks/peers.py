"""towline and its peers behind one interface, each warm and used in its fastest ordinary way."""

import asyncio
import multiprocessing
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import chain
from multiprocessing.pool import Pool
from typing import Any

import anyio.to_process
import anyio.to_thread

# loky and joblib's copy of it both register the start method "loky", and the last import wins.
# joblib needs its own to keep track of memory maps; loky is given its own by hand.
import loky
from loky.backend.context import LokyContext

# isort: split
import joblib
import work
from rows import Bench
from trials import check

import towline

CORES: int = loky.cpu_count()  # Heeds affinity and the cgroup quota.
# A forked worker would inherit the other contenders' pipes and locks.
SPAWN = multiprocessing.get_context("spawn")

Call = Callable[..., Awaitable[Any]]  # call(fn, *args)
Map = Callable[[Callable[[Any], Any], Sequence[Any], int], Awaitable[list[Any]]]


async def ours(on: str, workers: int = CORES) -> Call:
    """`launch` on the current runtime, shown to carry the five context variables."""
    work.set_state()
    call: Call = towline.launch if on == "thread" else towline.launch.options(on=on)
    await on_every_worker(call, workers=workers)
    check(await call(work.read_state), list(work.STATE.values()))
    return call


async def calls(bench: Bench, on: str) -> dict[str, Call]:
    """The peers that can await a single call on a "thread" or a "process"."""
    found = _thread_calls(bench) if on == "thread" else _process_calls(bench)
    await asyncio.gather(*map(on_every_worker, found.values()))
    return found


async def maps(bench: Bench, on: str) -> dict[str, Map]:
    """The peers as `map(fn, items, chunk_size)`.

    Slicing by hand saves the tuple or the future that their own `map` makes for each item.
    """
    found: dict[str, Map] = {
        name: partial(_map_by_calls, call) for name, call in (await calls(bench, on)).items()
    }
    found["joblib"] = partial(_map_by_joblib, "threading" if on == "thread" else "loky")
    await found["joblib"](work.visit, [tuple] * 4 * CORES, 1)
    return found


def joblib_call(bench: Bench) -> Call:
    """Single calls on joblib's workers. It passes a large array as a memory map."""
    # Kept open, or every call would wait for its memory map's file to be deleted.
    # With one job, joblib would make the call in place.
    parallel = bench.stack.enter_context(joblib.Parallel(max(2, CORES), batch_size=1))
    turn = asyncio.Lock()  # A `Parallel` takes one call at a time.

    async def call(fn: Callable[..., Any], *args: Any) -> Any:
        async with turn:
            return (await asyncio.to_thread(parallel, [joblib.delayed(fn)(*args)]))[0]

    return call


async def on_every_worker(
    call: Call, fn: Callable[[], object] = tuple, workers: int = CORES
) -> None:
    """Keep a pool busy with `fn` until all of its workers have run it."""
    seen: set[tuple[int, int]] = set()
    for _ in range(100):
        seen.update(await asyncio.gather(*(call(work.visit, fn) for _ in range(workers))))
        if len(seen) >= workers:
            return
    raise RuntimeError(f"only {len(seen)} of {workers} workers answered")


def _thread_calls(bench: Bench) -> dict[str, Call]:
    executor = bench.stack.enter_context(ThreadPoolExecutor(CORES))
    return {
        "asyncio.to_thread": asyncio.to_thread,
        "anyio.to_thread": anyio.to_thread.run_sync,
        "ThreadPoolExecutor": partial(asyncio.get_running_loop().run_in_executor, executor),
    }


def _process_calls(bench: Bench) -> dict[str, Call]:
    enter, run = bench.stack.enter_context, asyncio.get_running_loop().run_in_executor
    anyio.to_process.current_default_process_limiter().total_tokens = CORES
    return {
        "anyio.to_process": anyio.to_process.run_sync,
        "ProcessPoolExecutor": partial(run, enter(ProcessPoolExecutor(CORES, SPAWN))),
        "multiprocessing.Pool": partial(_apply, enter(SPAWN.Pool(CORES))),
        "loky": partial(run, enter(loky.ProcessPoolExecutor(CORES, context=LokyContext()))),
    }


def _apply(pool: Pool, fn: Callable[..., Any], *args: Any) -> Awaitable[Any]:
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    pool.apply_async(
        fn,
        args,
        callback=partial(loop.call_soon_threadsafe, future.set_result),
        error_callback=partial(loop.call_soon_threadsafe, future.set_exception),
    )
    return future


def _chunks(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


async def _map_by_calls(
    call: Call, fn: Callable[[Any], Any], items: Sequence[Any], size: int
) -> list[Any]:
    parts = await asyncio.gather(*(call(work.map_chunk, fn, part) for part in _chunks(items, size)))
    return list(chain.from_iterable(parts))


async def _map_by_joblib(
    backend: str, fn: Callable[[Any], Any], items: Sequence[Any], size: int
) -> list[Any]:
    jobs = [joblib.delayed(work.map_chunk)(fn, part) for part in _chunks(items, size)]
    parallel = joblib.Parallel(CORES, backend=backend, batch_size=1)
    return list(chain.from_iterable(await asyncio.to_thread(parallel, jobs)))
