"""`scope` and `time_left`."""

import asyncio
import contextvars
import gc
import itertools
import sys
import threading
import weakref

import anyio
import pytest
from support import work
from support.sync import PATIENCE, async_until, until

import towline
from towline import launch, scope, time_left
from towline.executors.core import scopes
from towline.executors.core.state import TaskState

SOON = 0.01  # a timeout that is meant to run out


def leaves(group):
    return sorted(str(error) for error in group.exceptions)


def launch_and_leave(fn, *args):
    launch(fn, *args)


def three_subtasks(gate):
    for task in [launch(work.until_cancelled, gate) for _ in range(3)]:
        task.result()


def after_the_gate(gate):
    gate.hold()
    gate.mark("ended")


def opened_when_ending(gate, block):
    """Open the gate once the scope's body is over."""
    opener = threading.Thread(target=lambda: (until(lambda: not block._state._body), gate.open()))
    opener.start()
    return opener


# The end waits.


def test_the_end_waits_for_a_launch_and_for_what_that_launched(pool, gate):
    with scope() as block:
        task = launch.options(on=pool)(launch_and_leave, after_the_gate, gate)
        gate.reached()
        opened_when_ending(gate, block)
    assert gate.marks == ["held", "ended"]
    assert task.done()


def test_the_end_waits_on_every_loop(run, gate):
    async def main():
        async with scope() as block:
            launch(after_the_gate, gate)
            opened_when_ending(gate, block)
        return gate.marks

    assert run(main) == ["held", "ended"]


@towline.batched
def batch_after_the_gate(gates):
    return [after_the_gate(gate) for gate in gates]


def graph_after_the_gate(gate):
    graph = towline.TaskGraph()
    return graph.run(graph.add(after_the_gate, gate))


KINDS = {
    "launch": lambda gate: launch(after_the_gate, gate),
    "loop": lambda gate: towline.parallel_for(after_the_gate, [gate]),
    "abandoning loop": lambda gate: towline.parallel_for(
        after_the_gate, [gate], on_cancel="abandon"
    ),
    "batched": batch_after_the_gate,
    "graph": graph_after_the_gate,
}


