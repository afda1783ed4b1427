"""A stream's `map`, `batch`, `unbatch` and `on_error`."""

import contextlib
import functools
import gc
import itertools
import logging
import os
import queue
import random
import threading
import weakref

import anyio
import numpy as np
import pytest
from support import work
from support.sync import PATIENCE, async_until, until, until_freed

import towline
from towline import launch, stream
from towline.streams import sources

same = work.identity


def numbers(count):
    yield from range(count)


async def async_numbers(count):
    for number in range(count):
        yield number


async def async_same(item):
    await anyio.lowlevel.checkpoint()
    return item


def read(pipeline):
    with pipeline as items:
        return list(items)


async def async_read(pipeline):
    async with pipeline as items:
        return [item async for item in items]


def until_error(pipeline, kind=ValueError):
    found = []
    with pytest.raises(kind) as caught, pipeline as items:
        found.extend(items)
    return found, caught.value


class Endless:
    """A source that counts what is read of it, and knows when it is closed."""

    def __init__(self):
        self.read, self.is_closed = 0, False

    def plain(self):
        try:
            while True:
                self.read += 1
                yield self.read - 1
        finally:
            self.is_closed = True

    async def awaited(self):
        items = self.plain()
        try:
            for item in items:
                yield item
        finally:
            items.close()


def squares_of(batch):
    return [item * item for item in batch]


# Results.


@pytest.mark.parametrize("count", [0, 1, 100])
def test_stages_keep_the_order_on_every_pool(pool, count):
    pipeline = stream(work.square, numbers(count), on=pool).batch(7).map(squares_of, on=pool)
    assert read(pipeline.unbatch().map(str)) == [str(n**4) for n in range(count)]


@pytest.mark.parametrize("source", [range, numbers, async_numbers])
def test_the_designs_pipeline_runs_on_every_loop(run, processes, source):
    pipeline = (
        stream(async_same, source(100), on="loop", concurrency=64)
        .map(work.square, on=processes)
        .batch(32, max_wait=0.01)
        .map(squares_of)
        .unbatch()
    )
    assert run(functools.partial(async_read, pipeline)) == [n**4 for n in range(100)]


def arrays(count):
    for number in range(count):
        yield np.full(100_000 if number % 2 else 1, number)


