"""Pipelines, and the cost of a scope."""

import asyncio
import contextlib
import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import peers
import pictures
import psutil
import work
from rows import OURS, Bench, Contenders, Row, Sample, Trial, faster, under, within
from trials import MS, US, check, timed, tuned

import towline

SPDL, LOADER, OUTSIDE = "SPDL", "DataLoader", "outside a scope"
ON_PROCESSES = "towline, decoding on processes"
BATCH = 32


def through(pipeline) -> Iterator:
    with pipeline as items:
        yield from items


def through_spdl(builder, threads: int, buffer: int = 3) -> Iterator:
    pipeline = builder.add_sink(buffer).build(num_threads=threads, use_thread_output_queue=True)
    with pipeline.auto_stop():
        yield from pipeline


async def classify(bench: Bench) -> Contenders:
    import torch
    from spdl.pipeline import PipelineBuilder
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "This DataLoader will create")
    files, cpus, default = pictures.photographs(), psutil.cpu_count(), torch.get_num_threads()
    paths = [*itertools.islice(itertools.cycle(files), bench.size(640))]
    scores = dict(zip(files, pictures.predict([*map(pictures.load, files)]), strict=True))
    await peers.ours("process")

    def trial(run: Callable[[], Iterable[float]], torch_threads: int = default) -> Trial:
        async def measure() -> Sample:
            torch.set_num_threads(torch_threads)
            start = time.perf_counter()
            got = [*run()]
            elapsed = time.perf_counter() - start
            torch.set_num_threads(default)
            np.testing.assert_allclose(got, [scores[path] for path in paths], rtol=1e-4)
            return Sample(elapsed * MS / len(paths))

        return measure

    def ours(on: str) -> Iterator[float]:
        decoded = towline.stream(pictures.read, paths).map(pictures.decode, on=on)
        return through(decoded.batch(BATCH).map(pictures.predict).unbatch())

    def spdl(setting: tuple[int, int]) -> Trial:
        decoders, torch_threads = setting

        def run() -> Iterator[float]:
            builder = PipelineBuilder().add_source(paths)
            builder.pipe(pictures.load, concurrency=decoders, output_order="input").aggregate(BATCH)
            for batch in through_spdl(builder, decoders):
                yield from pictures.predict(batch)

        return trial(run, torch_threads)

    def loader(setting: tuple[int, int]) -> Trial:
        workers, torch_threads = setting
        made = DataLoader(
            pictures.Folder(paths), BATCH, num_workers=workers, persistent_workers=True
        )
        next(iter(made))  # Its workers are started, as towline's are.
        return trial(lambda: (s for batch in made for s in pictures.predict(batch)), torch_threads)

    settings = [*itertools.product({max(cpus - 1, 1), cpus, 2 * cpus}, {1, cpus})]
    return {
        OURS: trial(partial(ours, "thread")),
        ON_PROCESSES: trial(partial(ours, "process")),
        SPDL: await tuned(spdl, settings),
        LOADER: await tuned(loader, settings),
    }


def three_stages(source: Iterable[int]):
    return towline.stream(work.increment, source).map(work.increment).map(work.increment)


async def async_increment(value: int) -> int:
    return value + 1


async def trivial(bench: Bench) -> Contenders:
    from spdl.pipeline import PipelineBuilder

    def trial(run: Callable[[Iterable[int]], Iterable[int]], count: int) -> Trial:
        async def total() -> int:
            return sum(run(number for number in range(count)))

        return timed(total, sum(range(3, count + 3)), US / count)

    def spdl(fn: Callable, concurrency: int) -> Trial:
        def run(source: Iterable[int]) -> Iterator[int]:
            builder = PipelineBuilder().add_source(source)
            for _ in range(3):
                builder.pipe(fn, concurrency=concurrency)
            return through_spdl(builder, concurrency, 64)

        return trial(run, bench.size(2000))

    return {
        OURS: trial(lambda source: through(three_stages(source)), bench.size(20_000)),
        SPDL: await tuned(partial(spdl, work.increment), [1, 2, 4, 16]),
        "SPDL, with async stages": await tuned(partial(spdl, async_increment), [1, 2, 4, 16]),
    }


async def memory(bench: Bench) -> Contenders:
    count, process = bench.size(10_000_000), psutil.Process()

    async def trial() -> Sample:
        sizes, last = [], None
        async with three_stages(number for number in range(count)) as items:
            async for last in items:
                if last % (count // 100) == 0:
                    sizes.append(process.memory_info().rss)
        check(last, count + 2)
        return Sample((max(sizes[4:]) - sizes[4]) / 1e6)

    return {OURS: trial}


async def in_a_scope(on: str, at_once: bool, bench: Bench) -> Contenders:
    call, count = await peers.ours(on), bench.size(2000 if at_once else 500)

    async def launches(make_block: Callable) -> list[int]:
        async with make_block():
            if at_once:
                return await asyncio.gather(*[call(work.increment, n) for n in range(count)])
            return [await call(work.increment, n) for n in range(count)]

    blocks = {OURS: partial(towline.scope, timeout=600), OUTSIDE: contextlib.nullcontext}
    expected = [*range(1, count + 1)]
    return {name: timed(partial(launches, b), expected, US / count) for name, b in blocks.items()}


ROWS = [
    Row(
        "pictures",
        "read, decode and resize JPEGs, batch them, and run a small torch model; a picture",
        "ms",
        classify,
        (faster(1),),
        (ON_PROCESSES,),
        seconds=60,
    ),
    Row("trivial", "three trivial stages, an item", "µs", trivial, (faster(5),), seconds=6),
    Row(
        "memory",
        "memory growth over ten million items through three stages",
        "MB",
        memory,
        (under(1, "MB"),),
        once=True,
    ),
    *(
        Row(
            f"scope-{on}-{'gather' if at_once else 'await'}",
            f"a launch on a {on} in a scope, {'2,000 at once' if at_once else 'one after another'}",
            "µs",
            partial(in_a_scope, on, at_once),
            (within(1.2, OUTSIDE),),
            (OUTSIDE,),
        )
        for on in ("thread", "process")
        for at_once in (False, True)
    ),
]
