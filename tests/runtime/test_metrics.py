"""The Prometheus collector, and spans for tasks."""

import pytest
from support import work

import towline
from towline import Runtime, launch, metrics, testing


def scrape(runtime):
    client = pytest.importorskip("prometheus_client")
    from prometheus_client.parser import text_string_to_metric_families as parse

    registry = client.CollectorRegistry(auto_describe=True)
    registry.register(metrics.PrometheusCollector(runtime))
    return lambda: {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in parse(client.generate_latest(registry).decode())
        for sample in family.samples
    }


def test_the_collector_counts_and_times_tasks(make_pool, gate):
    name = 'z"}\n\\'
    with Runtime({name: make_pool(1, max_queued=1)}) as runtime:
        read, go = scrape(runtime), launch.options(on=name)
        go(gate.hold)
        gate.reached()
        failing = go(work.fail)
        with pytest.raises(towline.Overloaded):
            go(int)
        assert read()["towline_running", name] == read()["towline_queued", name] == 1
        gate.open()
        failing.exception()
    got = read()
    assert [got["towline_tasks_total", k, name] for k in ("done", "failed", "rejected")] == [1] * 3
    for histogram in ("towline_queue_wait_seconds", "towline_run_seconds"):
        assert got[f"{histogram}_count", name] == got[f"{histogram}_bucket", "+Inf", name] == 2
        assert got[f"{histogram}_sum", name] > 0


def test_pools_made_later_are_timed_once_however_many_collectors_there_are():
    with testing.simulated_devices(2), Runtime() as runtime:
        read, _ = scrape(runtime), scrape(runtime)
        work.call("cuda", int)
        got = read()
    assert (got["towline_run_seconds_count", "cuda"], got["towline_devices", "cuda"]) == (1, 2)


def test_a_task_has_a_span_between_its_callers_and_its_own(script, kind):
    pytest.importorskip("opentelemetry.sdk")
    done = script(f"""
        import towline, towline.metrics
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)

        def job():
            trace.get_tracer("t").start_span("inner").end()
            raise KeyError

        towline.metrics.trace_tasks()
        towline.metrics.trace_tasks()
        with trace.get_tracer("t").start_as_current_span("outer"):
            towline.launch.options(on={kind!r})(job).exception()
        towline.metrics.trace_tasks(False)
        towline.launch.options(on={kind!r})(int).result()
        inner, task, outer = exporter.get_finished_spans()
        assert inner.parent.span_id == task.context.span_id
        assert task.parent.span_id == outer.context.span_id
        print(task.name, task.status.description)
    """)
    assert (done.stdout, done.stderr) == ("job KeyError\n", "")
