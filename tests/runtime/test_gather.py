"""`asyncio.gather` of tasks behaves as it does with an `asyncio.Task` around each."""

import asyncio
import gc
import sys
import sysconfig
import weakref

import pytest
from support import work
from support.sync import async_until, until

from towline import TaskCancelled, launch

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
pytestmark = pytest.mark.parametrize("run", ["asyncio", "uvloop"], indirect=True)


@pytest.fixture(params=["direct", "wrapped"])
def gather(request):
    """The second is the model that the first must agree with."""
    if request.param == "direct":
        return asyncio.gather
    return lambda *each, **options: asyncio.gather(*map(asyncio.ensure_future, each), **options)


@pytest.fixture
def go(local_pool):
    return launch.options(on=local_pool)


def test_results_come_in_order_whatever_the_children_are(run, gather, go):
    async def main():
        done, twice = go(abs, -1), go(abs, -2)
        await done
        return await gather(done, twice, asyncio.sleep(0, 3), twice, *[go(abs, n) for n in (4, 5)])

    assert run(main) == [1, 2, 3, 2, 4, 5]


def test_it_makes_no_asyncio_task_for_each(run, go, gate):
    async def main():
        all_done = asyncio.gather(*[go(gate.hold) for _ in range(100)])
        count = len(asyncio.all_tasks())
        gate.open()
        await all_done
        return count

    assert run(main) == (2 if sys.version_info < (3, 15) else 101)


def test_the_first_error_is_raised_and_the_others_go_on(run, gather, go, gate):
    async def main():
        slow = go(gate.hold)
        with pytest.raises(KeyError):
            await gather(slow, go(work.fail, KeyError))
        gate.open()
        return await slow

    assert run(main) == "held"


def test_errors_can_take_their_results_places(run, gather, go, gate, caplog):
    async def main():
        dropped = go(work.until_cancelled, gate)
        dropped.cancel()
        tasks = go(abs, 1), go(work.fail, KeyError), dropped, go(KeyError)
        return await gather(*tasks, return_exceptions=True)

    assert [*map(type, run(main))] == [int, KeyError, TaskCancelled, KeyError]
    gc.collect()
    assert caplog.records == []


def test_a_task_that_another_has_cancelled_does_not_cancel_the_awaiter(run, gather, go, gate):
    async def main():
        task = go(work.until_cancelled, gate)
        both = gather(task, go(int))
        await gate.async_reached()
        task.cancel()
        with pytest.raises(TaskCancelled):
            await both

    run(main)


@pytest.mark.parametrize("return_exceptions", [False, True])
def test_cancelling_the_awaiter_cancels_every_task(run, gather, go, gate, return_exceptions):
    async def main():
        tasks = [go(work.until_cancelled, gate) for _ in range(2)]

        async def wait():
            await gather(*tasks, return_exceptions=return_exceptions)

        waiter = asyncio.create_task(wait())
        await asyncio.sleep(0)
        await gate.async_reached(2)
        waiter.cancel("enough")
        with pytest.raises(asyncio.CancelledError):
            await waiter
        assert all(task.cancelled() for task in tasks)

    run(main)
    until(lambda: gate.marks.count("told") == 2)


def test_with_on_cancel_wait_it_ends_only_when_the_work_has(run, gather, local_pool, gate):
    async def main():
        waiting = gather(launch.options(on=local_pool, on_cancel="wait")(work.linger, gate))
        await gate.async_reached()
        waiting.cancel()
        await async_until(lambda: "told" in gate.marks)
        assert not waiting.done()
        gate.open()
        with pytest.raises(asyncio.CancelledError):
            await waiting
        assert gate.marks[-1] == "ended"

    run(main)


def test_a_timeout_around_it_is_a_timeout(run, gather, go, gate):
    async def main():
        task = go(work.until_cancelled, gate)
        await gate.async_reached()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(gather(task), 0.001)
        assert task.cancelled()

    run(main)


def test_the_end_of_the_loop_cancels_what_is_still_gathered(run, gather, go, gate):
    async def main():
        task = go(work.until_cancelled, gate)
        gather(task, return_exceptions=True)
        await gate.async_reached()
        return task

    assert run(main).cancelled()


def test_a_task_can_also_be_in_another_gather_on_another_loop_and_have_callbacks(
    run, gather, go, gate
):
    async def elsewhere(task):
        return await gather(task)

    async def main():
        task, seen = go(gate.hold), []
        first, second, wrapped = gather(task), gather(task), asyncio.create_task(task)
        task.add_done_callback(seen.append)
        third = asyncio.create_task(asyncio.to_thread(asyncio.run, elsewhere(task)))
        gate.open()
        await async_until(lambda: seen == [task])
        return await first, await second, await third, [await wrapped], [await task]

    assert run(main) == (["held"],) * 5


@pytest.mark.skipif(IS_FREE_THREADED, reason="a result is freed when its idle thread next runs")
def test_nothing_is_kept_afterwards(run, gather):
    class Result:
        pass

    async def main():
        results = await gather(launch(Result), launch(Result))
        references = [*map(weakref.ref, results)]
        del results
        await async_until(lambda: not any(each() for each in references))

    gc.disable()
    try:
        run(main)
    finally:
        gc.enable()
