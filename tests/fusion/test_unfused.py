"""What cannot be traced, or would not gain, runs as plain NumPy."""

import collections.abc
import dataclasses
import functools
import inspect
import itertools
import math
import pickle
import random as python_random
import tracemalloc
import types
import warnings

import cloudpickle
import numpy as np
import pytest
import scipy
from support.compared_calls import assert_same_call
from support.workloads import random

import towline
from towline import fuse
from towline.fusion.execution import caches
from towline.fusion.frontend import budget

X = random(6, 40)
TOTAL = np.zeros(40)


@dataclasses.dataclass
class Result:
    values: object


def branches(x):
    x += 1
    if x.sum() > 0:  # here
        x *= 2


def calls_scipy(x):
    x[0] = 0
    return scipy.stats.norm.cdf(x)  # here


def converts(x):
    return x * float(x.max())  # here


def hides_the_refusal(x):
    try:
        return x + bool(x.any())  # here
    except Exception:
        return x


def writes_a_global(x):
    np.add(x[0], 1, out=TOTAL)  # here
    return TOTAL


def lets_a_library_write(x):
    x[0, 0] = np.nan
    np.nan_to_num(x, copy=False)  # here
    return x + 1


def needs_a_buffer(x):
    return x * len(memoryview(x))  # here


UNTRACEABLE = {
    branches: "cannot branch on an array's value",
    calls_scipy: "code that needs its values",
    converts: "cannot make a Python value",
    hides_the_refusal: "cannot branch",
    writes_a_global: "neither its argument nor its own",
    lets_a_library_write: "let nan_to_num write",
    needs_a_buffer: "its trace raised TypeError",
}


def marked_line(fn):
    lines, first = inspect.getsourcelines(fn)
    at = next(at for at, line in enumerate(lines) if "# here" in line)
    return f"{__file__}, line {first + at}: {lines[at].strip()}"


@pytest.mark.parametrize("fn", UNTRACEABLE)
def test_an_untraceable_function_warns_once_and_has_the_plain_answer(fn):
    fused = fuse(fn)
    with pytest.warns(RuntimeWarning, match=UNTRACEABLE[fn]) as caught:
        for x in (X, -X, X[1:], X):
            assert_same_call(fused, fn, x)
    assert len(caught) == 1 and fused.cache_info() == (1, 0, 0)
    text = fused.explain(X.copy())
    assert UNTRACEABLE[fn] in text and marked_line(fn) in text


@pytest.mark.parametrize("fn", UNTRACEABLE)
def test_a_strict_function_raises_instead_and_changes_nothing(fn):
    fused, x = pickle.loads(cloudpickle.dumps(fuse(strict=True)(fn))), X.copy()
    with pytest.raises(towline.FusionError, match=UNTRACEABLE[fn]) as caught:
        fused(x)
    assert marked_line(fn) in str(caught.value)
    np.testing.assert_array_equal(x, X)


def test_arrays_may_be_returned_in_any_object():
    with pytest.warns(RuntimeWarning, match="not a Result") as caught:
        np.testing.assert_array_equal(fuse(lambda x: Result(x + 1))(X).values, X + 1)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("strict", [False, True])
def test_the_functions_own_error_is_not_a_reason_to_stop_fusing(strict):
    def fn(x):
        if len(x) < 3:
            raise KeyError("too short")
        return x * 2 + 1

    fused = fuse(fn, strict=strict)
    for _ in range(2 * caches.VARIANTS):
        with pytest.raises(KeyError):
            fused(X[:2])
    assert fused.explain(X).startswith("segment 1: fused")


def over_elements(x):
    for row in range(1, len(x)):  # here
        for column in range(1, x.shape[1]):
            x[row, column] += 0.5 * x[row - 1, column - 1]


def only_products(x):
    return x @ x.T @ x  # here


def mostly_products(x):
    state = x[0]
    for _ in range(30):
        state = (x @ state) / 99  # here
    return state


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (over_elements, "single elements"),
        (only_products, "no operation that could be fused"),
        (mostly_products, "too little to fuse"),
    ],
)
def test_a_function_that_would_not_gain_runs_unfused_without_a_warning(fn, reason):
    fused, x = fuse(fn, strict=True), random(40, 40)
    with warnings.catch_warnings(action="error"):
        for each in (x, x, x[1:, 1:]):
            assert_same_call(fused, fn, each)
    assert fused.cache_info() == (1, 0, 0)
    assert reason in (text := fused.explain(x)) and marked_line(fn) in text


