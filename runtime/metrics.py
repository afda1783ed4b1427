"""Showing a runtime to Prometheus, and its tasks to OpenTelemetry.

Process workers import this module for the span hooks, so both libraries load only when used.
"""

from __future__ import annotations

import importlib
import weakref
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from time import monotonic, time_ns
from typing import TYPE_CHECKING, Any

from towline.guards.locks import new_lock
from towline.guards.profiler import records
from towline.guards.profiler.records import CallbackHandle, Record, add_callback
from towline.guards.tasklocal import variables

if TYPE_CHECKING:
    from towline.executors.core.admission import PoolState
    from towline.executors.core.call import Call
    from towline.runtimes import Runtime

__all__ = ["PrometheusCollector", "trace_tasks"]

_BOUNDS = (*(float(f"{m}e{e}") for e in range(-4, 2) for m in (1, 2.5, 5)), 100.0)  # seconds
_GAUGES = {
    "workers": "Workers that are alive.",
    "max_workers": "The most tasks that run at once.",
    "queued": "Tasks that wait for a worker.",
    "running": "Tasks that hold a worker.",
}
_lock = new_lock()


def _require(module: str, feature: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{feature} needs {module}: install towline's `metrics` extra") from error


class _Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS) + 1)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        seconds = max(seconds, 0.0)
        self._counts[bisect_left(_BOUNDS, seconds)] += 1
        self._sum += seconds

    def read(self) -> tuple[list[tuple[str, int]], float]:
        edges = [*map(str, _BOUNDS), "+Inf"]
        return list(zip(edges, accumulate(self._counts), strict=True)), self._sum


class _Timings:
    """A pool's observer."""

    def __init__(self) -> None:
        self.wait, self.run = _Histogram(), _Histogram()

    def __call__(self, call: Call) -> None:
        if (started := call.started) and call.counts is call.pool.counts:  # not a batch
            now = monotonic()
            with _lock:
                self.wait.add(started - call.created)
                self.run.add(now - started)


# By runtime and then by name, so that they go on when a pool is replaced.
_timings: weakref.WeakKeyDictionary[object, dict[str, _Timings]] = weakref.WeakKeyDictionary()


def _observe(by_name: dict[str, _Timings], name: str, pool: PoolState) -> None:
    with _lock:
        if (timings := by_name.setdefault(name, _Timings())) not in pool.observers:
            pool.observers += (timings,)


class PrometheusCollector:
    """A runtime's counts and timings, for a `prometheus_client` registry. Timing starts now.

    Args:
        runtime: Whose pools are shown, those that it makes later too.

    Raises:
        ImportError: Without the `metrics` extra.

    Example:
        >>> from prometheus_client import CollectorRegistry
        >>> from towline.metrics import PrometheusCollector
        >>> registry = CollectorRegistry()
        >>> registry.register(PrometheusCollector(towline.Runtime({"io": towline.ThreadPool(8)})))
        >>> registry.get_sample_value("towline_max_workers", {"pool": "io"})
        8
    """

    def __init__(self, runtime: Runtime) -> None:
        from towline.runtimes import Runtime, table_of

        if not isinstance(runtime, Runtime):
            raise TypeError(f"PrometheusCollector needs a towline.Runtime, not {runtime!r}")
        _require("prometheus_client", "PrometheusCollector")
        self._table = table_of(runtime)
        self._timings = _timings.setdefault(self._table, {})
        self._table.for_each(partial(_observe, self._timings))

    def collect(self) -> Iterator[Any]:
        from prometheus_client import core

        from towline.pools import OUTCOMES

        tasks = core.CounterMetricFamily(
            "towline_tasks", "Tasks that have ended, or were refused.", labels=["pool", "outcome"]
        )
        waits = core.HistogramMetricFamily(
            "towline_queue_wait_seconds", "From a task's launch to its start.", labels=["pool"]
        )
        runs = core.HistogramMetricFamily(
            "towline_run_seconds", "From a task's start to its end.", labels=["pool"]
        )

        def gauge(key: str) -> Any:
            text = _GAUGES.get(key, f"{key!r} in the pool's stats.")
            return core.GaugeMetricFamily(f"towline_{key}", text, labels=["pool"])

        gauges = {key: gauge(key) for key in _GAUGES}
        for name, stats in self._table.stats().items():
            for key, value in stats.items():
                if key in OUTCOMES:
                    tasks.add_metric([name, key], value)
                else:
                    gauges.setdefault(key, gauge(key)).add_metric([name], value)
            timings = self._timings.get(name) or _Timings()
            with _lock:
                waited, ran = timings.wait.read(), timings.run.read()
            waits.add_metric([name], *waited)
            runs.add_metric([name], *ran)
        yield from (*gauges.values(), tasks, waits, runs)


_switch = new_lock()
_tracing: CallbackHandle | None = None
_spans: dict[Record, tuple[Any, Any]] = {}


def trace_tasks(enabled: bool = True) -> None:
    """Give every task an OpenTelemetry span, as a child of the span that launched it.

    Args:
        enabled: `False` turns it off again.

    Raises:
        ImportError: Without the `metrics` extra.

    Example:
        >>> import opentelemetry.trace
        >>> from towline.metrics import trace_tasks
        >>> trace_tasks()
        >>> trace_tasks(False)
    """
    global _tracing
    if not isinstance(enabled, bool):
        raise TypeError(f"trace_tasks takes True or False, not {enabled!r}")
    with _switch:
        if enabled and _tracing is None:
            _require("opentelemetry.trace", "trace_tasks")
            _tracing = add_callback(_start_span, _end_span)
            records.on_lost[_add_lost_span] = None
        elif _tracing and not enabled:
            _tracing.remove()
            _tracing = None
            del records.on_lost[_add_lost_span]


def _new_span(name: str, launched: float | None, began: float, **details: Any) -> Any:
    from opentelemetry import trace

    links = [
        trace.Link(trace.SpanContext(trace_id, span_id, False, trace.TraceFlags(flags)))
        for trace_id, span_id, flags in variables.span_links.get()
    ]
    span = trace.get_tracer("towline").start_span(name, links=links, **details)
    if launched is not None:
        span.set_attribute("towline.queue_wait", max(began - launched, 0.0))
    return span


def _finish(span: Any, error: BaseException | None) -> None:
    from opentelemetry import trace

    try:
        if error is not None:
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
            span.record_exception(error)
    finally:
        span.end()


def _start_span(record: Record) -> None:
    if record.kind != "task":
        return
    from opentelemetry import context, trace

    span = _new_span(record.name, record.launch.time if record.launch else None, record.began)
    if variables.span_links.get():
        variables.span_links.set(())  # they are not its subtasks'
    _spans[record] = span, context.attach(trace.set_span_in_context(span))


def _end_span(record: Record) -> None:
    if record.kind != "task":
        return
    from opentelemetry import context

    span, token = _spans.pop(record)
    context.detach(token)
    _finish(span, record.error)


def _add_lost_span(name: str, launched: float, began: float, error: BaseException) -> None:
    """In the application, in place of the span that has died with its worker."""
    start = time_ns() - int((monotonic() - began) * 1e9)
    _finish(_new_span(name, launched, began, start_time=start), error)
