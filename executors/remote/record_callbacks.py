"""Sending a task's record callbacks to a worker process, by value."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from towline.executors.remote import pickling
from towline.guards.errors import describe
from towline.guards.profiler import records

if TYPE_CHECKING:
    from towline.executors.core.call import Call

# (the task's name, where it was launched, each callback's pickle)
Brief = tuple[str, Any, list[bytes]]
_KEY = 8  # bytes before a pickle, which tell two equal callbacks apart
_MOST_KEPT = 64

_loaded: dict[bytes, Any] = {}  # in a worker, so that a callback keeps its state between tasks


def brief(call: Call[Any]) -> Brief | None:
    """In the parent: what the worker needs to record `call`, if anyone listens."""
    wires = [wire for c in records.callbacks_in(call._snapshot[0]) if (wire := _wire(c))]
    return (call._name(), call._launched(), wires) if wires else None


def _wire(callback: records.Callback) -> bytes:
    if callback.wire is None:
        from towline.guards.context.export import LIMIT, TOO_LARGE, warn_stays

        hooks = callback.start, callback.end, callback.sample
        try:
            callback.wire = os.urandom(_KEY) + pickling.dumps(hooks, LIMIT)
        except Exception as error:
            callback.wire = b""
            hook = callback.start or callback.end
            name = getattr(hook, "__qualname__", type(hook).__qualname__)
            large = isinstance(error, OverflowError)
            reason = TOO_LARGE if large else f"it cannot be pickled ({describe(error)})"
            warn_stays(f"record callback {name}", reason)
    return callback.wire


def load(wires: list[bytes], refuse: Callable[[str, str], None]) -> list[Any]:
    """In the worker: the hooks of each callback that can be unpickled."""
    found = []
    for wire in wires:
        try:
            hooks = _loaded.pop(wire) if wire in _loaded else pickling.unpack(wire[_KEY:])
        except Exception as error:
            refuse("a record callback", f"it cannot be unpickled in the worker ({describe(error)})")
            hooks = None
        _loaded[wire] = hooks  # the latest used comes last
        if hooks:
            found.append(hooks)
    while len(_loaded) > _MOST_KEPT:
        del _loaded[next(iter(_loaded))]
    return found
