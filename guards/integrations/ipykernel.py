"""ipykernel: its variables name the running cell, which only this process's streams can use."""

from __future__ import annotations

from contextvars import Context, ContextVar
from typing import Any

from towline.guards.context import libraries
from towline.guards.context.libraries import Export

# They belong to objects that the kernel makes, so they are known by name.
_NAMES = "parent_header", "shell_parent", "shell_parent_ident"
_CELL = Export("the notebook's cell", stays="a task's output is sent back, and shown in it")


def activate() -> None:
    libraries.add_exporter(_export)


def _export(var: ContextVar[Any], context: Context) -> Export | None:
    return _CELL if var.name in _NAMES else None
