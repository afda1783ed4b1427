"""Random array programs, and how far their results may be from NumPy's."""

import math
import random

import numpy as np
from scipy.special import erf

TYPES = ["f4", "f4", "f8", "i4", "i8", "u1", "?"]
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan]
# These round as NumPy does, so any composition of them must agree exactly.
UNARY = [np.negative, np.abs, np.square, np.sqrt, np.floor, np.logical_not, np.isnan, np.transpose]
BINARY = [np.add, np.subtract, np.multiply, np.divide, np.minimum, np.maximum, np.floor_divide]
BINARY += [np.remainder, np.less, np.greater_equal, np.equal, np.logical_or]
ROUNDED = [np.exp, np.log, np.log1p, np.tanh, erf, np.sin, np.cos, lambda x: x**1.7]


def array(rng, shape, dtype):
    """With any strides. Its values are small quarters, so that sums are exact in any order."""
    numbers = np.random.default_rng(rng.getrandbits(32))
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    steps = [rng.choice([1, 1, 1, 1, 2, -1]) for _ in shape]
    stored = [shape[axis] * abs(steps[axis]) for axis in order]
    values = np.asarray(numbers.integers(-12, 13, stored) / (4 if dtype[0] == "f" else 1))
    if dtype[0] == "f" and values.size and rng.random() < 0.3:
        values.flat[numbers.integers(0, values.size, 3)] = rng.choices(SPECIAL, k=3)
    values = (abs(values) if dtype == "u1" else values > 0 if dtype == "?" else values).astype(
        dtype
    )
    return np.asarray(values).transpose(np.argsort(order))[
        (*(slice(None, None, s) for s in steps), ...)
    ]


def step(rng, count, rank):
    """One operation on earlier values."""
    a, b, c = (rng.randrange(max(count - 4, 0) * (rng.random() < 0.6), count) for _ in "abc")
    kind = rng.choice(["unary", "binary", "binary", "binary", "reduce", "reduce", "other"])
    fn = rng.choice(UNARY if kind == "unary" else BINARY)
    if kind == "unary":
        return lambda v: fn(v[a])
    if kind == "binary":
        return lambda v: fn(v[a], v[b])
    if kind == "reduce":
        axes = tuple(rng.sample(range(-rank, 0), rng.randint(1, rank))) if rank else None
        name, keep = rng.choice(["max", "min", "sum", "sum"]), rng.random() < 0.7
        if name == "sum":  # of small whole numbers, as the order of additions is not NumPy's
            return lambda v: np.sum(np.floor(np.clip(v[a] * 1.0, -9, 9)), axes, keepdims=keep)
        return lambda v: getattr(np, name)(v[a], axes, keepdims=keep)
    dtype = rng.choice(TYPES)
    return rng.choice(
        [
            lambda v: np.where(v[a] > 0, v[b], v[c]),
            lambda v: np.clip(v[a], 0, 2),
            lambda v: np.where((v[a] >= 0) & (v[a] < 99), v[a], 1).astype(dtype),
            lambda v: v[a] * 3 + 0.5,
            lambda v: v[a][..., None],
            lambda v: np.sort(v[a]),
        ]
    )


def case(seed):
    """(function, arguments): three arrays and a number, and results that NumPy can compute."""
    rng = random.Random(seed)
    rank = rng.choice([0, 1, 2, 2, 2, 3, 3])
    shape = [
        rng.choice([1, 2, 5, 5, 8, 12, 37, 44]) if rng.random() > 0.02 else 0 for _ in range(rank)
    ]
    args = []
    for index in range(3):
        own = [1 if index and rng.random() < 0.2 else size for size in shape]
        args.append(array(rng, own[rng.choice([0, 0, 1]) * bool(index) :], rng.choice(TYPES)))
    args.insert(0, rng.choice([2, 0.75, np.float32(1.5)]))
    values, steps = list(args), []
    with np.errstate(all="ignore"):
        while len(steps) < 9:
            one = step(rng, len(values), rank)
            try:
                value = one(values)
            except (TypeError, ValueError, AttributeError, OverflowError):
                continue
            if np.size(value) < 100_000 and is_stable(one, values, value):
                values.append(value)
                steps.append(one)
    wanted, last = rng.sample(range(7, 13), rng.randint(1, 3)), rng.choice(ROUNDED)

    def fn(k, x, y, z):
        v = [k, x, y, z]
        for one in steps:
            v.append(one(v))
        return [*(v[index] for index in wanted), last(v[-1] * np.float32(1))]

    return fn, args


def is_stable(one, values, value):
    """A tie of `minimum` or `max` may give either zero, so nothing may hang on a zero's sign."""
    flipped = [
        np.where(v == 0, -v, v) if np.result_type(v).kind == "f" and i > 3 else v
        for i, v in enumerate(values)
    ]
    return np.array_equal(one(flipped), value, equal_nan=np.result_type(value).kind == "f")


def check(fused, seed, send=lambda x: x, fetch=lambda x: x):
    fn, args = case(seed)
    with np.errstate(all="ignore"):
        expected = fn(*args)
        results = fused(fn)(args[0], *map(send, args[1:]))
    for index, (got, wanted) in enumerate(zip(map(fetch, results), expected, strict=True)):
        assert (np.shape(got), np.result_type(got)) == (np.shape(wanted), np.result_type(wanted))
        if index < len(expected) - 1:
            np.testing.assert_array_equal(got, wanted, err_msg=f"seed {seed}")
        else:
            assert ulps(got, wanted).max(initial=0) <= 6, f"seed {seed}"


def samples(dtype):
    """Floats of every size, with those at which functions change their behaviour."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    anything = rng.integers(0, 256, 40_000 * info.dtype.itemsize, "u1").view(dtype)
    edges = [0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, info.eps]
    edges += [math.log(info.max), math.log(info.smallest_subnormal), *np.arange(999) * np.pi / 2]
    usual = [rng.uniform(-scale, scale, 40_000) for scale in (1, 6, 110, 760, 1e5)]
    return np.concatenate(
        [anything, edges, np.negative(edges), *usual], dtype=dtype, casting="unsafe"
    )


def ulps(got, exact):
    """The error of `got`, in units of its last place. A wrong NaN or infinity is infinitely far."""
    got = np.asarray(got)
    with np.errstate(all="ignore"):
        rounded = np.asarray(exact).astype(got.dtype)
        error = np.abs(got.astype(np.longdouble) - exact) / np.spacing(np.abs(rounded))
    same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    return np.where(np.isfinite(error), error, np.where(same, 0, np.inf))
