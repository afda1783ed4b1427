"""`on_loop`: calling back into the loop that launched a task."""

import threading

import anyio
import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import TaskCancelled, TowlineError, launch, on_loop
from towline.executors.core.current import current


def look():
    return threading.get_ident(), work.request.get(), towline.is_grad_enabled()


async def look_later():
    await anyio.sleep(0)
    return look()


@pytest.mark.parametrize("fn", [look, look_later])
def test_it_runs_on_the_loop_under_the_tasks_state(run, fn):
    def job(_=None):
        work.request.set("task")
        with towline.no_grad():
            return on_loop(fn)

    async def main():
        got = [await launch(job), await launch(work.call, "thread", job)]
        got += await towline.parallel_map(job, range(8))
        assert got == [(threading.get_ident(), "task", False)] * 10
        assert look()[1:] == ("unset", True)

    run(main)


def test_errors_come_back_and_the_function_may_use_the_same_pool(run, pool_factory):
    go = launch.options(on=pool_factory("thread", 1))

    async def back():
        await go(work.fail, KeyError)

    async def main():
        for args in [(back,), (work.fail, KeyError)]:
            with pytest.raises(KeyError):
                await go(on_loop, *args)

    run(main)


@pytest.mark.parametrize("afterwards", [False, True])
def test_it_raises_if_the_loop_is_blocked_in_result(run, gate, afterwards):
    ran = []

    def job():
        until(lambda: afterwards or current.job.loop.is_blocked)
        on_loop(ran.append, gate.mark())

    async def main():
        task = launch(job)
        if afterwards:
            gate.reached()
        with pytest.raises(TowlineError, match="would deadlock"):
            task.result(PATIENCE)
        await launch(on_loop, int)

    run(main)
    assert not ran


def test_it_raises_once_the_loop_has_closed(run, gate):
    async def main():
        return [launch(lambda: (gate.hold(), on_loop(int)))]

    (task,) = run(main)
    gate.open()
    with pytest.raises(TowlineError, match="has stopped"):
        task.result(PATIENCE)


@pytest.mark.parametrize("cancel", [False, True])
def test_a_waiting_call_ends_with_its_task_or_its_loop(run, gate, cancel):
    async def forever():
        try:
            gate.mark("began")
            await anyio.sleep_forever()
        finally:
            gate.mark("ended")

    def job():
        with pytest.raises(TaskCancelled if cancel else TowlineError):
            on_loop(forever)
        gate.mark("released")

    async def main():
        task = launch(job)
        await gate.async_reached()
        if cancel:
            task.cancel()
            await gate.async_reached(3)

    run(main)
    assert gate.reached(3)


async def test_it_raises_where_there_is_no_loop_to_call(processes):
    with pytest.raises(TowlineError, match="no event loop"):
        on_loop(int)
    with pytest.raises(TowlineError, match="no event loop"):
        await launch.options(on=processes)(on_loop, int)
    with pytest.raises(TowlineError, match="no event loop"):
        await anyio.to_thread.run_sync(work.call, "thread", on_loop, int)
