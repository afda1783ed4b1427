"""`parallel_for`, `parallel_map` and `parallel_reduce`."""

import operator
import os
import random
from functools import partial
from pathlib import Path

import anyio
import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import TaskCancelled, launch, parallel_for, parallel_map, parallel_reduce


def test_the_loops_are_awaitable(run, pool):
    async def main():
        return (
            await parallel_for(work.square, range(4), on=pool),
            await parallel_map(work.square, range(4), on=pool),
            await parallel_reduce(work.square, range(4), combine=operator.add, initial=0, on=pool),
        )

    assert run(main) == (None, [0, 1, 4, 9], 14)


def test_a_loop_is_a_task_that_starts_at_once(pool, gate):
    task = parallel_map(gate.hold, "ab", on=pool)
    gate.reached()
    assert isinstance(task, towline.Task) and not task.done()
    gate.open()
    assert task.result() == ["a", "b"]


@pytest.mark.parametrize("grain", [None, 1, 7, 1000])
def test_every_item_runs_exactly_once(pool, gate, grain):
    parallel_for(gate.mark, range(100), on=pool, grain=grain).result()
    assert sorted(map(int, gate.marks)) == list(range(100))


@pytest.mark.parametrize("count", [0, 1, 2, 3, 200_000])
def test_a_map_keeps_order_at_any_size(pool, count):
    assert parallel_map(operator.neg, range(count), on=pool).result() == [-i for i in range(count)]


@pytest.mark.parametrize("wrap", [list, tuple, set, iter, dict.fromkeys, bytes, partial(map, int)])
def test_items_may_be_any_finite_iterable(pool, wrap):
    assert parallel_map(work.square, wrap([1, 2, 3]), on=pool).result() == [1, 4, 9]


def test_an_iterator_is_read_whole_at_the_call(pool):
    items = iter(range(50))
    task = parallel_map(work.identity, items, on=pool)
    assert list(items) == []
    assert task.result() == list(range(50))


def test_a_loop_runs_async_functions(pool):
    async def double(x):
        await anyio.sleep(0)
        return 2 * x

    assert parallel_map(double, range(5), on=pool).result() == [0, 2, 4, 6, 8]


def test_a_few_slow_items_spread_over_the_workers_untuned(pool, gate):
    assert parallel_map(partial(gate.meet, 2), "ab", on=pool).result() == ["a", "b"]


def test_concurrency_defaults_to_the_size_that_the_user_gave_the_pool(pool_factory, gate):
    task = parallel_map(partial(gate.meet, 12), range(12), on=pool_factory("thread", 12))
    assert task.result() == list(range(12))


def test_concurrency_bounds_the_items_that_run_at_once(pool, gate):
    task = parallel_for(gate.hold, range(5), on=pool, concurrency=1, grain=1)
    gate.reached()
    work.call(pool, gate.mark, "other")
    assert gate.marks == ["0", "other"]
    gate.open()
    task.result()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_default_concurrency_follows_the_cpu_affinity(script):
    done = script("""
        import os, threading, time
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        import towline

        lock = threading.Lock()

        def alone(_):
            if not lock.acquire(blocking=False):
                return False
            time.sleep(0.005)
            lock.release()
            return True

        print(all(towline.parallel_map(alone, range(10), grain=1).result()))
    """)
    assert done.stdout == "True\n"


def test_chunked_passes_slices_and_gives_one_result_a_chunk(pool):
    task = parallel_map(work.identity, list(range(7)), on=pool, chunked=True, grain=3)
    assert task.result() == [[0, 1, 2], [3, 4, 5], [6]]


def test_chunks_without_a_grain_cover_the_array_in_order(pool):
    np = pytest.importorskip("numpy")
    array = np.arange(10_000)
    chunks = parallel_map(work.identity, array, on=pool, chunked=True).result()
    assert np.array_equal(np.concatenate(chunks), array)


def test_chunks_of_a_shared_array_are_written_in_place(local_pool):
    pytest.importorskip("numpy")
    array = towline.shared_array((1000,), "int64")
    array[:] = range(1000)
    parallel_for(
        lambda part: part.__imul__(2), array, on=local_pool, chunked=True, grain=64
    ).result()
    assert array.tolist() == list(range(0, 2000, 2))


@pytest.mark.parametrize("grain", [None, 1, 4])
def test_a_reduction_keeps_order_and_uses_initial_once(pool, grain):
    task = parallel_reduce(str, range(30), combine=operator.add, initial=">", on=pool, grain=grain)
    assert task.result() == ">" + "".join(map(str, range(30)))


