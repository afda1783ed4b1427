"""What crosses to a process and back: copies, shared memory, and what cannot travel."""

import os
import threading
from functools import partial

import pytest
from support import work
from support.sync import PATIENCE

import towline
from towline import TowlineError, launch, parallel_map

awkward = pytest.mark.parametrize("cls", [work.WontPickle, work.WontUnpickle])


@pytest.fixture
def np():
    return pytest.importorskip("numpy")


@pytest.mark.parametrize(
    ("what", "call"),
    [
        ("argument", (work.identity, work.WontPickle())),
        ("argument", (work.identity, work.WontUnpickle())),
        ("result", (work.WontPickle,)),
        ("result", (work.WontUnpickle,)),
        ("exception", (work.fail, work.WontPickleError)),
        ("exception", (work.fail, work.WontUnpickleError)),
        ("exception", (lambda: work.fail(KeyError, work.WontPickle()),)),
        ("exception", (lambda: work.fail(KeyError, work.WontUnpickle()),)),
    ],
)
def test_what_cannot_travel_fails_that_call_and_names_the_cause(make_processes, what, call):
    go = launch.options(on=make_processes())
    before, task, after = go(os.getpid), go(*call), go(os.getpid)
    error = task.exception(PATIENCE)
    assert isinstance(error, TowlineError)
    assert what in str(error)
    assert "refuses to travel" in str(error)
    assert before.result() == after.result()


@awkward
@pytest.mark.parametrize("side", ["item", "result"])
@pytest.mark.parametrize("grain", [None, 10])
def test_with_return_exceptions_what_cannot_travel_costs_one_item(processes, cls, side, grain):
    def job(item):
        return cls() if item == 13 else item

    items = [cls() if i == 13 and side == "item" else i for i in range(30)]
    results = parallel_map(job, items, on=processes, grain=grain, return_exceptions=True).result()
    assert isinstance(results.pop(13), TowlineError)
    assert results == [i for i in range(30) if i != 13]


@awkward
def test_a_function_that_cannot_travel_fails_its_loop(processes, cls):
    task = parallel_map(partial(work.fail_on, cls()), range(9), on=processes)
    with pytest.raises(TowlineError, match="refuses to travel"):
        task.result(PATIENCE)


def test_threads_need_no_pickling():
    value = work.WontPickle()
    assert launch(work.identity, value).result() is value


def test_a_loops_function_is_sent_once_to_each_worker(processes, gate):
    class Job:
        def __reduce__(self):
            return lambda: (gate.mark(os.getpid()), abs)[1], ()

        def __call__(self, item):
            raise AssertionError("only the copy runs")

    assert parallel_map(Job(), range(50), on=processes, grain=1).result() == list(range(50))
    assert 1 <= len(gate.marks) == len(set(gate.marks))


def test_a_closure_is_sent_as_it_is_now(processes):
    box = []

    def job():
        return list(box)

    for i in range(4):
        box.append(i)
        assert work.call(processes, job) == box


@pytest.mark.parametrize("size", [0, 70_000, 5_000_000])
@pytest.mark.parametrize("cls", [bytes, bytearray, bytes.hex])
def test_payloads_of_any_size_cross_both_ways_at_once(processes, cls, size):
    payloads = [cls(os.urandom(size)) for _ in range(5)]
    tasks = [launch.options(on=processes)(work.identity, payload) for payload in payloads]
    results = [task.result(PATIENCE) for task in tasks]
    assert [type(r) is type(p) and r == p for r, p in zip(results, payloads, strict=True)] == [
        True
    ] * 5


@pytest.mark.parametrize("layout", ["C", "Fortran", "strided", "empty"])
def test_a_large_array_arrives_equal(processes, np, layout):
    base = np.arange(1_000_000.0).reshape(1000, 1000)
    array = {"C": base, "Fortran": base.T, "strided": base[::2, ::3], "empty": base[:0]}[layout]
    result = work.call(processes, work.identity, array)
    assert result.dtype == array.dtype
    assert np.array_equal(result, array)


@pytest.mark.parametrize("size", [10, 1_000_000])
def test_an_array_argument_is_a_writable_copy(processes, np, size):
    array = np.zeros(size)
    result = work.call(processes, lambda a: a.__iadd__(1), array)
    result += 1
    assert (array == 0).all() and (result == 2).all()


@pytest.mark.parametrize("has_threads", [True, False])
@pytest.mark.parametrize("cpus", [1, 3, 64])
def test_a_copy_that_threads_share_arrives_whole(processes, np, monkeypatch, cpus, has_threads):
    start, asked = threading.Thread.start, []

    def start_unless_refused(thread):
        if thread.name == "towline-copy":
            asked.append(thread)
            if not has_threads:
                raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr("towline.executors.process.shared_memory.usable_cpus", lambda: cpus)
    monkeypatch.setattr(threading.Thread, "start", start_unless_refused)
    array = np.random.default_rng([cpus, has_threads]).integers(256, size=40_000_003, dtype="u1")
    assert np.array_equal(work.call(processes, work.identity, array), array)
    assert bool(asked) == (cpus > 1)


def test_later_transfers_never_overwrite_an_array_that_either_side_kept(make_processes, np):
    def keep(array):
        vars(work).setdefault("kept", []).append(array[10:])
        return array + 0

    pool = make_processes()
    results = [work.call(pool, keep, np.full(500_000, i))[10:] for i in range(6)]
    expected = [(i, i) for i in range(6)]
    assert work.call(pool, lambda: [(a.min(), a.max()) for a in work.kept]) == expected
    pool.shutdown()
    assert [(a.min(), a.max()) for a in results] == expected


@pytest.mark.parametrize(
    "view",
    [lambda a: a, lambda a: a[1], lambda a: a[1:3, ::2], lambda a: a.T[2], lambda a: a[::-1][0]],
    ids=["whole", "row", "strided", "transposed", "reversed"],
)
def test_a_shared_array_and_its_views_are_written_in_place(local_pool, np, view):
    shared, expected = towline.shared_array((4, 6), np.int32), np.zeros((4, 6), np.int32)
    assert (shared.shape, shared.dtype) == (expected.shape, expected.dtype)
    shared[...] = 0
    work.call(local_pool, lambda a: a.fill(7), view(shared))
    view(expected).fill(7)
    assert np.array_equal(shared, expected)


def test_a_shared_array_in_a_closure_is_shared(local_pool, np):
    shared = towline.shared_array(20, np.int64)
    towline.parallel_for(lambda i: shared.__setitem__(i, i * i), range(20), on=local_pool).result()
    assert shared.tolist() == [i * i for i in range(20)]


def test_a_copy_of_a_shared_array_is_not_shared(processes, np):
    shared = towline.shared_array((4,), np.int64)
    shared[:] = 1
    copy = shared.copy()
    work.call(processes, lambda a: a.fill(7), copy)
    assert copy.tolist() == shared.tolist() == [1] * 4


def test_transfers_leak_no_descriptors(script, np):
    done = script("""
        import numpy as np, psutil, towline
        from support.work import call, identity

        def descriptors_after(rounds):
            for _ in range(rounds):
                call(pool, identity, np.ones(300_000))
                call(pool, len, towline.shared_array((1000,), "int8"))
            return psutil.Process().num_fds() + call(pool, lambda: psutil.Process().num_fds())

        with towline.ProcessPool(1) as pool:
            before = descriptors_after(20)
            print(descriptors_after(100) - before)
    """)
    assert int(done.stdout) < 25
    assert done.stderr == ""
