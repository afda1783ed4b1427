"""Fused kernels against NumPy, and against higher precision."""

import itertools
import math

import numpy as np
import pytest
from scipy.special import erf
from support import expressions, statements, workloads
from support.expressions import samples, ulps

from towline import fuse

pytestmark = pytest.mark.usefixtures("always_fused")


@pytest.mark.parametrize("batch", range(10))
def test_random_programs_agree_with_numpy(batch):
    for seed in range(batch * 25, batch * 25 + 25):
        expressions.check(fuse, seed)


@pytest.mark.parametrize("batch", range(8))
def test_random_programs_that_write_agree_with_numpy(batch, always_fused):
    checked = [statements.check(always_fused, seed) for seed in range(batch * 20, batch * 20 + 20)]
    assert sum(fused.cache_info().compilations > 0 for fused in checked) >= 18


@pytest.mark.parametrize("name", workloads.CASES)
def test_every_kind_of_schedule_is_right(name):
    workloads.check_case(fuse, name)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("fn", [np.exp, np.log, np.log1p, np.tanh, np.sin, np.cos, erf])
def test_transcendental_functions_are_within_3_ulp(fn, dtype):
    with np.errstate(all="ignore"):
        x = samples(dtype)
        exact = np.vectorize(math.erf)(x.astype("f8")) if fn is erf else fn(x.astype(np.longdouble))
    got = fuse(lambda x: fn(x))(x)
    assert got.dtype == dtype and ulps(got, exact).max() <= 3
    assert (np.signbit(got) == np.signbit(exact))[exact == 0].all()


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "u1"])
def test_binary_operations_on_edge_values_are_numpys(dtype):
    if dtype[0] == "f":
        values = [0, -0.0, 1, -1, 2.5, -2.5, 3, -3, 0.1, 1e30, np.inf, -np.inf, np.nan]
    else:
        info = np.iinfo(dtype)
        values = [0, 1, 3, 7, info.max, *([-1, -3, -7, info.min] if info.min else [])]
    x, y = np.array(list(itertools.product(values, values)), dtype).T

    def all_of(x, y):
        powers = [x**y, x**0.5, x**-1] if dtype[0] == "f" else [x**5]
        return x + y, x - y, x * y, x / y, x // y, x % y, -x, abs(x), x < 300, x != -1, *powers

    with np.errstate(all="ignore"):
        pairs = list(zip(fuse(all_of)(x, y), all_of(x, y), strict=True))
    for got, expected in pairs:
        assert got.dtype == expected.dtype
        if got.dtype.kind == "f":
            assert ulps(got, expected).max() <= (got is pairs[10][0])
            assert (np.signbit(got) == np.signbit(expected))[expected == 0].all()
        else:
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_float32_sums_are_as_accurate_as_numpys(axis):
    x = np.random.default_rng(0).uniform(0, 1, (2000, 2000)).astype("f4")
    exact = x.astype("f8").sum(axis)
    ours = ulps(fuse(lambda x: x.sum(axis))(x), exact).max()
    assert ours <= max(ulps(x.sum(axis), exact).max(), 0.6)


@pytest.mark.parametrize("dtype", expressions.TYPES[1:])
@pytest.mark.parametrize("name", ["sum", "mean", "max", "var", "any"])
def test_reductions_have_numpys_types_and_edge_cases(name, dtype):
    fused = fuse(lambda x, axis: getattr(x, name)(axis))
    x = (np.arange(120).reshape(4, 1, 30) % 7 * 31).astype(dtype)
    for array, axis in [(x, (0, 2)), (x, 1), (x[:0], 2), (x[0, 0, 1, ...], None)]:
        got, expected = fused(array, axis), getattr(array, name)(axis)
        assert (type(got), got.dtype, got.shape) == (type(expected), expected.dtype, expected.shape)
        np.testing.assert_allclose(got, expected, 1e-6)
    if name == "max":
        with pytest.raises(ValueError, match="size zero has no maximum"):
            fused(x[:0], 0)
    else:
        np.testing.assert_array_equal(fused(x[:0], 0), np.nan if name in ("mean", "var") else 0)