@pytest.mark.parametrize("start", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("cancels", ["nothing", "task", "scope"])
def test_every_kind_of_work_is_waited_for_even_if_it_was_abandoned(start, cancels, gate):
    with scope() as block:
        task = start(gate)
        gate.reached()
        if cancels != "nothing":
            (task if cancels == "task" else block).cancel()
        opened_when_ending(gate, block)
    assert gate.marks == ["held", "ended"]
    assert task.cancelled() == (cancels != "nothing")


def test_a_task_group_no_longer_leaves_its_launches_running(gate):
    async def main():
        async def child():
            launch(after_the_gate, gate)

        async with scope() as block, asyncio.TaskGroup() as group:
            group.create_task(child())
            opened_when_ending(gate, block)
        return gate.marks

    assert asyncio.run(main()) == ["held", "ended"]


def test_the_end_waits_for_done_callbacks_which_may_look_at_the_error(gate):
    seen = []
    with scope() as block:
        task = launch(lambda: (gate.hold(), work.fail(ValueError, "seen")))
        task.add_done_callback(lambda task: seen.append(task.exception()))
        opened_when_ending(gate, block)
    assert [str(error) for error in seen] == ["seen"]


def test_submit_and_earlier_work_do_not_join(make_gate, pool_factory):
    gate, pool = make_gate(), pool_factory("thread", 2)
    earlier = launch(gate.hold)
    with scope() as block:
        future = pool.submit(gate.hold)
        block.cancel()
    gate.open()
    assert (earlier.result(), future.result()) == ("held", "held")


def test_a_context_that_outlives_its_scope_joins_the_next_one_out(gate):
    with scope() as outer:
        with scope() as inner:
            context = contextvars.copy_context()
        inner.cancel()
        task = context.run(launch, after_the_gate, gate)
        opened_when_ending(gate, outer)
    assert task.done() and not task.cancelled()
    assert context.run(launch, abs, -1).result() == 1


def test_a_stream_that_the_body_left_open_is_closed():
    with scope():
        items = launch.iter(itertools.count).__enter__()
        assert next(items) == 0
    with pytest.raises(towline.TaskCancelled):
        list(items)


def test_a_stream_made_before_the_scope_belongs_to_it_once_entered():
    early = towline.stream(lambda _: time_left(), [1])
    with scope(timeout=PATIENCE), early as items:
        assert 0 < next(items) <= PATIENCE


def test_a_hung_thread_is_named_once(gate, caplog, monkeypatch):
    monkeypatch.setattr(scopes, "_PATIENCE", 0.005)
    opener = threading.Thread(target=lambda: (until(lambda: caplog.messages), gate.open()))
    with scope() as block:
        launch.options(name="deaf")(gate.hold)
        gate.reached()
        block.cancel()
        opener.start()
    [message] = caplog.messages
    assert "'deaf'" in message and "test_scopes.py" in message and "checkpoint" in message


def test_scopes_in_tasks_cannot_deadlock_a_small_pool(pool_factory):
    on = launch.options(on=pool_factory("thread", 1))
    counted = []

    def split(depth):
        counted.append(threading.get_ident())
        with scope():
            for _ in range(3 if depth else 0):
                on(split, depth - 1)

    on(split, 4).result(PATIENCE)
    assert len(counted) == 121 and len(set(counted)) == 1


def test_a_refused_launch_is_not_waited_for(gate, pool_factory):
    pool = pool_factory("thread", 1, max_queued=0)
    pool.submit(gate.hold)
    with scope(), pytest.raises(towline.Overloaded):
        launch.options(on=pool)(abs, 1)


def test_a_long_scope_keeps_no_result_and_few_seen_errors():
    class Kept(Exception):
        pass

    alive = weakref.WeakSet()
    with scope():
        for _ in range(500):
            alive.add(launch(Kept).result())
            alive.add(launch(work.fail, Kept).exception())
        gc.collect()
        assert len(alive) < 100


# Stopping.


def test_a_timeout_cancels_the_work_at_any_depth(pool, gate):
    with pytest.raises(TimeoutError, match="timeout of 20"), scope(timeout=PATIENCE) as block:
        task = launch.options(on=pool)(three_subtasks, gate)
        gate.reached(3)
        block._stop("timeout")
        task.result()
    assert gate.marks == ["started"] * 3 + ["told"] * 3


def test_in_a_scope_a_task_that_is_stopped_stops_all_its_subtasks(pool, gate):
    with scope():
        task = launch.options(on=pool)(three_subtasks, gate)
        gate.reached(3)
        task.cancel()
    assert gate.marks == ["started"] * 3 + ["told"] * 3


def test_a_timeout_interrupts_an_async_body(run):
    async def main():
        with pytest.raises(TimeoutError, match="scope"):
            async with scope(timeout=SOON):
                await anyio.sleep_forever()
        await anyio.lowlevel.checkpoint()  # no cancellation is left over
        return await launch(abs, -1)

    assert run(main) == 1


@pytest.mark.parametrize("waits_for", ["sleep", "task", "task group"])
def test_cancel_leaves_an_async_body_quietly(run, waits_for, gate):
    async def child():
        await launch(work.until_cancelled, gate)

    async def main():
        async with scope() as block:
            task = launch(work.until_cancelled, gate)
            threading.Thread(target=lambda: (gate.reached(), block.cancel())).start()
            if waits_for == "task group":
                async with anyio.create_task_group() as group:
                    group.start_soon(child)
            await (task if waits_for == "task" else anyio.sleep_forever())
            return "went on"
        await anyio.lowlevel.checkpoint()
        return task.cancelled()

    assert run(main) is True
    assert gate.marks.count("told") == gate.marks.count("started")


def test_a_cancel_with_no_await_after_it_does_not_reach_the_code_after_the_block(run):
    async def main():
        async with scope() as block:
            block.cancel()
        for _ in range(3):
            await anyio.lowlevel.checkpoint()
        return "on"

    assert run(main) == "on"


def test_a_plain_body_is_interrupted_in_a_wait_for_other_work_which_goes_on(gate):
    earlier = launch(gate.hold)
    with pytest.raises(TimeoutError, match="scope"), scope(timeout=SOON), scope():
        earlier.result()
    gate.open()
    assert earlier.result() == "held"


def test_work_launched_after_a_cancel_never_starts(gate):
    with scope() as block:
        with scope(), scope():
            block.cancel()
            for start in KINDS.values():
                assert start(gate).cancelled()
            with towline.stream(gate.mark, "ab") as items, pytest.raises(towline.TaskCancelled):
                next(items)
        pytest.fail("the inner scopes must say that their work was cancelled")
    assert gate.marks == []


def test_queued_work_does_not_start_when_the_running_work_stops(make_pool, gate):
    on = launch.options(on=make_pool(1))
    with scope() as block:
        for _ in range(20):
            on(work.until_cancelled, gate)
        gate.reached()
        block.cancel()
    assert gate.marks == ["started", "told"]


def test_a_timeout_of_zero_and_an_early_cancel_start_nothing(gate):
    with pytest.raises(TimeoutError), scope(timeout=0):
        launch(gate.mark).result()
    (block := scope()).cancel()
    with block:
        launch(gate.mark).result()
    assert gate.marks == []


def test_a_body_that_never_waits_still_times_out():
    with pytest.raises(TimeoutError), scope(timeout=SOON):
        until(lambda: time_left() == 0)


def test_checkpoint_ends_a_body_but_not_work_that_has_only_inherited_the_scope(pool_factory):
    with scope() as block:
        block.cancel()
        assert not pool_factory("thread").submit(towline.cancelled).result()
        with scope():
            towline.checkpoint()
            pytest.fail("it went on")
    assert not towline.cancelled()


def test_a_body_is_interrupted_only_once_nothing_more_can_start(monkeypatch):
    async def main():
        async with scope() as block, scope():
            launch(until, towline.cancelled)
            monkeypatch.setattr(block, "_interrupt", lambda: late.append(launch(abs, 1)))
            block.cancel()

    late = []
    asyncio.run(main())
    assert late[0].cancelled()


def test_cancelling_the_coroutine_cancels_the_work_and_waits_for_it(run, gate):
    async def main():
        with anyio.CancelScope() as outside:
            async with scope() as block:
                launch(work.linger, gate)
                await gate.async_reached()
                outside.cancel()
                opened_when_ending(gate, block)
        return outside.cancelled_caught, gate.marks

    assert run(main) == (True, ["started", "told", "ended"])


def test_a_second_cancellation_does_not_cut_the_end_short(gate):
    async def body():
        async with scope():
            await launch(work.linger, gate)

    async def main():
        task = asyncio.create_task(body())
        await gate.async_reached()
        for _ in range(3):
            task.cancel()
            await gate.async_reached(2)
            await asyncio.sleep(0)
        assert not task.done()
        gate.open()
        await asyncio.wait([task])
        return task.cancelled(), gate.marks[-1]

    assert asyncio.run(main()) == (True, "ended")


def test_an_outer_timeout_passes_through_an_inner_scope(run, gate):
    async def main():
        with pytest.raises(TimeoutError, match=str(SOON)):
            async with scope(timeout=SOON):
                async with scope(timeout=PATIENCE):
                    await launch(until, towline.cancelled)
                gate.mark("between")

    run(main)
    assert gate.marks == []


def scope_in_a_task(gate):
    with scope():
        for _ in range(2):
            launch(work.until_cancelled, gate)
    gate.mark("went on")


async def async_scope_in_a_task(gate):
    async with scope():
        for _ in range(2):
            launch(work.until_cancelled, gate)
    gate.mark("went on")


@pytest.mark.parametrize("fn", [scope_in_a_task, async_scope_in_a_task])
def test_cancelling_a_task_cancels_the_scope_in_it(pool, fn, gate):
    task = launch.options(on=pool, on_cancel="wait")(fn, gate)
    gate.reached(2)
    task.cancel()
    with pytest.raises(towline.TaskCancelled):
        task.result(PATIENCE)
    assert gate.marks == ["started"] * 2 + ["told"] * 2


def test_a_second_ctrl_c_leaves_a_hung_thread_behind(script):
    done = script("""
        import os, signal, threading, towline
        from support.sync import until

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

        def hang():
            until(lambda: not block._state._body)
            os.kill(os.getpid(), signal.SIGINT)
            until(towline.cancelled)
            print("told", flush=True)
            while True:
                os.kill(os.getpid(), signal.SIGINT)
                threading.Event().wait(0.2)

        try:
            with towline.scope() as block:
                towline.launch(hang)
        except KeyboardInterrupt:
            print("left", flush=True)
            os._exit(0)
    """)
    assert done.stdout.split() == ["told", "left"]


def test_a_forked_child_does_not_wait_for_its_parents_work(script):
    done = script("""
        import os, threading, towline
        from towline.executors.core import scopes

        scopes._PATIENCE, go = 0.01, threading.Event()
        with towline.scope():
            towline.launch(go.wait)
            if child := os.fork():
                os.waitpid(child, 0)
                go.set()
        print("parent" if child else "child", flush=True)
    """)
    assert done.stdout.split() == ["child", "parent"]


# Errors.


def test_errors_that_nobody_saw_are_raised_together_and_cancel_nothing(pool, caplog):
    on = launch.options(on=pool)
    with pytest.raises(ExceptionGroup) as caught, scope():
        on(work.fail, ValueError, "unseen")
        on(launch_and_leave, work.fail, KeyError, "in a subtask")
        assert on(work.fail, ValueError, "seen").exception()
        towline.parallel_for(work.fail, [OSError], on=pool)
        last = on(abs, -1)
    assert leaves(caught.value) == ["", "'in a subtask'", "unseen"]
    assert last.result() == 1
    gc.collect()
    assert caplog.messages == []


def test_the_bodys_error_is_not_wrapped_and_notes_the_others(run, gate):
    async def main():
        async with scope():
            await async_until(launch(work.fail, KeyError, "unseen").done)
            launch(work.until_cancelled, gate)
            await gate.async_reached()
            await launch(work.fail, ValueError, "awaited")

    with pytest.raises(ValueError, match="awaited") as caught:
        run(main)
    assert "Also failed: KeyError: 'unseen'. Task 'fail' was launched at" in work.notes(
        caught.value
    )
    assert gate.marks == ["started", "told"]


def test_errors_past_the_notes_are_logged(caplog):
    with pytest.raises(KeyError) as caught, scope():
        for number in range(25):
            until(launch(work.fail, ValueError, number).done)
        raise KeyError
    assert work.notes(caught.value).count("Also failed") == 20
    assert len(caplog.records) == 5


def fail_when_told(gate):
    work.until_cancelled(gate)
    raise OSError("in the cleanup")


@pytest.mark.parametrize("start", [launch.options, None], ids=["launch", "loop"])
def test_an_error_after_the_scopes_cancel_is_not_lost(pool, start, gate):
    with pytest.raises(ExceptionGroup) as caught, scope() as block:
        if start:
            start(on=pool)(fail_when_told, gate)
        else:
            towline.parallel_for(fail_when_told, [gate], on=pool)
        gate.reached()
        block.cancel()
    assert leaves(caught.value) == ["in the cleanup"]


@pytest.mark.parametrize("start", [launch, lambda fn: towline.parallel_for(fn, [0])])
@pytest.mark.parametrize("lines", range(8))
def test_an_error_is_kept_wherever_a_cancel_falls_in_its_tasks_end(start, lines, gate):
    counter = itertools.count()

    def cancel_in_end(frame, event, _):
        if frame.f_code is not TaskState.end.__code__:
            return None
        if event == "return" or (event == "line" and next(counter) == lines):
            sys.settrace(None)
            block.cancel()
        return cancel_in_end

    def fail(*_):
        gate.hold()
        sys.settrace(cancel_in_end)
        raise ValueError("kept")

    with pytest.raises(ExceptionGroup) as caught, scope() as block:
        start(fail)
        gate.open()
    assert leaves(caught.value) == ["kept"]


def test_an_error_is_kept_if_a_loops_first_error_is_a_cancellation(gate, pool_factory):
    def body(index):
        if index:
            work.until_cancelled(gate)
            block.cancel()
            raise ValueError("kept")
        gate.reached()
        raise towline.TaskCancelled("of a subtask")

    with pytest.raises(ExceptionGroup) as caught, scope() as block:
        towline.parallel_for(body, range(2), on=pool_factory("thread", 2))
    assert leaves(caught.value) == ["kept"]


def test_the_late_error_of_one_cancelled_task_is_only_logged(gate, caplog):
    with scope():
        task = launch(fail_when_told, gate)
        gate.reached()
        task.cancel()
    assert [str(record.exc_info[1]) for record in caplog.records] == ["in the cleanup"]


def test_a_cancelled_scope_hands_its_errors_outwards_or_to_the_log(run, caplog):
    async def cancelled_with_an_error():
        with anyio.CancelScope() as outside:
            async with scope():
                await async_until(launch(work.fail, ValueError, "unseen").done)
                outside.cancel()
                await anyio.sleep_forever()

    async def main():
        with pytest.raises(ExceptionGroup) as caught:
            async with scope():
                await cancelled_with_an_error()
        assert leaves(caught.value) == ["unseen"] and not caplog.records
        await cancelled_with_an_error()

    run(main)
    assert [str(record.exc_info[1]) for record in caplog.records] == ["unseen"]


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="zero or more"):
        scope(timeout=-1)
    with pytest.raises(TypeError, match="seconds"):
        scope(timeout="5")
    with scope() as block, pytest.raises(RuntimeError, match="only once"), block:
        pass


