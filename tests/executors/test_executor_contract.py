"""What `concurrent.futures.Executor` promises, on every pool."""

import asyncio
import concurrent.futures as cf
import gc
import itertools
import threading
import weakref

import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import Overloaded, ThreadPool
from towline.executors.pool import pool_state


class Thing:
    pass


async def async_square(x):
    await asyncio.sleep(0)
    return x * x


def test_submit_leaves_every_keyword_to_the_function(pool):
    keywords = {"fn": 1, "self": 2, "timeout": 3}
    assert pool.submit(dict, **keywords).result(PATIENCE) == keywords


def test_a_running_future_cannot_be_cancelled_and_a_timeout_leaves_it_alone(pool, gate):
    future = pool.submit(gate.hold, "x")
    gate.reached()
    assert until(future.running) and not future.cancel()
    for wait, timeout in itertools.product([future.result, future.exception], [-1, 0, 0.01]):
        with pytest.raises(TimeoutError):
            wait(timeout)
    gate.open()
    assert future.result(PATIENCE) == "x"
    assert (future.running(), future.cancel(), future.exception()) == (False, False, None)


def test_wait_and_as_completed_work_beside_standard_futures(pool, gate):
    with cf.ThreadPoolExecutor(1) as standard:
        slow, failing, other = pool.submit(gate.hold), pool.submit(work.fail), standard.submit(int)
        assert cf.wait([slow, failing], PATIENCE, cf.FIRST_EXCEPTION) == ({failing}, {slow})
        finished = cf.as_completed([slow, failing, other], PATIENCE)
        assert {next(finished), next(finished)} == {failing, other}
        gate.open()
        assert list(finished) == [slow]


def test_a_cancellation_shows_at_once_and_wakes_waiters(make_pool, gate):
    pool, called = make_pool(1), []
    pool.submit(gate.hold)
    gate.reached()
    future = pool.submit(int)
    future.add_done_callback(called.append)
    assert future.cancel() and future.cancelled() and future.done() and future.cancel()
    with pytest.raises(cf.CancelledError):
        future.result()
    assert cf.wait([future], PATIENCE).done == {future}
    assert called == [future]


@pytest.mark.parametrize("buffersize", [None, 1, 3])
@pytest.mark.parametrize("chunksize", [1, 3, 100])
def test_map_gives_what_the_builtin_gives(pool, chunksize, buffersize):
    options = {"chunksize": chunksize, "buffersize": buffersize, "timeout": PATIENCE}
    assert list(pool.map(pow, range(7), range(9), **options)) == [n**n for n in range(7)]
    assert list(pool.map(pow, [], [1], **options)) == list(pool.map(pow, **options)) == []


def test_map_runs_an_async_function_in_chunks_too(pool):
    assert list(pool.map(async_square, range(4), chunksize=2)) == [0, 1, 4, 9]


def test_a_chunk_is_one_task_except_on_threads(kind, make_pool):
    pool = make_pool(1)
    list(pool.map(abs, range(10), chunksize=4))
    assert pool_state(pool).stats()["done"] == {"thread": 10, "process": 3}[kind]


def test_map_raises_in_the_place_of_the_failure_and_names_its_caller(pool):
    results = pool.map(divmod, [1, 1, 1], [1, 0, 1])
    assert next(results) == (1, 0)
    with pytest.raises(ZeroDivisionError) as caught:
        next(results)
    assert f"'divmod' was launched at {__file__}" in "".join(caught.value.__notes__)
    assert list(results) == []


@pytest.mark.parametrize("chunksize", [1, 2])
def test_map_starts_at_once_even_if_nobody_reads_it(pool, gate, chunksize):
    pool.map(gate.mark, "abcd", chunksize=chunksize)
    gate.reached(4)
    assert sorted(gate.marks) == list("abcd")


def test_buffersize_reads_an_endless_input_lazily_under_the_state_of_the_call(pool):
    numbers = itertools.count()
    with work.bound(work.request, "r1"):
        results = pool.map(work.swap_request, numbers, buffersize=2)
    assert next(numbers) == 2
    assert list(itertools.islice(results, 5)) == ["r1"] * 5
    assert next(numbers) == 8
    results.close()


@pytest.mark.parametrize("chunksize", [1, 2])
def test_maps_timeout_cancels_what_has_not_started(make_pool, gate, chunksize):
    pool = make_pool(1)
    pool.submit(gate.hold, "first")
    gate.reached()
    results = pool.map(gate.mark, "abcd", timeout=0.01, chunksize=chunksize)
    with pytest.raises(TimeoutError):
        next(results)
    gate.open()
    pool.shutdown()
    assert gate.marks == ["first"]


