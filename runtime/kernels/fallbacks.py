"""The boxed fallbacks that come with towline."""

from __future__ import annotations

from typing import Any

from towline.containers import leaves, map_leaves
from towline.executors.core.invoke import recorded
from towline.guards.cuda import devices
from towline.kernels.arrays import arrays_in, to_device, to_host
from towline.kernels.functions import KernelFunction
from towline.kernels.keys import DispatchKey, DispatchKeySet, to_mask
from towline.kernels.operators import Operator, dispatcher_of, register_fallback


def install() -> None:
    register_fallback(DispatchKey.Profile, profile)
    register_fallback(DispatchKey.NaNCheck, nan_check)
    register_fallback(DispatchKey.CopyToCPU, copy_to_cpu)
    register_fallback(DispatchKey.Named, KernelFunction.named_not_supported())


def profile(op: Operator, keys: DispatchKeySet, stack: list[Any]) -> None:
    recorded(op.name, None, op.redispatch_boxed, (keys.below(), stack), {}, "operator")


def _has_nan(values: list[Any]) -> bool:
    numbers = leaves(values)
    floats = [x for x in numbers if isinstance(x, float | complex) or getattr(x, "ndim", 1) == 0]
    for value in (*floats, *arrays_in(values)):
        if not hasattr(value, "dtype"):
            value = to_host(value)  # a simulated array cannot compute
        unequal = value != value
        if unequal.any() if hasattr(unequal, "any") else unequal:
            return True
    return False


def nan_check(op: Operator, keys: DispatchKeySet, stack: list[Any]) -> None:
    start = len(stack) - op.arity
    args = stack[start:]
    clean = DispatchKey.Meta not in keys and not _has_nan(args)
    op.redispatch_boxed(keys.below(), stack)
    if clean and _has_nan([*stack[start:], *args]):  # the arguments, in case it works in place
        raise FloatingPointError(f"operator {op.name!r} made a NaN from arguments that had none")


def copy_to_cpu(op: Operator, keys: DispatchKeySet, stack: list[Any]) -> None:
    below, dispatcher = keys.below(), dispatcher_of(op)
    start = len(stack) - op.arity
    missing = below.highest is DispatchKey.CUDA and not dispatcher.resolve(DispatchKey.CUDA)
    if not missing or (index := dispatcher.device(stack[start:], to_mask(keys))) is None:
        op.redispatch_boxed(below, stack)
        return
    undo = devices.driver().device.apply(index)
    try:
        stack[start:] = map_leaves(stack[start:], to_host)
        op.redispatch_boxed(DispatchKeySet([DispatchKey.CPU]), stack)
        stack[start:] = map_leaves(stack[start:], lambda value: to_device(value, index, True))
    finally:
        undo()
