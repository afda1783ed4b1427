"""`on="loop"`."""

import asyncio
import functools
import threading
import time

import anyio
import pytest
from support import work
from support.sync import PATIENCE, async_until, until

import towline
from towline.executors import loop_pool

on_loop = towline.launch.options(on="loop")


async def where(_=None):
    await anyio.lowlevel.checkpoint()
    return threading.get_ident()


async def forever(marks, _=None):
    marks.append("started")
    try:
        await anyio.sleep_forever()
    finally:
        marks.append("cleaned")


async def fail_on_two(item):
    return work.fail_on(2, item)


@pytest.fixture
def quick_looks(monkeypatch):
    monkeypatch.setattr(loop_pool, "_LOOK", 0.002)


def test_every_way_to_start_work_runs_on_the_callers_loop(run):
    async def from_a_workers_loop():
        return await on_loop(where)

    async def threads():
        yield await where()

    async def main():
        graph = towline.TaskGraph()
        found = [await on_loop(where), await graph.run(graph.options(on="loop")(where))]
        found += await towline.parallel_map(where, range(3), on="loop")
        found += await towline.parallel_map(where, range(4), on="loop", chunked=True, grain=2)
        found += [await towline.parallel_reduce(where, range(3), max, on="loop")]
        found += [await towline.launch(lambda: on_loop(where).result())]
        found += [await towline.launch(from_a_workers_loop)]
        async with towline.stream(where, range(3), on="loop") as a, on_loop.iter(threads) as b:
            found += [item async for item in a] + [item async for item in b]
        return found

    assert run(main) == [threading.get_ident()] * 14


def test_a_shared_http_client_serves_every_request():
    httpx = pytest.importorskip("httpx2")

    async def answer(reader, writer):
        while line := await reader.readline():
            await reader.readuntil(b"\r\n\r\n")
            path = line.split()[1]
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(path), path))
        writer.close()

    async def main():
        async with await asyncio.start_server(answer, "127.0.0.1") as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            async with (
                httpx.AsyncClient(base_url=url, trust_env=False) as client,
                towline.stream(client.get, map("/{}".format, range(40)), on="loop") as replies,
            ):
                return [reply.text async for reply in replies]

    assert asyncio.run(main()) == [f"/{number}" for number in range(40)]


@pytest.mark.parametrize(("options", "most"), [({}, 64), ({"concurrency": 3}, 3)])
def test_items_overlap_up_to_the_concurrency(run, options, most):
    running, counts = set(), []

    async def meet(item):
        running.add(item)
        counts.append(len(running))
        await async_until(lambda: most in counts)
        running.remove(item)

    async def main():
        await towline.parallel_for(meet, range(100), on="loop", **options)

    run(main)
    assert max(counts) == most


def test_the_callers_state_is_in_place_and_reaches_no_other_task(run):
    torch = pytest.importorskip("torch")

    async def look(entered, looked):
        seen = [work.request.get(), torch.is_grad_enabled()]
        work.request.set("changed")
        entered.set()
        await looked.wait()
        with towline.enable_grad():
            await anyio.lowlevel.checkpoint()
            seen.append(torch.is_grad_enabled())
        return [*seen, torch.is_grad_enabled(), await towline.launch(torch.is_grad_enabled)]

    async def main():
        entered, looked = anyio.Event(), anyio.Event()
        with work.bound(work.request, "r1"), torch.no_grad():
            task = on_loop(look, entered, looked)
        await entered.wait()
        outside = [torch.is_grad_enabled(), work.request.get()]
        looked.set()
        return await task, outside, torch.is_grad_enabled()

    assert run(main) == (["r1", False, True, False, False], [True, work.request.get()], True)


def test_errors_have_their_notes_and_can_be_returned_or_retried(run):
    attempts = []

    async def flaky():
        attempts.append(1)
        return 1 / (len(attempts) - 1)

    async def main():
        with pytest.raises(ValueError, match="bad 2") as caught:
            await towline.parallel_map(fail_on_two, range(4), on="loop")
        assert "On item 2" in work.notes(caught.value)
        kept = await towline.parallel_map(fail_on_two, [1, 2], on="loop", return_exceptions=True)
        assert [type(each) for each in kept] == [int, ValueError]
        return await towline.launch.options(on="loop", retries=1, retry_on=ArithmeticError)(flaky)

    assert run(main) == 1


