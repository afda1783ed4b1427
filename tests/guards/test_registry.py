"""`ThreadDataRegistry` on threads."""

import copy
import gc
import pickle
import queue
import random
import sys
import threading
import weakref
from collections import Counter

import pytest

from towline import ThreadDataRegistry


def on_a_thread(fn, *args):
    """Run `fn` on a thread that has ended by the time this returns."""
    results = []
    thread = threading.Thread(target=lambda: results.append(fn(*args)))
    thread.start()
    thread.join()
    return results[0]


class Stats:
    def __init__(self, *values):
        self.values = list(values)

    def __iadd__(self, other):
        self.values += other.values
        return self


def test_each_thread_has_its_own_value_made_on_first_use():
    registry = ThreadDataRegistry(list)
    assert (registry.snapshot(), registry.refs(), registry.total()) == ({}, {}, [])
    mine = registry.get()
    assert registry.get() is mine
    assert on_a_thread(registry.get) is not mine
    assert registry.refs()[threading.current_thread()] is mine


@pytest.mark.parametrize(
    ("factory", "part", "view", "expected"),
    [
        (int, 2, int, 6),
        (float, 0.5, float, 1.5),
        (list, [1], list, [1, 1, 1]),
        (tuple, (1,), tuple, (1, 1, 1)),
        (Counter, Counter(a=1, none=0, debt=-2), dict, {"a": 3, "none": 0, "debt": -6}),
        (Stats, Stats(7), lambda stats: stats.values, [7, 7, 7]),
    ],
)
def test_an_ended_threads_value_goes_to_a_live_one(factory, part, view, expected):
    registry = ThreadDataRegistry(factory)
    registry.add(part)
    on_a_thread(registry.add, part)
    on_a_thread(registry.add, part)
    [(thread, value)] = registry.snapshot().items()
    assert thread is threading.current_thread()
    assert [view(value), view(registry.total()), view(registry.get())] == [expected] * 3
    assert view(registry.total()) == expected


def test_arrays_fold():
    np = pytest.importorskip("numpy")
    registry = ThreadDataRegistry(lambda: np.zeros(3))
    mine = registry.get()
    on_a_thread(registry.add, np.arange(3))
    assert not np.shares_memory(registry.total(), mine)
    assert registry.get() is mine
    assert mine.tolist() == registry.total().tolist() == [0, 1, 2]


def test_the_last_threads_value_is_kept_for_the_next():
    registry = ThreadDataRegistry(int)
    on_a_thread(registry.add, 5)
    assert (registry.snapshot(), registry.refs()) == ({"retired": 5}, {})
    assert on_a_thread(registry.get) == 5
    assert registry.total() == 5


def test_an_inheritance_between_get_and_set_is_not_overwritten():
    registry = ThreadDataRegistry(int)
    before = registry.get()
    on_a_thread(registry.add, 10)
    assert registry.total() == 10
    registry.set(before + 1)
    assert registry.total() == 11


def test_only_the_heir_changes_the_heirs_value():
    registry = ThreadDataRegistry(list)
    mine = registry.get()
    on_a_thread(registry.add, ["late"])
    on_a_thread(registry.get)
    assert (registry.total(), mine) == (["late"], [])


def test_folding_does_not_change_what_an_ended_thread_returned():
    registry = ThreadDataRegistry(list)
    first = on_a_thread(lambda: registry.add([1]) or registry.get())
    on_a_thread(registry.add, [2])
    assert (registry.total(), first) == ([1, 2], [1])


@pytest.mark.parametrize("value", ["text", b"bytes", {"a": 1}, {1}, object()])
def test_strings_bytes_and_types_without_plus_are_dropped(value):
    registry = ThreadDataRegistry(type(value))
    on_a_thread(registry.set, value)
    assert registry.snapshot() == {}


def test_without_a_fold_a_value_is_freed_with_its_thread():
    registry = ThreadDataRegistry(Stats, fold=False)
    assert on_a_thread(lambda: weakref.ref(registry.get()))() is None
    assert registry.snapshot() == {}


def test_a_function_folds_adds_and_totals():
    registry = ThreadDataRegistry(int, fold=max)
    registry.add(4)
    registry.add(3)
    on_a_thread(registry.add, 9)
    on_a_thread(registry.add, 2)
    assert registry.total() == registry.get() == 9


