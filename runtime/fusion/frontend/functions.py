"""The fused forms of NumPy's ufuncs, functions and methods.

Each takes a recorder and then NumPy's own parameters. It returns a new value, or a proxy if the
result is a view. For a call that it does not cover, it raises one of `NOT_FUSED`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from towline.fusion.frontend import creation, ir, operations, views
from towline.fusion.frontend.indexing import getitem, view_of, viewing
from towline.fusion.frontend.ir import DType, Kind, Value
from towline.fusion.frontend.operations import Unfusable, supported
from towline.fusion.frontend.proxies import Array, Memory, Number
from towline.fusion.frontend.recorder import Recorder

_MANY, _LONG = 2**13, 512  # elements, and those of a row, beyond which NumPy searches quicker


class EmptyAxis(Unfusable):
    """A reduction that has no result."""


def weak(operand: Any) -> Any:
    """What stands for an operand in NumPy's type promotion."""
    if type(operand) is Number:
        return operand.example
    if isinstance(operand, list | tuple):
        raise Unfusable
    return operand.dtype if type(operand) is Array else operand


def _kind_of(operand: Any) -> Any:
    if type(operand) is Array:
        return operand.dtype
    number = weak(operand)
    if type(number) in (int, float):
        return type(number).__name__  # not the type itself, which equals a dtype
    if not isinstance(number, np.generic | bool):
        raise Unfusable
    return np.result_type(number)


@functools.lru_cache(1024, typed=True)
def _loop(fn: np.ufunc, *kinds: Any) -> Sequence[DType]:
    given = [{"int": int, "float": float}[kind] if type(kind) is str else kind for kind in kinds]
    *loop, result = fn.resolve_dtypes((*given, None))
    supported(*loop, result)
    return loop


def elementwise(recorder: Recorder, fn: np.ufunc, *args: Any) -> Value:
    if fn.nout != 1 or fn.signature or getattr(np, fn.__name__, fn) is not fn:
        raise Unfusable
    loop, name = _loop(fn, *map(_kind_of, args)), fn.__name__
    if name == "floor_divide" and loop[0].kind in "iu" and type(args[1]) is not Array:
        _leave_division_to_library(recorder, args[0], args[1])
    try:
        operands = list(map(recorder.operand, args, loop))
    except (Unfusable, OverflowError):
        if name not in operations.COMPARISONS or loop[0].kind not in "iu":
            raise
        # NumPy compares exactly with a Python int, even one outside the array's range.
        operands = [
            recorder.operand(arg, ir.UINT64 if ir.UINT64 in loop else ir.INT64) for arg in args
        ]
    return operations.ufunc(recorder.graph, name, operands)


def _leave_division_to_library(recorder: Recorder, a: Any, divisor: Any) -> None:
    """NumPy divides by any one integer in vectors. A kernel does only by a narrow constant."""
    is_alone = type(a) is Array and recorder.library is np and not a.memory.value.is_fusable
    is_shift = type(divisor) is int and not divisor & (divisor - 1)
    if (
        is_alone
        and not is_shift
        and (type(divisor) is Number or a.dtype.itemsize == 8)
        and a.size > _MANY
    ):
        raise Unfusable


def outer(recorder: Recorder, fn: np.ufunc, a: Any, b: Any) -> Value:
    if type(a) is not Array or type(b) is not Array:
        raise Unfusable
    spread = viewing(a, views.rearrange(view_of(a), [*range(a.ndim), *[None] * b.ndim]))
    return elementwise(recorder, fn, spread, b)


def _outer(recorder: Recorder, a: Array, b: Array) -> Value:
    if type(b) is not Array:
        raise Unfusable
    return creation.in_order(
        recorder, outer(recorder, np.multiply, a.reshape(-1), b.reshape(-1)), "C"
    )


def where(recorder: Recorder, condition: Any, x: Any, y: Any) -> Value:
    dtype = np.result_type(weak(x), weak(y))
    supported(dtype)
    choices = recorder.operand(x, dtype), recorder.operand(y, dtype)
    return recorder.graph.op("where", recorder.operand(condition, ir.BOOL), *choices)


