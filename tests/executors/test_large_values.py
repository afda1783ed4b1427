"""A script's large globals, and arguments that are too large to pickle on an event loop."""

import threading
import weakref
from collections import Counter, OrderedDict, defaultdict, deque

import anyio
import pytest
from support import work
from support.sync import PATIENCE, until

from towline import TowlineError, launch


def rows(count=40_000):
    return [{"id": n, "name": f"user{n}"} for n in range(count)]


class Held:
    """Pickling it waits at a gate."""

    def __init__(self, gate):
        self.gate = gate

    def __reduce__(self):
        return str, (self.gate.hold(),)


class Witness:
    def __reduce__(self):
        return tuple, ([threading.get_ident(), work.request.get()],)


def test_a_large_global_is_held_once_for_all_queued_tasks(script):
    pytest.importorskip("numpy")
    script("""
        import tracemalloc, numpy, towline
        from support.sync import Gate

        weights, gate = numpy.arange(625_000.0), Gate(".")
        def read(n):
            return weights[n]

        with towline.ProcessPool(1) as pool:
            go = towline.launch.options(on=pool)
            go(gate.hold)
            tracemalloc.start()
            tasks = [go(read, n) for n in range(100)]
            peak = tracemalloc.get_traced_memory()[1]
            gate.open()
            assert [task.result() for task in tasks] == list(range(100))
        assert peak < 2 * weights.nbytes, peak
    """)


def test_a_large_global_is_sent_once_until_it_changes(script):
    script("""
        import towline
        from support.sync import Gate

        gate = Gate(".")
        class Arrival:
            def __reduce__(self):
                return gate.mark, ("sent",)

        table = {"first": Arrival(), **{n: str(n) for n in range(100_000)}}
        def read(n):
            return table[n]

        with towline.ProcessPool(1) as pool:
            go = towline.launch.options(on=pool)
            assert [go(read, n).result() for n in range(5)] == list("01234")
            assert gate.marks == ["sent"]
            table[99_999] = "changed"
            assert [go(read, 99_999).result() for _ in range(3)] == ["changed"] * 3
            assert gate.marks == ["sent"] * 2
    """)


@pytest.mark.parametrize("make", ["numpy.zeros(200_000)", "[0] * 200_000", "bytearray(400_000)"])
@pytest.mark.parametrize("way", ["process", "dask", "inline"])
def test_each_task_sees_a_large_global_as_it_was_at_its_launch(script, make, way):
    pytest.importorskip("numpy")
    if way == "dask":
        pytest.importorskip("distributed")
    script(f"""
        import asyncio, contextlib, numpy, towline.testing
        from support import cluster

        values = {make}
        def last():
            return values[-1]

        async def main(pool):
            tasks = []
            for n in 1, 1, 2, 3, 1:
                values[-1] = n
                tasks.append(towline.launch.options(on=pool)(last))
            values[-1] = 9
            assert await asyncio.gather(*tasks) == [1, 1, 2, 3, 1]

        if __name__ == "__main__":
            with contextlib.ExitStack() as stack:
                if {way!r} == "dask":
                    pool = towline.DaskPool(stack.enter_context(cluster.client(1, processes=False)))
                else:
                    if {way!r} == "inline":
                        stack.enter_context(towline.testing.inline())
                    pool = towline.ProcessPool(1)
                asyncio.run(main(stack.enter_context(pool)))
    """)


def test_a_global_that_is_slow_to_check_warns_once_and_names_broadcast(script):
    done = script("""
        import time, towline

        class Slow:
            def __reduce__(self):
                end = time.thread_time() + 0.02
                while time.thread_time() < end:
                    pass
                return int, ()

        slow, quick = [Slow(), bytes(300_000)], bytes(300_000)
        for _ in range(4):
            towline.launch.options(on="process")(lambda: len(slow) + len(quick)).result()
    """)
    assert done.stderr.count("towline.broadcast") == 1
    assert "'slow'" in done.stderr


def test_a_large_argument_is_pickled_while_the_loop_runs(run, processes, gate):
    async def main():
        task = launch.options(on=processes)(lambda items: items[-1], [*rows(), Held(gate)])
        await gate.async_reached()
        gate.open()
        return await task

    assert run(main) == "held"


def test_it_is_pickled_under_the_callers_state_and_a_small_one_at_the_launch(run, processes):
    async def main():
        with work.bound(work.request, "mine"):
            go = launch.options(on=processes)
            tasks = [go(lambda items: items[-1], [*rows(n), Witness()]) for n in (1, 40_000)]
        return [await task for task in tasks]

    small, large = run(main)
    assert small == (threading.get_ident(), "mine")
    assert large[0] != small[0]
    assert large[1] == "mine"


def counted(keys):
    return defaultdict(int, dict.fromkeys(keys, 1))


@pytest.mark.parametrize(
    "kind", [list, set, dict.fromkeys, deque, Counter, OrderedDict.fromkeys, counted]
)
def test_a_caller_may_reuse_its_list_set_or_dict_at_once(run, processes, kind):
    async def main():
        batch = kind(map(str, range(100_000)))
        task = launch.options(on=processes)(lambda a, b: (len(a), a is b), batch, b=batch)
        batch.clear()
        return await task

    assert run(main) == (100_000, True)


def test_a_closure_is_read_at_the_launch_and_shares_objects_with_the_arguments(run, processes):
    async def main():
        tasks, large, shared = [], rows(), []
        for n in range(3):
            job = lambda items, other: (n, other is shared)  # noqa: B023, E731
            tasks.append(launch.options(on=processes)(job, large, shared))
        return [await task for task in tasks]

    assert run(main) == [(0, True), (1, True), (2, True)]


def test_a_large_argument_keeps_its_place_in_the_queue(run, make_processes, gate):
    go = launch.options(on=make_processes())

    async def main():
        tasks = [go(lambda n, _: gate.mark(n), n, rows() if n % 2 else None) for n in range(5)]
        return [await task for task in tasks]

    run(main)
    assert gate.marks == list("01234")


def test_a_large_argument_that_cannot_be_pickled_fails_its_task_alone(run, processes):
    async def main():
        go = launch.options(on=processes)
        bad, good = go(max, 1, [*rows(), work.WontPickle()]), go(len, rows())
        with pytest.raises(TowlineError, match=r"argument 2 .*refuses to travel"):
            await bad
        return await good

    assert run(main) == 40_000


def test_a_task_that_is_cancelled_while_it_is_pickled_never_starts(run, make_processes, make_gate):
    go, pickling, started = launch.options(on=make_processes()), make_gate(), make_gate()

    async def main():
        held = Held(pickling)
        task = go(lambda _: started.mark(), [*rows(), held])
        await pickling.async_reached()
        task.cancel()
        pickling.open()
        with anyio.fail_after(PATIENCE):
            assert await go(abs, -1) == 1
        return weakref.ref(held)

    argument = run(main)
    until(lambda: argument() is None)
    assert started.marks == []
