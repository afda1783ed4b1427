"""structlog: it makes a variable for each bound key, so they go to a process by key."""

from __future__ import annotations

import sys
from contextvars import Context, ContextVar
from functools import partial
from typing import Any

from towline.guards.context import libraries
from towline.guards.context.libraries import Export

_MODULE, _PREFIX = "structlog.contextvars", "structlog_"


def activate() -> None:
    if libraries.variable_set_by(partial(_bind, "towline", 0)).name != f"{_PREFIX}towline":
        raise LookupError("it does not name a variable after its key")
    libraries.add_exporter(_export)


def _export(var: ContextVar[Any], context: Context) -> Export | None:
    if not var.name.startswith(_PREFIX):
        return None
    key, value = var.name.removeprefix(_PREFIX), context[var]
    setters = [] if value is ... else [(_MODULE, _bind, (key, value))]  # `...` means unbound
    return Export(f"structlog.contextvars[{key}]", setters)


def _bind(key: str, value: object) -> None:
    sys.modules[_MODULE].bind_contextvars(**{key: value})
