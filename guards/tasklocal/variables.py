"""towline's own context variables.

This module loads on first use of a guard, since contextvars-extras imports asyncio, which would
slow every worker's start. Code that runs for every task looks for it in `sys.modules`.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from contextvars_extras.context_vars_registry import ContextVarsRegistry

from towline.guards.context import carriers


class Local(ContextVarsRegistry):  # type: ignore[misc]
    held: Any = None  # {carrier: value} that `stepping` puts in place at each step of a task
    device: Any = None  # the index that the innermost CUDA guard chose
    debug_info: Any = None  # (key, value) pairs
    keys: Any = None  # the names of the included and of the excluded dispatch keys
    recording: Any = None  # the local record callbacks


# The raw variables, which are several times quicker to read.
held: ContextVar[Any] = Local.held.context_var
device: ContextVar[Any] = Local.device.context_var
debug_info: ContextVar[Any] = Local.debug_info.context_var
keys: ContextVar[Any] = Local.keys.context_var
recording: ContextVar[Any] = Local.recording.context_var

# A launched task gets these values from the carriers themselves.
carriers.rewrite(held, lambda _: None)
carriers.stays_home.update((held, recording))  # pools send callbacks one by one
