"""Searches, products, rounding, inverse functions and integers, against NumPy."""

import itertools

import numpy as np
import pytest
from support import workloads
from support.compared_calls import all_fused, assert_same_call
from support.expressions import samples, ulps

from towline import fuse

INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]


def assert_within_3_ulp(fn, *args):
    with np.errstate(all="ignore"):
        exact = fn(*[arg.astype(np.longdouble) for arg in args])
    fused = fuse(lambda x, y=None: fn(x) if y is None else fn(x, y), strict=True)
    got = fused(*args)
    assert fused.cache_info().compilations == 1 and got.dtype == args[0].dtype
    assert ulps(got, exact).max() <= 3
    assert (np.signbit(got) == np.signbit(exact))[exact == 0].all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("fn", [np.arcsin, np.arccos, np.arctan, np.expm1, np.log2])
def test_functions_of_one_operand_are_within_3_ulp(fn, dtype):
    with np.errstate(all="ignore"):
        assert_within_3_ulp(fn, samples(dtype))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("exponent", [1.5, -0.5, -1.5, -2, -3])
def test_so_are_the_powers_that_need_no_logarithm(exponent, dtype):
    with np.errstate(all="ignore"):
        assert_within_3_ulp(lambda x: np.power(x, exponent), samples(dtype))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("fn", [np.arctan2, np.hypot])
def test_so_are_those_of_two(fn, dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    edges = [0, 1, 2, np.inf, np.nan, info.max, info.max / 1.5, info.tiny, info.smallest_subnormal]
    pairs = np.array(
        list(itertools.product([*edges, *(-edge for edge in edges), -0.0], repeat=2)), dtype
    )
    with np.errstate(all="ignore"):
        x = samples(dtype)
        for y in (rng.permutation(x), x * rng.uniform(-3, 3, len(x)).astype(dtype)):
            assert_within_3_ulp(fn, np.append(x, pairs[:, 0]), np.append(y, pairs[:, 1]))


def test_the_logarithm_of_a_power_of_two_is_exact():
    exponents = np.arange(-1074, 1024)
    np.testing.assert_array_equal(fuse(lambda x: np.log2(x))(2.0**exponents), exponents)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_signs_and_rounding_have_numpys_bits(dtype):
    def fn(x):
        rounded = [np.round(x, decimals) for decimals in (0, 2, -1)]
        return np.sign(x), np.trunc(x), np.isinf(x), np.isfinite(x), np.radians(x), *rounded

    with np.errstate(all="ignore"):
        all_fused(fn, np.append(samples(dtype)[::7], np.arange(-9, 9, 0.125, dtype)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_of_every_width_shift_divide_and_wrap_as_numpys_do(compiler, dtype):
    info = np.iinfo(dtype)
    values = [0, 1, 3, 7, 8, 15, 16, 31, 32, 63, 64, info.max - 1, info.max]
    values += [-1, -7, -8, info.min] if info.min else []
    x, y = np.array(list(itertools.product(values, values)), dtype).T
    fn = workloads.every_integer_function
    assert_same_call(compiler(fn), fn, x, y)
    all_fused(fn, x, y)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_small_integers_are_cast_and_reduced_as_numpys_are(dtype):
    def fn(x, floats):
        casts = [x.astype(other) for other in [*INTEGERS, "f4", "?"]]
        return *casts, floats.astype(dtype), x.sum(0), x.prod(1), x.max(), x.mean(), x + floats

    all_fused(
        fn, np.arange(-60, 60).reshape(4, 30).astype(dtype), np.linspace(0, 127, 30), rtol=1e-15
    )


@pytest.mark.parametrize("dtype", ["f4", "i2", "u8", "?"])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_a_search_finds_the_first_extreme_or_the_first_nan(compiler, axis, dtype):
    def fn(x):
        return x.argmax(axis), np.argmin(x[::-1].T, axis, keepdims=True)

    x = np.random.default_rng(0).integers(0, 4, (5, 3, 70)).astype(dtype)
    if dtype == "f4":
        x[1, 1, [9, 30]], x[2] = np.nan, -np.inf
    assert_same_call(compiler(fn), fn, x)
    all_fused(fn, x)


def test_a_search_down_long_columns_is_split_and_still_right():
    all_fused(
        lambda x: (x * 2).argmin(0), np.random.default_rng(0).integers(0, 99_999, (400_003, 4))
    )


def test_a_product_of_floats_overflows_only_where_numpys_does():
    all_fused(lambda x: (x.prod(), x.prod(0), x.prod(1)), np.tile([1e200, 1e-200], (3, 300)))


def test_outer_forms_are_fused():
    def fn(x, y):
        pairs = np.subtract.outer(x, y), np.maximum.outer(y, y)
        return *pairs, np.outer(x, y) + 1, np.maximum.reduce(x)

    all_fused(fn, workloads.random(3, 5), np.arange(7))


def test_numbers_shift_divide_and_clip():
    def fn(x, bits, low, high):
        return x * (1 << bits), *divmod(x, bits), divmod(high, bits), np.clip(x, low, high)

    fused = all_fused(fn, x := np.arange(256, dtype="u1"), 3, 0, 300)
    assert_same_call(fused, fn, x, 5, -9, 100)
    assert fused.cache_info().traces == 1
