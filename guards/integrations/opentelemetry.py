"""OpenTelemetry: the current span and the baggage go to a process as W3C headers."""

from __future__ import annotations

import sys
from contextvars import Context, ContextVar
from functools import partial
from typing import Any

from opentelemetry import context as otel
from opentelemetry import version  # noqa: F401

from towline.guards.context import libraries
from towline.guards.context.carriers import Setter
from towline.guards.context.libraries import Export


def activate() -> None:
    variable = libraries.variable_set_by(partial(otel.attach, otel.Context()))
    libraries.export_with(variable, partial(_export, variable))


def _export(var: ContextVar[Any], context: Context) -> Export:
    setters: list[Setter] = []
    for module in ("opentelemetry.trace", "opentelemetry.baggage"):
        headers: dict[str, str] = {}
        if context[var] and module in sys.modules:
            _propagator(module).inject(headers, context[var])
        if headers:
            setters.append((module, _attach, (module, headers)))
    return Export("opentelemetry.context", setters)


def _attach(module: str, headers: dict[str, str]) -> None:
    otel.attach(_propagator(module).extract(headers, otel.get_current()))


def _propagator(module: str) -> Any:
    if module == "opentelemetry.trace":
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        return TraceContextTextMapPropagator()
    from opentelemetry.baggage.propagation import W3CBaggagePropagator

    return W3CBaggagePropagator()
