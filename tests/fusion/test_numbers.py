"""Integers compare exactly, and Python's arithmetic on numbers means what it does without fuse."""

import functools
import itertools
import math
import operator
import random
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from towline import fuse

pytestmark = pytest.mark.usefixtures("always_fused")
X = np.array([200, 1], "u1")
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
EDGES = [-(2**63), -(2**31), -1, 0, 7, 255, 256, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1]
OUT_OF_RANGE = [-(2**63) - 1, 2**64, 10**30]


def outcome(fn, *args):
    """The results' types and text, or the error's type."""
    try:
        with np.errstate(all="ignore"):
            results = fn(*args)
    except Exception as error:
        return type(error)
    return [
        (r.dtype, repr(r.tolist())) if isinstance(r, np.ndarray) else repr(r)
        for r in (results if isinstance(results, list) else [results])
    ]


def assert_agree(compiler, fn, calls):
    fused = compiler(fn)
    for args in calls:
        assert outcome(fused, *args) == outcome(fn, *args), args
    return fused


def edges(dtype):
    info = np.iinfo(dtype)
    return np.array([n for n in EDGES if info.min <= n <= info.max], dtype)


def compare(x, y):
    return [test(a, b) for test in COMPARISONS for a, b in [(x, y), (y, x)]]


def compare_and_choose(x, y):
    return [*compare(x, y), np.minimum(x, y), np.maximum(y, x), np.where(x < y, x, y)]


@pytest.mark.parametrize("signed", ["i8", "i4"])
def test_signed_and_unsigned_arrays_compare_exactly_in_one_kernel(compiler, signed):
    x, y = (grid.ravel() for grid in np.meshgrid(edges(signed), edges("u8")))
    assert_agree(compiler, compare_and_choose, [(x, y)])
    assert "not fused" not in fuse(compare_and_choose).explain(x, y)


@pytest.mark.parametrize(("array", "scalar"), [("i8", "u8"), ("u8", "i8")])
def test_numpy_scalars_of_the_other_sign_compare_exactly(compiler, array, scalar):
    assert_agree(compiler, compare_and_choose, [(edges(array), n) for n in edges(scalar)])
    constants = edges(scalar)[[0, -1]]
    fn = lambda x: [r for n in constants for r in compare(x, n)]  # noqa: E731
    assert_agree(compiler, fn, [(edges(array),)])


@pytest.mark.parametrize("dtype", ["i8", "u8", "u1"])
def test_python_ints_of_any_size_are_treated_as_numpy_treats_them(compiler, dtype):
    x, numbers = edges(dtype), random.Random(dtype).sample(EDGES + OUT_OF_RANGE, 15)
    choices = [lambda x, n: np.maximum(x, n)]
    choices += [lambda x, n: np.where(x > 0, x, n), lambda x, n: np.clip(x, 0, n)]
    for fn in [compare, *choices]:
        assert_agree(compiler, fn, [(x, n) for n in numbers])
    fn = lambda x: [r for n in (-1, 2**63, 2**64) for r in compare(x, n)]  # noqa: E731
    assert_agree(compiler, fn, [(x,)])


def catching(fn):
    @functools.wraps(fn)
    def caught(x, *args):
        try:
            return fn(x, *args)
        except (ArithmeticError, ValueError, TypeError, IndexError) as error:
            return [x + 1, type(error).__name__]

    return caught


def unused(x, n):
    1 / n
    return x * 2


def under_errstate(x, n):
    with np.errstate(divide="raise"):
        return x * np.divide(1.0, n)


def assigned(x, n):
    y = x.copy()
    y[1:] = n
    return y


