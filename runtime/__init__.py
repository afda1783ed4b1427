"""towline: work runs elsewhere exactly as it would have run here.

Names load on first use, because every worker process imports this module.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from towline.executors.here import cancelled, checkpoint
    from towline.executors.process.pool import ProcessPool
    from towline.executors.process.shared import shared_array
    from towline.executors.task import Task
    from towline.executors.threads import ThreadPool
    from towline.explaining import explain
    from towline.guards.carriers import register_state
    from towline.guards.errors import (
        DeviceError,
        Overloaded,
        RuntimeClosed,
        TaskCancelled,
        TowlineError,
        WorkerCrashed,
    )
    from towline.guards.portable import keep_local
    from towline.guards.state import ThreadLocalState, ThreadLocalStateGuard, propagate
    from towline.launching import launch
    from towline.loops import parallel_for, parallel_map, parallel_reduce
    from towline.service import Runtime, run
    from towline.streaming import stream

__all__ = [
    "DeviceError",
    "Overloaded",
    "ProcessPool",
    "Runtime",
    "RuntimeClosed",
    "Task",
    "TaskCancelled",
    "ThreadLocalState",
    "ThreadLocalStateGuard",
    "ThreadPool",
    "TowlineError",
    "WorkerCrashed",
    "cancelled",
    "checkpoint",
    "explain",
    "keep_local",
    "launch",
    "parallel_for",
    "parallel_map",
    "parallel_reduce",
    "propagate",
    "register_state",
    "run",
    "shared_array",
    "stream",
]

_HOMES = {
    ".executors.here": "cancelled checkpoint",
    ".executors.process.pool": "ProcessPool",
    ".executors.process.shared": "shared_array",
    ".executors.task": "Task",
    ".executors.threads": "ThreadPool",
    ".explaining": "explain",
    ".guards.carriers": "register_state",
    ".guards.errors": (
        "DeviceError Overloaded RuntimeClosed TaskCancelled TowlineError WorkerCrashed"
    ),
    ".guards.portable": "keep_local",
    ".guards.state": "ThreadLocalState ThreadLocalStateGuard propagate",
    ".launching": "launch",
    ".loops": "parallel_for parallel_map parallel_reduce",
    ".service": "Runtime run",
    ".streaming": "stream",
}

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(importlib.import_module(module, __name__), name)
                return value
        raise AttributeError(f"module 'towline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
