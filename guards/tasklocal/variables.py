"""towline's own context variables."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from towline.guards.context import carriers

# {carrier: value}, which `stepping` puts in place at each step of a task.
held: ContextVar[Any] = ContextVar("towline.held", default=None)
# The index that the innermost CUDA guard chose.
device: ContextVar[Any] = ContextVar("towline.device", default=None)
# (key, value) pairs.
debug_info: ContextVar[Any] = ContextVar("towline.debug_info", default=None)
# The names of the included and of the excluded dispatch keys.
keys: ContextVar[Any] = ContextVar("towline.dispatch_keys", default=None)
# The local record callbacks.
recording: ContextVar[Any] = ContextVar("towline.record_callbacks", default=None)
# In a batch: the trace id, span id and flags of each call's span.
span_links: ContextVar[tuple[tuple[int, int, int], ...]] = ContextVar("towline.links", default=())

carriers.never_exported.update((held, recording))  # pools send callbacks one by one
