"""`batched`: which calls share a batch, and that none harms another."""

import asyncio
import decimal
import gc
import os
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import serving, work
from support.sync import PATIENCE, until

import towline
from towline import Overloaded, TaskCancelled, TowlineError, WorkerCrashed, batched, launch
from towline.executors.core.task import state_of
from towline.executors.pool import pool_state
from towline.serving.batcher import Limits, batch_size
from towline.testing import inline


def results(tasks):
    return [task.result(PATIENCE) for task in tasks]


def whole_batch(items):
    return [tuple(items)] * len(items)


def together(fn, pool, size, **options):
    """Its batches go when they have `size` calls, and no sooner."""
    return batched(fn, on=pool, max_size=size, max_wait=PATIENCE, **options)


@pytest.fixture
def busy(make_pool, gate):
    """A pool whose only worker is held until the gate opens."""
    pool = make_pool(1)
    launch.options(on=pool)(gate.hold)
    gate.reached()
    return pool


def test_each_call_gets_its_own_result(pool, run):
    square = batched(on=pool)(lambda items: [item * item for item in items])

    async def main():
        return [await task for task in [square(n) for n in range(100)]]

    assert run(main) == [n * n for n in range(100)]


def test_a_lone_call_is_not_delayed(pool):
    assert batched(whole_batch, on=pool)(1).result(PATIENCE) == (1,)


def test_batches_form_while_the_worker_is_busy(busy, gate):
    call = batched(whole_batch, on=busy, max_size=4)
    tasks = [call(n) for n in range(6)]
    assert pool_state(busy).stats()["queued"] == 6
    gate.open()
    assert results(tasks) == [(0, 1, 2, 3)] * 4 + [(4, 5)] * 2
    assert until(lambda: pool_state(busy).stats()["done"] == 7)


def test_calls_are_not_starved_by_other_tasks(make_pool):
    pool, is_over = make_pool(1), threading.Event()

    def keep_full():
        while not is_over.is_set():
            results([launch.options(on=pool)(sum, range(10_000)) for _ in range(5)])

    with ThreadPoolExecutor(2) as threads:
        loads = [threads.submit(keep_full) for _ in range(2)]
        try:
            call = batched(list, on=pool, max_size=2)
            assert results([call(n) for n in range(20)]) == [*range(20)]
        finally:
            is_over.set()
        results(loads)


def test_max_wait_gathers_until_it_is_over_or_the_batch_is_full(pool):
    call = together(whole_batch, pool, 3)
    assert results([call(n) for n in range(3)]) == [(0, 1, 2)] * 3
    assert batched(whole_batch, on=pool, max_wait=0.01)(7).result(PATIENCE) == (7,)


def test_a_batch_takes_only_its_share_of_the_calls():
    assert batch_size(Limits(32, 0), 31, 2) == 16
    assert batch_size(Limits(32, 0), 100, 2) == batch_size(Limits(32, 0.1), 31, 2) == 32


def test_loops_and_threads_share_a_batch(pool):
    call = together(whole_batch, pool, 3)

    async def awaiting(item):
        return await asyncio.wait_for(call(item), PATIENCE)

    def blocking(item):
        with np.errstate(), decimal.localcontext():  # which change nothing
            return call(item).result(PATIENCE)

    with ThreadPoolExecutor(3) as threads:
        futures = [threads.submit(asyncio.run, awaiting(n)) for n in range(2)]
        assert (
            sorted(threads.submit(blocking, 2).result()) == sorted(futures[0].result()) == [0, 1, 2]
        )


def test_an_async_function_and_an_array_of_results_work(pool):
    async def rows(items):
        return np.outer(items, [1, 2])

    call = together(rows, pool, 2)
    assert [row.tolist() for row in results([call(1), call(5)])] == [[1, 2], [5, 10]]


def test_a_modules_function_uses_the_workers_own_globals(make_processes):
    with towline.Runtime({"model": make_processes(initializer=serving.load)}):
        assert serving.predict("x").result(PATIENCE) == "loaded x"
    assert serving.model is None and serving.predict.__name__ == "predict"


def test_it_works_in_a_script(script):
    done = script("""
        import os, towline

        model = None

        def load():
            global model
            model = "loaded"

        class Text(str):
            pass

        @towline.batched(on="process")
        def predict(texts):
            return [Text(f"{model} {text}") for text in texts]

        def nested():
            return predict("inside").result()

        with towline.Runtime({"process": towline.ProcessPool(1, initializer=load)}):
            print(result := predict(Text("a")).result(), type(result) is Text)
            print(towline.launch.options(on="process")(nested).result())
    """)
    assert (done.stdout, done.stderr) == ("loaded a True\nloaded inside\n", "")