FOLDS = {
    "reciprocal": lambda x, n: x * (1 / n),
    "conditional": lambda x, n: x * (1 / n if n else 0),
    "unused": unused,
    "power": lambda x, n: x * 2 ** min(n, 2000),
    "huge power": lambda x, n: x * (2**n if -9 < n < 7 else 0),
    "root": lambda x, n: x * n**0.5,
    "overflow": lambda x, n: x * 10.0**n,
    "quotient": lambda x, n: x * (7 // n + 7 % n),
    "divmod": lambda x, n: [x, *divmod(7, n), *divmod(n, 2)],
    "bits": lambda x, n: [x, n ^ 1, ~n, n >> 1, 1 << min(n, 70)],
    "log of a power": lambda x, n: x * math.log(9 ** min(n, 999)),
    "decimal": lambda x, n: [x, n == Decimal(2), Decimal(3) == n, n < Fraction(1, 2)],
    "type only": lambda x, n: x * isinstance(2 ** min(n, 5), int),
    "int": lambda x, n: [x, int(n), round(n)],
    "floor": lambda x, n: [x, math.floor(n), math.ceil(n), math.trunc(n)],
    "log": lambda x, n: x * math.log(n),
    "complex": lambda x, n: [x, n == 2 + 0j, n * 1j],
    "text": lambda x, n: [x, f"{n!r} {n}"],
    "added": lambda x, n: x + n,
    "index": lambda x, n: x[n][None],
    "errstate": under_errstate,
    "modulus": lambda x, n: x * pow(n, 2, 5),
    "exact type": lambda x, n: x * (type(n) is int),
    "clip": lambda x, n: np.clip(x, -n, n),
    "assigned": assigned,
    "sizes": lambda x, n: [x + 1, np.ones(min(n, 5)), np.arange(min(n, 5)), x[: min(n, 5)] * 2],
}
NUMBERS = [0, 2, -1, 3, 300, 2**60 + 1, 10**400, 0.0, -0.0, 2.0, -2.5, 400.0, math.inf, math.nan]
NUMBERS += [np.int64(0), np.int64(-2), np.float32(0), np.float32(4)]


@pytest.mark.parametrize("name", FOLDS)
def test_no_order_of_calls_changes_what_a_number_does(name):
    shuffled = random.Random(name).sample(NUMBERS, len(NUMBERS))
    for fn, order in itertools.product([FOLDS[name], catching(FOLDS[name])], [1, -1]):
        assert_agree(fuse, fn, [(X, n) for n in shuffled[::order]])


@pytest.mark.parametrize("seed", range(20))
def test_random_arithmetic_on_numbers_agrees_with_python(seed):
    rng = random.Random(seed)
    names = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt"]
    first, second, third = (getattr(operator, rng.choice(names)) for _ in range(3))

    def fn(x, a, b):
        try:
            value = first(a, b)
        except ArithmeticError:
            value = -1
        return [x, second(value, a) if value else third(b, a)]

    small = [0, 1, 2, -1, -3, 0.0, -0.0, 0.5, -2.0, math.inf]
    assert_agree(fuse, fn, [(X, *rng.choices(small, k=2)) for _ in range(40)])


def test_each_path_is_traced_once():
    fused = assert_agree(fuse, catching(FOLDS["reciprocal"]), [(X, n) for n in (0, 2, 0, 4, 5, 0)])
    assert fused.cache_info().traces == 2


def is_positive_definite(x):
    np.linalg.cholesky(x)
    return x * 2


@pytest.mark.parametrize(
    ("fn", "arrays"),
    [
        (is_positive_definite, [np.eye(2), -np.eye(2)]),
        (lambda x: x + np.ones(3), [np.ones(3), np.ones(4)]),
        (lambda x: x.max(0, keepdims=True), [np.ones(3), np.ones(0)]),
        (lambda x: x * (1 / len(x)), [np.ones(4), np.ones(0)]),
        (lambda x: x * len(x[x > 0]), [np.array([1.0, 0, 0]), np.ones(3)]),
    ],
)
def test_no_order_of_calls_changes_what_sizes_and_library_calls_do(fn, arrays):
    for each, order in itertools.product([fn, catching(fn)], [1, -1]):
        assert_agree(fuse, each, [(x,) for x in arrays[::order] * 3])