def _clip(
    recorder: Recorder,
    a: Array,
    a_min: Any = None,
    a_max: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Value:
    pairs = [("max", a_min), ("min", a_max), ("max", min), ("min", max)]
    bounds = [pair for pair in pairs if pair[1] is not None]
    dtype = np.result_type(a.dtype, *(weak(bound) for _, bound in bounds))
    if not bounds:
        raise Unfusable
    value = recorder.operand(a, dtype)
    for name, bound in bounds:
        value = operations.primitive(
            recorder.graph, name, value, _bound(recorder, name, bound, dtype)
        )
    return value


def _bound(recorder: Recorder, name: str, bound: Any, dtype: DType) -> Value:
    if dtype.kind in "iu" and bound.__class__ is int:  # NumPy ignores one that no element can pass
        info = np.iinfo(dtype)
        bound = recorder.compute(*((max, info.min) if name == "max" else (min, info.max)), bound)
    return recorder.operand(bound, dtype)


def _round(recorder: Recorder, a: Array, decimals: Any = 0) -> Value:
    return operations.rounded(recorder.graph, recorder.operand(a, a.dtype), decimals.__index__())


def _astype(recorder: Recorder, a: Array, dtype: Any, *, copy: bool = True) -> Array | Value:
    dtype = np.dtype(dtype)
    if dtype == a.dtype and not copy:
        return a
    supported(a.dtype, dtype)
    return recorder.graph.op("cast", a.ir_value, dtype=dtype)


def _copy(recorder: Recorder, a: Array, order: str = "K") -> Value:
    value = recorder.graph.op("copy", recorder.operand(a, a.dtype))
    return creation.in_order(recorder, value, order, a.ir_value)


def _array(recorder: Recorder, a: Array, dtype: Any = None, *, copy: Any = True) -> Array | Value:
    if copy is not None and not copy:
        raise Unfusable
    return _astype(recorder, a, a.dtype if dtype is None else dtype, copy=copy or a.is_scalar)


# Reductions.


def _axes(a: Array, axis: Any, extreme: str = "") -> tuple[int, ...]:
    if not a.ndim and axis is not None:
        raise Unfusable
    axes = tuple(sorted(range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)))
    if extreme in ("max", "min") and not all(a.shape[axis] for axis in axes):
        raise EmptyAxis(f"an axis of size zero has no {extreme}imum")
    return axes


def _leave_search_to_library(recorder: Recorder, a: Array, axes: tuple[int, ...]) -> None:
    """Along long rows NumPy searches in one pass, and can stop early. A kernel does neither."""
    is_along_rows = recorder.library is np and axes[-1:] == (a.ndim - 1,)
    if is_along_rows and a.size > _MANY and math.prod([a.shape[axis] for axis in axes]) >= _LONG:
        raise Unfusable


def _reduce(
    name: str,
    recorder: Recorder,
    a: Array,
    axis: Any = None,
    *,
    dtype: Any = None,
    keepdims: Any = False,
    ddof: Any = 0,
) -> Value:
    graph, x = recorder.graph, a.ir_value
    axes = _axes(a, axis, name)
    if name in ("any", "all") and not a.memory.value.is_fusable:
        _leave_search_to_library(recorder, a, axes)
    recorder.spend(graph.elements(x.shape))
    if dtype is not None and name not in ("sum", "prod", "mean"):
        raise Unfusable

    def count(less: Any = 0) -> Value:
        total: Any = math.prod(recorder.size(x.shape[axis]) for axis in axes)
        if type(less) is Number or less:
            total = recorder.compute(max, total - less, 0)
        return recorder.operand(total, ir.FLOAT64)

    if name in ("var", "std"):
        mean = operations.reduction(graph, "mean", x, axes, None, count)
        deviation = graph.op("sub", graph.cast(x, mean.dtype), mean)
        squares = graph.op("mul", deviation, deviation)
        value = operations.reduction(graph, "mean", squares, axes, None, partial(count, ddof))
        value = graph.op("sqrt", value) if name == "std" else value
    else:
        value = operations.reduction(graph, name, x, axes, dtype, count)
    return value if keepdims else views.without_axes(graph, value, axes)


def _position(
    name: str, recorder: Recorder, a: Array, axis: Any = None, *, keepdims: Any = False
) -> Value:
    axes = _axes(a, axis if axis is None else [axis], name)
    _leave_search_to_library(recorder, a, axes)
    value = operations.position_of(recorder.graph, name, a.ir_value, axes)
    return value if keepdims else views.without_axes(recorder.graph, value, axes)