# State.


def state_in_batch(items):
    seen = towline.is_grad_enabled(), np.geterr()["divide"], decimal.getcontext().prec
    return [(tuple(items), *seen, work.request.get(), work.anything.get())] * len(items)


def test_calls_share_a_batch_only_if_their_state_agrees(local_pool):
    call, tasks = together(state_in_batch, local_pool, 2, by=[work.anything]), []
    blocks = [
        lambda: work.bound(work.request, f"r{len(tasks)}"),
        towline.no_grad,
        lambda: np.errstate(divide="raise"),
        lambda: decimal.localcontext(prec=5),
        lambda: work.bound(work.anything, ["unhashable"]),
    ]
    for block in blocks * 2:
        with block():
            tasks.append(call(len(tasks)))
    assert results(tasks[:5]) == [
        ((0, 5), True, "warn", 28, "unset", None),
        ((1, 6), False, "warn", 28, "unset", None),
        ((2, 7), True, "raise", 28, "unset", None),
        ((3, 8), True, "warn", 5, "unset", None),
        ((4, 9), True, "warn", 28, "unset", ["unhashable"]),
    ]


def test_a_batch_of_one_sees_no_other_variable(pool):
    call = batched(lambda _: [(work.request.get(), dict(towline.debug_info()))], on=pool)
    with work.bound(work.request, "r1"), towline.DebugInfoGuard(user="u"):
        assert call(0).result(PATIENCE) == ("unset", {})


def test_calls_with_unhashable_values_are_not_all_compared(busy, gate):
    class Counted:
        def __hash__(self):
            return 0

        def __eq__(self, other):
            return bool(comparisons.append(None))

    call, comparisons = batched(list, on=busy, by=[work.anything]), []
    for number in range(300):
        with work.bound(work.anything, {"first": Counted(), "tenant": [number]}):
            call(number)
    count = len(comparisons)
    busy.shutdown(wait=False, cancel_futures=True)
    assert count < 300


def test_equal_values_of_different_types_share_no_batch():
    call, tasks = (
        together(lambda xs: [work.anything.get()] * len(xs), "thread", 2, by=[work.anything]),
        [],
    )
    for value in [1, True] * 2:
        with work.bound(work.anything, value):
            tasks.append(call(0))
    assert [type(value) for value in results(tasks)] == [int, bool] * 2


def test_a_call_sees_the_scripts_globals_as_of_its_launch(script):
    done = script("""
        import towline

        def scaled(number):
            return number * SCALE

        @towline.batched(on="process", max_size=2, max_wait=20)
        def predict(numbers):
            return [*map(scaled, numbers)]

        tasks = []
        for SCALE in 1, 2, 1, 2:
            tasks.append(predict(10))
        SCALE = 3
        print([task.result() for task in tasks])
    """)
    assert done.stdout == "[10, 20, 10, 20]\n"


def test_autocast_is_part_of_the_state():
    torch = pytest.importorskip("torch")
    call = together(lambda xs: [(len(xs), (x @ x).dtype) for x in xs], "thread", 2)
    tasks = []
    for enabled in [True, False] * 2:
        with torch.autocast("cpu", enabled=enabled):
            tasks.append(call(torch.ones(2, 2)))
    assert results(tasks) == [(2, torch.bfloat16), (2, torch.float32)] * 2


def test_calls_for_different_devices_share_no_batch():
    with towline.testing.simulated_devices(2), towline.DevicePool() as pool:
        call = together(lambda xs: [(len(xs), towline.current_device())] * len(xs), pool, 2)
        tasks = []
        for index in [0, 1] * 2:
            with towline.CUDAGuard(index):
                tasks.append(call(None))
        assert results(tasks) == [(2, 0), (2, 1)] * 2


def test_an_item_is_pickled_at_its_call(processes):
    call, buffer = together(list, processes, 2), np.zeros(2)
    first = call(buffer)
    buffer += 1
    assert [each.tolist() for each in results([first, call(buffer)])] == [[0, 0], [1, 1]]


# Errors.


