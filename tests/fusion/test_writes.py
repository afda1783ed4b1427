"""Slices, writes and new arrays mean in a fused function what they do in NumPy."""

import tracemalloc

import numpy as np
import pytest
from numpy import zeros
from support import workloads
from support.compared_calls import all_fused, assert_same_call, count_segments
from support.workloads import random

from towline import fuse
from towline.fusion.execution import engine

X = random(8, 40)


def statements(text):
    """A function of the arrays `a` and `b`."""
    names = {"np": np}
    exec(f"def fn(a, b):\n    {text}", names)
    return names["fn"]


WRITES = [
    "a[1:-1] = b[2:] + b[:-2]",
    "a[1:] = a[:-1]",
    "a[:-1] += a[1:]",
    "a[::-1, ::-1] = a",
    "a[:, :8] += a[:, :8].T",
    "a -= a[0]",
    "a /= a.max(1, keepdims=True)",
    "a[:, 0] += a.min(1)",
    "a[a < 0] = 0",
    "a[b[:, 0] > 0] = np.nan",
    "a[1::2, ::3] = b[0, 0]",
    "a[2, 3] = a[3, 2]; a[3, 2] += 1",
    "np.multiply(a, b, out=a)",
    "np.add(b[0], 1, out=a, where=b > 0)",
    "np.clip(a, 0, 1, out=b); return b",
    "np.copyto(a, b, where=b > a)",
    "a[0].fill(3)",
    "t = a + b; a[:] = 0; b[:] = t * 2",
    "v = a[1:]; a += 1; return v * 2",
    "t = a * 2; v = t[0]; t += 1; v *= 3; return t",
    "t = a * 2; t.reshape(-1)[::7] = 0; return t",
    "t = a.T * 2; t.reshape(-1)[::7] = 0; return t",
    "s = a[0, 0]; a[0, 0] = 5; s += 1; return s",
    "a[0], a[1] = a[1], a[0]",
    "a[:] = np.arange(40, dtype='u1')[None, None] > 3",
    "t = np.empty(a.shape, 'i2'); t[...] = a * 100; return t",
]


@pytest.mark.parametrize("text", WRITES)
def test_a_write_is_fused_and_has_numpys_result(text):
    all_fused(statements(text), X, X[::-1] * 3)


@pytest.mark.parametrize("text", WRITES)
def test_arguments_may_share_memory_in_one_call_and_not_in_the_next(text):
    fn = statements(text)
    fused = fuse(fn, strict=True)
    for second in [lambda m: m[1:].copy(), lambda m: m[1:], lambda m: m[:-1]] * 2:
        ours, theirs = random(9, 40), random(9, 40)
        got, expected = fused(ours[:-1], second(ours)), fn(theirs[:-1], second(theirs))
        np.testing.assert_array_equal(ours, theirs)
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    "text",
    [
        "a[a > 0] *= 2; b += a",
        "a += 1; a[[0, 0, 2]] = b[:3]; a *= 2",
        "a += 1; np.add.at(a, (np.array([0, 0]), 1), 2); a.sort(); return a - b",
        "t = a * 2; np.fill_diagonal(t, 0); return t + 1",
        "t = a + 1; np.diagonal(t.T); v = np.split(t, 2)[1]; t += 1; v *= 2; return t",
        "np.matmul(b[:, :8] > 0, b > 0, out=a); a += 1",
    ],
)
def test_a_librarys_write_keeps_its_place_among_the_kernels(text, always_fused):
    assert_same_call(always_fused(fn := statements(text)), fn, X, X[::-1] * 3)


