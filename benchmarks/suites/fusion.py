"""Fused kernels, beside other compilers of array code. Every call returns a new array."""

import asyncio
import math
import statistics
import time
from functools import partial

import formulas
import numpy as np
from rows import OURS, Bench, Contenders, Row, Sample, faster, within
from trials import MS, SETTLE, US

import towline
from towline.fusion.execution import caches

COPY, JAX, NO_SUMMARY = "`x.copy()`", "jax.jit", "the same with no summary"
LARGE, SMALL = (4096, 4096), (256, 1024)


def repeated(call, expected, count: int, scale: float):
    np.testing.assert_allclose(np.asarray(call()), expected, 1e-3, 1e-4 * np.abs(expected).max())

    async def trial() -> Sample:
        await asyncio.sleep(SETTLE)
        call()
        start = time.perf_counter()
        for _ in range(count):
            call()
        return Sample((time.perf_counter() - start) * scale / count)

    return trial


async def steady(name: str, shape: tuple[int, int], bench: Bench) -> Contenders:
    args = formulas.arguments(name, (bench.size(shape[0]), shape[1]))
    plain = formulas.written_for(np)[name]
    calls = {OURS: partial(towline.fuse(plain), *args), **formulas.peers(name, args)}
    expected, count = plain(*args), 3 if shape == LARGE else 100
    trials = {peer: repeated(call, expected, count, MS) for peer, call in calls.items()}
    if shape == LARGE:
        trials[COPY] = repeated(args[0].copy, args[0], count, MS)
    return trials


async def small_mean(bench: Bench) -> Contenders:
    each = [await steady(name, SMALL, bench) for name in formulas.NAMES]

    async def trial(peer: str) -> Sample:
        return Sample(statistics.geometric_mean([(await one[peer]()).value for one in each]))

    return {peer: partial(trial, peer) for peer in each[0]}


async def first_call(name: str, bench: Bench) -> Contenders:
    import jax

    args = formulas.arguments(name, SMALL)

    async def trial(compile, library) -> Sample:
        jax.clear_caches()
        start = time.perf_counter()
        np.asarray(compile(formulas.written_for(library)[name])(*args))
        return Sample((time.perf_counter() - start) * MS)

    return {OURS: partial(trial, towline.fuse, np), JAX: partial(trial, jax.jit, jax.numpy)}


async def tiny(bench: Bench) -> Contenders:
    x, gelu = np.linspace(-2, 2, 16, dtype="f4"), formulas.written_for(np)["gelu"]
    calls = {OURS: towline.fuse(gelu), "NumPy": gelu}
    return {name: repeated(partial(fn, x), gelu(x), 2000, US) for name, fn in calls.items()}


async def new_size(bench: Bench) -> Contenders:
    count = 2 * caches.SIZES  # so that none is still cached
    inputs = [np.ones((2, 8 + extra), "f4") for extra in range(count)]

    def trial_of(forget: bool):
        fused = towline.fuse(formulas.written_for(np)["softmax"])
        fused(inputs[0])
        for segment in fused._engines[0]._segments._by_domain.values() if forget else ():
            for analysed in segment._analysed.values():
                analysed.facts.summary = None

        async def trial() -> Sample:
            start = time.perf_counter()
            totals = [fused(x) for x in inputs]
            elapsed = time.perf_counter() - start
            assert fused.cache_info() == (1, 1, 1) and math.isclose(
                totals[-1].sum(), 2, rel_tol=1e-5
            )
            return Sample(elapsed * US / count)

        return trial

    return {OURS: trial_of(False), NO_SUMMARY: trial_of(True)}


def rows_of(prefix, text, unit, contenders, targets, yardsticks=()):
    return [
        Row(
            f"{prefix}-{name}",
            f"{name}, {text}",
            unit,
            partial(contenders, name),
            targets,
            yardsticks,
        )
        for name in formulas.NAMES
    ]


ROWS = [
    *rows_of(
        "large",
        "4096 by 4096",
        "ms",
        lambda name, bench: steady(name, LARGE, bench),
        (faster(1), within(1.5, COPY)),
        (COPY,),
    ),
    *rows_of(
        "small", "256 by 1024", "ms", lambda name, bench: steady(name, SMALL, bench), (faster(1),)
    ),
    Row("small-mean", "the geometric mean of those five", "ms", small_mean, (faster(1),)),
    *rows_of("first", "first call", "ms", first_call, (within(3, JAX),)),
    Row("tiny", "a cached GELU of 16 elements", "µs", tiny, (faster(1),)),
    Row("new-size", "softmax of a new size", "µs", new_size, (faster(3),)),
]
