"""decimal: its context is changed in place, so each task gets a copy."""

from __future__ import annotations

import decimal
from contextvars import Context, ContextVar
from typing import Any

from towline.guards.context import carriers, libraries
from towline.guards.context.carriers import Setter

_probe = Context()  # the module does not expose its variable, but sets it on first use
_probe.run(decimal.getcontext)


def activate() -> None:
    for var in _probe:
        carriers.rewrite(var, decimal.Context.copy)
    libraries.add_exporter(_export)


def _export(var: ContextVar[Any], context: Context) -> list[Setter] | None:
    return [("decimal", decimal.setcontext, (context[var],))] if var in _probe else None
