"""`Runtime.dump`, and the workers and times in `Runtime.tasks`."""

import asyncio
import ctypes
import os
import signal
import threading

import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import Runtime, WorkerCrashed, launch
from towline.executors.pool import pool_state
from towline.executors.process import stack_requests
from towline.runtimes import table_of


def runtime_of(pool):
    """One that is never entered, so that a shared pool is not shut down."""
    runtime = Runtime()
    table_of(runtime).by_name[pool_state(pool).name] = pool_state(pool)
    return runtime


def stuck_here(gate):
    return gate.hold()


async def stuck_awaiting(gate):
    gate.mark()
    while not gate.is_open():
        await asyncio.sleep(0.2)


def test_it_says_what_is_stuck_and_where(pool, gate):
    with towline.DebugInfoGuard(request="r\n1"):
        task = launch.options(on=pool, name="stuck")(stuck_here, gate)
    gate.reached()
    text = runtime_of(pool).dump()
    gate.open()
    assert task.result(PATIENCE) == "held"
    assert f"'stuck' is running in pool {pool_state(pool).name!r}: queued " in text
    assert "in test_it_says_what_is_stuck_and_where" in text and r"request='r\n1'" in text
    assert text.index("in stuck_here\n      return gate.hold()") < text.index("in until")
    assert "invoke.py" not in text and "a worker" not in text


def test_it_folds_a_recursion(gate):
    def descend(depth):
        return descend(depth - 1) if depth else gate.hold()

    with Runtime() as runtime:
        launch(descend, 100)
        gate.reached()
        text = runtime.dump()
        gate.open()
    assert text.count("in descend") == 1 and "[and 100 more of the same]" in text


def test_it_shows_where_a_coroutine_waits(pool, gate):
    task = launch.options(on=pool)(stuck_awaiting, gate)
    gate.reached()
    assert until(lambda: "await asyncio.sleep(0.2)" in runtime_of(pool).dump())
    gate.open()
    task.result(PATIENCE)


def test_it_shows_a_generator_that_waits_for_its_reader(local_pool):
    def endless():
        while True:
            yield "token"

    with launch.options(on=local_pool).iter(endless):
        assert until(lambda: 'yield "token"' in runtime_of(local_pool).dump())


def hang_in_c(gate):
    """It holds the GIL, and no signal ends the wait."""
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    gate.mark()
    libc.pthread_mutex_lock(mutex)


@pytest.mark.parametrize("preload", [None, int])
def test_it_shows_a_process_that_hangs_in_c(make_processes, gate, preload):
    pool = make_processes(kill_after=0, preload=preload)
    task = launch.options(on=pool)(hang_in_c, gate)
    gate.reached()
    for _ in range(2):
        assert until(lambda: runtime_of(pool).dump().endswith("pthread_mutex_lock(mutex)"))
    assert not task.done() and task.cancel()


def test_it_does_not_wait_for_a_stopped_worker_or_a_repr_that_hangs(make_processes, gate):
    class Hanging:
        def __repr__(self):
            return gate.hold()

    pool = make_processes()
    pid = work.call(pool, os.getpid)
    os.kill(pid, signal.SIGSTOP)
    try:
        with towline.DebugInfoGuard(value=Hanging(), plain=1):
            launch.options(on=pool)(int)
        until(lambda: pool_state(pool).stats()["running"])
        text = runtime_of(pool).dump()
    finally:
        os.kill(pid, signal.SIGCONT)
    assert f"on process {pid}, with no stack: its worker has not answered" in text
    assert "Hanging object at" in text and "plain=1" in text


def test_it_does_not_disturb_a_busy_worker(make_processes, gate, monkeypatch):
    def busy():
        gate.mark()
        while not gate.is_open():
            sorted(range(1000), key=lambda n: -n)

    monkeypatch.setattr(stack_requests, "_PAUSE", 0.0005)
    pool = make_processes()
    task = launch.options(on=pool)(busy)
    gate.reached()
    assert all("in busy" in runtime_of(pool).dump() for _ in range(100))
    gate.open()
    assert task.result(PATIENCE) is None


