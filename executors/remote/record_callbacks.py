"""Sending a task's record callbacks to a worker process, by value."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import Context
from typing import Any

from towline.executors.remote import pickling
from towline.guards.errors import describe
from towline.guards.profiler import records

# (the task's name, where it was launched, each callback's pickle)
Recording = tuple[str, Any, list[bytes]]
_KEY = 8  # bytes before a pickle, which tell two equal callbacks apart
_MOST_KEPT = 64

_loaded: dict[bytes, Any] = {}  # in a worker, so that a callback keeps its state between tasks


def pack(context: Context) -> list[bytes]:
    """In the application: the callbacks that are to hear of a task launched in `context`."""
    return [wire for callback in records.callbacks_in(context) if (wire := _wire(callback))]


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