def _norm(recorder: Recorder, x: Array, *, axis: Any = None, keepdims: Any = False) -> Value:
    if x.dtype.kind != "f" or axis is None or isinstance(axis, tuple):
        raise Unfusable
    return recorder.graph.op("sqrt", _reduce("sum", recorder, x * x, axis, keepdims=keepdims))


# Views.


def _transpose(recorder: Recorder, a: Array, axes: Any = None) -> Array:
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise Unfusable
    return viewing(a, views.rearrange(view_of(a), order))


def _swapaxes(recorder: Recorder, a: Array, axis1: Any, axis2: Any) -> Array:
    axes, (one, other) = (
        list(range(a.ndim)),
        [normalize_axis_index(at, a.ndim) for at in (axis1, axis2)],
    )
    axes[one], axes[other] = other, one
    return _transpose(recorder, a, axes)


def _expand_dims(recorder: Recorder, a: Array, axis: Any) -> Array:
    axes: list[int | None] = list(range(a.ndim))
    axes.insert(normalize_axis_index(axis, a.ndim + 1), None)
    return viewing(a, views.rearrange(view_of(a), axes))


def _flip(recorder: Recorder, m: Array, axis: Any = None) -> Array | Value:
    axes = _axes(m, axis)
    return getitem(
        recorder, m, tuple([slice(None, None, -1 if at in axes else None) for at in range(m.ndim)])
    )


def _diff(recorder: Recorder, a: Array, *, axis: Any = -1) -> Value:
    before = (slice(None),) * normalize_axis_index(axis, a.ndim)
    return elementwise(recorder, np.subtract, a[*before, 1:], a[*before, :-1])


def _reshape(recorder: Recorder, a: Array, *shape: Any) -> Array:
    graph, value = recorder.graph, a.ir_value
    given = shape[0] if len(shape) == 1 and type(shape[0]) in (tuple, list) else shape
    if a.is_scalar or not shape:
        raise Unfusable
    new = views.new_shape(graph, a.extents, list(map(recorder.integer, given)))
    if not given and any(a.extents):
        raise Unfusable
    if view := views.same_but_for_ones(graph, view_of(a), new):
        return viewing(a, view)
    lazy = views.reshaped_operands(graph, value, new)
    made = Array(recorder, Memory(views.reshaped(graph, value, new), is_known=False))
    recorder.examples.queue(made.memory, False, np.reshape, (a, ir.example_shape(new)), {})
    recorder.share(made, a)
    recorder.given_out.append(a.memory.value)
    if lazy:
        recorder.unless_written[made.memory.value] = lazy
    return made


def _np_reshape(recorder: Recorder, a: Array, shape: Any) -> Array:
    return _reshape(recorder, a, shape)


def _ravel(recorder: Recorder, a: Array) -> Array:
    """Unlike `reshape`, it copies an array that has gaps, which only the library can tell."""
    if a.part or a.memory.value.kind is not Kind.OP or a.memory.value.order:
        raise Unfusable
    recorder.pin_orders()
    return _reshape(recorder, a, -1)


Forms = dict[str, Callable[..., Array | Value]]
_REDUCTIONS = "sum prod mean max min var std any all"
FUNCTIONS: Forms = {
    **{name: partial(_reduce, name) for name in _REDUCTIONS.split()},
    **{f"a{name}": partial(_reduce, name) for name in ("max", "min")},
    **{f"arg{name}": partial(_position, name) for name in ("max", "min")},
    **creation.FROM_ARRAYS,
    "numpy.linalg.norm": _norm,
    "clip": _clip,
    "round": _round,
    "around": _round,
    "outer": _outer,
    "diff": _diff,
    "copy": _copy,
    "astype": _astype,
    "array": _array,
    "asarray": partial(_array, copy=None),
    "asanyarray": partial(_array, copy=None),
    "transpose": _transpose,
    "swapaxes": _swapaxes,
    "expand_dims": _expand_dims,
    "flip": _flip,
    "reshape": _np_reshape,
    "ravel": _ravel,
}
METHODS: Forms = {
    "__getitem__": getitem,
    "astype": _astype,
    "copy": lambda recorder, a, order="C": _copy(recorder, a, order),
    "reshape": _reshape,
}
# These give an array of no dimensions where others give a scalar.
NEVER_SCALARS = {"where", "array", "asarray", "asanyarray", "copy", *creation.FROM_ARRAYS}
