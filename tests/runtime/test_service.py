"""`Runtime`, the default runtime, and `run`."""

import asyncio
import os

import anyio
import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import Runtime, RuntimeClosed, TaskCancelled, ThreadPool, launch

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
