"""Tasks that wait for tasks: threads grow with the depth of nesting, and nothing deadlocks."""

import threading

import pytest
from support import work
from support.sync import PATIENCE

import towline
from towline import launch

PARENTS = {
    "result": "def parent(n): return note(go(abs, -n).result(20))",
    "future": "def parent(n): return note(pool.submit(abs, -n).result(20))",
    "await": "async def parent(n): return note(await go(abs, -n))",
    "loop": "async def parent(n): return note((await towline.parallel_map(abs, [n], on=pool))[0])",
    "another pool": "def parent(n): return note(other.submit(abs, -n).result(20))",
    "two deep": "async def parent(n): return note(await go(lambda: go(abs, -n).result(20)))",
}


@pytest.mark.parametrize("how", PARENTS)
def test_a_thousand_waiting_parents_take_few_threads_and_descriptors(script, how):
    done = script(f"""
        import resource, threading, towline

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        pool, other, most = towline.ThreadPool(4), towline.ThreadPool(1), 0
        go, release = towline.launch.options(on=pool), threading.Event()

        def note(value):
            global most
            most = max(most, threading.active_count())
            return value

        {PARENTS[how]}

        held = [go(release.wait) for _ in range(4)]  # so that all the parents are queued first
        tasks = [go(parent, n) for n in range(1000)]
        release.set()
        print([task.result(50) for task in tasks] == list(range(1000)), most)
    """)
    right, most = done.stdout.split()
    assert right == "True"
    assert int(most) < 40


def test_parents_that_wait_for_a_task_queued_behind_them_do_not_deadlock(pool_factory):
    go, launched = launch.options(on=pool_factory("thread", 2)), threading.Event()
    parents = [go(lambda: launched.wait(PATIENCE) and last.result(PATIENCE)) for _ in range(50)]
    last = go(abs, -1)
    launched.set()
    assert [parent.result(PATIENCE) for parent in parents] == [1] * 50


def test_a_dependency_that_towline_cannot_see_does_not_deadlock(pool_factory):
    go, event = launch.options(on=pool_factory("thread", 1)), threading.Event()
    elsewhere = launch.options(on=pool_factory("thread", 1))
    parent = go(lambda: elsewhere(event.wait, PATIENCE).result())
    go(event.set)
    assert parent.result(PATIENCE)


def test_a_chain_of_subtasks_that_nobody_waits_for_starves_no_other_task(pool_factory):
    go, stop = launch.options(on=pool_factory("thread", 1)), threading.Event()

    def again():
        if not stop.is_set():
            go(again)

    go(again)
    assert go(stop.set).result(PATIENCE) is None


def test_deep_and_wide_nesting_on_one_slot(pool_factory):
    pool = pool_factory("thread", 1)
    assert work.call(pool, work.descend, pool, 100) == 100
    assert work.call(pool, work.count_leaves, pool, 5) == 3**5
    assert towline.launch.options(on=pool)(work.async_descend, pool, 20).result(PATIENCE) == 20


def test_cancelling_a_long_chain_of_subtasks_reaches_the_last(pool_factory, gate):
    go = launch.options(on=pool_factory("thread", 2))

    def descend(depth):
        return go(descend, depth - 1).result() if depth else work.until_cancelled(gate)

    task = go(descend, 600)
    gate.reached()
    assert task.cancel()
    assert gate.reached(2)


def test_cancelling_a_task_cancels_the_stream_that_it_reads(pool_factory, gate):
    pool = pool_factory("thread", 2)

    def read():
        with towline.stream(lambda _: work.until_cancelled(gate), "a", on=pool) as results:
            list(results)

    task = launch.options(on=pool)(read)
    gate.reached()
    task.cancel()
    assert gate.reached(2)
