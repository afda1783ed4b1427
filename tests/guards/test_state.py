"""Snapshots, guards and carriers, within a process."""

import asyncio
import contextvars
import threading
import uuid

import anyio
import pytest
from support import carried, work
from support.sync import PATIENCE

import towline
from towline import ThreadLocalState, ThreadLocalStateGuard, launch, propagate


@pytest.fixture(autouse=True)
def clean_tenant():
    yield
    carried.set_tenant(None)


def read(_=None):
    return work.request.get(), carried.get_tenant()


def write(value):
    work.request.set(value)
    carried.set_tenant(value)


def made_under(value, make):
    """`make()`, called while both a context variable and a carried thread-local are `value`."""
    with work.bound(work.request, value):
        carried.set_tenant(value)
        try:
            return make()
        finally:
            carried.set_tenant(None)


UNSET = ("unset", None)


def test_a_snapshot_runs_any_number_of_times_and_never_changes():
    state = made_under("a", ThreadLocalState)
    assert state.run(read) == ("a", "a")
    state.run(write, "b")
    assert (state.run(read), read()) == (("a", "a"), UNSET)


def test_run_passes_arguments_and_can_be_reentered():
    state = made_under("a", ThreadLocalState)
    assert state.run(state.run, lambda x, y: (x, y, *read()), 1, 2) == (1, 2, "a", "a")


def test_run_restores_state_after_an_error():
    with pytest.raises(KeyError):
        made_under("a", ThreadLocalState).run(work.fail, KeyError)
    assert read() == UNSET