def test_it_shows_each_worker_of_a_loop_and_a_batch_once(make_pool, make_gate):
    pool, gate = make_pool(3), make_gate()
    towline.parallel_map(lambda _: stuck_here(gate), range(2), on=pool, grain=1)
    call = towline.batched(lambda xs: stuck_here(gate) and xs, on=pool, max_size=2, max_wait=20)
    call(1), call(2)
    gate.reached(3)
    launch.options(on=pool, name="waiting")(int)
    text = runtime_of(pool).dump()
    assert text.startswith("4 unfinished tasks") and text.count("in stuck_here") == 3
    assert "in the same batch" in text and "'waiting' is queued" in text.split("\n\n")[-1]


def test_tasks_have_their_worker_and_both_times(make_pool, kind, gate):
    pool = make_pool(1)
    pid, thread = work.call(pool, work.where)
    launch.options(on=pool)(gate.hold)
    gate.reached()
    launch.options(on=pool)(int)
    running, queued = runtime_of(pool).tasks()
    assert running.worker == (f"thread {thread}" if kind == "thread" else f"process {pid}")
    assert running.time_running > 0 <= running.time_queued
    assert running.time_queued + running.time_running == pytest.approx(running.age)
    assert (queued.worker, queued.time_queued, queued.time_running) == (None, queued.age, 0)
    name, *_, debug_info = running
    assert (len(running), name, debug_info) == (6, "Gate.hold", {})


def test_it_works_from_a_task():
    with Runtime() as runtime:
        assert runtime.dump() == "No unfinished tasks."
        assert f"thread {threading.get_native_id()}" not in (text := launch(runtime.dump).result())
        assert "'Runtime.dump' is running" in text


@pytest.mark.parametrize("how", ["crash", "kill"])
def test_a_task_that_dies_with_its_worker_has_a_span_and_a_timing(script, how):
    pytest.importorskip("opentelemetry.sdk")
    pytest.importorskip("prometheus_client")
    done = script(f"""
        import pathlib, tempfile, towline
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from prometheus_client import CollectorRegistry
        from support import sync, work
        from towline.metrics import PrometheusCollector, trace_tasks

        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(SimpleSpanProcessor(spans := InMemorySpanExporter()))
        trace_tasks()
        registry, gate = CollectorRegistry(), sync.Gate(".")
        with towline.Runtime({{"p": towline.ProcessPool(1, kill_after=0)}}) as runtime:
            registry.register(PrometheusCollector(runtime))
            go = towline.launch.options(on="p", name="doomed", on_cancel="wait")
            with trace.get_tracer("app").start_as_current_span("request") as request:
                task = go(work.die if {how == "crash"} else gate.hold)
            {how == "kill"} and gate.reached() and task.cancel()
            sync.until(task.done)
            task.cancelled() or task.exception()
        (span,) = [span for span in spans.get_finished_spans() if span.name == "doomed"]
        print(span.status.description, span.parent.span_id == request.context.span_id)
        print(span.start_time < span.end_time, "towline.queue_wait" in span.attributes)
        print(registry.get_sample_value("towline_run_seconds_count", {{"pool": "p"}}))
    """)
    error = WorkerCrashed.__name__ if how == "crash" else "TaskCancelled"
    assert done.stdout == f"{error} True\nTrue True\n1\n"


@pytest.mark.parametrize("on", ["thread", "process"])
def test_a_batchs_span_links_to_its_calls_spans(script, on):
    pytest.importorskip("opentelemetry.sdk")
    done = script(f"""
        import towline
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from towline.metrics import trace_tasks

        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(SimpleSpanProcessor(spans := InMemorySpanExporter()))
        trace_tasks()
        call = towline.batched(list, on={on!r}, max_size=3, max_wait=20, name="batch")
        tasks, ids = [], []
        for number in range(3):
            with trace.get_tracer("app").start_as_current_span("request") as request:
                tasks.append(call(number))
                ids.append(request.context.span_id)
        print([task.result() for task in tasks])
        (span,) = [span for span in spans.get_finished_spans() if span.name == "batch"]
        print([link.context.span_id for link in span.links] == ids, span.parent)
    """)
    assert done.stdout == "[0, 1, 2]\nTrue None\n"
