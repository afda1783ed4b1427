"""Assignments, `+=` and `out=`, as a graph's writes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from towline.fusion.frontend.ir import BOOL, DType, Value
from towline.fusion.frontend.operations import Unfusable, supported
from towline.fusion.frontend.proxies import Array
from towline.fusion.frontend.recorder import Recorder


@functools.cache
def _assigning(dtype: DType) -> Callable[[Any], Any]:
    """How an assignment converts a number, which is not quite how the type itself does."""

    def convert(number: Any) -> Any:
        cell = np.empty(1, dtype)
        cell[:] = number
        return cell[0]

    return convert


def source(recorder: Recorder, given: Any, dtype: DType) -> Value:
    supported(dtype)
    return recorder.operand(given, dtype, _assigning(dtype))


def store(recorder: Recorder, target: Array, value: Value, mask: Value | None = None) -> None:
    """Write `value` into all of `target`, or where `mask` is true."""
    graph, memory, old = recorder.graph, target.memory, target.ir_value
    if target.is_scalar:
        raise Unfusable
    if value is old:  # the end of `a[1:] += b`
        return
    supported(old.dtype, value.dtype)
    recorder.spend(graph.elements(old.shape))
    value = graph.cast(value, old.dtype)
    value = graph.expand(graph.op("where", mask, value, old) if mask else value, old.shape)
    if memory.is_shared or target.part:
        graph.write(old, value)
    else:  # only proxies refer to it, so they can all follow a new value, which needs no memory
        value.order, value.has_fixed_order = old.order, old.has_fixed_order
        memory.value = value


def store_result(recorder: Recorder, out: Any, value: Value, where: Any = True) -> None:
    """What `out=` does."""
    if type(out) is not Array or len(value.shape) > out.ndim:
        raise Unfusable
    if not np.can_cast(value.dtype, out.dtype, "same_kind"):
        raise Unfusable
    store(recorder, out, value, None if where is True else mask(recorder, where))


def mask(recorder: Recorder, given: Any) -> Value:
    if type(given) is not Array or given.dtype != BOOL:
        raise Unfusable
    return given.ir_value
