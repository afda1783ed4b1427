"""Untuned `parallel_map` against peers that are given their best chunk size."""

import math
import os
import sysconfig
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import peers
import work
from peers import CORES
from rows import OURS, Bench, Contenders, Row, Sample, Trial, faster, on_both_loops, within
from trials import MS, NS, US, timed, tuned

import towline

PLAIN, IDEAL = "a plain loop", "the ideal schedule"
CHEAP_SECONDS = 0.0001
CENSUS_FILES, CENSUS_FILE_BYTES = 80, 32_000


async def mappers(
    bench: Bench,
    on: str,
    fn: Callable[[Any], Any],
    items: Sequence[Any],
    expected: list[Any],
    sizes: Sequence[int],
    scale: float,
) -> Contenders:
    def peer_trial(peer: peers.Map, size: int) -> Trial:
        return timed(partial(peer, fn, items, size), expected, scale)

    await peers.ours(on)
    contenders = {OURS: timed(partial(towline.parallel_map, fn, items, on=on), expected, scale)}
    for name, peer in (await peers.maps(bench, on)).items():
        contenders[name] = await tuned(partial(peer_trial, peer), sizes)
    return contenders


async def plain_loop(fn: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [fn(item) for item in items]


async def tiny(on: str, bench: Bench) -> Contenders:
    items = list(range(bench.size(500_000)))
    fn, scale = work.increment, NS / len(items)
    expected = await plain_loop(fn, items)
    sizes = [math.ceil(len(items) / CORES / chunks) for chunks in (1, 4, 16, 64)]
    contenders = await mappers(bench, on, fn, items, expected, sizes, scale)
    return {**contenders, PLAIN: timed(partial(plain_loop, fn, items), expected, scale)}


async def streamed(options: dict[str, int], bench: Bench) -> Contenders:
    count = bench.size(20_000)
    await peers.ours("process")
    pool = bench.stack.enter_context(peers.SPAWN.Pool(CORES))

    async def ours() -> list[int]:
        items = iter(range(count))
        async with towline.stream(work.increment, items, on="process", **options) as results:
            return [result async for result in results]

    async def imap() -> list[int]:  # It blocks the loop, which spares it any waking of that.
        return list(pool.imap(work.increment, iter(range(count)), 1))

    expected = list(range(1, count + 1))
    return {
        name: timed(drive, expected, US / count)
        for name, drive in ((OURS, ours), ("Pool.imap", imap))
    }


async def skewed(bench: Bench) -> Contenders:
    # The dear items come last, after the cheap ones have tempted the chunks to grow.
    dear, dear_seconds = bench.size(40), 100 * CHEAP_SECONDS
    costs = [CHEAP_SECONDS] * bench.size(160) + [dear_seconds] * dear
    best = max(sum(costs) / CORES, math.ceil(dear / CORES) * dear_seconds)

    async def ideal() -> Sample:
        return Sample(best * MS)

    return {**await mappers(bench, "process", work.burn, costs, costs, (1, 4), MS), IDEAL: ideal}


async def census(bench: Bench) -> Contenders:
    paths = []
    for parent, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = [name for name in subfolders if name != "site-packages"]
        paths += [os.path.join(parent, name) for name in names if name.endswith(".py")]
    # A sample, since every peer parses it many times. One huge file would decide a sample's time.
    paths = [path for path in paths if os.path.getsize(path) < CENSUS_FILE_BYTES]
    paths = sorted(paths)[:: max(1, len(paths) // bench.size(CENSUS_FILES))]
    expected = await plain_loop(work.census, paths)
    contenders = await mappers(bench, "process", work.census, paths, expected, (1, 4), MS)
    return {**contenders, PLAIN: timed(partial(plain_loop, work.census, paths), expected, MS)}


ROWS = on_both_loops(
    *(
        Row(f"process-{name}", what, "µs", partial(streamed, options), (faster(10),))
        for name, what, options in [
            ("stream", "a `stream` of tiny items, an item", {}),
            ("stream-wide", "the same, with `window=1024`", {"window": 1024}),
        ]
    ),
    *(
        Row(
            f"{on}-map",
            "500,000 tiny items, an item",
            "ns",
            partial(tiny, on),
            (faster(1.1), target),
            yardsticks=(PLAIN,),
        )
        for on, target in (("thread", within(1.5, PLAIN)), ("process", faster(1.3)))
    ),
    Row(
        "skewed",
        "200 items whose costs differ 100-fold, on processes",
        "ms",
        skewed,
        (within(1.1, IDEAL),),
        yardsticks=(IDEAL,),
    ),
    Row(
        "census",
        "parse a sample of the standard library, on processes",
        "ms",
        census,
        (faster(1), faster(0.85 * CORES, PLAIN)),
        yardsticks=(PLAIN,),
    ),
)
