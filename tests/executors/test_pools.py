"""What every pool promises."""

import asyncio
import concurrent.futures
import os
import threading

import psutil
import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import Overloaded, ProcessPool, Runtime, RuntimeClosed, ThreadPool, launch


def is_alive(worker):
    pid, thread = worker
    if pid == os.getpid():
        return thread in {t.native_id for t in threading.enumerate()}
    return psutil.pid_exists(pid)


def test_max_workers_bounds_the_running_tasks(make_pool, gate):
    with Runtime({"p": make_pool(2)}) as runtime:
        tasks = [launch.options(on="p")(gate.hold, i) for i in range(5)]
        gate.reached(2)
        stats = runtime.stats()["p"]
        assert (stats["running"], stats["queued"], len(gate.marks)) == (2, 3, 2)
        gate.open()
    assert [task.result() for task in tasks] == list(range(5))


def test_a_slow_task_holds_up_nothing_while_another_worker_is_free(pool, gate):
    slow = launch.options(on=pool)(gate.hold)
    tasks = [launch.options(on=pool)(abs, -i) for i in range(100)]
    assert [task.result(PATIENCE / 2) for task in tasks] == list(range(100))
    assert not slow.done()


def test_higher_priority_goes_first_and_equals_keep_their_order(make_pool, gate):
    pool = make_pool(1)
    launch.options(on=pool)(gate.hold, "first")
    gate.reached()
    priorities = {"low": -1, "plain": 0, "high": 5, "plain too": 0, "high too": 5}
    for label, priority in priorities.items():
        launch.options(on=pool, priority=priority)(gate.mark, label)
    gate.open()
    gate.reached(6)
    assert gate.marks == ["first", "high", "high too", "plain", "plain too", "low"]


@pytest.mark.parametrize("max_queued", [0, 2])
def test_a_full_pool_refuses_work_until_there_is_room(make_pool, gate, max_queued):
    go = launch.options(on=make_pool(1, max_queued=max_queued))
    tasks = [go(gate.hold) for _ in range(1 + max_queued)]
    with pytest.raises(Overloaded):
        go(int).result(PATIENCE)
    gate.open()
    for task in tasks:
        task.result()
    assert [go(abs, -i).result() for i in range(50)] == list(range(50))


def test_cancelling_queued_work_makes_room(make_pool, gate):
    go = launch.options(on=make_pool(1, max_queued=1))
    go(gate.hold)
    gate.reached()
    go(int).cancel()
    admitted = go(abs, -1)
    gate.open()
    assert admitted.result() == 1


def test_work_waits_for_work_to_any_depth_on_one_worker_with_no_queue(kind, make_pool):
    with Runtime({kind: make_pool(1, max_queued=0)}):
        assert work.call(kind, work.descend, kind, 200) == 200
        assert work.call(kind, work.async_descend, kind, 10) == 10
        assert work.call(kind, work.count_leaves, kind, 4) == 81


def test_loops_and_streams_nest_on_one_worker(kind, make_pool):
    def row(n):
        with towline.stream(abs, range(n), on=kind) as results:
            return sum(results) + sum(towline.parallel_map(abs, range(n), on=kind).result())

    with Runtime({kind: make_pool(1)}):
        assert towline.parallel_map(row, range(4), on=kind).result(PATIENCE) == [0, 0, 2, 6]


def test_waiting_for_a_task_that_is_not_a_child_does_not_deadlock(pool_factory, gate):
    def waiter():
        gate.hold()
        return siblings[0].result(PATIENCE)

    go = launch.options(on=pool_factory("thread", 1))
    task = go(waiter)
    siblings = [go(abs, -1)]
    gate.open()
    assert task.result() == 1


def test_the_initializer_runs_once_before_a_workers_tasks(make_pool, gate):
    pool = make_pool(1, initializer=gate.mark, initargs=("init",))
    for _ in range(2):
        work.call(pool, gate.mark, "task")
    assert gate.marks == ["init", "task", "task"]


def test_a_failing_initializer_fails_the_work_and_says_why(make_pool):
    with pytest.raises((OSError, towline.TowlineError)) as caught:
        work.call(make_pool(1, initializer=work.fail, initargs=(OSError, "no model")), int)
    assert "no model" in f"{caught.value} {caught.value.__cause__}"


def test_a_worker_retires_after_its_quota_of_tasks(make_pool, gate):
    pool = make_pool(1, max_tasks_per_worker=2, initializer=gate.mark)
    tasks = [launch.options(on=pool)(work.where) for _ in range(4)]
    a, b, c, d = (task.result() for task in tasks)
    assert a == b != c == d
    assert len(gate.marks) >= 2


def test_an_idle_worker_retires_and_the_pool_goes_on(make_pool):
    pool = make_pool(1, idle_timeout=0.05)
    worker = work.call(pool, work.where)
    until(lambda: not is_alive(worker))
    assert work.call(pool, work.where) != worker


def test_leaving_a_pool_finishes_its_work_and_ends_its_workers(make_pool):
    with make_pool(1) as pool:
        tasks = [launch.options(on=pool)(work.where) for _ in range(10)]
    [worker] = {task.result(0) for task in tasks}
    until(lambda: not is_alive(worker))
    with pytest.raises(RuntimeClosed):
        pool.submit(int).result(PATIENCE)


def test_submit_returns_a_real_future_and_carries_state(pool):
    with work.bound(work.request, "r1"):
        futures = [pool.submit(work.get_request), pool.submit(work.fail, KeyError)]
    assert isinstance(pool, concurrent.futures.Executor)
    assert all(isinstance(future, concurrent.futures.Future) for future in futures)
    assert concurrent.futures.wait(futures, PATIENCE).done == set(futures)
    assert futures[0].result() == "r1"
    assert isinstance(futures[1].exception(), KeyError)


def test_executor_map_keeps_order(pool):
    assert list(pool.map(pow, [2, 3, 4], [1, 2, 3])) == [2, 9, 64]


def test_a_cancelled_future_never_starts(make_pool, gate):
    pool = make_pool(1)
    pool.submit(gate.hold, "first")
    gate.reached()
    assert pool.submit(gate.mark, "cancelled").cancel()
    gate.open()
    pool.submit(gate.mark, "last").result()
    assert gate.marks == ["first", "last"]


def test_shutdown_can_cancel_queued_futures_and_spare_the_running(make_pool, gate):
    pool = make_pool(1)
    running = pool.submit(gate.hold, "x")
    gate.reached()
    queued = pool.submit(int)
    pool.shutdown(wait=False, cancel_futures=True)
    gate.open()
    assert running.result(PATIENCE) == "x"
    assert until(queued.cancelled)


async def test_run_in_executor_carries_state(pool):
    with work.bound(work.request, "r1"):
        assert await asyncio.get_running_loop().run_in_executor(pool, work.get_request) == "r1"


def test_a_thread_pool_can_be_the_loops_default_executor():
    async def main():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPool(1))
        work.request.set("r1")
        return await loop.run_in_executor(None, work.get_request)

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        assert runner.run(main()) == "r1"


@pytest.mark.parametrize("cls", [ThreadPool, ProcessPool])
@pytest.mark.parametrize(
    ("option", "value"), [("max_workers", 0), ("max_queued", -1), ("max_tasks_per_worker", 0)]
)
def test_a_bad_size_is_refused(cls, option, value):
    with pytest.raises(ValueError, match=option):
        cls(**{option: value})
