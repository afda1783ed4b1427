"""decimal: its context is changed in place, so each task gets a copy."""

from __future__ import annotations

import decimal
from contextvars import Context, ContextVar
from typing import Any

from towline.guards.context import carriers, libraries
from towline.guards.context.carriers import Setter

_variable = libraries.variable_set_by(decimal.getcontext)


def activate() -> None:
    carriers.rewrite(_variable, decimal.Context.copy)
    libraries.add_exporter(_export)


def _export(var: ContextVar[Any], context: Context) -> list[Setter] | None:
    return [("decimal", decimal.setcontext, (context[var],))] if var is _variable else None