def test_a_map_that_overloads_the_pool_leaves_nothing_queued(make_pool, gate):
    pool = make_pool(1, max_queued=2)
    pool.submit(gate.hold, "first")
    gate.reached()
    with pytest.raises(Overloaded):
        pool.map(gate.mark, "abcd")
    gate.open()
    pool.shutdown()
    assert gate.marks == ["first"]


def test_map_keeps_no_result_that_it_has_yielded(pool):
    results = pool.map(lambda _: Thing(), range(2))
    first = weakref.ref(next(results))

    def is_freed():
        # Without the GIL, an object whose thread sleeps is freed only by a collection.
        return first() is None or (gc.collect(), first())[1] is None

    assert until(is_freed)
    assert isinstance(next(results), Thing)


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [("buffersize", 0, ValueError), ("buffersize", 2.0, TypeError), ("chunksize", 0, ValueError)],
)
def test_map_refuses_a_bad_size(processes, option, value, error):
    with pytest.raises(error, match=option):
        processes.map(abs, [1], **{option: value})


def test_shutdown_waits_for_futures_and_their_callbacks_then_refuses_work(make_pool, gate):
    pool, order = make_pool(1), []
    entered, leave = threading.Event(), threading.Event()
    future = pool.submit(gate.hold)
    future.add_done_callback(lambda _: (entered.set(), leave.wait(PATIENCE), order.append("set")))
    gate.open()
    assert entered.wait(PATIENCE)
    closer = threading.Thread(target=lambda: (pool.shutdown(), order.append("closed")))
    closer.start()
    until(lambda: order or (pool_state(pool).changed.watchers and pool_state(pool).phase))
    leave.set()
    closer.join(PATIENCE)
    assert order == ["set", "closed"]
    pool.shutdown()
    for refused in [lambda: pool.submit(int), lambda: pool.map(abs, [1])]:
        with pytest.raises(RuntimeError, match="shut down"):
            refused()


def test_a_callback_may_shut_its_own_pool_down(make_pool, gate):
    pool, closed = make_pool(1), threading.Event()
    pool.submit(gate.hold).add_done_callback(lambda _: (pool.shutdown(), closed.set()))
    gate.open()
    assert closed.wait(PATIENCE)


def test_cancel_futures_has_acted_by_the_time_shutdown_returns(make_pool, gate):
    pool = make_pool(1)
    running = pool.submit(gate.hold)
    gate.reached()
    queued = [pool.submit(int) for _ in range(20)]
    pool.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in queued) and not running.done()


def test_a_task_may_wait_for_a_map_on_its_own_pool():
    with ThreadPool(1) as pool:
        assert pool.submit(lambda: sum(pool.map(abs, [-1, -2]))).result(PATIENCE) == 3


async def test_blocking_on_futures_does_not_need_the_loop(pool):
    await towline.launch.options(on=pool)(int)
    assert pool.submit(abs, -1).result(PATIENCE) == 1
    assert not cf.wait([pool.submit(int)], PATIENCE).not_done


async def test_cancelling_run_in_executor_withdraws_queued_work(make_pool, gate):
    pool, loop = make_pool(1), asyncio.get_running_loop()
    first = loop.run_in_executor(pool, gate.hold, "first")
    await gate.async_reached()
    loop.run_in_executor(pool, gate.mark, "cancelled").cancel()
    await asyncio.sleep(0)
    gate.open()
    await first
    with pytest.raises(KeyError):
        await loop.run_in_executor(pool, work.fail, KeyError)
    assert gate.marks == ["first"]


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_to_thread_gains_the_carriers_and_the_loop_closes_the_pool(script, library):
    done = script(f"""
        import asyncio, threading, towline, {library}

        local, pool = threading.local(), towline.ThreadPool(1)
        towline.register_state("user", lambda: local.user, lambda v: setattr(local, "user", v))

        async def main():
            local.user = "ada"
            print(await asyncio.to_thread(getattr, local, "user", "lost"))
            asyncio.get_running_loop().set_default_executor(pool)
            print(await asyncio.to_thread(getattr, local, "user", "lost"))

        {library}.run(main())
        print(towline.Runtime({{"p": pool}}).stats()["p"]["workers"])
    """)
    assert done.stdout.split() == ["lost", "ada", "0"]


def through_stream(pool):
    with towline.stream(towline.on_loop, [int], on=pool) as results:
        return list(results)


@pytest.mark.parametrize(
    "block",
    [
        through_stream,
        lambda pool: pool.submit(towline.on_loop, int).result(),
        lambda pool: list(pool.map(towline.on_loop, [int])),
    ],
    ids=["stream", "submit", "map"],
)
def test_on_loop_raises_while_its_loop_is_blocked(run, warm_pool, block):
    async def main():
        with pytest.raises(towline.TowlineError, match="would deadlock"):
            block(warm_pool("thread"))
        assert await towline.launch(towline.on_loop, int) == 0

    run(main)
