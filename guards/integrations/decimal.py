"""decimal: its context is changed in place, so each task gets a copy."""

from __future__ import annotations

import decimal
from collections.abc import Callable
from contextvars import Context
from operator import attrgetter

from towline.guards.context import carriers, libraries
from towline.guards.context.libraries import Export
from towline.guards.settings import of_process

_variable = libraries.variable_set_by(decimal.getcontext)
_KEYS = "prec", "rounding", "Emin", "Emax", "capitals", "clamp"
_fields = attrgetter(*_KEYS, "flags", "traps")
_settings = attrgetter(*_KEYS, "traps")


def activate() -> None:
    carriers.rewrite(_variable, decimal.Context.copy)
    libraries.export_with(_variable, _export)
    libraries.equality_tests[_variable] = _equal_to
    libraries.comparable[_variable] = _changed_settings
    # What a thread starts with, if it has not used `decimal` yet.
    accessors = {key: of_process.attribute(decimal.DefaultContext, key) for key in _KEYS}
    probes = [of_process.reader(decimal.DefaultContext, *_KEYS)]
    name = "decimal.DefaultContext"
    of_process.activate(of_process.Accessors(name, "decimal", accessors, probes=probes))


def _equal_to(value: decimal.Context) -> Callable[[decimal.Context], bool]:
    fields = _fields(own := value.copy())
    return lambda other: _fields(other) == fields and own is not None  # its flags point into it


def _changed_settings(var: object, context: Context) -> object:
    own, default = (_settings(each) for each in (context[_variable], decimal.DefaultContext))
    return None if own == default else (own[:-1], dict(own[-1]))


def _export(context: Context) -> Export:
    return Export("decimal.context", [("decimal", decimal.setcontext, (context[_variable],))])