def test_a_function_that_gains_only_on_large_arrays_is_fused_for_those():
    def fn(x):
        for _ in range(9):
            x = np.tanh(x[:, [1, 0]] + 1)
        return x

    fused = fuse(fn)
    for rows in (4, 50_000, 4):
        assert fused.explain(random(rows, 2)).startswith("runs unfused") == (rows == 4)


def test_a_trace_has_a_limit(monkeypatch):
    def fn(x):
        for _ in range(200):
            x += 1

    monkeypatch.setattr(budget, "MOST_OPERATIONS", 100)
    assert_same_call(fused := fuse(fn), fn, X)
    assert "more than 100 operations" in fused.explain(X.copy())


def test_a_function_that_needs_a_trace_for_every_number_stops_being_traced():
    def fn(x, n):
        return x * len(str(n)) + 0.5

    fused = fuse(fn)
    for n in range(3 * caches.VARIANTS):
        assert_same_call(fused, fn, X, n)
    assert fused.cache_info() == (caches.VARIANTS + 1, 1, 1)
    assert "traces, for other values" in fused.explain(X, -1)


def test_settings_that_come_only_once_stop_being_traced():
    fused = fuse(lambda x, tag: x + 1)
    for n in range(4 * caches.VARIANTS):
        fused(X, str(n))
    assert fused.cache_info().traces == 2 * caches.VARIANTS
    assert fused(X, "again")[0, 0] == fused(X, "again")[0, 0]
    assert fused.cache_info().traces == 2 * caches.VARIANTS + 1


def test_a_program_whose_guards_keep_failing_late_gives_way(always_fused):
    fused = always_fused(lambda x: x * len(list(x[x > 0])))
    for count in [*range(8)] * 4:
        x = (np.arange(9) < count) * 1.0
        np.testing.assert_array_equal(fused(x), x * count)
    assert "change with the data" in fused.explain(x)


def test_math_on_numbers_needs_no_new_trace():
    def fn(x, rate, years):
        return x * math.exp(-rate * years) / math.sqrt(len(x)) + np.float32(rate) * float(years)

    fused = fuse(fn)
    for args in [(X, 0.5, 2), (X[1:], 0.25, 3)]:
        assert_same_call(fused, fn, *args)
    assert fused.cache_info() == (1, 1, 1)


def scaled(x, y):
    x += 1
    return (x - x.mean()) * y


def test_a_series_gives_what_the_plain_function_gives():
    pandas = pytest.importorskip("pandas")
    ours, theirs = (pandas.Series([1.0, None, 4.0], list("abc")) for _ in "ab")
    other = pandas.Series([1, 2, 3], list("cba"))
    with pytest.warns(RuntimeWarning, match="cannot take a Series"):
        got = fuse(scaled)(ours, other)
    assert got.equals(scaled(theirs, other)) and ours.equals(theirs)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_tensor_gives_what_the_plain_function_gives(needs_gradient):
    torch = pytest.importorskip("torch")
    weights, fused = torch.ones(3, requires_grad=needs_gradient), fuse(scaled)
    with pytest.warns(RuntimeWarning, match="cannot take a Tensor"):
        got = fused(torch.arange(3.0), weights)
    assert torch.equal(got, scaled(torch.arange(3.0), weights))
    if needs_gradient:
        got.sum().backward()
        assert weights.grad.tolist() == [-1, 0, 1]
    assert fused.explain(np.ones(3), np.ones(3)).startswith("segment 1: fused")


RNG = np.random.default_rng()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + np.random.randn(*x.shape),
        lambda x: x + RNG.random(x.shape),
        lambda x: x + np.random.default_rng().random(x.shape),
        lambda x: x + python_random.random(),
    ],
)
def test_random_numbers_are_not_frozen_into_a_trace(fn):
    fused = fuse(fn)
    with pytest.warns(RuntimeWarning, match="cannot draw random numbers"):
        assert (fused(X) != fused(X)).all()


