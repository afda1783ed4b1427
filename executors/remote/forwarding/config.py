"""The terms on which a worker's log records, warnings and spans go home.

`terms.py` draws them up for each caller. A worker calls `install` once. If it runs one task at a
time, it then calls `assume`, which also covers the threads that a task starts. If it is shared with
others, it calls `adopt`, and only what runs in that context is relayed. `relay_warnings` has its
own `install` and `obey`, since filters belong to the whole process, as they do in Python itself.

The code for logs and for spans loads only after the worker has imported that library.
"""

from __future__ import annotations

import pickle
import sys
from contextvars import Context, ContextVar
from typing import Any

from towline.guards.context import back_channel, carriers
from towline.guards.context.import_hooks import ImportWatcher

_HALVES = {"logging": "log_records", "opentelemetry.trace": "spans"}
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


class Terms:
    """A caller's settings, in built-in values, so that reading them imports nothing."""

    def __init__(self, wire: bytes) -> None:
        self.wire = wire
        logs, self.filters, self.sampler = pickle.loads(wire)
        self.levels, self.floor, self.handlers = logs


# In a worker.

_adopted: ContextVar[Terms | None] = ContextVar("towline.relay", default=None)
carriers.never_exported.add(_adopted)
_assumed: Terms | None = None


def install() -> None:
    for name in _HALVES.keys() & sys.modules.keys():
        _hook(name)
    ImportWatcher(_HALVES.__contains__, _hook).install()


def _hook(library: str) -> None:
    __import__(
        f"towline.executors.remote.forwarding.{_HALVES[library]}", fromlist=["install"]
    ).install()


def assume(wire: bytes) -> Terms:
    global _assumed
    if _assumed is None or _assumed.wire != wire:
        _assumed = Terms(wire)
    return _assumed


def adopt(context: Context, terms: Terms) -> None:
    context.run(_adopted.set, terms)


def current() -> Terms | None:
    """`None` for code that is not ours to relay, such as a task's forked child."""
    return (_adopted.get() or _assumed) if back_channel.current() else None


def is_atom(value: object) -> bool:
    return type(value) in _ATOMS


def wrap(value: object) -> tuple[bytes | None, str]:
    """A user's value, and the text that stands in for it if it cannot make the trip."""
    try:
        text = repr(value)
    except Exception:
        text = object.__repr__(value)
    try:
        return back_channel.current().dumps(value), text
    except Exception:
        return None, text


# In the parent.


def unwrap(wrapped: tuple[bytes | None, str]) -> Any:
    data, text = wrapped
    try:
        return text if data is None else pickle.loads(data)
    except Exception:
        return text
