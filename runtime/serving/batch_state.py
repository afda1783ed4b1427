"""Which calls may share a batch, and the state that the batch runs under."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any

from towline import pools
from towline.guards.context import back_channel, libraries
from towline.guards.context.snapshot import Snapshot, detach
from towline.guards.profiler import records
from towline.guards.tasklocal import variables
from towline.serving.batch_runner import picklable

# Ours that decide what a task does, and from Python 3.14 the warning filters.
_KEPT: set[Any] = {variables.device, variables.keys}
_KEPT.add(getattr(warnings, "_warnings_context", None))
_UNSET = object()


class Key:
    """All that calls must agree on. It is made in the caller's own context."""

    def __init__(self, state: Snapshot, by: Sequence[ContextVar[Any]], more: object) -> None:
        """`more` is anything else that must be equal."""
        libraries.wake_for_export()  # which some integrations wait for
        context, self._captured = state
        self._variables = [var for var in by if var in context]
        settings: dict[ContextVar[Any], object] = {}
        for var, value in context.items():
            if var in _KEPT or (value := libraries.setting_in(var, context)) is not None:
                settings[var] = value
        self._variables += settings
        self._channel = back_channel.current() if back_channel.any_per_task else None
        named = [(type(value), value) for value in map(_value_of, by)]  # 1 is not `True` here
        agreed = {var: value for var, value in settings.items() if value is not None}
        self._table = pools.table_here()
        # A carrier may become active between two calls, with the value that it had all along.
        carried = [pair for pair in self._captured if not _is_blank(*pair)]
        self._values = named, agreed, carried, self._channel, self._table, more
        self._hash = _hash_of([*named, *carried])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        try:
            return type(other) is Key and self._values == other._values
        except Exception:  # such as arrays, which have no single truth value
            return False

    def state_for(self, calls: Sequence[Any]) -> Snapshot:
        """The state of a batch of these calls, the first of which this is the key of."""
        context, first = Context(), calls[0].snapshot[0]
        for var in self._variables:
            context.run(var.set, first[var])
        context.run(pools.enclosing.set, (self._table,))
        if self._channel:
            back_channel.connect_task(context, self._channel)
        if records.ceiling:
            contexts = [call.snapshot[0] for call in calls]
            records.join_callbacks(context, contexts)
            if links := _span_links(contexts):
                context.run(variables.span_links.set, links)
        return detach(context), self._captured


def _is_blank(carrier: object, value: object) -> bool:
    return hasattr(carrier, "blank") and value == carrier.blank


def _value_of(var: ContextVar[Any]) -> object:
    try:
        return var.get()
    except LookupError:
        return _UNSET


def _hash_of(value: Any, depth: int = 5) -> int:
    """It looks inside unhashable values, or a call would be compared with all that wait."""
    try:
        return hash(value)
    except TypeError:
        if not depth:
            return 0
    if isinstance(value, dict):
        return sum(_hash_of(pair, depth - 1) for pair in value.items())
    if isinstance(value, list | tuple | set):
        return sum(_hash_of(each, depth - 1) for each in value)
    return _hash_of(getattr(value, "__dict__", None), depth - 1)


class ScriptGlobals:
    """The script's globals that a function uses, which a call is to see as of its own launch."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._known: dict[str, int | None] | None = None  # their ids, when they were last found

    def current(self) -> dict[str, Any]:
        from towline.executors.remote import main_module, pickling

        space, known = main_module.namespace(), self._known
        if known is None or any(id(space.get(name)) != was for name, was in known.items()):
            packer = pickling.Packer(defer=lambda rest: rest)
            with suppress(Exception):  # its batch says why
                packer.pack(picklable(self._fn))
            packer.payload.discard()
            known = self._known = {name: id(space.get(name)) for name in packer.needs.globals}
        return {name: space[name] for name in known if name in space}


def _span_links(contexts: list[Context]) -> tuple[tuple[int, int, int], ...]:
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return ()
    spans = [context.copy().run(trace.get_current_span).get_span_context() for context in contexts]
    ids = [(span.trace_id, span.span_id, int(span.trace_flags)) for span in spans if span.is_valid]
    return tuple(dict.fromkeys(ids))