def test_a_seeded_generator_is_a_constant_for_each_seed():
    def fn(x, seed):
        return x * 2 + np.random.default_rng(seed).random(40)

    fused = fuse(fn, strict=True)
    for seed in (1, 2, 1):
        assert_same_call(fused, fn, X, seed)


def test_an_array_that_outlives_the_call_is_a_real_one():
    buffers, history, state = {}, [], types.SimpleNamespace(last=None)

    def fn(x):
        if len(x) not in buffers:
            buffers[len(x)] = np.zeros(x.shape)
        buffers[len(x)] += x
        history.append((x.sum(), "sum"))
        state.last = x * 2
        return buffers[len(x)] * 2

    fused, x = fuse(fn), np.ones(3)
    with pytest.warns(RuntimeWarning, match="cannot keep an array"):
        assert [fused(x)[0] for _ in range(3)] == [2, 4, 6]
    kept = [*buffers, *buffers.values(), *(total for total, _ in history), state.last]
    assert list(map(type, kept)) == [int, np.ndarray, *[np.float64] * 3, np.ndarray]


def test_a_library_may_write_into_an_argument_that_is_not_named_out():
    def fn(x):
        np.dot(x, x, product := np.empty(x.shape))
        return product * 2 + 1

    with pytest.warns(RuntimeWarning, match="let dot write"):
        assert_same_call(fuse(fn), fn, np.ones((2, 2)))


def test_a_write_through_a_reshape_is_not_lost_with_a_broadcast_argument():
    def fn(x):
        (z := x * 2).ravel()[1] = 99
        return z + 1

    fused, x = fuse(fn), np.broadcast_to(np.arange(2.0), (2, 2))
    assert_same_call(fused, fn, np.ones((2, 2), order="F"))
    with pytest.warns(RuntimeWarning, match="broadcast array"):
        np.testing.assert_array_equal(fused(x), fn(x))


def test_a_loop_that_is_too_long_to_trace_is_seen_in_its_first_turns():
    turns = itertools.count()

    def fn(u):
        for _ in range(30_000):
            u[1:-1] += 0.2 * (u[2:] + u[:-2] - 2 * u[1:-1])
            next(turns)

    fused = fuse(fn)
    fused(np.ones(9))
    assert next(turns) == 30_003 and fused.cache_info() == (1, 0, 0)


def test_fewer_steps_are_fused_after_too_many_were_not():
    def fn(u, steps):
        for _ in range(steps):
            u[1:] += u[:-1] * 0.5

    fused, u = fuse(fn), np.zeros(100)
    for steps, compiles in [(9000, False), (8000, False), (50, True), (9000, True)]:
        fused(u, steps)
        assert bool(fused.cache_info().compilations) == compiles
    assert fused.cache_info().traces == 2 and "fewer turns" in fused.explain(u, 9000)


def test_a_range_that_is_not_looped_over_is_a_range():
    assert fuse(lambda x: (x + 1, range(len(x))[::2]))(X)[1] == range(0, 6, 2)


def test_a_proxy_answers_questions_about_its_kind_as_the_real_thing_does():
    def fn(x, n):
        return x + 1, [
            (np.iterable(each), hasattr(each, "__len__"), isinstance(each, collections.abc.Sized))
            for each in (x, n, x.sum())
        ]

    assert_same_call(fuse(fn, strict=True), fn, X, 5.0)


def test_a_number_is_no_sequence_in_code_that_the_trace_does_not_copy():
    def is_sequence(n):
        return np.iterable(n) or hasattr(n, "__iter__") or isinstance(n, collections.abc.Iterable)

    def fn(x, n, test):
        return x * n[..., None] + test(n)

    assert_same_call(fuse(fn, strict=True), fn, X, np.float32(2), is_sequence)


def test_a_wrapper_may_take_other_parameters_than_what_it_wraps():
    @functools.wraps(scaled)
    def wrapper(x):
        return scaled(x, 3)

    assert_same_call(fuse(wrapper, strict=True), wrapper, np.arange(8.0))


def test_a_product_after_a_fused_reduction_makes_no_large_temporary_in_the_trace():
    fused, points = fuse(lambda a: ((a[:, None] - a) ** 2).sum(2) @ a), np.ones((300, 100))
    fuse(lambda x: x + 1)(points)  # so that no import is counted
    tracemalloc.start()
    fused(points)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * points.nbytes / 4 and fused.cache_info().compilations
