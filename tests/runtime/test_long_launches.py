"""The event loop keeps running while a long iterator is read, or a large graph is scheduled."""

import operator
import threading
import time

import anyio
import pytest
from support import work
from support.sync import PATIENCE

import towline
from towline import TaskGraph, parallel_map, parallel_reduce
from towline.graph import building
from towline.parallel import sources

NODES = 6000


def test_an_awaited_loop_lets_other_tasks_run_while_it_reads(run, local_pool):
    async def main():
        others_ran, read = [], []

        def items():
            with anyio.fail_after(PATIENCE) as limit:
                while not others_ran and anyio.current_time() < limit.deadline:
                    read.append((threading.get_ident(), work.request.get()))
                    yield 1

        async def other():
            others_ran.append(True)

        async with anyio.create_task_group() as group:
            group.start_soon(other)
            with work.bound(work.request, "mine"):
                total = await parallel_reduce(abs, items(), operator.add, on=local_pool)
        assert total == len(read)
        assert set(read) == {(threading.get_ident(), "mine")}

    run(main)


@pytest.fixture
def short_turns(monkeypatch):
    """Every iterator counts as long."""
    monkeypatch.setattr(sources, "_FIRST_TURN", 0)


def test_a_caller_that_keeps_the_task_has_its_iterator_read_at_the_call(run, short_turns):
    async def main():
        items = (n for n in range(1000))
        task = parallel_map(abs, items)
        items.close()
        assert type(task) is towline.Task
        return await task

    assert run(main) == list(range(1000))


def test_an_error_or_a_cancellation_while_reading_starts_no_item(run, short_turns, gate):
    async def main():
        with pytest.raises(ValueError, match="bad 500"):
            await parallel_map(gate.mark, (work.fail_on(500, n) for n in range(1000)))
        with anyio.move_on_after(0.01) as scope:
            await parallel_map(gate.mark, iter(int, 1))
        assert scope.cancelled_caught

    run(main)
    assert gate.marks == []


def test_a_timeout_covers_the_reading_of_an_endless_iterator(run, gate):
    def start():
        return parallel_map(gate.mark, iter(int, 1), timeout=0.05)

    async def main():
        with pytest.raises(TimeoutError, match=r"timeout of 0\.05 s"):
            await parallel_map(gate.mark, iter(int, 1), timeout=0.05)
        with pytest.raises(TimeoutError):
            await start()

    run(main)
    with pytest.raises(TimeoutError):
        start().result(PATIENCE)
    assert gate.marks == []
    assert parallel_map(abs, iter(range(1000)), timeout=PATIENCE).result() == list(range(1000))


def test_awaiting_tasks_that_are_always_done_lets_other_tasks_run(run):
    async def main():
        others_ran, give_up = [], time.monotonic() + PATIENCE

        async def other():
            others_ran.append(True)

        async with anyio.create_task_group() as group:
            group.start_soon(other)
            while not others_ran:
                assert time.monotonic() < give_up
                task = towline.launch(abs, -1)
                task.result()
                assert await task == 1

    run(main)


def test_one_await_of_a_done_task_gives_its_result_in_spite_of_a_cancellation(run):
    async def main():
        task = towline.launch(abs, -1)
        task.result()
        with anyio.CancelScope() as scope:
            scope.cancel()
            return await task

    assert run(main) == 1


def chain(fn=operator.neg):
    graph = TaskGraph()
    last = graph.input("x")
    for _ in range(NODES):
        last = graph.add(fn, last)
    return graph, last


@pytest.fixture
def held_scheduling(monkeypatch, gate):
    order = building.depth_first
    monkeypatch.setattr(building, "depth_first", lambda key: gate.hold() and order(key))


def test_first_runs_of_a_large_graph_share_one_schedule_made_off_the_loop(
    run, held_scheduling, gate
):
    graph, last = chain()
    counts = []

    async def main():
        tasks = [graph.run(last, x=n) for n in range(2)]
        tasks.append(graph.run(last, x=2, progress=lambda *count: counts.append(count)))
        await gate.async_reached()
        gate.open()
        return [await task for task in tasks]

    assert run(main) == [0, 1, 2]
    assert gate.marks == ["held"]
    assert counts[-1] == (NODES, NODES)


def test_a_run_that_is_cancelled_while_it_is_scheduled_starts_no_node(run, held_scheduling, gate):
    graph, last = chain(gate.mark)

    async def main():
        task = graph.run(last, x="ran")
        await gate.async_reached()
        task.cancel()
        gate.open()
        with pytest.raises(towline.TaskCancelled):
            await task

    run(main)
    assert gate.marks == ["held"]


def test_a_large_graphs_missing_input_is_still_raised_by_the_call(run):
    async def main():
        graph, last = chain()
        with pytest.raises(TypeError, match="needs a value for 'x'"):
            graph.run(last)
        graph, last = chain()
        with pytest.raises(TypeError, match="no input 'y'"):
            await graph.run(last, x=1, y=2)

    run(main)
