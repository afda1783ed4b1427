"""Finding the event loop that runs on this thread."""

from __future__ import annotations

import os
import sys
import weakref
from typing import Any

from towline.executors.loops.interface import EventLoop
from towline.guards.tasklocal.running import asyncio_loop, in_trio

_adapters: weakref.WeakKeyDictionary[Any, EventLoop] = weakref.WeakKeyDictionary()
_NO_LOOP: tuple[object, EventLoop | None] = object(), None
_latest = _NO_LOOP


def running_loop() -> EventLoop | None:
    """The same object for as long as the loop lasts."""
    global _latest
    # Fast path, which saves the system call in Python 3.11's `get_running_loop`: for the length of
    # each run, an asyncio loop gives its thread a new hook for async generators.
    hook = sys.get_asyncgen_hooks()[0]
    known, adapter = _latest
    if hook is known:
        return adapter
    if loop := asyncio_loop():
        if (adapter := _adapters.get(loop)) is None:
            from towline.executors.loops.asyncio_adapter import AsyncioLoop

            adapter = _adapters[loop] = AsyncioLoop(loop)
        if getattr(hook, "__self__", None) is loop:
            _latest = hook, adapter
        return adapter
    if not in_trio():
        return None
    token = sys.modules["trio"].lowlevel.current_trio_token()
    if (adapter := _adapters.get(token)) is None:
        from towline.executors.loops.trio_adapter import TrioLoop

        adapter = _adapters[token] = TrioLoop(token)
    return adapter


def _forget_latest() -> None:
    global _latest
    _latest = _NO_LOOP


os.register_at_fork(after_in_child=_forget_latest)