def peak_bytes(fused, *args):
    engine.cpu_backend()._team._compile()  # which any later call might be the first to need
    fused(*args)
    tracemalloc.start()
    fused(*args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize(
    ("text", "temporaries"),
    [
        ("a[1:-1] = b[2:] + b[:-2]", 0),
        ("a *= b; a += 1; a[a < 0] = 0", 0),
        ("a[::2] = a[1::2] * 2", 0),
        ("a[:, :250] = a[:, 250:] + 1", 0),
        ("a[1:] += a[:-1]", 1),
        ("for _ in range(50): a[1:] = (a[1:] + a[:-1]) / 2", 1),
    ],
)
def test_a_write_needs_a_temporary_only_if_it_would_overwrite_what_it_reads(text, temporaries):
    a, b = np.ones((2, 500, 500))
    assert round(peak_bytes(fuse(statements(text)), a, b) / a.nbytes + 0.4) == temporaries


def test_a_sum_over_a_loop_does_not_keep_every_turns_temporary():
    fn = statements(
        "t = a * 0\n    for i in range(40): t += np.sort(b * i + 1) * 2 - 1\n    return t"
    )
    a, b = np.ones((2, 300, 300))
    assert "segment 1: fused" in (fused := fuse(fn)).explain(a, b)
    assert peak_bytes(fused, a, b) < 8 * a.nbytes


def test_writes_to_one_target_become_one_kernel():
    fused = all_fused(statements("a -= b; a *= 2; a[a < 0] = 0"), X, X * 3)
    assert count_segments(fused, X, X) == 1


@pytest.mark.parametrize("text", ["b += 1; a[0] = b[0]", "b += 1; a.reshape(-1)[0] = 1"])
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_read_only_array_is_refused_as_numpy_refuses_it(text, is_traced):
    fused, b = fuse(statements(text)), np.zeros((3, 3))
    if is_traced:
        fused(np.ones((3, 3)), b.copy())
    (a := np.ones((3, 3))).flags.writeable = False
    with pytest.raises(ValueError, match="assignment destination is read-only"):
        fused(a, b)
    assert (a == 1).all() and (b == 1).all()
    assert "unfused" not in fused.explain(a.copy(), b)


def test_a_target_that_overlaps_itself_is_left_to_numpy():
    fn, (ours, theirs) = statements("a += b"), np.zeros((2, 4))
    with pytest.warns(RuntimeWarning, match="overlaps itself"):
        fuse(fn)(np.lib.stride_tricks.as_strided(ours, (3, 2), (8, 8)), np.ones((3, 2)))
    fn(np.lib.stride_tricks.as_strided(theirs, (3, 2), (8, 8)), np.ones((3, 2)))
    np.testing.assert_array_equal(ours, theirs)


def test_a_guard_that_fails_after_a_write_does_not_repeat_the_write(always_fused):
    def fn(x):
        x += 1
        return x[x > 2] * 2

    fused = always_fused(fn)
    for values in ([0, 0, 5], [0, 5, 5], [0, 0, 0], [5, 0, 0]):
        assert_same_call(fused, fn, np.array(values))
    assert fused.cache_info().traces == 2


def test_an_error_after_a_write_leaves_the_arguments_as_numpy_does():
    fused, a = fuse(statements("a += 1; a[1:] = b")), np.zeros(4)
    fused(a, np.ones(3))
    with pytest.raises(ValueError, match="could not broadcast"):
        fused(a, np.ones(2))
    assert a.tolist() == [2, 2, 2, 2]


def test_new_sizes_reuse_the_trace_and_the_summary_of_slices_and_new_arrays():
    def fn(x, width):
        half = len(x) // 2
        out = zeros((half, x.shape[1] - width))
        out[1:] = x[1:half, width:] - x[-half + 1 :, :-width] * np.arange(x.shape[1] - width)
        return out.reshape(-1)[::-1] + np.linspace(0, 1, out.size)

    fused = all_fused(fn, random(8, 40), 2)
    first = fused.cache_info()
    for rows, columns, width in [(9, 17, 3), (100, 33, 1), (6, 500, 7)]:
        assert_same_call(fused, fn, random(rows, columns), width)
    assert fused.cache_info() == first


@pytest.mark.parametrize("size", range(6))
def test_a_trace_is_not_reused_where_a_slice_has_another_meaning(size):
    def fn(x):
        return x[1:3] + x[-2:], x[2:].sum(), x[3:].shape, x[::-3] * 2

    for first in (2, 3, 4, 9):
        fused = fuse(fn)
        for x in (np.arange(first), np.arange(size)):
            try:
                fn(x)
            except ValueError:
                with pytest.raises(ValueError, match="broadcast"):
                    fused(x)
            else:
                assert_same_call(fused, fn, x)


NEW = [
    "np.zeros(a.shape)",
    "np.ones((2, len(a)), bool, order='F')",
    "np.ones(())",
    "np.full(a.shape[1], b)",
    "np.full((3, 40), a[0], 'i4')",
    "np.zeros_like(a.T)",
    "np.ones_like(a.T + 1, 'i1')",
    "np.full_like(a, b)",
    "np.empty_like(a.T).shape",
    "np.arange(a.size)",
    "np.arange(-b, len(a), 3)",
    "np.arange(0.1, b, 0.3)",
    "np.arange(len(a), dtype='f4')",
    "np.arange(b, 0)",
    "np.linspace(-1, b, len(a))",
    "np.linspace(0.1, 7, b, endpoint=False, dtype='f4')",
    "a.T.copy()",
    "np.copy(a.T)",
    "np.array(a[::2], 'f8')",
    "np.asarray(a) * 2",
    "np.roll(a, -b, 1)",
    "np.concatenate([a[:, 1:], a > 0], -1)",
    "np.stack([a, -a], 1)",
]


@pytest.mark.parametrize("text", NEW)
def test_a_new_array_has_numpys_values_and_layout(text):
    fn = statements(f"return {text}, a + 1")
    fused = all_fused(fn, X, 5)
    for args in [(X, 5), (random(11, 40), 9)]:
        assert_same_call(fused, fn, *args)
        got, expected = fused(*args)[0], fn(*args)[0]
        assert not np.size(got) or getattr(got, "strides", 0) == getattr(expected, "strides", 0)
    assert fused.cache_info().traces == 1


def test_a_kernel_that_reads_a_stored_range_runs_after_the_one_that_stores_it(always_fused):
    def fn(x):
        doubled, places = x * 2, np.arange(len(x))
        return doubled, places + x, places.reshape(2, -1) + 1

    assert_same_call(always_fused(fn), fn, np.arange(100, 140))


CACHE = {}


def weights(size):
    if size not in CACHE:
        CACHE[size] = np.arange(size) * 2.0
    return CACHE[size]


def test_an_array_of_sizes_and_numbers_has_its_values_while_it_is_traced():
    def fn(x, count):
        for shift in np.arange(count):
            x = x + np.sin(float(shift)) if shift % 2 else x * weights(40)[shift]
        return x + np.asarray(np.linspace(0, 1, 40).tolist()) + weights(40)

    fused = fuse(fn, strict=True)
    for count in (3, 4, 3):
        assert_same_call(fused, fn, X, count, rtol=1e-6)


def test_names_that_are_not_only_called_keep_their_identity():
    def fn(x, make, xp):
        return x + (make is np.zeros) + (xp is np) + np.zeros(40, dtype=float) + float(len(x))

    all_fused(fn, X, np.zeros, np)


def long_chain(u, steps):
    speed = np.zeros_like(u)
    for step in range(steps):
        speed = speed - 0.01 * u + step / 1000
        u = u + 0.01 * speed
    return u


@pytest.mark.parametrize("fn", [*workloads.SIMULATIONS, long_chain])
def test_more_turns_of_a_loop_need_no_more_kernels(fn):
    few, many = [all_fused(fn, X, steps).cache_info().compilations for steps in (150, 600)]
    assert many <= few + 1 <= 8


def test_the_first_call_grows_as_the_trace_does():
    import cProfile
    import pstats

    def calls(fn, steps):
        with cProfile.Profile() as profile:
            fuse(fn)(X.copy(), steps)
        return pstats.Stats(profile).total_calls

    for fn in [*workloads.SIMULATIONS, long_chain]:
        calls(fn, 2)
        assert calls(fn, 800) < 10.5 * calls(fn, 80)


def test_another_number_of_steps_needs_a_trace_but_no_kernel():
    fused = all_fused(workloads.heat, X, 3)
    before = fused.cache_info()
    assert_same_call(fused, workloads.heat, X, 7)
    assert fused.cache_info() == (2, *before[1:])