def test_an_exception_in_the_list_fails_its_call_alone(pool):
    def some_fail(items):
        return [work.TwoArgumentError(item, "odd") if item % 2 else item for item in items]

    call = together(some_fail, pool, 3)
    first, second, third = call(0), call(1), call(2)
    assert results([first, third]) == [0, 2]
    assert second.exception(PATIENCE).code == 1


def test_a_raised_error_fails_every_call_with_notes_of_its_own(pool):
    call, tasks = together(lambda _: work.fail(FileNotFoundError, 2, "gone", "f"), pool, 2), []
    for user in "ann", "bob":
        with towline.DebugInfoGuard(user=user):
            tasks.append(call(0))
    first, second = (task.exception(PATIENCE) for task in tasks)
    assert (type(second), second.filename) == (FileNotFoundError, "f") and second.__traceback__
    assert "ann" in work.notes(first) and "ann" not in work.notes(second)
    assert work.notes(second).count("was launched at") == 1


@pytest.mark.parametrize(
    ("returned", "text"),
    [
        ([1], "1 results for 2 items"),
        (None, "NoneType"),
        (np.array(1), "ndarray"),
        ("ab", "str"),
        ({0: 0, 1: 1}, "dict"),
    ],
)
def test_a_wrong_return_fails_each_call_and_says_so(local_pool, returned, text):
    call = together(lambda _: returned, local_pool, 2)
    for task in [call(0), call(1)]:
        with pytest.raises(TowlineError, match=f"{text}; it must return a list"):
            task.result(PATIENCE)


@pytest.mark.parametrize(
    "bad", [work.WontPickle, work.WontUnpickle, lambda: [*range(10**6), work.WontPickle()]]
)
@pytest.mark.parametrize("is_inline", [False, True])
def test_an_item_that_cannot_travel_fails_alone(processes, bad, is_inline):
    if is_inline and bad is work.WontUnpickle:
        bad = work.WontPickle
    call = batched(list, on=processes, max_size=3, max_wait=0.05)
    with inline() if is_inline else work.bound(work.anything, None):
        first, spoilt, last = call(1), call(bad()), call(3)
        assert results([first, last]) == [1, 3]
        with pytest.raises(TowlineError, match="refuses to travel"):
            spoilt.result(PATIENCE)


@pytest.mark.parametrize("bad", [work.WontPickle, work.WontUnpickle])
def test_a_result_that_cannot_travel_fails_alone(processes, bad):
    call = together(lambda _: [np.ones(2**18), bad(), {"a": range(1)}], processes, 3)
    first, spoilt, last = call(0), call(1), call(2)
    assert first.result(PATIENCE).sum() == 2**18 and last.result(PATIENCE) == {"a": range(1)}
    with pytest.raises(TowlineError, match="refuses to travel"):
        spoilt.result(PATIENCE)


def test_one_bad_item_does_not_use_up_the_others_retries(local_pool):
    def fragile(items):
        return work.fail(OSError) if "poison" in items else items

    call = together(fragile, local_pool, 2, retries=2, retry_on=OSError)
    good, poison = call(1), call("poison")
    assert good.result(PATIENCE) == 1 and type(poison.exception(PATIENCE)) is OSError


def test_a_crash_fails_every_call(make_processes):
    call = together(lambda _: work.die(), make_processes(), 2)
    assert {type(task.exception(PATIENCE)) for task in [call(0), call(1)]} == {WorkerCrashed}


def test_after_a_crash_each_call_is_retried_alone(make_processes):
    def fragile(items):
        return work.die() if "poison" in items else items

    call = together(fragile, make_processes(), 3, retries=1)
    first, poison, last = call(1), call("poison"), call(3)
    assert results([first, last]) == [1, 3]
    assert "Attempt 1 of 2" in work.notes(poison.exception(PATIENCE))


def test_retry_on_runs_only_the_failed_call_again(pool, gate):
    def flaky(items):
        for item in items:
            gate.mark(item)
        return [OSError() if gate.marks.count(item) < len(item) else item for item in items]

    call = batched(flaky, on=pool, retries=2, retry_on=OSError, backoff=0.001)
    assert results([call("a"), call("ccc")]) == ["a", "ccc"]
    assert sorted(gate.marks) == ["a", "ccc", "ccc", "ccc"]


# Cancellation.


def test_a_cancelled_call_leaves_its_queue(busy, gate):
    call = batched(whole_batch, on=busy)
    first, second, third = call(1), call(2), call(3)
    assert second.cancel()
    gate.open()
    assert results([first, third]) == [(1, 3)] * 2


