"""A new kind of pool needs only a `Backend`. This one starts a thread for each call."""

import threading

import pytest
from support import work
from support.sync import PATIENCE

import towline
from towline.executors.core.admission import PoolState
from towline.executors.core.backend import Backend
from towline.executors.pool import Pool


class ThreadPerCall(Backend):
    def __init__(self, pool):
        self.queue, self.calls = pool.queue, set()

    def submit(self, call):
        self.queue.add(call)
        self.wake()

    def wake(self):
        threading.Thread(target=self.serve).start()

    def serve(self):
        while call := self.queue.take():
            self.calls.add(call)
            call.end(call.run())
            self.calls.remove(call)

    def running(self):
        return self.calls.copy()

    def worker_count(self):
        return len(self.calls)


@pytest.fixture
def own(gates):
    with Pool(PoolState("own", ThreadPerCall, 2, max_queued=0)) as pool:
        yield pool
        for gate in gates:
            gate.open()


def test_it_carries_state_and_runs_loops_streams_and_graphs(own):
    graph = towline.TaskGraph()
    with work.bound(work.request, "r1"):
        assert work.call(own, work.get_request) == "r1"
        assert towline.parallel_map(work.get_request, "ab", on=own).result(PATIENCE) == ["r1"] * 2
        assert graph.run(graph.options(on=own)(work.get_request)).result(PATIENCE) == "r1"
        with towline.stream(work.get_request, "ab", on=own) as results:
            assert list(results) == ["r1"] * 2


def test_it_has_admission_cancellation_and_counts(own, gate):
    runtime = towline.Runtime({"own": own})
    go = towline.launch.options(on=own, on_cancel="wait")
    tasks = [go(work.until_cancelled, gate) for _ in range(2)]
    gate.reached(2)
    with pytest.raises(towline.Overloaded):
        go(int)
    assert [info.state for info in runtime.tasks()] == ["running"] * 2
    for task in tasks:
        task.cancel()
        with pytest.raises(towline.TaskCancelled):
            task.result(PATIENCE)
    assert (runtime.stats()["own"]["cancelled"], runtime.stats()["own"]["rejected"]) == (2, 1)
