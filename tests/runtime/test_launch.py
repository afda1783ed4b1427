"""`launch` and its `Task`, on every event loop and on none."""

import asyncio
import gc
import os
import threading
import traceback
from pathlib import Path

import anyio
import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import TaskCancelled, launch


def test_awaiting_gives_the_result_as_often_as_asked(run, pool):
    async def main():
        task = launch.options(on=pool)(pow, 2, 5)
        return isinstance(task, towline.Task), await task, await task, task.result()

    assert run(main) == (True, 32, 32, 32)


def test_awaiting_raises_the_error_as_often_as_asked(run, pool):
    async def main():
        task = launch.options(on=pool)(work.fail, KeyError, "k")
        for _ in range(2):
            with pytest.raises(KeyError, match="k"):
                await task

    run(main)


def test_many_awaiters_share_one_task_while_the_loop_keeps_running(run, pool, gate):
    async def main():
        task, results = launch.options(on=pool)(gate.hold, "x"), []

        async def wait():
            results.append(await task)

        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(wait)
            await anyio.wait_all_tasks_blocked()
            gate.open()
        return results

    assert run(main) == ["x"] * 3


def test_finishing_never_needs_the_callers_loop(run, pool):
    async def main():
        return launch.options(on=pool)(work.square, 3).result(PATIENCE)

    assert run(main) == 9


def test_a_task_outlives_the_loop_that_launched_it(run, pool, gate):
    async def start():
        return [launch.options(on=pool)(gate.hold, "x")]

    async def finish():
        gate.open()
        return await task

    [task] = run(start)
    assert run(finish) == "x"


def test_work_starts_without_being_awaited(pool, gate):
    task = launch.options(on=pool)(gate.hold, "x")
    gate.reached()
    assert not task.done()
    gate.open()
    assert task.result() == "x"
    assert (task.done(), task.cancelled(), task.exception()) == (True, False, None)


def test_the_default_is_another_thread_of_this_process():
    pid, thread = launch(work.where).result()
    assert pid == os.getpid()
    assert thread != threading.get_native_id()


def test_every_keyword_goes_to_the_function(pool):
    keywords = dict.fromkeys(["on", "timeout", "name", "priority", "fn", "self", "device"], 1)
    assert launch(dict, **keywords).result() == keywords
    assert launch.options(on=pool)(dict, **keywords).result() == keywords


def test_options_can_be_kept_and_do_not_change_launch(processes):
    remote = launch.options(on=processes)
    assert os.getpid() not in {remote(os.getpid).result() for _ in range(3)}
    assert launch(os.getpid).result() == os.getpid()


async def test_asyncio_accepts_a_task_wherever_it_takes_a_coroutine(pool):
    go = launch.options(on=pool)
    assert await asyncio.gather(*(go(abs, -i) for i in range(500))) == list(range(500))
    assert await asyncio.wait_for(go(abs, -1), PATIENCE) == 1
    assert await asyncio.create_task(go(abs, -2)) == 2
    async with asyncio.TaskGroup() as group:
        child = group.create_task(go(abs, -3))
    assert child.result() == 3


