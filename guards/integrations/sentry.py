"""Sentry: its scopes are changed in place, so a task gets a fork, as Sentry's own threads do.

A scope holds the client, so a process gets only its tags, user, extras, contexts and trace.
"""

from __future__ import annotations

from contextvars import Context, ContextVar
from functools import partial
from typing import Any

import sentry_sdk
from sentry_sdk import scope

from towline.guards.context import carriers, libraries
from towline.guards.context.compatibility import require
from towline.guards.context.libraries import Export
from towline.guards.settings import of_process

_VARIABLES = {
    scope._isolation_scope: "sentry.isolation_scope",
    scope._current_scope: "sentry.current_scope",
}
_FIELDS = "_tags", "_user", "_extras", "_contexts", "_level", "_fingerprint", "_transaction"


def activate() -> None:
    require(scope.Scope(), "fork", "generate_propagation_context", *_FIELDS)
    for var in _VARIABLES:
        carriers.rewrite(var, scope.Scope.fork)
        libraries.export_with(var, partial(_export, var))
    accessors = {"is reported": (_reports_logs, _leave_logs_to_application)}
    logs = of_process.Accessors("sentry.logging", "sentry_sdk", accessors)
    logs.summary = "whether this process reports log records, so that a worker need not"
    of_process.activate(logs)


def _export(var: ContextVar[Any], context: Context) -> Export:
    own, trace = context[var], None
    if own is None:
        return Export("")
    if var is scope._isolation_scope:
        headers = context.copy().run(
            lambda: (sentry_sdk.get_traceparent(), sentry_sdk.get_baggage())
        )
        trace = {k: v for k, v in zip(("sentry-trace", "baggage"), headers, strict=True) if v}
    fields = {name: value for name in _FIELDS if (value := getattr(own, name))}
    setters = [("sentry_sdk", _set, (fields, trace))] if fields or trace else []
    return Export(_VARIABLES[var], setters)


def _set(fields: dict[str, Any], trace: dict[str, str] | None) -> None:
    own = scope.Scope.get_current_scope() if trace is None else scope.Scope.get_isolation_scope()
    for name, value in fields.items():
        setattr(own, name, value)
    if trace:
        own.generate_propagation_context(trace)


def _reports_logs() -> bool:
    return scope.Scope.get_global_scope().client.get_integration("logging") is not None


def _leave_logs_to_application(wanted: bool) -> None:
    """A worker's records are sent back, so each would be reported twice."""
    if _unless_logged in scope.global_event_processors:
        scope.global_event_processors.remove(_unless_logged)
    if wanted:
        scope.global_event_processors.append(_unless_logged)


def _unless_logged(event: Any, hint: dict[str, Any]) -> Any:
    return None if "log_record" in hint else event
