"""`Runtime.replace`: a name moves to another pool, and no work notices."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import psutil
import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import ProcessPool, Runtime, RuntimeClosed, ThreadPool, WorkerCrashed, launch
from towline.executors.core.admission import PoolState

model = launch.options(on="model")


def version(_=None):
    return os.environ["VERSION"]


def processes(label, **options):
    return ProcessPool(1, env={"VERSION": label}, **options)


def test_it_starts_the_new_pool_then_switches_then_drains(make_gate):
    loading, request = make_gate(), make_gate()
    with Runtime({"model": (old := processes("old"))}) as runtime:
        pid = model(os.getpid).result()
        replaced = runtime.replace("model", processes("new", initializer=loading.hold))
        loading.reached()
        assert model(version).result(PATIENCE) == "old"
        running, queued = model(request.hold), model(version)
        request.reached()
        loading.open()
        until(lambda: runtime.stats()["model"]["workers"] == 2)
        assert model(version).result(PATIENCE) == "new" and not replaced.done()
        stats = runtime.stats()["model"]
        assert (stats["running"], stats["queued"], len(runtime.tasks())) == (1, 1, 2)
        request.open()
        assert replaced.result(PATIENCE) is None and not psutil.pid_exists(pid)
        assert (running.result(), queued.result()) == ("held", "old")
        stats = runtime.stats()["model"]
        assert (stats["workers"], stats["max_workers"], stats["done"]) == (1, 1, 5)
        with pytest.raises(RuntimeClosed):
            old.submit(int)


def test_it_can_be_awaited_and_adds_a_new_name(run):
    async def main():
        async with Runtime() as runtime:
            await runtime.replace("model", ThreadPool(3))
            return await model(abs, -1), runtime.stats()["model"]["max_workers"]

    assert run(main) == (1, 3)


def test_the_old_pool_goes_on_if_the_new_one_cannot_start():
    with Runtime({"model": processes("old")}) as runtime:
        new = processes("new", initializer=work.fail, initargs=(KeyError, "no weights"))
        with pytest.raises(WorkerCrashed, match="no weights"):
            runtime.replace("model", new).result(PATIENCE)
        assert model(version).result(PATIENCE) == "old"
        assert runtime.stats()["model"]["workers"] == 1


def test_a_cancellation_before_the_switch_keeps_the_old_pool(gate):
    with Runtime({"model": processes("old")}) as runtime:
        new = processes("new", initializer=lambda: gate.hold(os.getpid()))
        replaced = runtime.replace("model", new)
        gate.reached()
        assert replaced.cancel()
        until(lambda: not psutil.pid_exists(int(gate.marks[0])))
        assert model(version).result(PATIENCE) == "old"


def test_leaving_the_runtime_stops_a_pool_that_is_starting(gate):
    with Runtime() as runtime:
        new = processes("new", initializer=lambda: gate.hold(os.getpid()))
        replaced = runtime.replace("model", new)
        gate.reached()
    assert isinstance(replaced.exception(PATIENCE), RuntimeClosed)
    assert not psutil.pid_exists(int(gate.marks[0]))


def test_a_replacement_that_hangs_is_shown_and_a_later_one_overtakes_it(gate):
    with Runtime() as runtime:
        first = runtime.replace("model", processes("first", initializer=gate.hold))
        gate.reached()
        assert "A new pool 'model' is starting" in runtime.dump()
        runtime.replace("model", processes("second")).result(PATIENCE)
        gate.open()
        assert first.cancelled() and model(version).result(PATIENCE) == "second"


def test_a_child_that_is_forked_after_a_replacement_keeps_its_files_and_gets_workers(script):
    done = script("""
        import os, sys, warnings, towline
        from support.sync import until

        warnings.simplefilter("ignore", DeprecationWarning)
        with towline.Runtime({"model": (old := towline.ProcessPool(1))}) as runtime:
            poller = old._state.backend.supervisor.poller
            until(lambda: poller.alarm or sys.platform != "linux")
            runtime.replace("model", towline.ProcessPool(1)).result()
            files = [os.open(".", os.O_RDONLY) for _ in range(40)]
            if not os.fork():
                print(all(map(os.fstat, files)), flush=True)
                print(towline.launch.options(on="model")(abs, -1).result(20), flush=True)
                os._exit(0)
            os.wait()
    """)
    assert (done.stdout, done.stderr) == ("True\n1\n", "")


def test_a_cancellation_ends_the_start_of_a_runtime(run, gate):
    def hang():
        gate.mark(os.getpid())
        threading.Event().wait()

    async def enter():
        async with Runtime({"model": ProcessPool(1, initializer=hang)}):
            pytest.fail("it has started")

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(enter)
            await gate.async_reached()
            group.cancel_scope.cancel()

    run(main)
    assert not psutil.pid_exists(int(gate.marks[0]))


def read(stream):
    with stream as items:
        return list(items)


def run_graph():
    graph = towline.TaskGraph()
    return [graph.run(graph.options(on="model")(abs, -1)).result(PATIENCE)]


KINDS_OF_WORK = {
    "launch": lambda: [model(abs, -1).result(PATIENCE)],
    "batched": lambda: [towline.batched(list, on="model")(1).result(PATIENCE)],
    "iter": lambda: read(model.iter(range, 1, 2)),
    "loop": lambda: towline.parallel_map(abs, [-1], on="model").result(PATIENCE),
    "stream": lambda: read(towline.stream(abs, [-1], on="model")),
    "graph": run_graph,
}


@pytest.mark.parametrize("name", KINDS_OF_WORK)
@pytest.mark.parametrize("kinds", [(ThreadPool, ProcessPool), (ProcessPool, ThreadPool)])
def test_work_that_has_just_found_the_old_pool_goes_to_the_new_one(monkeypatch, name, kinds):
    def replacing_first(method):
        def replace(pool, *args):
            if pool.name == "model" and pools:
                runtime.replace("model", pools.pop()).result(PATIENCE)
            return method(pool, *args)

        return replace

    pools = [kinds[1](1)]
    for method in "submit", "admit", "add_group":
        monkeypatch.setattr(PoolState, method, replacing_first(getattr(PoolState, method)))
    with Runtime({"model": kinds[0](1)}) as runtime:
        assert KINDS_OF_WORK[name]() == [1] and not pools


def test_no_request_is_lost_or_refused_under_load():
    is_over = threading.Event()

    def client(ask):
        while not is_over.is_set():
            assert ask() == [1]

    with Runtime({"model": ThreadPool(2)}) as runtime, ThreadPoolExecutor(6) as threads:
        clients = [threads.submit(client, ask) for ask in KINDS_OF_WORK.values()]
        try:
            totals = []
            for kind in [ThreadPool] * 20 + [ProcessPool] * 2:
                runtime.replace("model", kind(2)).result(PATIENCE)
                totals.append(runtime.stats()["model"]["done"])
        finally:
            is_over.set()
        for each in clients:
            each.result()
    assert totals == sorted(totals) and totals[-1]


def test_metrics_follow_the_name():
    prometheus = pytest.importorskip("prometheus_client")
    from towline.metrics import PrometheusCollector

    registry = prometheus.CollectorRegistry()
    with Runtime({"model": ThreadPool(1)}) as runtime:
        registry.register(PrometheusCollector(runtime))
        model(int).result()
        runtime.replace("model", ThreadPool(5)).result(PATIENCE)
        model(int).result()

    def value(name, **labels):
        return registry.get_sample_value(f"towline_{name}", {"pool": "model", **labels})

    assert value("tasks_total", outcome="done") == value("run_seconds_count") == 2
    assert value("max_workers") == 5


def test_a_task_cannot_wait_for_its_own_pool_to_be_replaced():
    with Runtime({"model": ThreadPool(1)}) as runtime:
        task = model(lambda: runtime.replace("model", ThreadPool(1)).result())
        assert "its own pool" in str(task.exception(PATIENCE))


def test_bad_arguments_are_refused():
    with Runtime({"model": (pool := ThreadPool(1))}) as runtime:
        with pytest.raises(TypeError, match="a name and one of"):
            runtime.replace("model", ThreadPool)
        with pytest.raises(ValueError, match="already has that pool"):
            runtime.replace("model", pool)
    with pytest.raises(RuntimeClosed):
        runtime.replace("model", ThreadPool(1))