def test_many_threads_run_under_one_snapshot_at_once():
    state = made_under("a", ThreadLocalState)
    barrier, results = threading.Barrier(4, timeout=PATIENCE), {}

    def job(n):
        before = read()
        write(n)
        barrier.wait()
        results[n] = before, read()

    threads = [threading.Thread(target=state.run, args=(job, n)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: (("a", "a"), (n, n)) for n in range(4)}


def test_guards_act_at_entry_nest_and_put_back_what_was_there():
    outer, inner = (ThreadLocalStateGuard(made_under(v, ThreadLocalState)) for v in "ab")
    assert read() == UNSET
    with outer:
        with pytest.raises(KeyError), inner:
            assert read() == ("b", "b")
            raise KeyError
        assert read() == ("a", "a")
    assert read() == UNSET
    assert work.request not in contextvars.copy_context()


def test_a_guard_lays_the_snapshot_over_this_context():
    state = made_under("a", ThreadLocalState)
    with work.bound(work.anything, "mine"), ThreadLocalStateGuard(state):
        assert (work.request.get(), work.anything.get()) == ("a", "mine")


def test_propagate_binds_a_function_to_the_state_of_that_moment():
    callback = made_under("a", lambda: propagate(lambda x, *, y: results.append((x, y, *read()))))
    results = []
    thread = threading.Thread(target=callback, args=(1,), kwargs={"y": 2})
    thread.start()
    thread.join()
    callback(3, y=4)
    assert results == [(1, 2, "a", "a"), (3, 4, "a", "a")]
    assert read() == UNSET


STARTS = {
    "launch": lambda fn, on: [work.call(on, fn)],
    "map": lambda fn, on: towline.parallel_map(fn, range(20), on=on).result(),
    "reduce": lambda fn, on: [towline.parallel_reduce(fn, "ab", combine=max, on=on).result()],
    "submit": lambda fn, on: [on.submit(fn).result()],
    "nested": lambda fn, on: [work.call(on, work.call, "thread", fn)],
}


@pytest.mark.parametrize("start", STARTS.values(), ids=list(STARTS))
def test_state_reaches_every_kind_of_work_and_does_not_stay(pool, start):
    def job(_=None):
        return work.request.get(), carried.get_tenant()

    assert set(made_under("a", lambda: start(job, pool))) == {("a", "a")}
    assert set(start(job, pool)) == {UNSET}


def test_state_reaches_a_stream(pool):
    with work.bound(work.request, "a"), towline.stream(work.get_request, "xy", on=pool) as results:
        assert list(results) == ["a", "a"]


def test_state_reaches_an_async_function(pool):
    async def job():
        await anyio.sleep(0)
        return work.request.get(), carried.get_tenant()

    assert made_under("a", lambda: work.call(pool, job)) == ("a", "a")


def test_state_is_read_at_the_call_not_at_the_start(make_pool, gate):
    def job():
        return work.request.get(), carried.get_tenant()

    go = launch.options(on=make_pool(1))
    go(gate.hold)
    tasks = [made_under(value, lambda: go(job)) for value in "ab"]
    gate.open()
    assert [task.result() for task in tasks] == [("a", "a"), ("b", "b")]


def test_what_a_task_rebinds_reaches_neither_its_caller_nor_the_next_task(make_pool):
    def job():
        before = work.swap_request("leak"), carried.get_tenant()
        carried.set_tenant("leak")
        return before

    pool = make_pool(1)
    assert [work.call(pool, job) for _ in range(3)] == [UNSET] * 3
    assert made_under("a", lambda: [work.call(pool, job) for _ in range(3)]) == [("a", "a")] * 3
    assert read() == UNSET


def test_a_child_that_its_parent_runs_itself_is_isolated_too(kind, make_pool):
    def parent():
        work.request.set("parent")
        return work.call(kind, work.swap_request, "child"), work.request.get()

    with towline.Runtime({kind: make_pool(1)}):
        assert work.call(kind, parent) == ("parent", "parent")


def test_in_a_loop_the_unit_of_isolation_is_the_chunk(pool):
    task = towline.parallel_map(work.swap_request, range(6), on=pool, grain=2)
    assert task.result() == ["unset", 0, "unset", 2, "unset", 4]


def test_concurrent_callers_each_carry_their_own_state(run, pool):
    async def main():
        async def handle(n):
            work.request.set(n)
            results[n] = await launch.options(on=pool)(work.get_request)

        async with anyio.create_task_group() as group:
            for n in range(30):
                group.start_soon(handle, n)

    results = {}
    run(main)
    assert results == {n: n for n in range(30)}


def test_variables_that_describe_the_callers_thread_never_travel(run, pool):
    sniffio = pytest.importorskip("sniffio")

    def job():
        import sniffio

        return sniffio.current_async_library()

    async def main():
        with work.bound(sniffio.current_async_library_cvar, sniffio.current_async_library()):
            task = launch.options(on=pool)(job)
        with pytest.raises(sniffio.AsyncLibraryNotFoundError):
            await task

    run(main)


def test_registering_a_name_again_replaces_its_carrier():
    name, old, new = f"test-{uuid.uuid4().hex}", threading.local(), threading.local()
    for local in (old, new):
        local.value = "here"
        towline.register_state(
            name,
            lambda local=local: getattr(local, "value", None),
            lambda value, local=local: setattr(local, "value", value),
        )
    towline.keep_local(name)
    found = launch(lambda: [getattr(local, "value", None) for local in (old, new)]).result()
    assert found == [None, "here"]


async def test_a_bound_coroutine_or_generator_runs_its_body_under_the_state():
    async def later():
        await asyncio.sleep(0)
        return work.request.get()

    def twice():
        yield work.request.get()
        yield work.request.get()

    with work.bound(work.request, "then"):
        bound, lazy, state = (
            towline.propagate(later),
            towline.propagate(twice),
            towline.ThreadLocalState(),
        )
    with work.bound(work.request, "now"):
        assert [await bound(), await state.run(later), *lazy()] == ["then"] * 4
        assert work.request.get() == "now"


def test_keep_local_refuses_a_misspelt_carrier():
    with pytest.raises(ValueError, match="no carrier is named 'tennant'"):
        towline.keep_local("tennant")


def test_a_launch_survives_another_threads_activation_of_a_library(monkeypatch):
    from towline.guards.context import snapshot

    def changed_meanwhile():
        raise RuntimeError("dictionary changed size during iteration")

    monkeypatch.setattr(snapshot, "_none_to_wake", changed_meanwhile)
    assert towline.launch(abs, -1).result() == 1