# The time left.


def left_here_and_below(_=None):
    return time_left(), launch(time_left).result()


def test_there_is_no_deadline_by_default(pool):
    assert time_left() is None
    with scope():
        assert launch.options(on=pool)(left_here_and_below).result() == (None, None)


@pytest.mark.parametrize(
    ("of_scope", "of_task"), [(100, None), (None, 100), (100, 1000), (1000, 100)]
)
def test_the_nearest_deadline_reaches_workers_and_their_subtasks(pool, of_scope, of_task):
    with scope(timeout=of_scope), scope(timeout=5000):
        here, below = launch.options(on=pool, timeout=of_task)(left_here_and_below).result()
    assert 100 - PATIENCE < below <= here < 100


@pytest.mark.parametrize("option", ["timeout", "item_timeout"])
def test_a_loops_and_a_streams_timeouts_are_deadlines(pool, option):
    options = {"on": pool, option: 100}
    lefts = towline.parallel_map(left_here_and_below, range(3), **options).result()
    with towline.stream(left_here_and_below, range(3), **options) as more:
        lefts += more
    assert all(100 - PATIENCE < below <= here <= 100 for here, below in lefts)


def test_a_deadline_passes_through_a_thread_task_to_a_worker(pool):
    outer = launch.options(timeout=100)
    assert 100 - PATIENCE < outer(work.call, pool, time_left).result() < 100


def test_a_deadline_does_not_stay_in_a_worker(pool):
    with scope(timeout=100):
        towline.parallel_map(left_here_and_below, range(4), on=pool).result()
    assert (
        towline.parallel_map(left_here_and_below, range(4), on=pool).result() == [(None, None)] * 4
    )


def test_the_time_in_a_queue_counts(make_pool, gate):
    on = launch.options(on=make_pool(1))
    with scope(timeout=100):
        on(gate.hold)
        task = on(time_left)
        gate.reached()
        before = time_left()
        gate.open()
        assert task.result() < before


def test_a_batch_has_no_deadline_since_its_calls_have_several(local_pool):
    lefts = towline.batched(lambda items: [time_left()] * len(items), on=local_pool, timeout=100)
    with scope(timeout=100):
        assert lefts(1).result() is None


def test_inline_workers_know_the_deadline_and_wait_for_subtasks(towline_inline, gate):
    with pytest.raises(ExceptionGroup), scope(timeout=100):
        on = launch.options(on="process")
        assert all(0 < left < 100 for left in on(left_here_and_below).result())
        on(launch_and_leave, work.fail)
