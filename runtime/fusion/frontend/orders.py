"""The order in which NumPy would lay out an array's axes in memory.

A function can see it: `zeros_like` copies it, and it decides whether `reshape` gives a view.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Order = tuple[int, ...] | None  # the axes that are not of size 1, outermost first; `None` for C's


def of_axes(axes: Iterable[int]) -> Order:
    order = tuple(axes)
    return None if list(order) == sorted(order) else order


def of_array(array: Any) -> Order:
    axes = [axis for axis, size in enumerate(array.shape) if size != 1]
    return of_axes(sorted(axes, key=lambda axis: -abs(array.strides[axis])))


def is_broadcast(array: Any) -> bool:
    """NumPy then ignores some of its axes when it lays out a result, which `of_result` does not."""
    return any(
        size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True)
    ) and bool(array.size)


def layout(array: Any) -> tuple[Order, bool]:
    return of_array(array), is_broadcast(array)


def of_view(base: Order, axes: Sequence[int | None]) -> Order:
    return of_axes([axis for at in base or range(len(axes)) if (axis := axes[at]) is not None])


def all_axes(order: Order, rank: int) -> list[int]:
    """With those of size 1 too."""
    return [axis for axis in range(rank) if not order or axis not in order] + list(order or ())


def empty(library: Any, shape: Sequence[int], dtype: Any, order: Order, how: str = "empty") -> Any:
    """A new array from the library's function `how`, laid out in this order."""
    axes = all_axes(order, len(shape))
    array = getattr(library, how)([shape[axis] for axis in axes], dtype)
    return array.transpose([axes.index(axis) for axis in range(len(shape))])


@functools.lru_cache(256)
def of_result(*operands: tuple[Any, ...]) -> Order:
    """Of a ufunc. An operand is its order, and then for each axis whether it is longer than 1."""
    models = [empty(np, [1 + long for long in axes], bool, order) for order, *axes in operands]
    return of_array(np.nditer([*models, None]).operands[-1])
