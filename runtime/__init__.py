"""towline: work runs elsewhere exactly as it would have run here.

Names load on first use, because every worker process imports this module.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from towline.executors.core.current import cancelled, checkpoint
    from towline.executors.core.task import Task
    from towline.executors.cuda.pool import DevicePool
    from towline.executors.dask.pool import DaskPool
    from towline.executors.from_thread import on_loop
    from towline.executors.process.arrays import shared_array
    from towline.executors.process.pool import ProcessPool
    from towline.executors.remote.broadcast import Broadcast, broadcast
    from towline.executors.threads import ThreadPool
    from towline.explaining import explain
    from towline.fusion import fuse
    from towline.fusion.errors import FusionError
    from towline.graph.building import TaskGraph
    from towline.graph.dask import dask_get
    from towline.graph.nodes import Node
    from towline.guards.context.carriers import register_state
    from towline.guards.context.export import keep_local
    from towline.guards.cuda.devices import current_device
    from towline.guards.cuda.guards import CUDAGuard, CUDAStreamGuard, OptionalCUDAGuard
    from towline.guards.errors import (
        DeviceError,
        Overloaded,
        RuntimeClosed,
        TaskCancelled,
        TowlineError,
        WorkerCrashed,
    )
    from towline.guards.profiler.profile import profile
    from towline.guards.profiler.records import add_callback, record_function
    from towline.guards.registry.registry import ThreadDataRegistry
    from towline.guards.tasklocal.debug import debug_info
    from towline.guards.tasklocal.dispatch_keys import exclude_keys, include_keys
    from towline.guards.tasklocal.grad_guards import (
        enable_grad,
        inference_mode,
        is_grad_enabled,
        no_grad,
    )
    from towline.guards.tasklocal.guard import DebugInfoGuard, isolate
    from towline.guards.tasklocal.state import ThreadLocalState, ThreadLocalStateGuard, propagate
    from towline.launching import launch
    from towline.parallel.loops import parallel_for, parallel_map, parallel_reduce
    from towline.runtimes import Runtime, run
    from towline.scopes import scope, time_left
    from towline.serving.batched import batched
    from towline.streams.stream import stream

__version__ = "0.1.0"

__all__ = [
    "Broadcast",
    "CUDAGuard",
    "CUDAStreamGuard",
    "DaskPool",
    "DebugInfoGuard",
    "DeviceError",
    "DevicePool",
    "FusionError",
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
    "batched",
    "broadcast",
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
    "scope",
    "shared_array",
    "stream",
    "time_left",
]

_MODULES = {
    ".executors.dask.pool": "DaskPool",
    ".executors.cuda.pool": "DevicePool",
    ".executors.core.current": "cancelled checkpoint",
    ".executors.process.pool": "ProcessPool",
    ".executors.process.arrays": "shared_array",
    ".executors.remote.broadcast": "Broadcast broadcast",
    ".executors.core.task": "Task",
    ".executors.threads": "ThreadPool",
    ".executors.from_thread": "on_loop",
    ".explaining": "explain",
    ".fusion": "fuse",
    ".fusion.errors": "FusionError",
    ".graph.building": "TaskGraph",
    ".graph.dask": "dask_get",
    ".graph.nodes": "Node",
    ".guards.context.carriers": "register_state",
    ".guards.cuda.guards": "CUDAGuard CUDAStreamGuard OptionalCUDAGuard",
    ".guards.tasklocal.debug": "debug_info",
    ".guards.cuda.devices": "current_device",
    ".guards.errors": (
        "DeviceError Overloaded RuntimeClosed TaskCancelled TowlineError WorkerCrashed"
    ),
    ".guards.tasklocal.grad_guards": "enable_grad inference_mode is_grad_enabled no_grad",
    ".guards.tasklocal.dispatch_keys": "exclude_keys include_keys",
    ".guards.context.export": "keep_local",
    ".guards.profiler.profile": "profile",
    ".guards.profiler.records": "add_callback record_function",
    ".guards.registry.registry": "ThreadDataRegistry",
    ".guards.tasklocal.guard": "DebugInfoGuard isolate",
    ".guards.tasklocal.state": "ThreadLocalState ThreadLocalStateGuard propagate",
    ".launching": "launch",
    ".parallel.loops": "parallel_for parallel_map parallel_reduce",
    ".runtimes": "Runtime run",
    ".scopes": "scope time_left",
    ".serving.batched": "batched",
    ".streams.stream": "stream",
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
            importlib.import_module(".shutdown", __name__)
        for module, names in _MODULES.items():
            if name in names.split():
                value = globals()[name] = getattr(importlib.import_module(module, __name__), name)
                return value
        raise AttributeError(f"module 'towline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
