"""`Runtime`, the default runtime, and `run`."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import Runtime, RuntimeClosed, TaskCancelled, ThreadPool, launch
from towline.executors.pool import pool_state

COUNTS = ["workers", "queued", "running", "done", "failed", "cancelled"]


def test_a_name_means_the_current_runtimes_pool_until_the_block_ends(make_pool):
    pool = make_pool(1)
    with Runtime({"io": pool}):
        assert work.call("io", work.where) == work.call(pool, work.where)
    with pytest.raises(ValueError, match="io"):
        work.call("io", int)


def test_the_runtime_is_current_for_the_whole_process():
    with ThreadPool(1) as outsider, Runtime({"io": ThreadPool(1)}):
        assert outsider.submit(work.call, "io", abs, -1).result() == 1


def test_runtimes_nest():
    with Runtime({"thread": ThreadPool(1)}):
        outer = launch(work.where).result()
        with Runtime({"thread": ThreadPool(1)}):
            assert launch(work.where).result() != outer
        assert launch(work.where).result() == outer


def test_a_runtime_makes_the_default_pools_that_it_was_not_given():
    with Runtime({}):
        assert work.call("thread", os.getpid) == os.getpid()
        assert work.call("process", os.getpid) != os.getpid()


def test_entering_starts_every_worker_and_runs_its_initializer(make_pool, gate):
    with Runtime({"p": make_pool(2, initializer=gate.mark, initargs=("ready",))}) as runtime:
        assert gate.marks == ["ready", "ready"]
        assert runtime.stats()["p"]["workers"] == 2


def test_leaving_drains_running_and_queued_work_then_closes(make_pool, gate):
    pool = make_pool(1)
    with Runtime({"p": pool}):
        tasks = [launch.options(on="p")(gate.hold, i) for i in range(20)]
        gate.open()
    assert [task.result(0) for task in tasks] == list(range(20))
    with pytest.raises(RuntimeClosed):
        work.call(pool, int)


def test_draining_does_not_block_the_event_loop(run, gate):
    async def main():
        async def release():
            gate.open()

        async with anyio.create_task_group() as group, Runtime({"p": ThreadPool(1)}):
            task = launch.options(on="p")(gate.hold, "x")
            group.start_soon(release)
        return task.result(0)

    assert run(main) == "x"


def test_work_that_outlasts_the_drain_timeout_is_cancelled(make_pool, gate):
    with Runtime({"p": make_pool(1)}, drain_timeout=0.05):
        running = launch.options(on="p")(work.until_cancelled, gate)
        gate.reached()
        queued = launch.options(on="p")(gate.mark, "queued")
    for task in (running, queued):
        with pytest.raises((TaskCancelled, RuntimeClosed)):
            task.result(PATIENCE)
    assert "queued" not in gate.marks


def test_stats_follow_each_task_through_its_life(make_pool, gate):
    def counts():
        return [runtime.stats()["p"][key] for key in COUNTS]

    with Runtime({"p": make_pool(1)}) as runtime:
        go = launch.options(on="p")
        go(gate.hold)
        gate.reached()
        tasks = [go(int), go(work.fail), go(int)]
        assert counts() == [1, 3, 1, 0, 0, 0]
        tasks[0].cancel()
        gate.open()
        tasks[1].exception()
        assert until(lambda: counts() == [1, 0, 0, 2, 1, 1])


def test_run_calls_main_on_uvloop_and_drains_what_it_left(gate):
    async def main(a, b):
        left = launch(gate.hold, "left")
        gate.open()
        return type(asyncio.get_running_loop()).__module__, await launch(pow, a, b), left

    module, result, left = towline.run(main, 2, 3)
    assert (module.partition(".")[0], result, left.result(0)) == ("uvloop", 8, "left")


def test_run_raises_what_main_raises():
    async def main():
        await launch(work.fail, KeyError)

    with pytest.raises(KeyError):
        towline.run(main)


def test_the_default_thread_pool_holds_32_blocking_calls(gate):
    tasks = [launch(gate.meet, 32, i) for i in range(32)]
    assert [task.result() for task in tasks] == list(range(32))


def test_the_default_runtime_drains_quietly_at_exit(script, kind):
    done = script(f"""
        import time, towline

        def job():
            time.sleep(0.1)
            print("finished", flush=True)

        towline.launch.options(on={kind!r})(job)
    """)
    assert (done.stdout, done.stderr) == ("finished\n", "")


def test_a_forked_child_gets_its_own_runtime_and_spares_the_parents(script, kind):
    done = script(f"""
        import os, sys
        from support.work import call

        worker = call({kind!r}, os.getpid)
        if (child := os.fork()) == 0:
            sys.exit(0 if call({kind!r}, os.getpid) != worker else 1)
        print(os.waitpid(child, 0)[1], call({kind!r}, abs, -1))
    """)
    assert done.stdout == "0 1\n"


async def test_overlapping_runtimes_each_get_the_work_of_their_own_block():
    barrier = asyncio.Barrier(2)

    async def use(name):
        async with towline.Runtime({name: towline.ThreadPool(1)}) as runtime:
            await barrier.wait()
            await towline.launch.options(on=name)(int)
            await towline.launch(int)
            await barrier.wait()
        return {pool: counts["done"] for pool, counts in runtime.stats().items()}

    assert await asyncio.gather(use("a"), use("b")) == [
        {"a": 1, "thread": 1},
        {"b": 1, "thread": 1},
    ]


def test_an_unseen_error_that_is_still_held_at_exit_is_logged(script):
    done = script("""
        import towline
        held = towline.launch(lambda: 1 / 0)
    """)
    assert "nobody looked" in done.stderr and "ZeroDivisionError" in done.stderr
    assert "Exception ignored" not in done.stderr


def test_ready_lets_callers_in_by_turns_and_none_is_refused(run, make_pool):
    pool, order = make_pool(1, max_queued=1), []

    async def caller(number, task_status):
        task_status.started()
        await pool.ready()
        order.append(number)
        await launch.options(on=pool)(int)

    async def main():
        async with anyio.create_task_group() as group:
            for number in range(50):
                await group.start(caller, number)

    run(main)
    assert sorted(order) == list(range(50)) and not pool_state(pool)._ready_queues


async def test_ready_survives_a_caller_that_gives_up_and_ends_with_the_pool(make_pool, gate):
    pool = make_pool(1, max_queued=0)
    launch.options(on=pool)(gate.hold)
    first, *rest = [asyncio.create_task(pool.ready()) for _ in range(3)]
    await asyncio.sleep(0)
    first.cancel()
    pool.shutdown(wait=False)
    errors = await asyncio.gather(*rest, return_exceptions=True)
    assert [isinstance(error, RuntimeClosed) for error in errors] == [True, True]


def test_a_task_need_not_wait_for_the_room_that_it_takes_itself(pool_factory):
    pool = pool_factory("thread", 1, max_queued=0)
    assert launch.options(on=pool, timeout=PATIENCE)(pool.ready).result() is None


def test_a_high_priority_task_overtakes_a_loop_at_its_next_chunk(make_pool, gate):
    pool = make_pool(1)
    loop = towline.parallel_for(gate.hold, range(10), on=pool, grain=1, concurrency=4)
    gate.reached()
    urgent = launch.options(on=pool, priority=1)(gate.mark, "urgent")
    until(lambda: pool_state(pool).stats()["queued"] == 4)
    gate.open()
    loop.result(), urgent.result()
    assert gate.marks.index("urgent") == 1


def test_a_drain_admits_subtasks_and_nothing_else(kind, make_pool, gate):
    def parent():
        gate.hold()
        return work.call(kind, abs, -1)

    def outsider():
        until(lambda: pool_state(pool).phase)
        with pytest.raises(RuntimeClosed):
            work.call(pool, int)
        gate.open()

    pool = make_pool(1)
    with ThreadPoolExecutor(1) as outside, Runtime({kind: pool}):
        task, refused = launch.options(on=kind)(parent), outside.submit(outsider)
    assert (task.result(0), refused.result()) == (1, None)


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_shutdown_names_what_was_still_running_first(make_pool, gate, caplog, timeout):
    with Runtime({"p": make_pool(1)}, drain_timeout=timeout), towline.DebugInfoGuard(request="r1"):
        launch.options(on="p", name="slow")(work.until_cancelled, gate)
        gate.reached()
        for _ in range(30):
            launch.options(on="p")(int)
    head, first, *_, last = caplog.messages[0].splitlines()
    assert "cancelled 31 " in head and "11 more" in last
    assert all(part in first for part in ("'slow', running on 'p'", __file__, "request='r1'"))


def test_shutdown_names_a_deaf_task_and_ends_the_subtasks_that_it_went_on_to_launch(gate, caplog):
    def deaf():
        work.until_cancelled(gate)
        late.append(launch.options(on="p")(int))
        gate.hold()

    late = []
    with Runtime({"p": ThreadPool(1)}, drain_timeout=0):
        launch.options(on="p", name="deaf")(deaf)
        gate.reached()
    assert "'deaf', stopping" in caplog.messages[-1] and late[0].cancelled()


def test_tasks_lists_unfinished_work_with_a_loop_as_one(make_pool, gate):
    with Runtime({"p": make_pool(1)}) as runtime:
        with towline.DebugInfoGuard(request="r1"):
            launch.options(on="p", name="first")(gate.hold)
        gate.reached()
        launch.options(on="p")(int)
        towline.parallel_for(abs, range(9), on="p", concurrency=3)
        tasks = runtime.tasks()
        gate.open()
    assert [(t.name, t.pool, t.state, dict(t.debug_info)) for t in tasks] == [
        ("first", "p", "running", {"request": "r1"}),
        ("int", "p", "queued", {}),
        ("abs", "p", "running", {}),
    ]
    assert all(t.site.startswith(__file__) for t in tasks) and tasks[0].age > tasks[1].age
    assert runtime.tasks() == []


def test_shutdown_releases_the_waiters_of_a_loop_whose_item_hangs(gate):
    with towline.Runtime(drain_timeout=0):
        loop = towline.parallel_for(gate.hold, [1])
        gate.reached()
    assert loop.cancelled()


@pytest.mark.parametrize("pool", ["ThreadPool", "ProcessPool"])
def test_work_that_was_only_submitted_is_drained_at_exit(script, pool):
    done = script(f"""
        import towline

        pool = towline.{pool}(1)
        pool.submit(sum, range(5_000_000))
        pool.submit(print, "finished", flush=True)
    """)
    assert done.stdout == "finished\n"