def test_many_threads_can_launch_at_once(pool):
    barrier, results = threading.Barrier(4, timeout=PATIENCE), {}

    def caller(n):
        barrier.wait()
        tasks = [launch.options(on=pool)(work.identity, (n, i)) for i in range(200)]
        results[n] = [task.result(PATIENCE) for task in tasks]

    threads = [threading.Thread(target=caller, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: [(n, i) for i in range(200)] for n in range(4)}


@pytest.mark.parametrize("method", ["result", "exception"])
def test_giving_up_on_a_blocking_wait_does_not_cancel(pool, gate, method):
    task = launch.options(on=pool)(gate.hold, "x")
    with pytest.raises(TimeoutError):
        getattr(task, method)(timeout=0.01)
    assert not task.done()
    gate.open()
    assert task.result() == "x"


def test_done_callbacks_get_the_task_even_after_one_fails(pool, gate):
    task, seen = launch.options(on=pool)(gate.hold), []
    task.add_done_callback(lambda _: 1 / 0)
    task.add_done_callback(lambda t: seen.append((t is task, t.done(), threading.get_ident())))
    gate.open()
    [(same, done, thread)] = until(lambda: seen)
    assert same and done
    assert thread != threading.get_ident()


def test_a_callback_on_a_finished_task_runs_at_once(pool):
    task, seen = launch.options(on=pool)(int), []
    task.result()
    task.add_done_callback(seen.append)
    assert seen == [task]


def test_an_async_function_runs_on_the_workers_own_uvloop(run, pool):
    async def job(x):
        await asyncio.sleep(0)
        return x, type(asyncio.get_running_loop()).__module__, work.where()

    async def main():
        return await launch.options(on=pool)(job, 7)

    x, module, place = run(main)
    assert (x, module.partition(".")[0]) == (7, "uvloop")
    assert place != work.where()


def test_an_async_functions_error_arrives(pool):
    async def job():
        await asyncio.sleep(0)
        raise KeyError("late")

    assert isinstance(launch.options(on=pool)(job).exception(), KeyError)


def test_an_error_brings_the_workers_traceback_and_the_launch_site(pool):
    with pytest.raises(ValueError, match="bad 1") as caught:
        launch.options(on=pool)(work.fail_on, 1, 1).result()
    assert "in fail_on" in "".join(traceback.format_exception(caught.value))
    assert Path(__file__).name in work.notes(caught.value)


def test_an_error_names_its_task_once_however_often_it_is_read(pool):
    task = launch.options(on=pool, name="decode-frame")(work.fail)
    first = work.notes(task.exception())
    with pytest.raises(ValueError):
        task.result()
    assert "decode-frame" in first
    assert work.notes(task.exception()) == first


def test_an_error_keeps_its_cause(pool):
    def job():
        raise ValueError("outer") from KeyError("inner")

    assert isinstance(launch.options(on=pool)(job).exception().__cause__, KeyError)


@pytest.mark.parametrize(
    "make",
    [
        lambda: work.TwoArgumentError(404, "gone"),
        lambda: work.KeywordError(404, "gone", retry=True),
    ],
    ids=["two arguments", "keyword only"],
)
def test_an_error_with_a_custom_constructor_arrives_as_itself(pool, make):
    error, expected = launch.options(on=pool)(work.fail, make).exception(PATIENCE), make()
    assert type(error) is type(expected)
    assert (error.args, error.code, error.reason) == (expected.args, 404, "gone")


@pytest.mark.parametrize("error", [StopIteration, SystemExit, KeyboardInterrupt])
def test_control_flow_exceptions_arrive_as_the_cause_of_a_runtime_error(run, pool, error):
    async def main():
        with pytest.raises(RuntimeError) as caught:
            await launch.options(on=pool)(work.fail, error)
        return caught.value

    assert type(run(main).__cause__) is error


def test_control_flow_exceptions_cost_no_worker(make_pool):
    async def async_fail(error):
        raise error

    go = launch.options(on=make_pool(1))
    worker = go(work.where).result()
    for error in (StopIteration, SystemExit, KeyboardInterrupt):
        for fn in (work.fail, async_fail):
            assert isinstance(go(fn, error).exception(PATIENCE), RuntimeError)
    assert go(work.where).result() == worker


def test_only_an_error_that_nobody_looks_at_is_logged(make_pool, caplog):
    pool = make_pool(1)
    seen = launch.options(on=pool)(work.fail, ValueError, "was-looked-at")
    ignored = launch.options(on=pool)(work.fail, ValueError, "was-ignored")
    seen.exception()
    until(ignored.done)
    del seen, ignored
    pool.shutdown()

    def logged():
        gc.collect()
        return "was-ignored" in caplog.text

    until(logged)
    assert "was-looked-at" not in caplog.text
    assert {record.name for record in caplog.records} == {"towline"}


def test_a_cancelled_task_has_no_outcome_to_read(pool, gate):
    task = launch.options(on=pool)(gate.hold)
    task.cancel()
    for read in (task.result, task.exception):
        with pytest.raises(TaskCancelled):
            read(PATIENCE)


ENTRY_POINTS = {
    "launch": lambda fn, **options: launch.options(**options)(fn),
    "for": lambda fn, **options: towline.parallel_for(fn, [1], **options),
    "map": lambda fn, **options: towline.parallel_map(fn, [1], **options),
    "reduce": lambda fn, **options: towline.parallel_reduce(fn, [1], combine=max, **options),
    "stream": lambda fn, **options: towline.stream(fn, [1], **options),
}
every_entry_point = pytest.mark.parametrize("start", ENTRY_POINTS.values(), ids=list(ENTRY_POINTS))


@every_entry_point
def test_a_non_callable_is_refused_at_the_call(start):
    with pytest.raises(TypeError, match=r"callable|function"):
        start(42)


@every_entry_point
def test_a_coroutine_object_is_refused_at_the_call(start):
    coroutine = asyncio.sleep(0)
    with pytest.raises(TypeError, match="coroutine"):
        start(coroutine)
    coroutine.close()


@every_entry_point
@pytest.mark.parametrize(
    ("options", "cause"),
    [({"on": "nowhere"}, "nowhere"), ({"on_cancel": "shrug"}, "on_cancel")],
    ids=["pool", "on_cancel"],
)
def test_a_bad_option_is_refused_at_the_call(start, options, cause):
    with pytest.raises(ValueError, match=cause):
        start(int, **options)
