"""What is particular to `DaskPool`. The tests that take `pool` run on it too."""

import logging
import operator
import os
import pickle
import signal
import subprocess
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import cluster, work
from support.sync import PATIENCE, until

import towline
from towline import DaskPool, TaskGraph, ThreadDataRegistry, WorkerCrashed, launch
from towline.executors.pool import pool_state

distributed = pytest.importorskip("distributed")


@pytest.fixture
def remote(warm_pool):
    return warm_pool("dask")


def client_of(pool):
    return pool_state(pool).backend._client


def count_and_die_once(counts, gate, item):
    counts.add(1)
    if item == 150 and not gate.marks:
        gate.mark()
        os.kill(os.getpid(), signal.SIGKILL)
    return item


def meet(gate, item):
    gate.meet(3)
    return distributed.get_worker().address


def test_a_loop_survives_a_killed_worker_and_uses_a_new_one(make_gate):
    with cluster.client() as client, DaskPool(client) as pool:
        counts, gate = ThreadDataRegistry(int), make_gate()
        fn = partial(count_and_die_once, counts, gate)
        assert towline.parallel_map(fn, range(300), on=pool, grain=20).result() == [*range(300)]
        assert gate.marks and counts.total() == 300, "what the lost attempt added must not count"

        client.wait_for_workers(2, PATIENCE)
        gate = make_gate()
        loop = towline.parallel_map(partial(meet, gate), range(3), on=pool, grain=1)
        gate.reached(2)
        client.cluster.scale(3)
        assert len(set(loop.result())) == 3


