"""Which event loop, and which of its tasks, is running on this thread."""

from __future__ import annotations

import sys
from typing import Any

_modules = sys.modules


def asyncio_loop() -> Any:
    """The asyncio loop that is running the current task, or `None`."""
    asyncio = _modules.get("asyncio")
    if asyncio is None or ("trio" in _modules and in_trio()):  # trio may be a guest of asyncio
        return None
    try:
        return asyncio._get_running_loop()
    except AttributeError:  # another thread is still importing it
        return None


def in_trio() -> bool:
    try:
        return "trio" in _modules and bool(_modules["trio"].lowlevel.in_trio_task())
    except AttributeError:  # as above, or it is older than 0.29
        pass
    try:
        return bool(_modules["trio"].lowlevel.current_task())
    except (AttributeError, RuntimeError):
        return False


def running_task() -> object:
    """The asyncio or trio task that is running."""
    if loop := asyncio_loop():
        return _modules["asyncio"].current_task(loop)
    return _modules["trio"].lowlevel.current_task() if in_trio() else None