@pytest.mark.parametrize(
    ("items", "options", "expected"),
    [
        ([1, 2, 3], {}, 6),
        ([5], {}, 5),
        ([], {"initial": 10}, 10),
        ([], {"initial": None}, None),
    ],
)
def test_a_reduction_needs_either_items_or_initial(pool, items, options, expected):
    assert (
        parallel_reduce(abs, items, combine=operator.add, on=pool, **options).result() == expected
    )


def test_reducing_nothing_without_initial_is_an_error(pool):
    with pytest.raises((TypeError, ValueError), match=r"empty|initial"):
        parallel_reduce(abs, [], combine=operator.add, on=pool).result()


def test_a_chunked_reduction_combines_the_chunks_results(pool):
    task = parallel_reduce(sum, range(100), combine=operator.add, on=pool, chunked=True, grain=8)
    assert task.result() == 4950


def test_an_error_in_combine_fails_the_reduction(pool):
    with pytest.raises(ZeroDivisionError):
        parallel_reduce(int, [0, 0, 0], combine=operator.truediv, on=pool, grain=1).result(PATIENCE)


def test_with_a_grain_a_reduction_is_bit_identical_for_any_workers(pool, pool_factory):
    rng = random.Random(0)
    values = [rng.uniform(-1, 1) * 10 ** rng.randrange(16) for _ in range(5000)]
    pools = [pool, *(pool_factory("thread", size) for size in (1, 3, 8))]
    tasks = [parallel_reduce(float, values, combine=operator.add, grain=37, on=p) for p in pools]
    assert len({task.result().hex() for task in tasks}) == 1


@pytest.mark.parametrize("grain", [None, 1, 10])
def test_an_error_says_where_the_loop_began_and_on_which_item(pool, grain):
    error = parallel_map(
        partial(work.fail_on, 117), range(100, 150), on=pool, grain=grain
    ).exception()
    assert type(error) is ValueError
    assert "item 17" in work.notes(error)
    assert Path(__file__).name in work.notes(error)


@pytest.mark.parametrize("error", [StopIteration, SystemExit, KeyboardInterrupt])
def test_a_control_flow_exception_fails_the_loop_rather_than_ending_it(pool, error):
    with pytest.raises(RuntimeError) as caught:
        parallel_map(work.fail, [error] * 3, on=pool, grain=3).result(PATIENCE)
    assert type(caught.value.__cause__) is error


def test_the_first_error_stops_the_loop(pool, gate):
    def job(item):
        work.fail_on(2, gate.mark(item))

    error = parallel_for(job, range(100), on=pool, concurrency=1, grain=1).exception()
    assert isinstance(error, ValueError)
    assert gate.marks == ["0", "1", "2"]


def test_further_errors_become_notes(pool, gate):
    def job(item):
        raise ValueError(gate.meet(2, item))

    error = parallel_for(job, ["left-hand", "right-hand"], on=pool, grain=1).exception()
    [other] = {"left-hand", "right-hand"} - set(error.args)
    assert other in work.notes(error)


def test_a_failed_loop_waits_for_its_running_items_and_kills_none(kind, make_pool, gate):
    def job(item):
        gate.meet(2)
        work.fail_on(0, item)
        until(gate.is_open)
        gate.mark("ended")

    pool = make_pool(2, **({"kill_after": 0.01} if kind == "process" else {}))
    task = parallel_for(job, range(2), on=pool, grain=1)
    gate.reached(2)
    with pytest.raises(TimeoutError):
        task.result(0.2)
    gate.open()
    assert isinstance(task.exception(), ValueError)
    assert gate.marks[-1] == "ended"


@pytest.mark.parametrize("grain", [None, 4])
def test_with_return_exceptions_errors_take_their_results_places(pool, grain):
    job = partial(work.fail_on, 5)
    results = parallel_map(job, range(9), on=pool, grain=grain, return_exceptions=True).result()
    assert type(results.pop(5)) is ValueError
    assert results == [0, 1, 2, 3, 4, 6, 7, 8]


def test_an_exception_that_is_returned_is_a_result(pool):
    [result] = parallel_map(KeyError, ["k"], on=pool).result()
    assert type(result) is KeyError