def test_a_launched_generator_can_be_the_source(pool, run):
    def pipeline(generator):
        return launch.options(on=pool).iter(generator, 9).map(np.max).batch(4)

    expected = [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    assert read(pipeline(numbers)) == run(lambda: async_read(pipeline(arrays))) == expected
    assert read(launch.options(on=pool).iter(numbers, 500).batch(500)) == [[*range(500)]]


def test_an_entered_stream_can_be_the_source_of_another(run):
    with stream(work.square, range(4)) as a, stream(str, a) as b, stream(len, b).batch(9) as c:
        assert list(c) == [[1, 1, 1, 1]]

    async def main():
        async with stream(work.square, range(4)) as a:
            return await async_read(stream(str, a).batch(9))

    assert run(main) == [["0", "1", "4", "9"]]


def test_unordered_results_pass_a_slow_item(gate):
    pipeline = stream(same, range(5)).map(
        lambda n: gate.hold() if n == 0 else n, ordered=False, concurrency=2
    )
    with pipeline as items:
        assert sorted(next(items) for _ in range(4)) == [1, 2, 3, 4]
        gate.open()
        assert list(items) == ["held"]


def test_all_stages_run_at_once():
    barrier = threading.Barrier(3, timeout=PATIENCE)

    def stage(mine):
        return lambda item: (item == mine and barrier.wait(), item)[1]

    options = {"concurrency": 1, "item_timeout": PATIENCE}
    pipeline = stream(stage(2), range(3), **options).map(stage(1), **options)
    assert read(pipeline.map(stage(0), **options)) == [0, 1, 2]


def test_each_stage_has_the_state_of_its_own_call_and_no_item_sees_anothers():
    def swap(seen):
        return [*seen, work.swap_request("changed")]

    with work.bound(work.request, "first"):
        pipeline = stream(swap, [[]] * 500)
    with work.bound(work.request, "second"):
        pipeline = pipeline.map(swap)
    assert read(pipeline) == [["first", "second"]] * 500


def test_a_carrier_that_one_item_sets_does_not_reach_the_next():
    torch = pytest.importorskip("torch")

    def turn_off(_):
        was = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        return was

    assert read(stream(turn_off, range(500))) == [True] * 500


def test_quick_items_on_threads_share_calls_and_a_slow_one_holds_back_no_other(gate):
    others = []
    with towline.Runtime() as runtime:
        fn = lambda n: gate.hold() if n == 5000 else others.append(n)  # noqa: E731
        with stream(fn, range(5030), concurrency=2, ordered=False).map(same) as items:
            assert [next(items) for _ in range(5029)] == [None] * 5029
            gate.open()
            assert list(items) == ["held"]
        assert runtime.stats()["thread"]["done"] < 5030
    assert sorted(others) == [n for n in range(5030) if n != 5000]


def test_a_pipeline_in_a_task_cannot_deadlock_its_pool(pool_factory):
    pool = pool_factory("thread", 1)
    inner = lambda: read(stream(abs, numbers(50), on=pool).map(str, on=pool))  # noqa: E731
    assert len(launch.options(on=pool)(inner).result(PATIENCE)) == 50


@pytest.mark.parametrize("seed", range(40))
def test_random_pipelines_give_what_plain_code_gives(seed, processes):
    rng = random.Random(seed)
    expected = [*range(rng.choice([0, 5, 200]))]
    source = rng.choice([list, iter, lambda items: (item for item in items)])(expected)
    pipeline = stream(same, source, window=rng.choice([1, 3, 64]))
    for _ in range(rng.randint(1, 4)):
        options = {"on": rng.choice(["thread", processes]), "window": rng.choice([1, 2, 64])}
        options["concurrency"] = rng.choice([1, 2, None])
        if (kind := rng.random()) < 0.4:
            pipeline = pipeline.batch(rng.choice([1, 3, 50]), rng.choice([None, 0, 0.001]))
            pipeline = pipeline.map(rng.choice([same, tuple, np.array]), **options).unbatch()
        elif kind < 0.8:
            bad = rng.choice(expected or [0])
            pipeline = pipeline.map(
                functools.partial(work.fail_on, bad), on_error="skip", **options
            )
            expected = [item for item in expected if item != bad]
        else:
            pipeline = pipeline.map(abs, **options)
    assert read(pipeline) == expected


# Batches.


def test_a_batch_goes_on_after_its_max_wait_and_a_blocked_source_holds_back_nothing(run):
    def source():
        yield from iter(inbox.get, None)

    async def main():
        async with stream(same, source()).batch(100, max_wait=0.001).map(sum) as sums:
            for number in 1, 2:
                inbox.put(number)
                assert await anext(sums) == number
            inbox.put(None)
            assert [each async for each in sums] == []

    inbox = queue.SimpleQueue()
    run(main)


def test_unbatch_reads_a_long_range_bit_by_bit():
    with stream(range, [10**12]).unbatch() as items:
        assert list(itertools.islice(items, 200)) == [*range(200)]


def places(count):
    yield from (work.where() for _ in range(count))
    work.fail_on(2, count)


def test_a_generator_function_before_unbatch_runs_on_the_worker(pool):
    found = read(stream(places, [1, 2, 3], on=pool, on_error="skip").unbatch())
    assert len(found) == 4 and work.where() not in found


def test_so_does_an_async_one(run):
    pipeline = stream(async_numbers, [1, 2], on="loop").unbatch().map(async_numbers).unbatch()
    assert run(functools.partial(async_read, pipeline)) == [0]


class Frame(list):
    columns = ("a", "b")


@pytest.mark.parametrize("batch", ["text", {"a": [1]}, Frame(), 5, np.array(1), iter([1])])
def test_unbatch_refuses_what_is_no_batch(batch):
    found, error = until_error(stream(same, [[1], batch, [2]]).unbatch(), TypeError)
    assert found == [1] and f"'identity' gave an item of type {type(batch).__name__}" in str(error)


# Memory.


@pytest.mark.parametrize("window", [1, 8])
@pytest.mark.parametrize("slow", [0, 1, 2, "consumer"])
def test_the_source_is_read_only_as_far_as_the_windows(slow, window, gate):
    source = Endless()
    first, second, third = (
        (lambda item: (until(gate.is_open), item)[1]) if slow == index else same
        for index in range(3)
    )
    pipeline = stream(first, source.plain(), window=window).map(second, window=window).batch(5)
    # A quick stage waits for room for several items, so only a window of 1 is sure to fill.
    least, most = (size + size + 2 * 5 + size * 5 for size in (1, window))
    with pipeline.map(third, window=window) as batches:
        until(lambda: source.read >= (least if slow == "consumer" else window))
        assert source.read <= most
        gate.open()
        for taken, _ in zip(range(5, 1000, 5), batches, strict=False):
            assert source.read - taken <= most


def test_a_slow_stage_takes_only_a_few_large_items_ahead(gate):
    source = Endless()
    pipeline = stream(same, source.plain(), window=1).batch(10).map(gate.hold, concurrency=1)
    with pipeline:
        until(lambda: source.read == 1 + 2 * 10 + 2 * 10)
        gate.open()


@pytest.mark.parametrize("on_error", ["raise", print])
def test_nothing_is_kept_of_items_that_have_passed(on_error, processes):
    alive = weakref.WeakSet()

    def source():
        for _ in range(300):
            alive.add(item := functools.partial(abs))
            yield item

    pipeline = stream(bool, source(), on=processes, window=4, on_error=on_error).map(same, window=4)
    with pipeline as items:
        assert len([*itertools.islice(items, 250)]) == 250
        until_freed(lambda: len(alive) < 20)
    until_freed(lambda: not alive)


def test_items_that_were_read_ahead_are_dropped_with_the_block(gate):
    alive = weakref.WeakSet()

    def source():
        while True:
            alive.add(item := functools.partial(abs))
            yield item
            if len(alive) == 2:  # the stage has enough, so the rest stay with the source
                gate.reached()

    first = stream(lambda _: work.until_cancelled(gate), source(), concurrency=1, window=8)
    with first.map(same) as pipeline:
        until(lambda: len(alive) == 8)
    until_freed(lambda: not alive)
    assert "source" in pipeline.report()


# Stopping.


@pytest.mark.parametrize("protocol", ["plain", "awaited"])
@pytest.mark.parametrize("cause", ["break", "error", "cancellation", "scope"])
def test_every_stop_closes_the_source_and_leaves_nothing_running(run, protocol, cause, gate):
    source = Endless()

    def middle(item):
        if item == 1 and cause == "error":
            gate.reached()
            raise ValueError
        return work.until_cancelled(gate) if item == 2 else item

    async def main():
        pipeline = stream(same, getattr(source, protocol)()).map(middle, concurrency=3).map(same)
        async with towline.Runtime() as runtime:
            with anyio.CancelScope() as outside, contextlib.suppress(ValueError):
                async with towline.scope() as block, pipeline as items:
                    async for _ in items:
                        await gate.async_reached()
                        if cause == "break":
                            break
                        if cause != "error":
                            (outside if cause == "cancellation" else block).cancel()
            return runtime.tasks(), source.is_closed, gate.marks

    assert run(main) == ([], True, ["started", "told"])


def test_a_source_is_closed_even_if_it_was_never_read_but_not_at_its_end(tmp_path, run):
    (path := tmp_path / "lines").write_text("a\nb\n")
    with path.open() as file:
        assert read(stream(str.strip, file).map(str.upper)) == ["A", "B"] and not file.closed
    with path.open() as file, towline.scope() as block:
        block.cancel()
        with stream(str.strip, file).map(str.upper):
            pass
        assert file.closed

    async def main():
        source = Endless()
        await anext(items := source.awaited())
        async with stream(same, items).map(same):
            pass
        return source.is_closed

    assert run(main)


def test_a_blocked_source_is_left_with_a_warning_and_closed_later(gate, caplog, monkeypatch):
    monkeypatch.setattr(sources, "_GRACE", 0.01)

    def source():
        try:
            yield 1
            yield gate.hold()
        finally:
            gate.mark("closed")

    with stream(same, source()).map(same) as items:
        assert next(items) == 1
        gate.reached()
    assert "test_pipelines.py" in until(lambda: caplog.text) and "blocked" in caplog.text
    gate.open()
    gate.reached(2)


def test_a_stop_ends_the_wait_for_another_stream(gate, caplog):
    with stream(lambda n: n and gate.hold(), range(2), item_timeout=PATIENCE) as first:
        with stream(same, first).map(same) as second:
            assert next(second) == 0
        assert caplog.messages == []
        gate.open()


def test_no_thread_is_left_of_many_pipelines():
    for _ in range(20):
        read(stream(same, numbers(3)).map(same))
    until(lambda: all("source" not in thread.name for thread in threading.enumerate()))


def test_a_refusal_is_raised_on_entering(pool_factory, gate):
    pool, source = pool_factory("thread", 1, max_queued=0), Endless()
    pool.submit(gate.hold)
    with towline.Runtime() as runtime:
        with pytest.raises(towline.Overloaded), stream(same, source.plain()).map(same, on=pool):
            pass
        assert (runtime.tasks(), source.read) == ([], 0)


# Errors.


def test_an_error_comes_after_the_results_before_it_and_names_its_stage(pool):
    pipeline = stream(same, numbers(100)).map(functools.partial(work.fail_on, 10), on=pool)
    found, error = until_error(pipeline.batch(4).map(sum))
    assert found == [6, 22, 17]
    assert "On item 10" in work.notes(error) and "'fail_on'" in work.notes(error)


def broken():
    yield 1
    raise ValueError("of the source")


def test_a_sources_error_comes_after_its_items(pool):
    for pipeline in stream(same, broken()), launch.options(on=pool).iter(broken):
        found, error = until_error(pipeline.batch(5).unbatch())
        assert (found, str(error)) == ([1], "of the source")


def test_a_later_error_of_an_earlier_stage_becomes_a_note():
    def fail_last(item):
        until(lambda: pipeline.report().splitlines()[2].split()[4] == "1")
        raise KeyError(item)

    pipeline = stream(functools.partial(work.fail_on, 1), range(2)).map(fail_last)
    assert "Also failed: ValueError: bad 1" in work.notes(until_error(pipeline, KeyError)[1])


def test_so_does_an_error_that_comes_after_its_stage_was_stopped(gate):
    def fail_when_stopped(item):
        if item:
            work.until_cancelled(gate)
            raise ValueError("late")

    def fail_last(item):
        gate.reached()
        raise KeyError(item)

    pipeline = stream(fail_when_stopped, range(2)).map(fail_last)
    assert "Also failed: ValueError: late" in work.notes(until_error(pipeline, KeyError)[1])


def fail_on_odd(item):
    if item["number"] % 2:
        raise ValueError(item["number"])
    return item["number"]


@pytest.mark.parametrize("stages", [0, 1])
def test_on_error_gets_the_item_itself_and_the_rest_goes_on(pool, stages):
    items, failed = [{"number": number} for number in range(200)], []

    def dead_letter(item, error):
        failed.append(item is items[error.args[0]] and work.request.get())

    with work.bound(work.request, "r1"):
        pipeline = stream(fail_on_odd, items, on=pool, on_error=dead_letter, window=16)
    assert read(pipeline.map(same) if stages else pipeline) == [*range(0, 200, 2)]
    assert failed == ["r1"] * 100


@pytest.mark.parametrize("source", [numbers, async_numbers])
@pytest.mark.parametrize("stages", [0, 1])
def test_more_skipped_items_than_the_window_holds_stall_nothing(run, source, stages, caplog):
    pipeline = stream(lambda n: 1 // (n // 500), source(501), on_error="skip", window=4)
    assert run(lambda: async_read(pipeline.map(same) if stages else pipeline)) == [1]
    gc.collect()
    assert caplog.messages == []


def crash_or_hang(item):
    if item == "crash":
        os._exit(1)
    return until(towline.cancelled) if item == "hang" else item


def test_crashes_and_items_that_cannot_travel_go_to_on_error_too(make_processes):
    failed, items = [], ["a", "crash", threading.Lock(), "b"]
    options = {"on": make_processes(1), "on_error": lambda *pair: failed.append(pair)}
    assert read(stream(same, items).map(crash_or_hang, **options)) == ["a", "b"]
    assert read(stream(crash_or_hang, ["hang"], item_timeout=0.01, **options)) == []
    assert {item: type(error) for item, error in failed} == {
        "crash": towline.WorkerCrashed,
        items[2]: towline.TowlineError,
        "hang": TimeoutError,
    }


def test_on_error_does_not_hide_a_pool_that_cannot_start(make_pool):
    pipeline = stream(same, itertools.count(), on=make_pool(initializer=work.fail), on_error="skip")
    assert "cannot start a worker" in str(until_error(pipeline, towline.WorkerCrashed)[1])


def test_nor_a_cluster_that_has_gone(script):
    pytest.importorskip("distributed")
    script(
        """
        import itertools, pytest, towline
        from support import cluster

        with (
            cluster.client(workers=1) as client,
            towline.DaskPool(client) as pool,
            towline.stream(abs, itertools.count(), on=pool, on_error="skip") as items,
        ):
            next(items)
            client.close()
            with pytest.raises(towline.WorkerCrashed):
                list(items)
    """,
        from_file=False,
    )


def test_on_error_runs_as_an_except_block_and_its_own_error_ends_the_stream(caplog):
    def picky(item, error):
        logging.getLogger("app").exception("item %s", item)
        raise KeyError(item)

    pipeline = stream(functools.partial(work.fail_on, 2), range(9), on_error=picky).map(same)
    found, error = until_error(pipeline, KeyError)
    assert (found, str(error.__context__)) == ([0, 1], "bad 2")
    assert "ValueError: bad 2" in caplog.text and "`on_error`, for item 2" in work.notes(error)


def test_returned_exceptions_pass_the_later_stages_in_their_place(pool):
    first = stream(functools.partial(work.fail_on, 2), range(6), return_exceptions=True)
    found = read(first.map(work.square, on=pool).batch(3).map(squares_of, on=pool).unbatch())
    assert [str(each) for each in found] == ["0", "1", "bad 2", "81", "256", "625"]


def test_an_exception_that_is_an_ordinary_item_is_passed_to_the_stages():
    assert read(stream(ValueError, "a", return_exceptions=True).map(repr)) == ["ValueError('a')"]


def test_an_item_that_waits_to_be_retried_holds_back_no_other():
    others = []
    fn = lambda n: work.fail() if n < 5 else others.append(n)  # noqa: E731
    options = {"retries": 1, "retry_on": ValueError, "backoff": 1000, "concurrency": 1}
    with stream(same, range(20)).map(fn, **options):
        until(lambda: len(others) == 15)


def test_progress_counts_each_stages_items(capsys):
    first, last = [], []
    pipeline = stream(same, range(5), progress=lambda *pair: first.append(pair))
    pipeline = pipeline.map(same, progress="copying").batch(2)
    read(pipeline.map(len, progress=lambda *pair: last.append(pair)))
    assert (first[-1], last[-1]) == ((5, 5), (3, None))
    assert "copying" in (bar := capsys.readouterr().err) and "5/5" in bar


def test_a_large_concurrency_widens_the_default_window():
    started = []

    async def meet(item):
        started.append(item)
        await async_until(lambda: len(started) == 100)

    assert len(anyio.run(async_read, stream(meet, range(100), on="loop", concurrency=100))) == 100


def test_misuse_is_refused(make_processes):
    base = stream(same, [1])
    for options, message in [
        ({"on_error": "ignore"}, "'raise', 'skip' or"),
        ({"on_error": async_same}, "plain function"),
        ({"on_error": "skip", "return_exceptions": True}, "not both"),
        ({"on_error": same}, "two arguments"),
        ({"window": 0}, "at least 1"),
        ({"grain": 2}, "unknown option"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            base.map(same, **options)
    with pytest.raises(ValueError, match="size must be at least 1"):
        base.batch(0)
    with pytest.raises(TypeError, match="async with"):
        read(base.map(async_same, on="loop"))
    with pytest.raises(TypeError, match="async with"):
        read(stream(same, async_numbers(1)).map(same))
    with pytest.raises(ValueError, match="only worker"):
        pool = make_processes(1)
        read(launch.options(on=pool).iter(numbers, 1).map(same, on=pool))
    first, second = (base := stream(same, [1])).map(same), base.batch(1)
    with first, pytest.raises(RuntimeError, match="only once"):
        read(second)
    with pytest.raises(RuntimeError, match="before `with`"):
        first.map(same)