def test_set_does_not_call_the_factory():
    registry = ThreadDataRegistry(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        registry.get()
    registry.set(3)
    assert registry.get() == 3


def test_readers_get_copies_all_the_way_down():
    registry = ThreadDataRegistry(list)
    registry.add([[1]])
    on_a_thread(registry.add, [[2]])
    for value in (registry.total(), *registry.snapshot().values()):
        value[0].append("mine")
        value[1].append("mine")
    assert registry.get() == [[1], [2]]


@pytest.mark.parametrize("failing_call", [1, 2, 3])
def test_a_fold_that_raises_halfway_loses_nothing(failing_call, caplog):
    calls = []

    def fold(a, b):
        calls.append(1)
        a.append(b.pop())
        if len(calls) == failing_call:
            raise ValueError("halfway")
        return a + b

    registry = ThreadDataRegistry(list, fold=fold)
    registry.set([0])
    on_a_thread(registry.set, [1, 2])
    on_a_thread(registry.set, [3, 4])
    registry.get()
    assert sorted(registry.total()) == [0, 1, 2, 3, 4]
    assert "halfway" in caplog.text


def test_values_that_never_fold_stay_in_the_snapshot_and_total_raises(caplog):
    registry = ThreadDataRegistry(int)
    registry.add(1)
    on_a_thread(registry.set, [2])
    assert list(registry.snapshot().values()) == [1, [2]]
    with pytest.raises(TypeError) as caught:
        registry.total()
    assert "snapshot()" in caught.value.__notes__[0]
    assert len(caplog.records) == 1


def test_a_fold_that_forgets_to_return_is_an_error(caplog):
    registry = ThreadDataRegistry(set, fold=set.update)
    on_a_thread(registry.set, {1})
    assert list(registry.snapshot().values()) == [{1}]
    assert "returned None" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_totals_are_whole_and_never_fall_while_threads_come_and_go(seed):
    dice = random.Random(seed)
    pairs, loose = ThreadDataRegistry(Counter), ThreadDataRegistry(Counter)
    sizes = [[dice.randrange(1, 40) for _ in range(40)] for _ in range(3)]
    finished, seen = threading.Event(), queue.SimpleQueue()

    def work(size):
        for number in range(size):
            pairs.add(Counter(credit=1, debit=-1))
            pairs.get()
            loose.get()[number] += 1

    def read():
        while not finished.is_set():
            seen.put(pairs.total())
            parts = pairs.snapshot().values()
            seen.put({key: sum(part[key] for part in parts) for key in ("credit", "debit")})
            loose.total()

    def spawn(own):
        for size in own:
            on_a_thread(work, size)
            work(1)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    reader = threading.Thread(target=read)
    writers = [threading.Thread(target=spawn, args=(own,)) for own in sizes]
    try:
        for thread in (reader, *writers):
            thread.start()
        for thread in writers:
            thread.join()
    finally:
        finished.set()
        reader.join()
        sys.setswitchinterval(interval)
    expected = sum(sum(own) + len(own) for own in sizes)
    readings = [seen.get() for _ in range(seen.qsize())]
    credits = [reading["credit"] for reading in readings]
    assert credits == sorted(credits) == [-reading["debit"] for reading in readings]
    assert credits[-1] <= expected
    assert pairs.total() == {"credit": expected, "debit": -expected}
    assert loose.total().total() == expected


def test_ended_threads_do_not_pile_up():
    registry = ThreadDataRegistry(Stats)
    values = [on_a_thread(lambda: weakref.ref(registry.get())) for _ in range(20)]
    gc.collect()
    assert sum(value() is not None for value in values) <= 1


def test_an_unreferenced_registry_is_collected_while_its_threads_live():
    registry = ThreadDataRegistry(Stats)
    registry.get().values.append(registry)
    pickle.dumps(registry)
    references = weakref.ref(registry), weakref.ref(registry.get())
    del registry
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_copy_is_the_same_registry():
    registry = ThreadDataRegistry(int, name="hits")
    for again in (copy.copy, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))):
        assert again(registry) is registry
    assert registry.name == "hits"


def test_a_forked_child_goes_on_from_the_parents_total(script):
    done = script("""
        import os, threading, warnings, towline

        warnings.simplefilter("ignore", DeprecationWarning)
        registry = towline.ThreadDataRegistry(int)
        towline.launch(registry.add, 1).result()
        towline.launch.options(on="process")(registry.add, 10).result()
        if os.fork() == 0:
            towline.launch(registry.add, 100).result()
            towline.launch.options(on="process")(registry.add, 1000).result()
            print(registry.total(), len(registry.refs()), len(registry.snapshot()), flush=True)
            os._exit(0)
        os.wait()
        print(registry.total())
    """)
    assert done.stdout == "1111 1 2\n11\n"


def test_bad_input_is_refused_with_a_remedy():
    with pytest.raises(TypeError, match="factory must make a value"):
        ThreadDataRegistry(0)
    with pytest.raises(TypeError, match="function of two values"):
        ThreadDataRegistry(int, fold="sum")
    with pytest.raises(TypeError, match="name must be a string"):
        ThreadDataRegistry(int, name=1)
    with pytest.raises(TypeError, match=r"dict has no `\+=`"):
        ThreadDataRegistry(dict).total()
    locks = ThreadDataRegistry(threading.Lock)
    locks.get()
    with pytest.raises(TypeError, match=r"refs\(\)"):
        locks.snapshot()