def test_a_cancelled_loop_starts_no_more_items_and_waits_for_the_running(run, pool, gate):
    async def main():
        task = parallel_for(partial(work.linger, gate), range(9), on=pool, concurrency=1, grain=3)

        async def wait():
            with anyio.move_on_after(0.01):
                await task
            gate.mark("released")

        await gate.async_reached()
        async with anyio.create_task_group() as group:
            group.start_soon(wait)
            await gate.async_reached(2)
            assert not task.done()
            gate.open()
        assert task.cancelled()

    run(main)
    assert gate.marks == ["started", "told", "ended", "released"]


def test_an_abandoned_loop_releases_its_waiter_at_once(pool, gate):
    task = parallel_for(gate.hold, range(9), on=pool, on_cancel="abandon")
    gate.reached()
    task.cancel()
    with pytest.raises(TaskCancelled):
        task.result(PATIENCE / 2)


def test_timeout_is_for_the_whole_loop(pool, gate):
    job = partial(work.until_cancelled, gate)
    task = parallel_map(job, range(9), on=pool, timeout=0.1, return_exceptions=True)
    assert isinstance(task.exception(PATIENCE), TimeoutError)
    assert gate.marks.count("started") == gate.marks.count("told")


def test_an_item_timeout_fails_the_loop_and_names_the_item(pool, gate):
    task = parallel_for(partial(work.until_cancelled, gate), [0], on=pool, item_timeout=0.05)
    error = task.exception(PATIENCE)
    assert isinstance(error, TimeoutError)
    assert "item 0" in work.notes(error)


def test_with_return_exceptions_an_item_timeout_costs_that_item_only(pool, gate):
    def job(item):
        return work.until_cancelled(gate) if item == 1 else (item, towline.cancelled())

    task = parallel_map(job, range(4), on=pool, item_timeout=0.5, return_exceptions=True, grain=4)
    results = task.result(PATIENCE)
    assert isinstance(results.pop(1), TimeoutError)
    assert results == [(0, False), (2, False), (3, False)]


def test_an_item_timeout_does_not_count_time_in_the_queue(make_pool, gate):
    pool = make_pool(1)
    launch.options(on=pool)(gate.hold)
    gate.reached()
    task = parallel_map(abs, [-1, -2], on=pool, item_timeout=0.4)
    longer = launch.options(on=pool, timeout=0.5)(int)
    assert isinstance(longer.exception(PATIENCE), TimeoutError)
    gate.open()
    assert task.result() == [1, 2]


def test_a_progress_callback_counts_up_to_the_total(pool):
    calls = []
    parallel_for(abs, range(20), on=pool, grain=3, progress=lambda *c: calls.append(c)).result()
    assert calls[-1] == (20, 20)
    assert calls == sorted(calls)
    assert {total for _, total in calls} == {20}


def test_a_progress_bar_goes_to_stderr(script):
    done = script("import towline; towline.parallel_for(abs, range(20), progress=True).result()")
    assert "20/20" in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize(
    "loop", [parallel_for, parallel_map, partial(parallel_reduce, combine=max)]
)
@pytest.mark.parametrize(("option", "value"), [("grain", 0), ("grain", -1), ("concurrency", 0)])
def test_a_size_below_one_is_refused_at_the_call(loop, option, value):
    with pytest.raises(ValueError, match=option):
        loop(abs, [1], **{option: value})


def test_items_that_are_not_iterable_are_refused_at_the_call():
    with pytest.raises(TypeError, match="iterable"):
        parallel_map(abs, 42)


def fail_or_hang(gate, item):
    if item:
        gate.hold()
    gate.reached()
    raise ValueError("first")


@pytest.mark.parametrize("limit", ["timeout", "item_timeout", "cancel"])
def test_a_limit_still_ends_a_hung_item_after_another_has_failed(make_processes, gate, limit):
    pool = make_processes(2, kill_after=0)
    towline.Runtime({"warm": pool})._start()
    options = {} if limit == "cancel" else {limit: 1.5}
    task = towline.parallel_map(partial(fail_or_hang, gate), [0, 1], on=pool, grain=1, **options)
    if limit == "cancel":
        until(lambda: "stopping" in repr(task))
        task.cancel()
    with pytest.raises((ValueError, TimeoutError)):
        task.result()
    assert not gate.is_open()
    assert "gave up" not in str(getattr(task.exception(), "__notes__", ""))


def test_callbacks_that_nothing_would_await_are_refused():
    async def add(a, b):
        return a + b

    with pytest.raises(TypeError, match="combine must be a plain function"):
        towline.parallel_reduce(abs, [1, 2], add)
    with pytest.raises(TypeError, match="progress must be a plain function"):
        towline.parallel_for(abs, [1, 2], progress=add)
