"""NumPy's functions that make an array from sizes and numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from towline.fusion.frontend import orders, writes
from towline.fusion.frontend.ir import FLOAT64, INT64, Kind, Shape, Value
from towline.fusion.frontend.operations import Unfusable, supported
from towline.fusion.frontend.proxies import Array, Number
from towline.fusion.frontend.recorder import Recorder

_FILLS = {"zeros": 0, "ones": 1, "empty": 0}


def _checked(size: int) -> None:
    if size < 0:
        raise ValueError("a size is negative")


def _shape(recorder: Recorder, given: Any) -> Shape:
    sizes = [
        recorder.integer(size) for size in (given if type(given) in (tuple, list) else [given])
    ]
    for size in sizes:
        recorder.graph.derive(_checked, size)
    return tuple(map(recorder.graph.extent, sizes))


def in_order(recorder: Recorder, value: Value, order: str, like: Value | None = None) -> Value:
    """Give a new value the layout that NumPy's `order` names."""
    if order == "K" and like:
        recorder.pin_orders()
        value.order = like.order
    elif order in ("C", "F"):
        long = [axis for axis, extent in enumerate(value.shape) if extent]
        value.order = orders.of_axes(long if order == "C" else long[::-1])
    else:
        raise Unfusable
    value.has_fixed_order = True
    return value


def _filled(recorder: Recorder, name: str, shape: Shape, fill: Any, dtype: Any) -> Value:
    value = recorder.graph.expand(writes.source(recorder, fill, np.dtype(dtype)), shape)
    if name in ("empty", "zeros"):  # the allocator makes these
        value.detail = name
    return value


def new(name: str, recorder: Recorder, shape: Any, dtype: Any = None, order: str = "C") -> Value:
    value = _filled(recorder, name, _shape(recorder, shape), _FILLS[name], dtype)
    return in_order(recorder, value, order)


def _full(
    recorder: Recorder, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C"
) -> Value:
    if dtype is None:
        is_proxy = type(fill_value) in (Array, Number)
        if type(fill_value) is Number and type(fill_value.example) in (int, float, bool):
            dtype = type(fill_value.example)
        else:
            dtype = fill_value.dtype if is_proxy else np.array(fill_value).dtype
    return in_order(
        recorder, _filled(recorder, "full", _shape(recorder, shape), fill_value, dtype), order
    )


def _like(
    name: str, recorder: Recorder, a: Array, fill_value: Any, dtype: Any = None, order: str = "K"
) -> Value:
    value = _filled(recorder, name, a.extents, fill_value, a.dtype if dtype is None else dtype)
    return in_order(recorder, value, order, a.ir_value)


def _new_like(
    name: str, recorder: Recorder, a: Array, dtype: Any = None, order: str = "K"
) -> Value:
    return _like(name, recorder, a, _FILLS[name], dtype, order)


def _plain_type(*numbers: Any) -> type:
    kinds = {number.__class__ for number in numbers}
    if any(type(number) is Array for number in numbers):
        raise Unfusable
    if not kinds <= {int, float, np.int64, np.float64}:
        raise Unfusable
    return int if kinds <= {int, np.int64} else float


def _index(recorder: Recorder, size: Any) -> Value:
    (extent,) = _shape(recorder, size)
    if extent is None:
        return recorder.graph.expand(recorder.graph.constant(0, INT64), (None,))
    return recorder.graph.add(Kind.INDEX, dtype=INT64, shape=(extent,))


def _length(start: Any, stop: Any, step: Any) -> int:
    return max(math.ceil((stop - start) / step), 0)


def _arange(
    recorder: Recorder, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None
) -> Value:
    op, is_count = recorder.graph.op, stop is None and type(step) is int and step == 1
    start, stop = (0, start) if stop is None else (start, stop)
    own = np.dtype(_plain_type(start, stop, step))
    dtype = own if dtype is None else np.dtype(dtype)
    supported(dtype)
    if dtype != own and not (own == INT64 and dtype.kind != "b" and (is_count or dtype == FLOAT64)):
        raise Unfusable
    is_size = is_count and own == INT64 and stop >= 0  # then it is the same extent as that size's
    index = _index(recorder, stop if is_size else recorder.compute(_length, start, stop, step))
    second = start + step
    first, delta = recorder.operand(start, own), recorder.operand(second - start, own)
    value = (
        index if is_size else op("add", first, op("mul", recorder.graph.cast(index, own), delta))
    )
    if own == FLOAT64:  # as NumPy rounds it
        is_second = op("eq", index, recorder.graph.constant(1, INT64))
        value = op("where", is_second, recorder.operand(second, own), value)
    return op("cast", value, dtype=dtype)


def _linspace(
    recorder: Recorder,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
) -> Value:
    graph, op = recorder.graph, recorder.graph.op
    _plain_type(start, stop, num)
    dtype, steps = np.dtype(dtype), num - 1 if endpoint else num
    supported(dtype)
    if dtype.kind != "f" or steps <= 0 or not (step := (stop * 1.0 - start) / steps):
        raise Unfusable
    index = _index(recorder, num)
    value = op("mul", graph.cast(index, FLOAT64), recorder.operand(step, FLOAT64))
    value = op("add", value, recorder.operand(start, FLOAT64))
    if endpoint:
        is_last = op("eq", index, recorder.operand(steps, INT64))
        value = op("where", is_last, recorder.operand(stop, FLOAT64), value)
    return op("cast", value, dtype=dtype)


# NumPy tells no proxy about a call of these, so `namespace` has to replace them.
FROM_SIZES: dict[Any, Callable[..., Value] | None] = {
    **{getattr(np, name): partial(new, name) for name in _FILLS},
    np.full: _full,
    np.arange: _arange,
    np.linspace: _linspace,
    np.ndarray: partial(new, "empty"),
    np.eye: None,
    np.identity: None,
}
FROM_ARRAYS: dict[str, Callable[..., Value]] = {
    **{f"{name}_like": partial(_new_like, name) for name in _FILLS},
    "full_like": partial(_like, "full"),
}
