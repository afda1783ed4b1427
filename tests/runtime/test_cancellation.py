"""Cancellation and timeouts: who is released, who is told, and when."""

import asyncio

import anyio
import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import TaskCancelled, launch


def test_outside_a_task_nothing_is_cancelled():
    assert towline.cancelled() is False
    assert towline.checkpoint() is None


def test_cancelling_a_finished_task_changes_nothing(pool):
    task = launch.options(on=pool)(work.square, 3)
    task.result()
    assert not task.cancel()
    assert (task.cancelled(), task.result()) == (False, 9)


def test_cancelled_queued_work_never_starts(make_pool, gate):
    go = launch.options(on=make_pool(1))
    go(gate.hold, "first")
    gate.reached()
    queued, last, seen = go(gate.mark, "cancelled"), go(gate.mark, "last"), []
    queued.add_done_callback(seen.append)
    assert queued.cancel()
    assert queued.done() and queued.cancelled()
    gate.open()
    last.result()
    assert gate.marks == ["first", "last"]
    assert until(lambda: seen) == [queued]


def test_checkpoint_raises_in_running_work_once_it_is_cancelled(pool, gate):
    def job():
        towline.checkpoint()
        gate.mark(towline.cancelled())
        try:
            until(towline.checkpoint)
        except TaskCancelled:
            gate.mark(towline.cancelled())
            raise

    task = launch.options(on=pool)(job)
    gate.reached()
    task.cancel()
    gate.reached(2)
    assert gate.marks == ["False", "True"]


def test_cancelling_the_awaiter_releases_it_at_once_and_tells_the_work(run, pool, gate):
    async def main():
        task = launch.options(on=pool)(work.linger, gate)
        await gate.async_reached()
        with anyio.move_on_after(0.01) as scope:
            await task
        return scope.cancelled_caught, task.cancelled()

    assert run(main) == (True, True)
    gate.reached(2)
    assert gate.marks == ["started", "told"]


def test_with_wait_the_awaiter_stays_until_the_work_ends(run, pool, gate):
    async def main():
        task = launch.options(on=pool, on_cancel="wait")(work.linger, gate)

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

    run(main)
    assert gate.marks == ["started", "told", "ended", "released"]


@pytest.mark.parametrize("wrap", [asyncio.create_task, asyncio.gather])
@pytest.mark.parametrize("stepped", [True, False], ids=["waiting", "before its first step"])
async def test_cancelling_an_asyncio_wrapper_cancels_the_task(pool, gate, wrap, stepped):
    task = launch.options(on=pool)(work.until_cancelled, gate)
    await gate.async_reached()
    wrapper = wrap(task)
    if stepped:
        await asyncio.sleep(0)
    wrapper.cancel()
    with pytest.raises(asyncio.CancelledError):
        await wrapper
    await gate.async_reached(2)
    assert task.cancelled()


async def test_wait_for_cancels_the_task(pool, gate):
    task = launch.options(on=pool)(gate.hold)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(task, 0.01)
    assert task.cancelled()


def test_awaiting_a_task_that_someone_else_cancelled_raises_task_cancelled(run, pool, gate):
    async def main():
        task = launch.options(on=pool)(gate.hold)

        async def cancel():
            await gate.async_reached()
            task.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(cancel)
            with pytest.raises(TaskCancelled):
                await task

    run(main)


def test_abandoned_work_keeps_its_slot_and_does_not_taint_the_next_task(make_pool, gate):
    go = launch.options(on=make_pool(1))
    task = go(work.linger, gate)
    gate.reached()
    task.cancel()
    following = go(lambda: (gate.marks, towline.cancelled()))
    gate.reached(2)
    assert task.cancelled() and not following.done()
    gate.open()
    assert following.result() == (["started", "told", "ended"], False)


def test_cancelling_an_async_task_cancels_its_coroutine(pool, gate):
    async def job():
        gate.mark("started")
        try:
            await asyncio.sleep(PATIENCE)
        except asyncio.CancelledError:
            gate.mark("unwound")
            raise

    task = launch.options(on=pool, on_cancel="wait")(job)
    gate.reached()
    task.cancel()
    with pytest.raises(TaskCancelled):
        task.result(PATIENCE)
    assert gate.marks == ["started", "unwound"]


def test_cancelling_a_parent_cancels_the_child_it_waits_for(kind, make_pool, gate):
    with towline.Runtime({kind: make_pool(1)}):
        parent = launch.options(on=kind)(work.call, kind, work.until_cancelled, gate)
        gate.reached()
        parent.cancel()
        gate.reached(2)
    assert gate.marks == ["started", "told"]


def test_a_timeout_raises_timeout_error_in_the_awaiter(run, pool, gate):
    async def main():
        task = launch.options(on=pool, timeout=0.01)(gate.hold)
        with pytest.raises(TimeoutError):
            await task
        assert not task.cancelled()
        assert isinstance(task.exception(), TimeoutError)

    run(main)


def test_a_timeout_tells_running_work_with_nobody_waiting(pool, gate):
    launch.options(on=pool)(work.identity, gate).result()
    task = launch.options(on=pool, timeout=0.5)(work.until_cancelled, gate)
    gate.reached(2)
    assert isinstance(task.exception(), TimeoutError)


def test_a_timeout_counts_from_the_call_so_queued_work_expires(make_pool, gate):
    pool = make_pool(1)
    launch.options(on=pool)(gate.hold, "first")
    gate.reached()
    expired = launch.options(on=pool, timeout=0.01)(gate.mark, "expired")
    assert isinstance(expired.exception(PATIENCE), TimeoutError)
    gate.open()
    work.call(pool, gate.mark, "last")
    assert gate.marks == ["first", "last"]


def test_a_timeout_that_is_not_reached_changes_nothing(pool):
    assert launch.options(on=pool, timeout=PATIENCE)(work.square, 3).result() == 9
