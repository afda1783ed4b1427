"""A loop that polls for a short call's reply behaves as one that sleeps until it comes."""

import asyncio
import math

import pytest
from support import work

from towline import WorkerCrashed, launch
from towline.executors.process import policy
from towline.executors.process.supervisor import Supervisor

pytestmark = pytest.mark.parametrize("run", ["asyncio", "uvloop"], indirect=True)


@pytest.fixture
def polls(monkeypatch):
    """The calls that were polled for. Every call counts as short, on a machine of any size."""
    seen, poll = [], Supervisor.poll
    monkeypatch.setattr(policy, "POLLED_COST", math.inf)
    monkeypatch.setattr("towline.executors.process.pool.usable_cpus", lambda: 2)
    monkeypatch.setattr(Supervisor, "poll", lambda self, call: (seen.append(1), poll(self, call)))
    return seen


@pytest.fixture
def go(polls, make_processes):
    return launch.options(on=make_processes())


async def until_polling(go, polls):
    for _ in range(10_000):
        await go(abs, 1)
        if polls:
            return polls.clear()
    pytest.fail("the loop never polled")


def test_other_tasks_get_a_turn_for_each_poll(run, go, polls):
    turns = []

    async def note_turns():
        while True:
            turns.append(len(polls))
            await asyncio.sleep(0)

    async def main():
        await until_polling(go, polls)
        other = asyncio.create_task(note_turns())
        results = [await go(abs, -n) for n in range(300)]
        other.cancel()
        return results

    assert run(main) == list(range(300))
    assert polls
    assert set(turns) >= set(range(len(polls)))


def test_a_long_call_leaves_the_loop_running(run, go, polls, gate):
    async def open_when_reached():
        await gate.async_reached()
        gate.open()

    async def main():
        await until_polling(go, polls)
        opener = asyncio.create_task(open_when_reached())
        return await go(gate.hold), await opener

    assert run(main) == ("held", None)


@pytest.mark.parametrize("on_cancel", ["abandon", "wait"])
def test_a_cancellation_just_before_the_poll_reaches_the_worker(run, go, polls, gate, on_cancel):
    async def main():
        await until_polling(go, polls)
        task = go.options(on_cancel=on_cancel)(work.until_cancelled, gate)
        gate.reached()
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        with pytest.raises(asyncio.CancelledError):
            await task
        return gate.marks

    marks = run(main)
    gate.reached(2)
    assert (marks if on_cancel == "wait" else gate.marks) == ["started", "told"]


def test_a_worker_that_dies_is_noticed(run, go, polls):
    async def main():
        await until_polling(go, polls)
        with pytest.raises(WorkerCrashed):
            await go(work.die)
        return await go(abs, -1)

    assert run(main) == 1
