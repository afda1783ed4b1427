"""What `fuse` traces, cuts, caches and refuses."""

import collections
import re
import threading
import weakref

import numpy as np
import pytest
from support import work, workloads
from support.workloads import random

import towline
from towline import fuse
from towline.fusion.analysis import facts, schedulers
from towline.fusion.analysis.summary import HeuristicSummary
from towline.fusion.execution import caches, engine

X = random(6, 40)


pytestmark = pytest.mark.usefixtures("always_fused")


def segments(fn, *args):
    """Each segment's scheduler, or the name of the library's call. The results are checked too."""
    fused = fuse(fn)
    np.testing.assert_allclose(
        *[
            np.hstack([np.ravel(x) for x in r] if type(r) is tuple else [r])
            for r in (fused(*args), fn(*args))
        ],
        2e-5,
        1e-5,
    )
    return re.findall(r"^segment \d+: (?:fused, |not fused: )(\S+)", fused.explain(*args), re.M)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (workloads.gelu, ["pointwise"]),
        (lambda x: (x + 1, x > 0, x[:, None].T), ["pointwise"]),
        (lambda x: (x.max(1), x.sum(1) + 1), ["reduction"]),
        (workloads.softmax, ["persistent"]),
        (lambda x: (x.var(1), x * 2), ["persistent"]),
        (lambda x: x - x.mean(), ["reduction", "pointwise"]),
        (lambda x: (x - x.mean(0)).max(1), ["reduction", "reduction"]),
        (lambda x: np.tanh(abs(x) @ x.T) + 1, ["pointwise", "matmul", "pointwise"]),
        (lambda x: np.sort(-x)[:, 1:] * 2, ["pointwise", "sort", "pointwise"]),
        (lambda x: x[1:-1, 2:] + x[1:-1, :-2], ["pointwise"]),
        (lambda x: (x * 2)[::-2, 1] + 1, ["pointwise"]),
        (lambda x: abs(x).reshape(3, 2, -1, 2).max((1, 3)), ["reduction"]),
        (lambda x: np.exp(x[0]) * x, ["pointwise", "pointwise"]),
        (lambda x: np.diff(np.exp(x)), ["pointwise", "pointwise"]),
        (lambda x: x.astype("f2").cumsum(0), ["astype", "cumsum"]),
        (lambda x: np.linalg.qr(x).R * 2, ["numpy.linalg.qr", "pointwise"]),
    ],
)
def test_a_function_is_cut_into_these_segments(fn, expected):
    assert segments(fn, X) == expected


def test_new_sizes_and_numbers_need_no_new_trace_analysis_or_compilation():
    fused = fuse(lambda x, w, eps: workloads.layer_norm(x, w, 1, eps) / np.sqrt(x.shape[-1]))
    for rows, columns, eps in [(4, 8, 1e-5), (100, 33, 0.5), (2, 5000, 0.25), (0, 7, 1.0)]:
        x, w = random(rows, columns), random(columns)
        expected = workloads.layer_norm(x, w, 1, eps) / np.sqrt(columns)
        np.testing.assert_allclose(fused(x, w, eps), expected, 1e-4, 1e-6)
    assert fused.cache_info() == (1, 1, 1)
    fused(X[:, ::2], X[0, :20], 1.0)
    assert fused.cache_info() == (1, 1, 2), "other heuristics"
    fused(np.asfortranarray(X), X[0], 1.0)
    assert fused.cache_info() == (1, 2, 3), "another stride order"
    fused(X[:1], X[0], 1.0)
    assert fused.cache_info() == (2, 3, 4), "another broadcast pattern"


def test_code_that_needs_a_numbers_value_gets_a_trace_for_each():
    def fn(x, axis, scale, *, mode="sum"):
        x = x * {4: 2, 9: 3}[scale] if scale > 1 else x + np.array([0] * x.shape[1])
        return {"value": getattr(x, mode)(axis), "rows": x.shape[0] * 2, "mode": mode}

    fused = fuse(fn)
    calls = [(X, 0, 4), (X, 1, 4), (X, 1, 9), (X, 1, 0), (X[1:], 1, -1), (X[:, 1:], 1, 0)]
    for args in calls * 2:
        got, expected = fused(*args, mode="max"), fn(*args, mode="max")
        np.testing.assert_array_equal(got.pop("value"), expected.pop("value"))
        assert got == expected
    assert fused.cache_info().traces == 5


