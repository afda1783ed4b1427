"""NumPy: its error state cannot be pickled, so it goes to a process through NumPy's functions."""

from __future__ import annotations

import sys
from contextvars import Context, ContextVar
from typing import Any

import numpy as np

from towline.guards.context import libraries
from towline.guards.context.carriers import Setter


def activate() -> None:
    libraries.add_exporter(_export)


def _export(var: ContextVar[Any], context: Context) -> list[Setter] | None:
    if var is not getattr(sys.modules.get("numpy._core.umath"), "_extobj_contextvar", None):
        return None
    state = context.copy().run(lambda: (np.geterr(), np.geterrcall(), np.getbufsize()))
    return [("numpy", _set_error_state, state)]


def _set_error_state(modes: Any, callback: Any, buffer_size: int) -> None:
    np.seterr(**modes)
    np.seterrcall(callback)
    np.setbufsize(buffer_size)
