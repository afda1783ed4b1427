"""Activating a library's integration once the application has imported that library.

`integrations/` fills the tables. `_lock` is held while an integration activates, so that no thread
takes a snapshot with half of its carriers. The lock of `carriers` is taken inside it. A child that
is forked in the middle activates the integration again, so that must be safe to repeat.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any

from towline.guards.context import compatibility
from towline.guards.context.carriers import Setter
from towline.guards.locks import new_lock

# Gives the setters of a variable that cannot be found by name or pickled as it is, else `None`.
VariableExporter = Callable[[ContextVar[Any], Context], list[Setter] | None]

# By the library's module. Every launch looks at the first table, so integrations that matter only
# to other processes are in the second.
dormant: dict[str, Callable[[], None]] = {}
dormant_until_export: dict[str, Callable[[], None]] = {}
_exporters: tuple[VariableExporter, ...] = ()
_lock = new_lock()


def is_imported(name: str) -> bool:
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    return module is not None and not getattr(spec, "_initializing", False)


def wake(just_imported: str = "", table: dict[str, Callable[[], None]] = dormant) -> None:
    """Activate the integrations of the libraries that have been imported since the last call."""
    for name in tuple(table):
        if name == just_imported or (name in sys.modules and is_imported(name)):
            with _lock:
                if activate := table.get(name):
                    activate()
                    table.pop(name, None)
            compatibility.report()


def wake_for_export() -> None:
    if not dormant_until_export.keys().isdisjoint(sys.modules.keys()):
        wake(table=dormant_until_export)


def variable_set_by(action: Callable[[], object]) -> ContextVar[Any]:
    """The context variable in which a library keeps a setting, found with no private name."""
    context = Context()
    context.run(action)
    if len(context) != 1:
        raise LookupError(f"its setting is in {len(context)} context variables, not in one")
    return next(iter(context))


def add_exporter(exporter: VariableExporter) -> None:
    global _exporters
    with _lock:
        _exporters = (*_exporters, exporter)


def setters(var: ContextVar[Any], context: Context) -> list[Setter] | None:
    """How another process gets `var`, if an integration knows a way of its own."""
    for exporter in _exporters:
        if (found := exporter(var, context)) is not None:
            return found
    return None