def test_a_library_result_whose_shape_depends_on_the_data_is_handled():
    fused = fuse(lambda x: x[x > 0] * 2 + x[x > 0].sum())
    for values in ([1, -1, 2], [-1, -1, 2], [-1, -1, -1], [3, 4, 5]):
        x = np.array(values)
        np.testing.assert_array_equal(fused(x), x[x > 0] * 2 + x[x > 0].sum())


def test_temporaries_may_be_updated_in_place_and_fused_functions_nest():
    weights = random(40)

    def fn(x):
        y = alias = workloads.doubled(x)
        y += weights
        for _ in range(300):
            y *= 1.001
        return alias

    np.testing.assert_array_equal(fuse(fn)(X), fn(X))


def test_each_call_returns_its_own_containers_of_the_functions_types():
    fused = fuse(lambda x: collections.OrderedDict(twice=x * 2, notes=[]))
    for x in (X, X + 1, X):
        got = fused(x)
        assert type(got) is collections.OrderedDict and got["notes"] == []
        np.testing.assert_array_equal(got["twice"], x * 2)
        got["notes"].append("changed")


def test_bad_arguments_are_refused_even_when_a_kernel_is_cached():
    fused = fuse(lambda x, y: x + y)
    fused(X, X)
    with pytest.raises(ValueError, match="could not be broadcast"):
        fused(X, X[:, 1:])
    for bad in ([X], np.ma.masked_array(X), {1}):
        with pytest.raises(TypeError, match="takes NumPy or CuPy arrays"):
            fused(X, bad)
    fused(np.ones(2, "u1"), 1)
    with pytest.raises(OverflowError):
        fused(np.ones(2, "u1"), 256)


def test_repeated_calls_notice_other_strides_and_types():
    fused, square = fuse(lambda x, y: (y - x).mean(1)), random(40, 40)
    for x in [square, square.T, square[::-1], square.view("i4") % 5] * 3:
        np.testing.assert_allclose(fused(x, square), (square - x).mean(1), 1e-4, 1e-6)


def test_threads_that_miss_together_compile_once():
    fused, barrier = fuse(workloads.softmax), threading.Barrier(6, timeout=20)
    tasks = [towline.launch(lambda: barrier.wait() * 0 + fused(X)) for _ in range(6)]
    assert all(np.array_equal(task.result(), fused(X)) for task in tasks)
    assert fused.cache_info() == (1, 1, 1)


def test_caches_are_bounded_and_keep_no_array():
    fused, x = fuse(lambda x, tag: x[1:] + 1), np.ones(1000)
    alive = weakref.ref(x)
    for size in range(3, 400):
        fused(x[:size], "first")
    del x
    assert alive() is None and len(fused._engines[0]._by_key) == caches.SIZES
    for tag in [*map(str, range(caches.VARIANTS))]:
        fused(np.ones(0), tag)
    assert len(fused._engines[0]._by_pattern) == caches.VARIANTS


def test_a_second_large_call_uses_the_pool_but_does_not_depend_on_it(gate, monkeypatch):
    monkeypatch.setattr(engine.cpu_backend()._team, "is_taken", lambda: True)
    monkeypatch.setattr(engine.cpu_backend(), "_cpus", 2)
    fused, x = fuse(workloads.gelu), random(1500, 1500)
    with towline.Runtime({"thread": towline.ThreadPool(1)}) as runtime:
        towline.launch(gate.hold)
        gate.reached()
        np.testing.assert_allclose(fused(x), workloads.gelu(x), 1e-5, 1e-6)
        assert runtime.stats()["thread"]["cancelled"] == 1
        gate.open()


def compile_count(fused):
    fused(X)
    return fused.cache_info().compilations


