"""towline: work runs elsewhere exactly as it would have run here.

Names load on first use, because every worker process imports this module.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from towline.executors.dask.pool import DaskPool
    from towline.executors.device import DevicePool
    from towline.executors.here import cancelled, checkpoint
    from towline.executors.process.pool import ProcessPool
    from towline.executors.process.shared import shared_array
    from towline.executors.task import Task
    from towline.executors.threads import ThreadPool
    from towline.executors.visits import on_loop
    from towline.explaining import explain
    from towline.fusion import fuse
    from towline.graph.building import TaskGraph
    from towline.graph.dask import dask_get
    from towline.graph.nodes import Node
    from towline.guards.carriers import register_state
    from towline.guards.cuda import CUDAGuard, CUDAStreamGuard, OptionalCUDAGuard
    from towline.guards.debug import debug_info
    from towline.guards.devices import current_device
    from towline.guards.errors import (
        DeviceError,
        Overloaded,
        RuntimeClosed,
        TaskCancelled,
        TowlineError,
        WorkerCrashed,
    )
    from towline.guards.grad import enable_grad, inference_mode, is_grad_enabled, no_grad
    from towline.guards.keys import exclude_keys, include_keys
    from towline.guards.portable import keep_local
    from towline.guards.profile import profile
    from towline.guards.record import add_callback, record_function
    from towline.guards.registry import ThreadDataRegistry
    from towline.guards.scopes import DebugInfoGuard, isolate
    from towline.guards.state import ThreadLocalState, ThreadLocalStateGuard, propagate
    from towline.launching import launch
    from towline.loops import parallel_for, parallel_map, parallel_reduce
    from towline.service import Runtime, run
    from towline.streaming import stream

__all__ = [
    "CUDAGuard",
    "CUDAStreamGuard",
    "DaskPool",
    "DebugInfoGuard",
    "DeviceError",
    "DevicePool",
    "Node",
    "OptionalCUDAGuard",
    "Overloaded",
    "ProcessPool",
    "Runtime",
    "RuntimeClosed",
    "Task",
    "TaskCancelled",
    "TaskGraph",
    "ThreadDataRegistry",
    "ThreadLocalState",
    "ThreadLocalStateGuard",
    "ThreadPool",
    "TowlineError",
    "WorkerCrashed",
    "add_callback",
    "cancelled",
    "checkpoint",
    "current_device",
    "dask_get",
    "debug_info",
    "enable_grad",
    "exclude_keys",
    "explain",
    "fuse",
    "include_keys",
    "inference_mode",
    "is_grad_enabled",
    "isolate",
    "keep_local",
    "launch",
    "no_grad",
    "on_loop",
    "parallel_for",
    "parallel_map",
    "parallel_reduce",
    "profile",
    "propagate",
    "record_function",
    "register_state",
    "run",
    "shared_array",
    "stream",
]

_HOMES = {
    ".executors.dask.pool": "DaskPool",
    ".executors.device": "DevicePool",
    ".executors.here": "cancelled checkpoint",
    ".executors.process.pool": "ProcessPool",
    ".executors.process.shared": "shared_array",
    ".executors.task": "Task",
    ".executors.threads": "ThreadPool",
    ".executors.visits": "on_loop",
    ".explaining": "explain",
    ".fusion": "fuse",
    ".graph.building": "TaskGraph",
    ".graph.dask": "dask_get",
    ".graph.nodes": "Node",
    ".guards.carriers": "register_state",
    ".guards.cuda": "CUDAGuard CUDAStreamGuard OptionalCUDAGuard",
    ".guards.debug": "debug_info",
    ".guards.devices": "current_device",
    ".guards.errors": (
        "DeviceError Overloaded RuntimeClosed TaskCancelled TowlineError WorkerCrashed"
    ),
    ".guards.grad": "enable_grad inference_mode is_grad_enabled no_grad",
    ".guards.keys": "exclude_keys include_keys",
    ".guards.portable": "keep_local",
    ".guards.profile": "profile",
    ".guards.record": "add_callback record_function",
    ".guards.registry": "ThreadDataRegistry",
    ".guards.scopes": "DebugInfoGuard isolate",
    ".guards.state": "ThreadLocalState ThreadLocalStateGuard propagate",
    ".launching": "launch",
    ".loops": "parallel_for parallel_map parallel_reduce",
    ".service": "Runtime run",
    ".streaming": "stream",
}


def _offer_to_joblib() -> None:
    """joblib has no entry points, but it loads the back ends in this table when they are named."""
    table = getattr(sys.modules.get("joblib.parallel"), "EXTERNAL_BACKENDS", None)
    if table is not None:
        table.setdefault("towline", lambda: importlib.import_module("towline.joblib"))


_offer_to_joblib()

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> Any:
        _offer_to_joblib()
        if name.endswith("Pool"):  # it drains every pool at exit
            importlib.import_module(".service", __name__)
        for module, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(importlib.import_module(module, __name__), name)
                return value
        raise AttributeError(f"module 'towline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
