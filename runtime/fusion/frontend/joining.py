"""NumPy's functions that put an array together from parts, as writes into a new one.

So a kernel can compute each part where it belongs, and a loop that uses them stays one batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from towline.fusion.frontend import creation, indexing
from towline.fusion.frontend.ir import Value
from towline.fusion.frontend.operations import Unfusable
from towline.fusion.frontend.proxies import Array, Memory
from towline.fusion.frontend.recorder import Recorder

_MOST_PARTS = 16


def _filled(recorder: Recorder, empty: Value, axis: int, parts: Sequence[Array]) -> Value:
    whole, start = Array(recorder, Memory(empty, is_known=False)), 0
    for part in parts:
        stop = start + part.shape[axis]
        indexing.setitem(recorder, whole, (*[slice(None)] * axis, slice(start, stop)), part)
        start = stop
    return whole.memory.value


def concatenate(recorder: Recorder, arrays: Any, axis: Any = 0) -> Value:
    if type(arrays) not in (tuple, list) or not 0 < len(arrays) <= _MOST_PARTS:
        raise Unfusable
    if any(type(a) is not Array or a.ndim != arrays[0].ndim or a.ir_value.order for a in arrays):
        raise Unfusable
    axis = normalize_axis_index(axis, arrays[0].ndim)
    others = {tuple([bool(e) for at, e in enumerate(a.extents) if at != axis]) for a in arrays}
    if len(others) > 1:  # a write would broadcast them
        raise Unfusable
    recorder.pin_orders()
    shape = list(arrays[0].shape)
    shape[axis] = sum([a.shape[axis] for a in arrays[1:]], shape[axis])
    empty = creation.new("empty", recorder, shape, np.result_type(*[a.dtype for a in arrays]))
    return _filled(recorder, empty, axis, arrays)


def stack(recorder: Recorder, arrays: Any, axis: Any = 0) -> Value:
    if type(arrays) not in (tuple, list) or any(type(a) is not Array or not a.ndim for a in arrays):
        raise Unfusable
    return concatenate(recorder, [np.expand_dims(a, axis) for a in arrays], axis)


def roll(recorder: Recorder, a: Array, shift: Any, axis: Any = None) -> Value:
    if type(a) is not Array or (axis is None and a.ndim != 1):
        raise Unfusable
    axis, shift = normalize_axis_index(axis or 0, a.ndim), recorder.integer(shift)
    before, cut = [slice(None)] * axis, -recorder.number(shift) % a.shape[axis]
    empty = creation.FROM_ARRAYS["empty_like"](recorder, a)
    return _filled(recorder, empty, axis, [a[*before, cut:], a[*before, :cut]])
