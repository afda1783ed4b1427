"""Snapshots of a thread's state, and running code under them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any, TypeVar

from towline.guards.context import carriers, libraries
from towline.guards.context.carriers import Captured, Carrier, Settable, apply_all, undo_all

T = TypeVar("T")
Snapshot = tuple[Context, Captured]

_none_to_wake = functools.partial(libraries.dormant.keys().isdisjoint, sys.modules.keys())


def active_carriers() -> tuple[Carrier, ...]:
    if libraries.has_imported(libraries.dormant):
        libraries.wake(launching=True)
    return carriers.active


def capture() -> Captured:
    """The value of every active carrier on this thread."""
    return tuple([(carrier, carrier.capture()) for carrier in active_carriers()])


def detach(context: Context) -> Context:
    """Replace, in `context`, the values that must not be shared between threads."""
    for var, replacement in carriers.rewritten.items():
        if var in context and (value := context[var]) is not None:
            context.run(var.set, replacement(value))
    for rewriter in carriers.rewriters:
        rewriter(context)
    return context


def snapshot() -> Snapshot:
    """This thread's state, for one use: running under it changes its context."""
    try:  # `has_imported` in line
        is_settled = _none_to_wake()
    except RuntimeError:
        is_settled = False
    if not is_settled:
        libraries.wake(launching=True)
    captured: Captured = ()
    for carrier in carriers.active:  # `capture` in line, which saves three calls
        captured += ((carrier, carrier.capture()),)
    context = copy_context()
    for var in carriers.rewritten:
        if var in context:
            return detach(context), captured
    return detach(context) if carriers.rewriters else context, captured


def fresh_copy(state: Snapshot) -> Snapshot:
    """A copy to run under, which leaves `state` as it is."""
    return detach(state[0].copy()), state[1]


def context_copier(context: Context) -> Callable[[], Context]:
    """For many calls on one thread, each of which is to have a fresh copy of `context`."""
    if carriers.rewriters or any(context.get(var) is not None for var in carriers.rewritten):
        return lambda: detach(context.copy())
    return context.copy


def settable_values() -> list[tuple[Callable[[Any], object], Any]]:
    """Each `swap(value)` of these puts back what a carrier has now."""
    return [(c.swap, c.capture()) for c in active_carriers() if isinstance(c, Settable)]


def keep_initial() -> None:
    """After a worker's initializer: the settings that it has made are to last between tasks."""
    for carrier in active_carriers():
        carrier.keep_initial()


def call_with(captured: Captured, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `fn` with the carriers' values in place."""
    undos = apply_all(captured)
    try:
        return fn(*args, **kwargs)
    finally:
        undo_all(undos)


def run_under(state: Snapshot, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    context, captured = fresh_copy(state)
    return context.run(call_with, captured, fn, *args, **kwargs)
