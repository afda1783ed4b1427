"""decimal: its context is changed in place, so each task gets a copy."""

from __future__ import annotations

import decimal
from contextvars import Context

from towline.guards.context import carriers, libraries
from towline.guards.context.libraries import Export
from towline.guards.settings import of_process

_variable = libraries.variable_set_by(decimal.getcontext)


def activate() -> None:
    carriers.rewrite(_variable, decimal.Context.copy)
    libraries.export_with(_variable, _export)
    libraries.descriptions[_variable] = decimal.Context.__repr__
    # What a thread starts with, if it has not used `decimal` yet.
    keys = "prec", "rounding", "Emin", "Emax", "capitals", "clamp"
    accessors = {key: of_process.attribute(decimal.DefaultContext, key) for key in keys}
    of_process.activate(of_process.Accessors("decimal.DefaultContext", "decimal", accessors))


def _export(context: Context) -> Export:
    return Export("decimal.context", [("decimal", decimal.setcontext, (context[_variable],))])
