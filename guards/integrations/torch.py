"""torch: carriers for its thread-local grad mode, autocast and default device."""

from __future__ import annotations

from typing import Any

import torch

from towline.guards.context import carriers
from towline.guards.context.carriers import Settable
from towline.guards.context.compatibility import checking, require
from towline.guards.integrations import torch_pickling, torch_settings
from towline.guards.integrations.torch_settings import is_device_mode
from towline.guards.tasklocal import grad_mode
from towline.guards.tasklocal.grad_mode import GRAD, INFERENCE

_is_grad = torch.is_grad_enabled
_is_inference = torch.is_inference_mode_enabled
_deeper = torch.autocast_increment_nesting
_shallower = torch.autocast_decrement_nesting


def activate() -> None:
    with checking("torch", "its grad mode will not reach tasks, nor follow towline's guards"):
        require(torch._C, "_InferenceMode", "_set_grad_enabled")
        grad_mode.mode.delegate_to(_get_grad_mode, _set_grad_mode)
        carriers.activate(grad_mode.mode)
    with checking("torch", "its autocast and default device will not reach tasks"):
        carriers.activate(Modes())
    with checking("torch", "its default dtype, flags and other modes will not reach tasks"):
        torch_settings.activate()
    with checking("torch", "its tensors will be slow to reach other processes"):
        torch_pickling.activate()
    if torch.backends.cuda.is_built():
        with checking("torch", "its CUDA device and streams will not reach tasks"):
            from towline.guards.cuda import devices, torch_library

            devices.add_library(torch_library.Torch)


def _get_grad_mode() -> int:
    return int(_is_grad() + 2 * _is_inference())


def _set_grad_mode(value: int) -> None:
    inference = bool(value & INFERENCE)
    if inference != _is_inference():
        # Inference mode has no setter, only a block that restores what it found. The inner block
        # finds the mode we want, so leaving it last sets that mode with no block left open.
        outer, inner = torch._C._InferenceMode(inference), torch._C._InferenceMode(inference)
        outer.__enter__()
        inner.__enter__()
        outer.__exit__(None, None, None)
        inner.__exit__(None, None, None)
    torch._C._set_grad_enabled(bool(value & GRAD))


class Modes(Settable):
    """Autocast and the default device: `None` while neither is in use."""

    name = "torch.autocast_and_default_device"
    module = "torch"
    blank = None

    def __init__(self) -> None:
        require(torch._C, "_get_function_stack_at", "_pop_torch_function_stack")
        require(torch._C, "_push_on_torch_function_stack")
        require(torch, "_GLOBAL_DEVICE_CONTEXT", "get_autocast_dtype", "set_autocast_dtype")
        self._any_autocast = torch._C._is_any_autocast_enabled
        self._mode_count = torch._C._len_torch_function_stack
        self._kinds = [*filter(torch.amp.is_autocast_available, ("cpu", "cuda", "xpu", "mps"))]
        self._off = (0, True, tuple((False, _default_dtype(kind)) for kind in self._kinds))

    def capture(self) -> Any:
        _deeper()
        depth = _shallower()  # torch has no plain getter for the depth
        autocast = device = None
        if depth or self._any_autocast():
            flags = tuple(
                (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
                for kind in self._kinds
            )
            autocast = (depth, torch.is_autocast_cache_enabled(), flags)
        if count := self._mode_count():
            device = _default_device_mode(count)
        return None if autocast is None and device is None else (autocast, device)

    def exportable(self, value: Any) -> Any:
        if value is None or value[1] is None:
            return value
        return value[0], type(value[1])(value[1].device)

    def set(self, value: Any) -> None:
        autocast, device = value or (None, None)
        depth, cached, flags = autocast or self._off
        for kind, (enabled, dtype) in zip(self._kinds, flags, strict=False):
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(cached)
        now = _deeper()
        while now != depth:
            now = _deeper() if now < depth else _shallower()
        # Weights cast under another task's autocast may have changed since.
        torch.clear_autocast_cache()
        _set_default_device_mode(device, self._mode_count())


def _default_dtype(kind: str) -> Any:
    return torch.bfloat16 if kind == "cpu" else torch.float16


def _default_device_mode(count: int) -> Any:
    """The default device is one of torch's function modes. Before 2.5, several may be stacked."""
    stack = map(torch._C._get_function_stack_at, reversed(range(count)))
    return next(filter(is_device_mode, stack), None)


def _set_default_device_mode(device: Any, count: int) -> None:
    stack = [torch._C._pop_torch_function_stack() for _ in range(count)]
    others = [mode for mode in reversed(stack) if not is_device_mode(mode)]
    for mode in others if device is None else [device, *others]:
        torch._C._push_on_torch_function_stack(mode)
    # `set_default_device` leaves the mode that it finds here, so it must be the one in force.
    torch._GLOBAL_DEVICE_CONTEXT.device_context = device
    if device is None:  # torch 2.4 takes any value for a mode
        del torch._GLOBAL_DEVICE_CONTEXT.device_context