def test_a_fused_function_is_an_operator_on_any_pool_and_in_graphs(pool):
    if isinstance(pool, towline.DevicePool):
        pytest.skip("simulated devices cannot run CUDA C")
    local = fuse(lambda x: x - 1)
    graph = towline.TaskGraph()
    node = graph.options(on=pool)(workloads.fused_softmax, graph.add(local, graph.input("x")))
    node = graph.options(on=pool)(local, graph.options(on=pool)(workloads.doubled, node))
    np.testing.assert_allclose(graph.run(node, x=X).result(), 2 * workloads.softmax(X) - 1, 1e-5)
    assert {work.call(pool, compile_count, local) for _ in range(5)} == {1}
    with towline.include_keys("NaNCheck"), pytest.raises(FloatingPointError):
        work.call(pool, fuse(lambda x: np.log(x)), X)


def test_a_summary_records_once_validates_and_is_then_read_only():
    made = []
    known = facts.Facts(lambda: made.append(1) or len(made))
    assert [known.domain_map() for _ in range(2)] == [1, 2]
    known.summary = HeuristicSummary(["domain_map"])
    with pytest.raises(AssertionError, match="has not recorded its domain_map"):
        known.summary.validate()
    assert known.domain_map() == 3
    known.summary.validate()
    assert known.domain_map() == 3
    with pytest.raises(AssertionError, match="read-only"):
        known.unrollable()
    every = {name for name, method in vars(facts.Facts).items() if hasattr(method, "__wrapped__")}
    kinds = schedulers.Pointwise, schedulers.Reduction, schedulers.Persistent
    required = {entry for kind in kinds for entry in kind.entries}
    assert required == every - {"__repr__"} and len(required) == 9


NOTHING = facts.KeptValues((), 0)
WRONG = {
    "reference_order": ("broadcast", lambda order: order[::-1]),
    "vectorizable": ("pointwise", lambda _: ()),
    "inner_dimension_groups": ("transposed", lambda _: {}),
    "unrollable": ("pointwise", lambda u: u._replace(cost=1000)),
    "reduction_tensors": ("long rows", lambda _: ()),
    "persistent_buffers": ("softmax", lambda _: []),
    "persistent_factors": ("softmax", lambda _: facts.Factors(*[NOTHING] * 3)),
    "broadcast_byte_multiples": ("wide", lambda pairs: [(pairs[0][1],) * 2] * len(pairs)),
}


@pytest.mark.parametrize("entry", WRONG)
def test_each_entry_drives_a_decision(entry, monkeypatch):
    name, spoil = WRONG[entry]
    fn, args = workloads.CASES.get(name) or (lambda x, v: x * v, [random(2, 9000), random(9000)])
    chosen = []

    def record(self, commands):
        chosen.append([command.plan for command in commands])
        return lambda arrays, table: None

    monkeypatch.setattr(type(engine.cpu_backend()), "launcher", record)
    fuse(fn)(*args)
    right = getattr(facts.Facts, entry)
    monkeypatch.setattr(facts.Facts, entry, lambda self: spoil(right(self)))
    fuse(fn)(*args)
    assert len(chosen) == 2 and chosen[0] != chosen[1]


def reuses_a_buffer(x, k):
    w = np.ones(40, "f4")
    y = x * w
    w *= 2
    return y + x * w


def updates_a_scalar(x, k):
    low = high = x.mean()
    low -= k
    high += k
    return x * low + high


def checks_types(x, k):
    assert isinstance(x, np.ndarray) and isinstance(k, int) and np.isscalar(k)
    return x * {2: 5.0}[k] + len(f"{k:03}") + round(x.max(), 2) + (x > 0) ** 2


@pytest.mark.parametrize("fn", [reuses_a_buffer, updates_a_scalar, checks_types])
def test_python_around_the_arrays_means_what_it_would_without_fuse(fn):
    np.testing.assert_allclose(fuse(fn)(X, 2), fn(X, 2), 1e-5, 1e-6)


def test_an_argument_that_could_change_unnoticed_is_refused():
    with pytest.raises(TypeError, match="immutable settings"):
        fuse(lambda x, rng: x + rng.random())(X, np.random.default_rng())
