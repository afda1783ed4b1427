"""Fused kernels on a real GPU, whose functions and order of work no emulation has."""

import itertools
import math

import numpy as np
import pytest
from support import workloads
from support.cuda import real_cupy
from support.expressions import samples, ulps

from towline import fuse

pytestmark = [pytest.mark.gpu, pytest.mark.kernels]
erf = pytest.importorskip("scipy.special").erf


def on_gpu(fn, *arrays):
    cupy = real_cupy()
    out = fuse(fn)(*map(cupy.asarray, arrays))
    return [each.get() for each in out] if isinstance(out, tuple) else out.get()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("fn", [np.exp, np.log, np.log1p, np.tanh, np.sin, np.cos, erf])
def test_transcendental_functions_are_within_3_ulp(fn, dtype):
    with np.errstate(all="ignore"):
        x = samples(dtype)
        exact = np.vectorize(math.erf)(x.astype("f8")) if fn is erf else fn(x.astype(np.longdouble))
    got = on_gpu(lambda x: fn(x), x)
    assert got.dtype == dtype and ulps(got, exact).max() <= 3
    assert (np.signbit(got) == np.signbit(exact))[exact == 0].all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_so_are_powers(dtype):
    x, y = np.random.default_rng(0).uniform((0, -9), (50, 9), (200_000, 2)).astype(dtype).T
    assert ulps(on_gpu(lambda x, y: x**y, x, y), x.astype(np.longdouble) ** y).max() <= 3


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "u1"])
def test_arithmetic_has_numpys_bits(dtype):
    def all_of(x, y):
        return x + y, x - y, x * y + x, x / y, x // y, x % y, -x, abs(x), x < y, np.maximum(x, y)

    with np.errstate(all="ignore"):
        if dtype[0] == "f":
            values = [0, 1, -1, 2.5, -3, np.inf, -np.inf, np.nan, *samples(dtype)[:200]]
        else:
            info = np.iinfo(dtype)
            values = [0, 1, 3, 7, info.max, *([-1, -3, -7, info.min] if info.min else [])]
        x, y = np.array(list(itertools.product(values, values)), dtype).T
        for got, expected in zip(on_gpu(all_of, x, y), all_of(x, y), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_float32_sums_are_as_accurate_as_numpys(axis):
    x = np.random.default_rng(0).uniform(0, 1, (2000, 2000)).astype("f4")
    exact = x.astype("f8").sum(axis)
    ours = ulps(on_gpu(lambda x: x.sum(axis), x), exact).max()
    assert ours <= max(ulps(x.sum(axis), exact).max(), 0.6)


@pytest.mark.parametrize("shape", [(200_000, 40), (70_000, 600), (3000, 11_000), (9, 300_001)])
def test_rows_beyond_one_grid_give_the_same_answer_every_time(shape):
    """A missing barrier would show as a difference between runs."""
    cupy = real_cupy()
    x = cupy.asarray(workloads.random(*shape))
    first = workloads.fused_softmax(x)
    assert all(cupy.array_equal(workloads.fused_softmax(x), first) for _ in range(20))
    np.testing.assert_allclose(first.get(), workloads.softmax(x.get()), 1e-5)


def test_an_array_may_have_more_elements_than_32_bits_count():
    cupy = real_cupy()
    if cupy.cuda.Device().mem_info[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free memory")
    x = cupy.zeros(2**32 + 8, "u1")
    x[-1] = 5
    assert fuse(lambda x: x + 1)(x)[-2:].tolist() == [1, 6]
    assert fuse(lambda x: x.sum())(x).item() == 5
    del x
    cupy.get_default_memory_pool().free_all_blocks()
