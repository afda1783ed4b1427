"""Sentry: its scopes are changed in place, so a task gets a fork, as Sentry's own threads do.

A scope holds the client, so a process gets only its tags, user, extras, contexts and trace.
"""

from __future__ import annotations

from contextvars import Context, ContextVar
from typing import Any

import sentry_sdk
from sentry_sdk import scope

from towline.guards.context import carriers, libraries
from towline.guards.context.compatibility import require
from towline.guards.context.libraries import Export

_VARIABLES = {
    scope._isolation_scope: "sentry.isolation_scope",
    scope._current_scope: "sentry.current_scope",
}
_FIELDS = "_tags", "_user", "_extras", "_contexts", "_level", "_fingerprint", "_transaction"


def activate() -> None:
    require(scope.Scope(), "fork", "generate_propagation_context", *_FIELDS)
    for var in _VARIABLES:
        carriers.rewrite(var, scope.Scope.fork)
    libraries.add_exporter(_export)


def _export(var: ContextVar[Any], context: Context) -> Export | None:
    if var not in _VARIABLES:
        return None
    own, trace = context[var], None
    if own is None:
        return Export("")
    if var is scope._isolation_scope:
        headers = context.copy().run(
            lambda: (sentry_sdk.get_traceparent(), sentry_sdk.get_baggage())
        )
        trace = {k: v for k, v in zip(("sentry-trace", "baggage"), headers, strict=True) if v}
    fields = {name: value for name in _FIELDS if (value := getattr(own, name))}
    reports_logs = sentry_sdk.get_client().get_integration("logging") is not None
    setters = [("sentry_sdk", _set, (fields, trace, reports_logs))] if fields or trace else []
    return Export(_VARIABLES[var], setters)


def _set(fields: dict[str, Any], trace: dict[str, str] | None, reports_logs: bool) -> None:
    own = scope.Scope.get_current_scope() if trace is None else scope.Scope.get_isolation_scope()
    for name, value in fields.items():
        setattr(own, name, value)
    if trace:
        own.generate_propagation_context(trace)
    if reports_logs:  # the application gets the record too, and would report it a second time
        own.add_event_processor(lambda event, hint: None if "log_record" in hint else event)