def test_cancel_and_timeouts_interrupt_it_and_a_scope_waits_for_its_cleanup(run):
    async def main():
        marks = []
        async with towline.scope() as block:
            on_loop(forever, marks)
            towline.parallel_for(functools.partial(forever, marks), "ab", on="loop")
            await async_until(lambda: len(marks) == 3)
            on_loop(forever, marks).cancel()  # before it starts
            block.cancel()
        assert marks == ["started"] * 3 + ["cleaned"] * 3
        with pytest.raises(TimeoutError, match="item_timeout"):
            await towline.parallel_for(forever, [marks], on="loop", item_timeout=0.001)

    run(main)


def test_it_is_a_task_of_its_own_and_the_loops_other_code_is_not(run):
    async def inside():
        await anyio.lowlevel.checkpoint()
        with pytest.raises(towline.TowlineError, match="event loop itself"):
            towline.on_loop(abs, 1)
        return towline.time_left()

    async def main():
        task = towline.launch.options(on="loop", timeout=100)(inside)
        while not task.done():
            assert towline.time_left() is None
            await anyio.lowlevel.checkpoint()
        return await task

    assert 100 - PATIENCE < run(main) < 100


def test_a_generator_is_closed_when_its_reader_leaves(run):
    closed = []

    async def numbers():
        try:
            while True:
                yield 1
        finally:
            closed.append(True)

    async def main():
        async with on_loop.iter(numbers) as items:
            await anext(items)
        return closed

    assert run(main) == [True]


def test_it_shows_in_profiles_and_among_the_tasks():
    async def main():
        async with towline.Runtime() as runtime:
            with towline.profile() as found:
                await towline.launch.options(on="loop", name="fetch")(where)
            task = on_loop(forever, marks := [])
            await async_until(lambda: marks)
            [info] = runtime.tasks()
            task.cancel()
        return found.table(), info

    table, info = asyncio.run(main())
    assert "fetch" in table
    assert (info.name, info.pool, info.state) == ("forever", "loop", "running")


def test_a_done_callback_does_not_run_on_the_loop():
    async def main():
        threads = []
        on_loop(where).add_done_callback(lambda _: threads.append(threading.get_ident()))
        return await async_until(lambda: threads)

    assert asyncio.run(main()) != [threading.get_ident()]


def test_plain_functions_and_batched_are_refused():
    async def main():
        for start in (
            on_loop,
            *(
                functools.partial(each, on="loop")
                for each in (towline.parallel_map, towline.stream)
            ),
        ):
            with pytest.raises(TypeError, match=r"'sleep' is a plain function.*on='thread'"):
                start(time.sleep, [1])
        with pytest.raises(ValueError, match="batched cannot"):
            towline.batched(where, on="loop")(1)

    asyncio.run(main())


def test_without_a_loop_it_says_so():
    with pytest.raises(towline.TowlineError, match="needs an event loop"):
        on_loop(where)
    with pytest.raises(towline.TowlineError, match="needs an event loop"):
        towline.parallel_map(where, [1], on="loop").result()


def test_blocking_its_loop_is_an_error_and_not_a_deadlock(run, quick_looks):
    async def main():
        task = on_loop(where)
        with pytest.raises(RuntimeError, match="use `await`"):
            task.result()
        await task
        graph = towline.TaskGraph()
        running = graph.run(graph.options(on="loop")(where, graph.add(abs, 1)))
        with pytest.raises(RuntimeError, match="use `await`"):
            running.result()
        await running
        with pytest.raises(RuntimeError, match="use `await`"), towline.scope():
            on_loop(where)
        with pytest.raises(RuntimeError, match="use `await`"):
            towline.launch(lambda: on_loop(where).result()).result()

    run(main)


def test_a_task_that_its_loop_leaves_behind_ends(run, quick_looks):
    marks = []

    async def main():
        started = on_loop(forever, marks)
        await async_until(lambda: marks)
        return started, on_loop(forever, [])

    for task in run(main):
        until(task.done)
        with pytest.raises(towline.TowlineError):
            task.result()
    assert marks == ["started", "cleaned"]


def test_a_scope_hears_of_a_task_whose_loop_has_ended_or_stopped(quick_looks):
    async def leave_behind():
        on_loop(forever, marks := [])
        await async_until(lambda: marks)

    with pytest.raises(ExceptionGroup) as caught, towline.scope():
        towline.launch(leave_behind)
    assert "cancelled by its event loop" in str(caught.value.exceptions[0])
    with asyncio.Runner() as runner, pytest.raises(ExceptionGroup) as caught, towline.scope():
        runner.get_loop().run_until_complete(leave_behind())
    assert "has stopped" in str(caught.value.exceptions[0])


def test_a_pool_that_is_named_loop_is_still_used(pool_factory):
    with towline.Runtime({"loop": pool_factory("thread")}):
        assert on_loop(abs, -1).result() == 1
