"""torch: its process-wide flags, and the thread-locals that `torch.py` does not carry."""

from __future__ import annotations

import threading
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch._tensor_str import PRINT_OPTS
from torch.utils import _python_dispatch

from towline.guards.context import carriers
from towline.guards.context.compatibility import require
from towline.guards.settings import of_process
from towline.guards.settings.of_process import Accessor
from towline.guards.settings.of_thread import ThreadSettings

_native, _autograd = torch._C, torch._C._autograd
_top_hooks = getattr(_autograd, "_top_saved_tensors_default_hooks", None)  # from torch 2.8
_hidden_hooks = threading.local()
_DENORMAL = 5e-324

# Those with `_get_NAME` and `_set_NAME` in `torch._C`. A version may lack some.
_FLAGS = [
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled"),
    *("mkldnn_deterministic", "deterministic_fill_uninitialized_memory", "qengine"),
    *(f"cublas_allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
    "cublas_allow_fp16_accumulation",
]
_ATTENTION = "flash", "mem_efficient", "math", "cudnn"
_PRECISIONS = [
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]


def activate() -> None:
    require(
        _native, "_get_dispatch_stack_at", "_len_torch_dispatch_stack", "_len_torch_function_stack"
    )
    require(_python_dispatch, "_push_mode", "_pop_mode")
    defaults = {
        "function modes": (),
        "dispatch modes": (),
        "saved tensors' hooks": None,
        "flush denormal": False,
    }
    local = [*defaults][:3]  # what they gather could not come back
    carriers.activate(ThreadSettings("torch.modes", "torch", defaults, _read, _write, local))
    variables = {"float32 precision": ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"]}
    of_process.activate(of_process.Accessors("torch.settings", "torch", _accessors(), variables))


# For each thread.


def is_device_mode(mode: object) -> bool:
    return type(mode).__name__ == "DeviceContext"


def _read() -> list[Any]:
    function: tuple[Any, ...] = ()
    dispatch: tuple[Any, ...] = ()
    if count := _native._len_torch_function_stack():
        stack = map(_native._get_function_stack_at, range(count))
        function = tuple(mode for mode in stack if not is_device_mode(mode))
    if count := _native._len_torch_dispatch_stack():
        dispatch = tuple(map(_native._get_dispatch_stack_at, range(count)))
    # torch has no getter for the processor's flag, but Python's own floats obey it.
    return [function, dispatch, _top_hooks and _top_hooks(True), _DENORMAL + _DENORMAL == 0]


def _write(table: dict[str, Any]) -> None:
    function, dispatch, hooks, flush = table.values()
    now = _read()
    if function != now[0]:
        stack = [
            _native._pop_torch_function_stack() for _ in range(_native._len_torch_function_stack())
        ]
        for mode in *filter(is_device_mode, reversed(stack)), *function:
            _native._push_on_torch_function_stack(mode)
    if dispatch != now[1]:
        for _ in now[1]:
            _python_dispatch._pop_mode()
        for mode in dispatch:
            _python_dispatch._push_mode(mode)
    if hooks != now[2]:
        _set_hooks(hooks)
    torch.set_flush_denormal(flush)


def _set_hooks(hooks: Any) -> None:
    """Only the top of their stack can be read, so a thread remembers what was below its own."""
    taken: list[Any] = []
    while _top_hooks and (top := _top_hooks(True)):
        taken.insert(0, top)
        _autograd._pop_saved_tensors_default_hooks()
    below = vars(_hidden_hooks)
    if taken[:-1]:
        below[taken[-1]] = taken[:-1]
    for pair in [*below.pop(hooks, ()), hooks] if hooks else ():
        _autograd._push_saved_tensors_default_hooks(*pair)


# For the whole process.


def _accessors() -> dict[str, Accessor]:
    accessors: dict[str, Accessor] = {
        "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "deterministic": (_deterministic, _set_deterministic),
        "anomaly detection": (_anomaly, lambda pair: torch.set_anomaly_enabled(*pair)),
        "print options": (vars(PRINT_OPTS).copy, vars(PRINT_OPTS).update),
        "float32 precision": (_precision, _set_precision),
    }
    names = {flag: (f"_get_{flag}", f"_set_{flag}") for flag in _FLAGS}
    names |= {f"{k} attention": (f"_get_{k}_sdp_enabled", f"_set_sdp_use_{k}") for k in _ATTENTION}
    for key, (getter, setter) in names.items():
        if hasattr(_native, getter):
            accessors[key] = getattr(_native, getter), partial(_spread, getattr(_native, setter))
    return accessors


def _spread(setter: Any, value: Any) -> None:
    setter(*value) if type(value) is tuple else setter(value)


def _deterministic() -> tuple[bool, bool]:
    return (
        _native._get_deterministic_algorithms(),
        _native._get_deterministic_algorithms_warn_only(),
    )


def _set_deterministic(pair: tuple[bool, bool]) -> None:
    _native._set_deterministic_algorithms(pair[0], warn_only=pair[1])


def _anomaly() -> tuple[bool, bool]:
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()


def _precision() -> list[Any]:
    """One key for all, since each of their setters changes others."""
    values = []
    for getter in _native._get_float32_matmul_precision, _native._get_cudnn_allow_tf32:
        try:
            values.append(getter())
        except RuntimeError:  # the newer flags say something that the older one cannot
            values.append(None)
    if getter := getattr(_native, "_get_fp32_precision_getter", None):  # from torch 2.9
        values += starmap(getter, _PRECISIONS)
    return values


def _set_precision(values: list[Any]) -> None:
    setters = _native._set_float32_matmul_precision, _native._set_cudnn_allow_tf32
    for setter, value in zip(setters, values, strict=False):
        if value is not None:
            setter(value)
    newer = [*zip(_PRECISIONS, values[2:], strict=False)]
    # "none" means to inherit. A getter gives the inherited value, so only the others are set.
    for key, _ in newer:
        _native._set_fp32_precision_setter(*key, "none")
    for key, value in newer:
        if _native._get_fp32_precision_getter(*key) != value:
            _native._set_fp32_precision_setter(*key, value)
