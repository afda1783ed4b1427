"""`stream`: a bounded window over a source that may never end."""

import itertools
import threading
import weakref
from functools import partial

import anyio
import pytest
from support import work
from support.sync import until

from towline import DaskPool, stream


async def async_source(items):
    for item in items:
        await anyio.sleep(0)
        yield item


@pytest.mark.parametrize("wrap", [iter, async_source])
def test_an_async_consumer_gets_every_result_in_order(run, pool, wrap):
    async def main():
        async with stream(work.square, wrap(range(50)), on=pool, window=4) as results:
            return [y async for y in results]

    assert run(main) == [i * i for i in range(50)]


@pytest.mark.parametrize("count", [0, 1, 2000])
@pytest.mark.parametrize("ordered", [True, False])
def test_a_plain_consumer_gets_every_result(pool, count, ordered):
    count = min(count, 200) if isinstance(pool, DaskPool) else count  # 5 ms each
    with stream(work.square, range(count), on=pool, ordered=ordered) as results:
        found = list(results)
    assert (found if ordered else sorted(found)) == [i * i for i in range(count)]


def test_order_holds_when_a_later_item_finishes_first(pool, gate):
    def job(item):
        gate.reached() if item == 0 else gate.mark()
        return item

    with stream(job, range(2), on=pool, ordered=True) as results:
        assert list(results) == [0, 1]


def test_unordered_results_do_not_wait_for_a_slow_item(pool, gate):
    with stream(lambda i: i or gate.hold(i), range(2), on=pool, ordered=False) as results:
        results = iter(results)
        first = next(results)
        gate.open()
        assert [first, *results] == [1, 0]


@pytest.mark.parametrize("window", [1, 8])
def test_an_endless_source_is_read_at_most_a_window_ahead_by_the_consumer(pool, window):
    readers = []

    def source():
        for item in itertools.count():
            readers.append(threading.get_ident())
            yield item

    with stream(work.identity, source(), on=pool, window=window) as results:
        for taken, item in enumerate(itertools.islice(results, 100), 1):
            assert item == taken - 1
            assert len(readers) <= taken + window
    assert set(readers) == {threading.get_ident()}


def test_an_endless_async_source_is_read_at_most_a_window_ahead(run, pool):
    class Source:
        read = 0

        def __aiter__(self):
            return self

        async def __anext__(self):
            await anyio.sleep(0)
            self.read += 1
            return self.read

    async def main():
        source = Source()
        async with stream(work.identity, source, on=pool, window=4) as results:
            async for taken in results:
                assert source.read <= taken + 4
                if taken == 50:
                    return taken

    assert run(main) == 50


def test_a_quiet_async_source_does_not_hold_back_finished_results(run, pool):
    async def main():
        answered = anyio.Event()

        async def source():
            yield 2
            await answered.wait()
            yield 3

        found = []
        with anyio.fail_after(10):
            async with stream(work.square, source(), on=pool) as results:
                async for y in results:
                    found.append(y)
                    answered.set()
        return found

    assert run(main) == [4, 9]


def test_delivered_results_are_not_kept(pool):
    with stream(lambda i: {i}, itertools.count(), on=pool, window=4) as results:
        results = iter(results)
        first = weakref.ref(next(results))
        for _ in range(200):
            next(results)
        assert until(lambda: first() is None)


def test_leaving_early_cancels_running_items_and_waits_for_them(pool, gate):
    with stream(lambda i: i and work.until_cancelled(gate), range(2), on=pool) as results:
        next(iter(results))
        gate.reached()
    assert gate.marks == ["started", "told"]


def test_cancelling_the_consumer_cancels_running_items_and_waits_for_them(run, pool, gate):
    async def consume():
        async with stream(partial(work.until_cancelled, gate), [0], on=pool) as results:
            async for _ in results:
                gate.mark("delivered")

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(consume)
            await gate.async_reached()
            group.cancel_scope.cancel()
        return gate.marks

    assert run(main) == ["started", "told"]


def test_an_error_stops_the_stream_and_names_its_item(pool):
    found = []
    job = partial(work.fail_on, 3)
    with pytest.raises(ValueError) as caught, stream(job, itertools.count(), on=pool) as results:
        found.extend(results)
    assert found == [0, 1, 2][: len(found)]
    assert "item 3" in work.notes(caught.value)


def test_with_return_exceptions_the_stream_goes_on(pool):
    with stream(partial(work.fail_on, 1), range(3), on=pool, return_exceptions=True) as results:
        assert [type(y) for y in results] == [int, ValueError, int]


def test_an_error_in_the_source_reaches_the_consumer(pool):
    source = (1 // i for i in (1, 0))
    with pytest.raises(ZeroDivisionError), stream(abs, source, on=pool) as results:
        list(results)


@pytest.mark.parametrize("option", ["timeout", "item_timeout"])
def test_a_stream_times_out(pool, gate, option):
    job = partial(work.until_cancelled, gate)
    with pytest.raises(TimeoutError), stream(job, [0], on=pool, **{option: 0.05}) as results:
        list(results)


@pytest.mark.parametrize("option", ["window", "concurrency"])
def test_a_size_below_one_is_refused_at_the_call(option):
    with pytest.raises(ValueError, match=option):
        stream(abs, [1], **{option: 0})
