"""`fuse` on whole programs in ordinary NumPy, and on functions that it cannot speed up."""

import asyncio
import statistics
import time
import warnings
from functools import partial

import numpy as np
import programs
from rows import OURS, Bench, Contenders, Row, Sample, Target, faster, under
from trials import MS, SETTLE, US

import towline
from towline.containers import leaves

NUMPY, NUMBA = "NumPy", "numba"


def outcome(fn, args):
    """The seconds of one call on fresh copies, and every array that it returns or may change."""
    args = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    start = time.perf_counter()
    result = fn(*args)
    seconds = time.perf_counter() - start
    return seconds, [leaf for leaf in leaves([result, args]) if isinstance(leaf, np.ndarray)]


def agree(got, expected) -> bool:
    pairs = zip(got, expected, strict=True)
    return all(np.allclose(a, b, 1e-4, 1e-4 * np.abs(b).max()) for a, b in pairs)


def one_call(make, args, expected):
    async def trial() -> Sample:
        await asyncio.sleep(SETTLE)
        seconds, got = outcome(make(), args)
        assert agree(got, expected)
        return Sample(seconds * MS)

    return trial


def arguments(fn, bench: Bench):
    # Once a block this large is freed, malloc keeps smaller ones, so temporaries fault no pages.
    np.empty(31 * 2**20, "u1")
    args = programs.arguments(fn.__name__, 0.1 if bench.quick else 1)
    return args, outcome(fn, args)[1]


async def steady(fn, bench: Bench, with_numba: bool = True) -> Contenders:
    import numba

    (args, expected), fused = arguments(fn, bench), towline.fuse(fn, strict=True)
    trials = {OURS: one_call(lambda: fused, args, expected)}
    trials[NUMPY] = one_call(lambda: fn, args, expected)
    if with_numba:
        jitted = numba.njit(parallel=True)(fn)
        try:
            _, got = outcome(jitted, args)
        except (numba.NumbaError, AssertionError):  # it cannot compile it, or will not broadcast
            return trials
        # It is timed even where it reads what it has overwritten, and so gets another answer.
        name = NUMBA if agree(got, expected) else f"{NUMBA} (wrong answer)"
        trials[name] = partial(unchecked, jitted, args)
    return trials


async def unchecked(fn, args) -> Sample:
    await asyncio.sleep(SETTLE)
    return Sample(outcome(fn, args)[0] * MS)


async def mean(bench: Bench) -> Contenders:
    each = [await steady(fn, bench, with_numba=False) for fn in programs.ALL]

    async def trial(name: str) -> Sample:
        return Sample(statistics.geometric_mean([(await one[name]()).value for one in each]))

    return {name: partial(trial, name) for name in (OURS, NUMPY)}


async def slowest_first_call(bench: Bench) -> Contenders:
    each = [one_call(partial(towline.fuse, fn), *arguments(fn, bench)) for fn in programs.ALL]

    async def trial() -> Sample:
        return Sample(max([(await one()).value for one in each]))

    return {OURS: trial}


def branch(x):
    return x * 2 if x[0, 0] > 0 else -x


def elements(x):
    total = 0.0
    for row in range(len(x)):
        for column in range(len(x)):
            total += x[row, column] * x[column, row]
    return total


def recurrence(x):
    state = x[0]
    for _ in range(50):
        state = np.tanh(x @ state)
    return state


NO_GAIN = {
    "branch": ("a branch on the data", branch, 8),
    "elements": ("a loop over single elements", elements, 100),
    "products": ("nothing but matrix products", lambda x: x @ x @ x, 128),
    "recurrence": ("a loop of small products and `tanh`", recurrence, 32),
    "one-add": ("one addition, on 64 elements", lambda x: x + 1, 8),
    "around-sort": ("single operations around a sort", lambda x: np.sort(-x)[:, 1:] * 2, 8),
    "layer": ("a small product between kernels", lambda x: np.tanh(abs(x) @ x.T) + 1, 8),
    "large-add": ("one addition, on a million elements", lambda x: x + 1, 1024),
}


async def no_gain(fn, size: int, bench: Bench) -> Contenders:
    x, fused = np.random.default_rng(0).random((size, size)), towline.fuse(fn)
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_allclose(fused(x), fn(x))
    count = max(int(0.02 / outcome(fn, [x])[0]), 3)

    async def trial(call) -> Sample:
        start = time.perf_counter()
        for _ in range(count):
            call(x)
        return Sample((time.perf_counter() - start) * US / count)

    return {OURS: partial(trial, fused), NUMPY: partial(trial, fn)}


NOT_SLOWER = Target(
    "≤ 10 µs beyond 1.1 times NumPy",
    lambda result: result.median(OURS) - 1.1 * result.median(NUMPY),
    lambda beyond: beyond <= 10,
    NUMPY,
)
WORK = {
    programs.heat_2d: "heat, 300 steps on 400², in place",
    programs.heat_3d: "heat, 200 steps on 64³",
    programs.wave_2d: "a wave, 300 steps on 512², float32",
    programs.maxwell_2d: "Maxwell's equations, 200 steps on 300²",
    programs.reaction_diffusion: "reaction and diffusion, 200 steps on 256²",
    programs.flow_step: "a flow solver's step on 200², with 50 sweeps",
    programs.n_body: "the forces among 2,000 bodies",
    programs.blur: "a 5 by 5 filter on a 1080p colour picture",
    programs.edges: "Sobel's edges and their angles, 1080p",
    programs.life: "the Game of Life, 100 steps on 1024²",
    programs.black_scholes: "a million European options",
    programs.american_put: "500 American options, on a tree of 300 steps",
}
ROWS = [
    *(
        Row(fn.__name__.replace("_", "-"), WORK[fn], "ms", partial(steady, fn), (faster(1),))
        for fn in programs.ALL
    ),
    Row("mean", "the geometric mean of those twelve", "ms", mean, (faster(4, NUMPY),)),
    Row("first", "the slowest first call of those", "ms", slowest_first_call, (under(1000, "ms"),)),
    *(
        Row(f"no-gain-{name}", work, "µs", partial(no_gain, fn, size), (NOT_SLOWER,))
        for name, (work, fn, size) in NO_GAIN.items()
    ),
]