def test_losing_the_scheduler_fails_every_task(gate, tmp_path):
    file = ["--scheduler-file", tmp_path / "scheduler.json", "--host", "127.0.0.1"]
    quiet = [*file, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", "--port", "0"], ["worker", "--no-nanny", "--nthreads", "1"]]
    environment = {**os.environ, "PYTHONPATH": str(Path(work.__file__).parents[1])}
    scheduler, worker = (
        subprocess.Popen([sys.executable, "-m", "dask", *command, *quiet], env=environment)
        for command in commands
    )
    try:
        client = distributed.Client(scheduler_file=file[1], set_as_default=False, timeout=PATIENCE)
        there = launch.options(on=DaskPool(client))
        tasks = [there(gate.hold) for _ in range(3)]
        gate.reached()
        scheduler.kill()
        for task in tasks:
            with pytest.raises(WorkerCrashed, match="has lost this task on the cluster"):
                task.result(PATIENCE)
        with pytest.raises(WorkerCrashed):
            there(int).result(PATIENCE)
        client.close()
    finally:
        for process in (scheduler, worker):
            process.kill()
            process.wait()


def tally(counts, gate, item):
    gate.meet(4)
    counts.get()[item] += 1
    launch(counts.add, {"nested": 1}).result()
    return work.request.get()


@pytest.mark.parametrize("processes", [True, False])
async def test_an_async_client_and_tasks_that_share_a_worker(processes, gate):
    options = cluster.settings(workers=1, threads=4)
    async with (
        distributed.LocalCluster(**options, processes=processes, asynchronous=True) as made,
        distributed.Client(made, asynchronous=True, set_as_default=False) as client,
        towline.Runtime({"dask": (pool := DaskPool(client))}),
    ):
        counts, tasks = ThreadDataRegistry(Counter), []
        for name in "abcd":
            with work.bound(work.request, name):
                tasks.append(launch.options(on="dask")(tally, counts, gate, name))
        with pytest.raises(RuntimeError, match="await the task"):
            tasks[0].result()
        with pytest.raises(RuntimeError, match="await the task"):
            pool.shutdown()
        assert [await task for task in tasks] == [*"abcd"]
        assert counts.total() == {"a": 1, "b": 1, "c": 1, "d": 1, "nested": 4}


def read_both():
    return work.request.get(), work.anything.get(None)


def test_carry_lists_the_only_variables_that_go(remote):
    pool = DaskPool(client_of(remote), carry=[work.request])
    with pool, work.bound(work.request, "r1"), work.bound(work.anything, "secret"):
        assert work.call(pool, read_both) == ("r1", None)
        assert "anything: it is not in the pool's `carry`" in towline.explain(pool)
        assert work.call(remote, read_both) == ("r1", "secret")


def test_bad_input_is_refused(remote):
    with pytest.raises(TypeError, match=r"needs a dask\.distributed\.Client"):
        DaskPool("tcp://somewhere")
    with pytest.raises(TypeError, match="must list ContextVars"):
        DaskPool(client_of(remote), carry=["request"])
    with pytest.raises(TypeError, match="shared_array cannot be written from a cluster"):
        work.call(remote, len, towline.shared_array(3))


def speak():
    logging.getLogger("app").info("hello %s", work.request.get())
    logging.getLogger("app").debug("too fine")
    warnings.warn("careful", stacklevel=1)


def test_logs_and_warnings_are_forwarded(remote, caplog):
    warned = pytest.warns(UserWarning, match="careful")
    with caplog.at_level(logging.INFO, "app"), work.bound(work.request, "r1"), warned:
        work.call(remote, speak)
    assert [r.getMessage() for r in caplog.records if r.name == "app"] == ["hello r1"]


def test_queued_work_keeps_its_priority_and_can_be_cancelled(remote, make_gate):
    first, second = make_gate(), make_gate()
    held = [launch.options(on=remote)(gate.hold) for gate in (first, second)]
    first.reached(), second.reached()
    tasks = [launch.options(on=remote, priority=p)(first.mark, p) for p in (0, 2, 1, 9)]
    assert tasks.pop().cancel()
    first.open()
    assert [task.result() for task in tasks] == [0, 2, 1] and first.marks == ["held", *"210"]
    second.open()
    assert all(task.result() for task in held)


def test_a_task_that_waits_behind_someone_elses_is_cancelled_too(remote, gate):
    theirs = [client_of(remote).submit(gate.hold, pure=False) for _ in range(2)]
    gate.reached(2)
    task = launch.options(on=remote, on_cancel="wait")(gate.mark, "ours")
    until(lambda: pool_state(remote).stats()["running"])
    task.cancel()
    with pytest.raises(towline.TaskCancelled):
        task.result(PATIENCE)
    gate.open()
    client_of(remote).gather(theirs)
    assert gate.marks == ["held", "held"]
    theirs.clear()  # the task's error keeps this frame, and so them on the shared cluster


class Tracked:
    """A large value that notes where it is pickled and unpickled."""

    def __init__(self, gate, loaded=False):
        self.gate, self.data = gate, np.zeros(100_000)
        if loaded:
            gate.mark(f"loaded {os.getpid()}")

    def __reduce__(self):
        self.gate.mark(f"packed {os.getpid()}")
        return Tracked, (self.gate, True), {"data": self.data}


def size_of(tracked, item=0):
    return tracked.data.size + item


def test_a_loops_function_and_its_large_arguments_are_sent_once(remote, gate):
    fn = partial(size_of, Tracked(gate))
    assert towline.parallel_reduce(fn, [0] * 20, operator.add, on=remote, grain=1).result() == 2e6
    assert max(Counter(gate.marks).values()) == 1


def test_a_graphs_intermediates_stay_on_the_cluster(remote, make_gate):
    graph, inner, given = TaskGraph(), make_gate(), make_gate()
    there, x = graph.options(on=remote), graph.input("x")
    made = there(work.identity, there(Tracked, inner))
    sizes = [
        there(size_of, made),
        there(size_of, tracked=made),
        *(there(size_of, x) for _ in "abc"),
    ]
    assert graph.run(graph.add(sum, sizes), x=Tracked(given)).result() == 500_000
    assert inner.marks and not any(str(os.getpid()) in mark for mark in inner.marks)
    assert given.marks.count(f"packed {os.getpid()}") == 1
    until(lambda: not client_of(remote).who_has())


def test_two_scripts_on_one_cluster_keep_their_own_globals(remote, script):
    for name in ("first", "second"):
        done = script(f"""
            import contextvars, distributed, towline

            NAME, user = {name!r}, contextvars.ContextVar("user")
            calls = towline.ThreadDataRegistry(int)

            class Odd(Exception):
                def __init__(self, a, b):
                    super().__init__(a + b)

            def main(n):
                calls.add(1)
                if n:
                    raise Odd(NAME, user.get())

            user.set("!")
            with distributed.Client({client_of(remote).scheduler.address!r}) as client:
                pool = towline.DaskPool(client)
                loop = towline.parallel_map(main, [0, 1], on=pool, return_exceptions=True)
                error = loop.result()[1]
                print(type(error) is Odd, error, calls.total())
        """)
        assert done.stdout == f"True {name}! 2\n"


def test_unfinished_work_is_drained_at_exit(remote, script, gate):
    script(f"""
        import distributed, pickle, towline

        client = distributed.Client({client_of(remote).scheduler.address!r})
        gate, there = pickle.loads({pickle.dumps(gate)!r}), towline.DaskPool(client)
        for index in range(5):
            there.submit(gate.mark, index)
    """)
    assert sorted(gate.marks) == [*"01234"]


def test_other_functions_being_short_sends_no_long_task_ahead(remote, gate):
    for task in [launch.options(on=remote)(abs, 1) for _ in range(30)]:
        task.result()
    futures = [remote.submit(gate.hold) for _ in range(30)]
    gate.reached(2)
    assert until(lambda: sum(future.cancel() for future in futures) == 28)