@pytest.mark.parametrize("how", ["cancel", "time_out"])
def test_one_calls_end_does_not_harm_its_batch(pool_factory, kind, gate, how):
    def held(items):
        gate.hold()
        return [towline.cancelled()] * len(items)

    pool = pool_factory(kind, 1, **({"kill_after": 0} if kind == "process" else {}))
    call = together(held, pool, 2, timeout=1000)
    leaving, staying = call(1), call(2)
    gate.reached()
    assert pool_state(pool).stats()["running"] == 2
    getattr(state_of(leaving), how)()
    with pytest.raises((TaskCancelled, TimeoutError)):
        leaving.result(PATIENCE)
    gate.open()
    assert staying.result(PATIENCE) is False


def test_a_batch_is_cancelled_with_its_last_call(local_pool, gate):
    call = together(lambda items: work.until_cancelled(gate) or items, local_pool, 2)
    tasks = [call(1), call(2)]
    gate.reached()
    for task in tasks:
        task.cancel()
    gate.reached(2)
    assert until(pool_state(local_pool).is_empty)


def test_max_queued_counts_calls(make_pool, gate):
    call = batched(lambda items: gate.hold() and items, on=make_pool(1, max_queued=3))
    tasks = [call(n) for n in range(4)]
    with pytest.raises(Overloaded):
        call(4)
    gate.open()
    assert results(tasks) == [0, 1, 2, 3] and call(5).result(PATIENCE) == 5


def test_a_shutdown_waits_for_the_calls_and_refuses_later_ones(busy, gate):
    call = batched(list, on=busy)
    tasks = [call(n) for n in range(40)]
    busy.shutdown(wait=False)
    with pytest.raises(towline.RuntimeClosed):
        call(0)
    gate.open()
    assert results(tasks) == [*range(40)]


def test_a_shutdown_ends_max_wait(make_pool):
    pool = make_pool(2)
    call = batched(whole_batch, on=pool, max_wait=1000)
    tasks = [call(1), call(2)]
    pool.shutdown(wait=False)
    assert results(tasks) == [(1, 2)] * 2


def test_tasks_of_its_own_pool_and_the_function_itself_can_call_it():
    with towline.ThreadPool(1) as pool:

        @batched(on=pool)
        def depth(numbers):
            return [n and 1 + depth(n - 1).result(PATIENCE) for n in numbers]

        loop = towline.parallel_map(lambda n: depth(n).result(PATIENCE), range(5), on=pool)
        assert loop.result(PATIENCE) == [*range(5)]


def test_no_call_is_lost_among_random_cancellations(local_pool):
    call = batched(lambda items: [-item for item in items], on=local_pool, max_size=7)

    def client(seed):
        rng = random.Random(seed)
        for _ in range(30):
            tasks = {n: call(n) for n in rng.sample(range(1000), rng.randint(1, 12))}
            for number, task in tasks.items():
                assert (rng.random() < 0.3 and task.cancel()) or task.result(PATIENCE) == -number

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(client, range(4)))
    state = pool_state(local_pool)
    assert until(lambda: state.is_empty() and not state.calls() and not state.members)


def test_a_finished_call_keeps_no_item_alive():
    class Item:
        pass

    call, item = batched(lambda items: [os.getpid()] * len(items)), Item()
    task, reference = call(item), weakref.ref(item)
    del item
    task.result(PATIENCE)
    assert until(lambda: gc.collect() >= 0 and reference() is None)


def test_a_profile_of_any_call_has_the_batch(local_pool):
    call = together(whole_batch, local_pool, 2)
    first = call(1)
    with towline.profile() as profile:
        results([first, call(2)])
    assert "whole_batch" in profile.table()


# Bad input.


def test_methods_are_refused():
    with pytest.raises(TypeError, match="cannot take the method"):

        class Model:
            @batched(max_size=2)
            def predict(self, items):
                return items

    with pytest.raises(TypeError, match="cannot take the method"):
        batched(random.Random().choices)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"max_size": 0}, "max_size must be at least 1"),
        ({"max_wait": None}, "max_wait must be"),
        ({"by": ["tenant"]}, "by must list ContextVars"),
        ({"size": 3}, "unknown option 'size'"),
        ({"on": 3}, "`on` must be"),
    ],
)
def test_bad_options_are_refused(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        batched(**options)
