"""Indexing, transposing and reshaping, as views of a graph's values.

A slice is a *window*: a host value that is a `range` of the base's axis. So Python itself applies
the rules for negative and overlong bounds, at each call's sizes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from towline.fusion.frontend.ir import Extent, Graph, Kind, Shape, Value, View, whole_view

Slice = tuple[Value, Value, Value]  # host values: start, stop and step
Part = Value | Slice | None  # of an index: an integer, a slice, or a new axis
Recipe = tuple[tuple[Any, ...], tuple[int, ...] | None]  # an index, and then a transposition


def _slice(window: range, start: Any, stop: Any, step: Any) -> range:
    return window[start:stop:step]


def subscript(graph: Graph, view: View, parts: Sequence[Part]) -> View:
    """`parts` has a slice or an integer for every axis. Raises `IndexError` as NumPy would."""
    shape: list[Extent | None] = []
    axes: list[int | None] = [None] * len(view.axes)
    windows, old, whole = list(view.windows), iter(enumerate(view.shape)), graph.literal(None)
    for part in parts:
        if part is None:
            shape.append(None)
            continue
        axis, extent = next(old)
        at = view.axes.index(axis) if extent else None
        if part != (whole, whole, whole):
            window = None if at is None else windows[at]
            window = window or graph.derive(range, graph.size(extent))
            if isinstance(part, tuple):
                window = graph.derive(_slice, window, *part)
                extent = graph.extent(graph.derive(len, window))
            else:
                window, extent = graph.derive(operator.getitem, window, part), None
            if at is not None:
                windows[at] = window
            elif extent:
                raise ValueError("no view is an empty slice of an axis of size 1")
        if at is not None and extent:
            axes[at] = len(shape)
        if isinstance(part, tuple):
            shape.append(extent)
    return View(tuple(shape), tuple(axes), tuple(windows))


def rearrange(view: View, sources: Sequence[int | None]) -> View:
    """`sources` has the old axis, or `None`, for each new one. It may leave out those of size 1."""
    shape = tuple([None if axis is None else view.shape[axis] for axis in sources])
    axes = tuple([None if axis is None else sources.index(axis) for axis in view.axes])
    return View(shape, axes, view.windows)


def _recipe(axes: tuple[int | None, ...], long: tuple[bool, ...], *windows: Any) -> Recipe:
    index: list[Any] = []
    for axis, window in zip(axes, windows, strict=True):
        if axis is None:
            index.append(window.start if type(window) is range else window or 0)
        elif not window:
            index.append(slice(None if window is None else 0))
        else:
            index.append(slice(window.start, None if window.stop < 0 else window.stop, window.step))
    made = [axis for axis in axes if axis is not None]
    made += [axis for axis, is_long in enumerate(long) if not is_long]
    order = tuple(map(made.index, range(len(long))))
    return (*index, *[None] * long.count(False), ...), None if made == sorted(made) else order


def example_recipe(view: View) -> Recipe:
    return _recipe(
        view.axes, tuple(map(bool, view.shape)), *[w and w.example for w in view.windows]
    )


def _host_recipe(graph: Graph, view: View) -> Value:
    key = view.axes, tuple(map(bool, view.shape))
    windows = [window or graph.literal(None) for window in view.windows]
    return graph.host((_recipe, key), partial(_recipe, *key), windows, None)


def apply(array: Any, steps: Recipe) -> Any:
    index, order = steps
    return array[index] if order is None else array[index].transpose(order)


def real(graph: Graph, value: Value) -> Value:
    """`value` as an array that Python can hold."""
    if value.kind is not Kind.VIEW:
        return value
    operands = value.base, _host_recipe(graph, value.detail)
    made = graph.add(Kind.ALIAS, "view", value.dtype, value.shape, operands, apply)
    graph.may_alias(made, value)
    return made


def _new_size(old: int, axis: int, *given: Any) -> int:
    total, sizes = math.prod(given[:old]), list(map(operator.index, given[old:]))
    if sizes.count(-1) == 1 and (rest := -math.prod(sizes)):
        sizes[sizes.index(-1)] = total // rest
    if math.prod(sizes) != total or min(sizes) < 0:
        raise ValueError("the sizes do not fit")
    return sizes[axis]


def new_shape(graph: Graph, old: Shape, given: Sequence[Value]) -> Shape:
    """What `reshape(*given)` makes of the shape `old`."""
    operands, shape = [*map(graph.size, old), *given], []
    for axis in range(len(given)):
        size = partial(_new_size, len(old), axis)
        example = size(*[operand.example for operand in operands])
        shape.append(graph.extent(graph.host((_new_size, len(old), axis), size, operands, example)))
    return tuple(shape)


def same_but_for_ones(graph: Graph, view: View, shape: Shape) -> View | None:
    """The view in a new shape, if that only adds or drops axes of size 1."""
    old = [(axis, extent) for axis, extent in enumerate(view.shape) if extent]
    new = [extent for extent in shape if extent]
    if [extent.example for _, extent in old] != [extent.example for extent in new]:
        return None
    for (_, before), after in zip(old, new, strict=True):
        graph.unify(before, after)
    axes = iter(old)
    return rearrange(view, [next(axes)[0] if extent else None for extent in shape])


def _reshape(array: Any, *sizes: int) -> Any:
    return array.reshape(sizes)


def reshaped(graph: Graph, value: Value, shape: Shape) -> Value:
    """The library does it, since only the array's strides tell whether it gives a view."""
    operands = real(graph, value), *map(graph.size, shape)
    made = graph.add(Kind.ALIAS, "reshape", value.dtype, shape, operands, _reshape)
    graph.may_alias(made, value)
    return made


def reshaped_operands(graph: Graph, value: Value, shape: Shape, most: int = 32) -> Value | None:
    """`value.reshape(shape)` computed from its reshaped operands, so that it need not be stored."""
    since, long = graph.writes[-1].index if graph.writes else -1, list(map(bool, value.shape))
    ops: list[Value] = []
    stack = [value]
    while stack and len(ops) < most:
        op = stack.pop()
        are_alike = all(list(map(bool, o.shape)) == long or not o.shape for o in op.operands)
        are_alike &= not any(o.kind is Kind.VIEW and o.detail.broadcasts for o in op.operands)
        if op.kind is Kind.OP and op.index > since and are_alike and op not in ops:
            ops.append(op)
            stack += [operand for operand in op.operands if operand.shape]
    made: dict[Value, Value] = {}
    for op in sorted(ops, key=lambda op: op.index):
        for operand in op.operands:
            if operand not in made:
                made[operand] = reshaped(graph, operand, shape) if operand.shape else operand
        made[op] = graph.op(op.name, *[made[o] for o in op.operands], dtype=op.dtype)
    return made.get(value)


def without_axes(graph: Graph, value: Value, axes: Sequence[int]) -> Value:
    """A new array without these axes of size 1."""
    kept = [axis for axis in range(len(value.shape)) if axis not in axes]
    return graph.op("copy", graph.view(value, rearrange(whole_view(value.shape), kept)))
