"""A stream sends quick items to a process together, and its user cannot tell."""

import asyncio
import itertools
import os
import sys
import warnings
from functools import partial

import pytest
from support import work
from support.sync import async_until, until

import towline
from towline import WorkerCrashed, stream
from towline.executors.pool import pool_state

AT = 1500  # an item by which the batches have grown


def once_at(index, action, n):
    return action() if n == index else n


def test_quick_items_share_their_calls(make_processes):
    pool = make_processes(2)
    with stream(abs, range(5000), on=pool) as results:
        assert list(results) == list(range(5000))
    assert pool_state(pool).counts.ended["done"] < 2500


@pytest.mark.parametrize("offset", range(3))
def test_a_slow_item_holds_back_no_earlier_result(processes, gate, offset):
    slow = AT + 5 * offset
    with stream(partial(once_at, slow, gate.hold), range(3000), on=processes) as results:
        assert list(itertools.islice(results, slow)) == list(range(slow))
        gate.open()
        assert list(results) == ["held", *range(slow + 1, 3000)]
    assert gate.marks == ["held"]


def test_a_slow_item_holds_back_no_later_item(processes, gate):
    job = partial(once_at, AT, gate.hold)
    with stream(job, range(3000), on=processes, ordered=False) as results:
        assert {*itertools.islice(results, 2999)} == {*range(3000)} - {AT}
        gate.open()
        assert list(results) == ["held"]


def test_a_source_that_blocks_holds_back_no_item(processes, gate):
    def source():
        yield from range(AT + 1)
        gate.reached()

    with stream(partial(once_at, AT, gate.mark), source(), on=processes) as results:
        assert list(results) == [*range(AT), "mark"]


def test_an_error_comes_after_the_earlier_results_and_names_its_item(processes):
    seen = []
    with (
        pytest.raises(ValueError, match=f"bad {AT}") as caught,
        stream(partial(work.fail_on, AT), range(3000), on=processes) as results,
    ):
        seen.extend(results)
    assert seen == list(range(AT))
    assert f"item {AT}" in work.notes(caught.value)


@pytest.mark.parametrize("retries", [0, 1])
def test_a_crash_costs_one_item_and_no_other_runs_twice(make_processes, gate, retries):
    def job(n):
        if AT - 40 <= n <= AT + 40:
            gate.mark(n)
        return work.die() if n == AT else n

    options = {"on": make_processes(2), "retries": retries, "return_exceptions": True}
    with stream(job, range(3000), **options) as results:
        found = list(results)
    assert type(found.pop(AT)) is WorkerCrashed
    assert found == [n for n in range(3000) if n != AT]
    assert sorted(map(int, gate.marks)) == sorted([*range(AT - 40, AT + 41), *[AT] * retries])


def test_no_item_sees_the_state_that_another_has_set(processes):
    with (
        work.bound(work.request, "mine"),
        stream(work.swap_request, range(3000), on=processes) as s,
    ):
        assert set(s) == {"mine"}


def test_items_and_results_of_every_size_and_kind_keep_their_order(processes):
    odd = [bytes(300_000), {"a": [1]}, "x" * 70_000, (1, 2), (), range(3), None, ValueError]
    items = [odd[n // 50 % len(odd)] if n % 50 == 0 else n for n in range(3000)]
    with stream(work.identity, items, on=processes) as results:
        assert list(results) == items


def test_a_source_may_reuse_one_list(processes):
    def source():
        row = [0]
        for row[0] in range(3000):
            yield row

    with stream(sum, source(), on=processes) as results:
        assert list(results) == list(range(3000))


def test_leaving_the_block_tells_the_running_item_and_starts_no_other(make_processes, gate):
    def job(n):
        if n >= AT:
            gate.mark(n)
            until(towline.cancelled)
            until(gate.is_open)
        return os.getpid()

    pool = make_processes()

    async def consume(taken):
        async with stream(job, itertools.count(), on=pool) as results:
            async for result in results:  # it has to ask for more, or no more may be read
                taken.append(result)

    async def main():
        consumer = asyncio.create_task(consume(taken := []))
        await async_until(lambda: gate.marks and len(taken) == AT)
        consumer.cancel()
        await async_until(lambda: len(pool_state(pool).counts.unfinished) == 1)
        gate.open()
        await asyncio.wait([consumer])

    asyncio.run(main())
    assert gate.marks == [str(AT)]


def test_no_item_starts_with_the_folder_path_or_filters_that_another_has_set(make_processes):
    def look_and_change(_):
        seen = os.getcwd(), "elsewhere" in sys.path, warnings.filters[0][2] is BytesWarning
        os.chdir("/")
        sys.path.append("elsewhere")
        warnings.simplefilter("error", BytesWarning)
        return seen

    with stream(look_and_change, range(3000), on=make_processes()) as results:
        assert set(results) == {(os.getcwd(), False, False)}
