"""Loops that are in flight together keep their own answers, and cost no more each."""

import pytest
from support import work
from support.sync import PATIENCE, until

import towline

USES = {
    "map": "towline.parallel_map(f, range(200), on=pool)",
    "items": "towline.parallel_map(call, [Reader()] * 200, on=pool, grain=1)",
    "graph": "graph.run(nodes)",
    "launch": "Gather([towline.launch.options(on=pool)(f, n) for n in range(200)])",
}
SCRIPT = """
import time, towline
from operator import call

def f(_):
    time.sleep(0.001)  # so that a Dask worker's threads overlap
    return K

class Reader:
    def __call__(self):
        return K

class Gather(list):
    def result(self):
        return [task.result() for task in self]

def check(pool):
    global graph, nodes
    graph, nodes = towline.TaskGraph(), [None]
    for _ in range(200):
        nodes.append(graph.options(on=pool)(f, nodes[-1]))
    del nodes[0]
    return pool

{pool}
    tasks = []
    for K in 1, 2:
        tasks.append({use})
    print([task.result() == [k] * 200 for k, task in enumerate(tasks, 1)])
"""


@pytest.mark.parametrize("use", USES)
def test_each_loop_sees_the_scripts_global_as_it_was_at_its_launch(script, use):
    pool = "with check(towline.ProcessPool(2)) as pool:"
    assert script(SCRIPT.format(pool=pool, use=USES[use])).stdout == "[True, True]\n"


def test_so_do_loops_that_share_a_dask_worker(script):
    pytest.importorskip("distributed")
    pool = (
        "from support.cluster import client\n"
        "if __name__ == '__main__':\n"
        "  with client(1, 4) as made, check(towline.DaskPool(made)) as pool:"
    )
    use = "towline.parallel_map(f, range(200), on=pool, grain=5, concurrency=2)"
    assert script(SCRIPT.format(pool=pool, use=use)).stdout == "[True, True]\n"


def test_a_graphs_process_node_sees_a_global_that_an_earlier_node_has_set(script):
    done = script("""
        import towline

        MODEL = None

        class Loader:
            def load(self):
                global MODEL
                MODEL = "loaded"

        graph = towline.TaskGraph()
        first = graph.add(Loader().load)
        print(graph.run(graph.options(on="process", after=[first])(lambda: MODEL)).result())
    """)
    assert done.stdout == "loaded\n"


async def doubled(item):
    return 2 * item


def sometimes_async(phase, item):
    return doubled(item) if item % 3 == phase else 2 * item


@pytest.mark.parametrize("options", [{}, {"grain": 1}, {"grain": 7}, {"return_exceptions": True}])
@pytest.mark.parametrize("phase", [0, 1])
def test_a_function_may_give_a_coroutine_for_some_items_only(pool, phase, options):
    task = towline.parallel_map(lambda n: sometimes_async(phase, n), range(30), on=pool, **options)
    assert task.result(PATIENCE) == list(range(0, 60, 2))


def test_so_may_one_given_to_an_executors_map(pool):
    results = pool.map(sometimes_async, [1] * 9, range(9), chunksize=4)
    assert list(results) == list(range(0, 18, 2))


def test_ten_times_the_loops_make_about_ten_times_the_calls(script):
    done = script("""
        import itertools, sys, threading, towline

        counter = itertools.count()
        threading.setprofile(lambda *_: next(counter))
        sys.setprofile(lambda *_: next(counter))

        def calls_for(loops):
            before = next(counter)
            tasks = [towline.parallel_map(abs, range(20), on="process") for _ in range(loops)]
            assert all(task.result() == list(range(20)) for task in tasks)
            return next(counter) - before

        calls_for(20)
        print(calls_for(1500) / calls_for(150))
    """)
    assert float(done.stdout) < 15


def test_loops_that_take_turns_on_a_worker_each_keep_their_globals_there(script):
    done = script("""
        import towline
        from support.sync import Gate

        model = None

        class Counted:
            def __reduce__(self):
                return Gate(".").mark, ("new",)

        def load():
            global model
            model = "loaded"

        def read(item):
            return Gate(".").hold() and model if item == "hold" else model

        gate, options = Gate("."), {"grain": 1, "on": towline.ProcessPool(1, initializer=load)}
        first = towline.parallel_map(read, ["hold", *range(5)], **options)
        gate.reached()
        model = Counted()
        second = towline.parallel_map(read, range(5), **options)
        gate.open()
        print(set(first.result()), set(second.result()), gate.marks.count("new"))
    """)
    assert done.stdout == "{'loaded'} {'new'} 1\n"


@pytest.mark.parametrize("run", ["asyncio", "uvloop"], indirect=True)
def test_a_loop_that_is_blocked_holds_up_no_reply_of_the_pool_that_it_was_reading(run, processes):
    go = towline.launch.options(on=processes)

    async def main():
        for _ in range(20):
            await go(int)
        own = go(abs, -1)
        other = towline.launch(work.call, processes, abs, -2)
        until(lambda: own.done() and other.done())
        return await own, await other

    assert run(main) == (1, 2)
