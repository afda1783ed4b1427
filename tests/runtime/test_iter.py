"""`launch.iter`: a generator on a worker, and its reader here."""

import asyncio
import gc
import itertools
import os
import random
import threading
import time
import traceback

import anyio
import numpy as np
import psutil
import pytest
from support import cluster, work
from support.sync import PATIENCE, async_until, until

import towline
from towline import TowlineError, WorkerCrashed, launch
from towline.executors.dask import relay
from towline.executors.generators import call as generator_call
from towline.executors.pool import pool_state
from towline.streams import sources
from towline.testing import inline


def count_up(gate=None, stop=None):
    try:
        for number in itertools.islice(itertools.count(), stop):
            if gate:
                gate.mark(number)
            yield number
    finally:
        if gate:
            gate.mark("closed")


async def count_up_async(gate=None, stop=None):
    try:
        for number in itertools.islice(itertools.count(), stop):
            await asyncio.sleep(0)
            if gate:
                gate.mark(number)
            yield number
    finally:
        await asyncio.sleep(0.05)  # a cancellation that came late would cut this short
        if gate:
            gate.mark("closed")


both_kinds = pytest.mark.parametrize("generator", [count_up, count_up_async])


def task_of(items):
    return iter(items).task


@both_kinds
def test_items_come_in_order(pool, generator):
    with launch.options(on=pool).iter(generator, stop=500) as items:
        assert list(items) == [*range(500)]
        assert list(items) == []


@both_kinds
def test_items_can_be_awaited_on_any_loop(pool, run, generator):
    async def main():
        async with launch.options(on=pool).iter(generator, stop=500) as items:
            return [await anext(items)] + [item async for item in items]

    assert run(main) == [*range(500)]


def test_it_gives_the_same_kind_of_object_as_a_stream():
    assert type(launch.iter(range, 1)) is type(towline.stream(abs, []))


def test_an_item_arrives_while_its_generator_is_blocked(pool, gate):
    def burst():
        yield from range(50)
        yield gate.hold()

    with launch.options(on=pool).iter(burst) as items:
        assert [next(items) for _ in range(50)] == [*range(50)]
        gate.open()
        assert list(items) == ["held"]


def test_it_runs_under_the_callers_state(pool):
    def states():
        for _ in range(2):
            yield work.request.get(), towline.is_grad_enabled()

    with work.bound(work.request, "r1"), towline.no_grad():
        stream = launch.options(on=pool).iter(states)
    with stream as items:
        assert list(items) == [("r1", False)] * 2


@both_kinds
def test_a_reader_that_stops_closes_the_generator(pool, gate, generator):
    with launch.options(on=pool).iter(generator, gate) as items:
        assert next(items) == 0
    assert gate.marks[-1] == "closed"
    assert list(items) == []


@both_kinds
@pytest.mark.parametrize("window", [1, 10])
def test_a_generator_is_at_most_a_window_ahead(pool, gate, generator, window):
    with launch.options(on=pool, window=window).iter(generator, gate) as items:
        for taken in range(1, 60):
            next(items)
            assert len(gate.marks) <= taken + window
        gate.reached(60)
    assert len(gate.marks) - 1 <= 59 + window


def test_a_reader_that_stops_costs_no_worker(make_processes, gate):
    def slow_to_close():
        try:
            yield from itertools.repeat(os.getpid())
        finally:
            time.sleep(0.2)
            gate.mark("closed")

    pool = make_processes(kill_after=0)
    with launch.options(on=pool).iter(slow_to_close) as items:
        pid = next(items)
    assert gate.marks == ["closed"] and work.call(pool, os.getpid) == pid
    assert pool_state(pool).stats()["cancelled"] == 1


def test_a_generator_that_hangs_is_killed_after_its_grace(make_processes, gate, monkeypatch):
    def hanging():
        yield os.getpid()
        gate.hold()

    monkeypatch.setattr(generator_call, "GRACE", 0.01)
    pool = make_processes(kill_after=0)
    with launch.options(on=pool).iter(hanging) as items:
        pid = next(items)
        gate.reached()
    assert work.call(pool, os.getpid) != pid


