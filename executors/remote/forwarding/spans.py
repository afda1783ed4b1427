"""OpenTelemetry spans: recorded in a worker, and given to the application's span processors."""

from __future__ import annotations

import functools
import pickle
from typing import Any

from opentelemetry import trace

from towline.executors.remote.forwarding import config
from towline.guards.context.export import warn_stays
from towline.guards.errors import describe

# In a worker.


def install() -> None:
    # Not `set_tracer_provider`, which works once: the worker's own code may still want to call it.
    if getattr(trace, "_TRACER_PROVIDER", True) is None:  # if it is missing, the application warns
        trace._TRACER_PROVIDER = _Provider()


class _Provider(trace.TracerProvider):
    def get_tracer(self, *args: Any, **kwargs: Any) -> trace.Tracer:
        return _Tracer(args, kwargs)

    def sampler_wire(self) -> bytes | None:
        return _sampler_wire()


def _sampler_wire() -> bytes | None:
    caller = config.current()
    return None if caller is None else caller.sampler


class _Tracer(trace.Tracer):
    """Asks at each span whether the caller records any: a tracer outlives many tasks."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self._made: tuple[bytes | None, trace.Tracer] = None, trace.NoOpTracer()

    def _real(self) -> trace.Tracer:
        wire, made = _sampler_wire(), self._made
        if wire != made[0]:
            provider = trace.NoOpTracerProvider() if wire is None else _recorder(wire)
            made = self._made = wire, provider.get_tracer(*self._args, **self._kwargs)
        return made[1]

    def start_span(self, *args: Any, **kwargs: Any) -> trace.Span:
        return self._real().start_span(*args, **kwargs)

    def start_as_current_span(self, *args: Any, **kwargs: Any) -> Any:
        return self._real().start_as_current_span(*args, **kwargs)


@functools.lru_cache(8)
def _recorder(sampler_wire: bytes) -> trace.TracerProvider:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class Forwarder(SpanProcessor):
        def on_end(self, span: Any) -> None:
            _post(span)

    sampler = None
    try:
        sampler = pickle.loads(sampler_wire) if sampler_wire else None
    except Exception as error:
        reason = f"it cannot be unpickled in the worker ({describe(error)})"
        config.post(warn_stays, "OpenTelemetry's sampler", reason)
    provider = TracerProvider(sampler, Resource.get_empty(), shutdown_on_exit=False)
    provider.add_span_processor(Forwarder())
    return provider


def _post(span: Any) -> None:
    scope = span.instrumentation_scope
    attributes = getattr(scope, "attributes", None)  # from OpenTelemetry 1.26
    config.post(
        _replay,
        (scope.name, scope.version, scope.schema_url, *([dict(attributes)] if attributes else [])),
        {"name": span.name, "context": span.context, "parent": span.parent, "kind": span.kind},
        dict(span.attributes or {}),
        [(link.context, dict(link.attributes or {})) for link in span.links],
        [(event.name, dict(event.attributes or {}), event.timestamp) for event in span.events],
        span.status,
        (span.start_time, span.end_time),
    )


# In the application.


def _replay(
    scope: tuple[Any, ...],
    identity: dict[str, Any],
    attributes: dict[str, Any],
    links: list[tuple[Any, ...]],
    events: list[tuple[Any, ...]],
    status: trace.Status,
    times: tuple[int, int],
) -> None:
    """Start and end the span again under its own ids, so that processors see its whole life."""
    from opentelemetry.sdk.trace import _Span

    tracer: Any = trace.get_tracer_provider().get_tracer(*scope)
    if isinstance(tracer, _Tracer):
        tracer = tracer._real()
    if not hasattr(tracer, "span_processor"):  # the SDK has been disabled
        return
    span = _Span(
        **identity,
        attributes=attributes,
        links=[trace.Link(*link) for link in links],
        resource=tracer.resource,
        span_processor=tracer.span_processor,
        limits=tracer._span_limits,
        instrumentation_scope=tracer._instrumentation_scope,
    )
    span.start(times[0])
    for event in events:
        span.add_event(*event)
    span.set_status(status)
    span.end(times[1])