def test_a_cancelled_reader_leaves_at_once_and_the_generator_closes(local_pool, run, make_gate):
    step, log = make_gate(), make_gate()

    def slow():
        try:
            yield step.hold()
            log.mark("went on")
        finally:
            log.mark("closed")

    async def read():
        async with launch.options(on=local_pool).iter(slow) as items:
            await anext(items)

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(read)
            await step.async_reached()
            group.cancel_scope.cancel()
        assert not log.marks
        local_pool.submit(int).result()  # by then its worker has been told
        step.open()
        await async_until(lambda: log.marks)

    run(main)
    assert log.marks == ["closed"]


def test_an_error_follows_the_items_so_far(pool):
    def failing():
        yield from range(100)
        raise KeyError("at last")

    got = []
    with launch.options(on=pool).iter(failing) as items, pytest.raises(KeyError) as caught:
        got.extend(items)
    assert got == [*range(100)] and "test_iter.py" in work.notes(caught.value)
    assert {at.filename for at in traceback.extract_tb(caught.value.__traceback__)} == {__file__}


def test_a_timeout_follows_the_items_so_far(local_pool, gate):
    def slow():
        yield 1
        yield gate.hold()

    with launch.options(on=local_pool, timeout=1000).iter(slow) as items:
        gate.reached()
        until(task_of(items).source.has_items)
        task_of(items).time_out()
        assert next(items) == 1
        with pytest.raises(TimeoutError):
            next(items)


@pytest.mark.parametrize("count", [1, 3, 50])
def test_a_crash_follows_the_items_so_far_and_is_not_retried(make_processes, gate, count):
    def crashing():
        gate.mark()
        yield from range(count)
        work.die()

    got, go = [], launch.options(on=make_processes(), retries=3)
    with go.iter(crashing) as items, pytest.raises(WorkerCrashed, match="SIGKILL"):
        until(task_of(items).is_done)
        got.extend(items)
    assert got == [*range(count)] and len(gate.marks) == 1


def test_a_crash_on_dask_is_not_run_again(gate):
    def crashing():
        yield gate.mark("started")
        until(gate.is_open)
        os._exit(1)

    with (
        cluster.client() as client,
        towline.DaskPool(client) as pool,
        launch.options(on=pool, retries=3).iter(crashing) as items,
    ):
        assert next(items) == "started"
        gate.open()
        with pytest.raises(WorkerCrashed):
            next(items)
        assert work.call(pool, abs, -1) == 1
    assert gate.marks == ["started"]


@pytest.mark.parametrize("pool", ["dask"], indirect=True)
def test_a_dask_relay_that_misses_every_answer_loses_no_item(pool, monkeypatch):
    async def unanswered(self, *request, **options):
        await ask(self, *request, **options)

    ask = relay.Relay._ask
    monkeypatch.setattr(relay.Relay, "_ask", unanswered)
    with launch.options(on=pool).iter(range, 5) as items:
        assert list(items) == [*range(5)]


@pytest.mark.parametrize("make", ["launch.iter(count)", "towline.stream(abs, count())"])
def test_a_stream_that_is_still_open_does_not_hold_up_the_exit(script, make):
    source = f"""
        import towline
        from itertools import count
        from towline import launch

        def numbers():
            with {make} as items:
                yield from items

        print(next(held := numbers()))
    """
    done = script(source, timeout=PATIENCE)
    assert (done.stdout, done.stderr) == ("0\n", "")


def test_it_is_retried_only_before_its_first_item(pool, gate):
    def flaky():
        gate.mark()
        if len(gate.marks) > 1:
            yield "item"
        raise OSError(len(gate.marks))

    with launch.options(on=pool, retries=5, retry_on=OSError).iter(flaky) as items:
        assert next(items) == "item"
        with pytest.raises(OSError, match="2"):
            next(items)


def mixed(seed):
    rng = random.Random(seed)
    rare = [(), b"x" * 300, "é" * 200, "y" * 70_000, [1.5] * 100, 10**700, range(3), bytes(300_000)]
    for number in range(5000):
        common = [number, f"t{number}", None, (number, "a"), {"n": number}, b"b"]
        yield rng.choice(rare if rng.random() < 0.01 else common)


@pytest.mark.parametrize("window", [1, 3, 64, 10**6])
def test_items_of_all_sizes_keep_their_order(processes, window):
    with launch.options(on=processes, window=window).iter(mixed, window) as items:
        assert list(items) == list(mixed(window))


def test_large_items_use_shared_memory_and_few_are_ahead(make_processes, gate, run):
    def arrays():
        for number in range(30):
            gate.mark()
            yield np.full(2**18, number)

    async def main():
        async with launch.options(on=make_processes()).iter(arrays) as items:
            kept = []
            async for array in items:
                assert len(gate.marks) <= len(kept) + 4
                assert not array.flags.owndata
                kept.append(array if len(kept) % 3 == 0 else array.copy())
        return kept

    assert all((array == number).all() for number, array in enumerate(run(main)))


def test_a_stream_leaves_nothing_open(make_processes):
    def read():
        with go.iter(range, 10**9) as items:
            assert sum(itertools.islice(items, 1000)) == 499500

    pool = make_processes()
    go, worker = launch.options(on=pool), psutil.Process(work.call(pool, os.getpid))
    read()
    gc.collect()
    before = psutil.Process().num_fds() + worker.num_fds()
    for _ in range(20):
        read()
    until(lambda: psutil.Process().num_fds() + worker.num_fds() <= before)


@pytest.mark.parametrize("bad", [work.WontPickle, work.WontUnpickle])
def test_an_item_that_cannot_travel_fails_in_its_place(processes, gate, bad):
    def spoilt():
        try:
            yield 1
            yield bad()
            yield from itertools.count()
        finally:
            gate.mark("closed")

    with launch.options(on=processes).iter(spoilt) as items:
        assert next(items) == 1
        with pytest.raises(TowlineError, match="refuses to travel"):
            next(items)
        assert list(items) == []
    assert gate.marks == ["closed"]


def test_inline_items_are_pickled(processes):
    def same_list():
        buffer = [os.getpid()]
        yield buffer
        buffer.clear()
        yield work.WontPickle()

    with inline(), launch.options(on=processes).iter(same_list) as items:
        until(task_of(items).is_done)
        assert next(items) == [os.getpid()]
        with pytest.raises(TowlineError, match="refuses to travel"):
            next(items)


def test_a_task_can_read_a_generator_on_its_own_pool(make_pool):
    def outer(on):
        with launch.options(on=on).iter(range, 500) as items:
            return sum(items)

    pool = make_pool(1)
    on = pool if isinstance(pool, towline.ThreadPool) else "process"
    assert work.call(pool, outer, on) == 124750


def test_a_thread_that_waits_for_its_reader_holds_no_slot():
    with towline.ThreadPool(1) as pool, launch.options(on=pool).iter(count_up) as items:
        assert work.call(pool, abs, -next(items)) == 0


def test_a_reader_that_deadlocks_a_process_pool_is_warned(make_processes, monkeypatch, caplog):
    monkeypatch.setattr(sources, "_PATIENCE", 0.01)
    go = launch.options(on=make_processes(1))
    with go.iter(count_up) as items:
        task = go(abs, next(items))
        until(lambda: "that is a deadlock" in caplog.text)
    assert task.result(PATIENCE) == 0


def test_it_is_counted_and_profiled_as_one_task(make_pool):
    pool = make_pool()
    with towline.profile() as profile, launch.options(on=pool).iter(count_up, stop=3) as items:
        assert len(list(items)) == 3
    assert pool_state(pool).stats()["done"] == 1
    assert "count_up" in profile.table()


def test_a_full_pool_refuses_it(make_pool, gate):
    pool = make_pool(1, max_queued=0)
    launch.options(on=pool)(gate.hold)
    with pytest.raises(towline.Overloaded), launch.options(on=pool).iter(range, 1):
        pass


async def not_a_generator():
    pass


@pytest.mark.parametrize("fn", [int, str, not_a_generator])
def test_a_function_that_gives_no_items_is_an_error(fn):
    with launch.iter(fn) as items, pytest.raises(TypeError, match="have it `yield`"):
        next(items)


def test_it_needs_its_block():
    with pytest.raises(RuntimeError, match=r"with launch\.iter"):
        list(launch.iter(range, 1))
    with pytest.raises(TypeError, match="pass the function"):
        launch.iter(count_up())


def test_a_plain_launch_of_a_generator_function_gives_the_generator():
    def here():
        yield threading.get_ident()

    assert list(launch(here).result(PATIENCE)) == [threading.get_ident()]
