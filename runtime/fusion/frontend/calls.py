"""Calls that a trace records to make again, and the kinds of argument that they have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from towline.fusion.frontend.ir import Value
from towline.nested import leaves, map_leaves


class Mismatch(Exception):
    """A trace does not hold for this call. Its cause, if any, is an error that a stage raised."""


def is_array(value: object) -> bool:
    kind = type(value)
    return kind.__name__ in ("ndarray", "memmap") and kind.__module__ in ("numpy", "cupy")


def is_number(value: object) -> bool:
    """Whether an argument is passed at run time. A flag is part of the trace instead."""
    return type(value) in (int, float) or isinstance(value, np.number)


class Call:
    """`fn(*args, **kwargs)`, where some of the arguments are a graph's values."""

    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._fn, self._given = fn, (args, kwargs)
        self.operands = [leaf for leaf in leaves(self._given) if type(leaf) is Value]
        self._direct = not kwargs and len(args) == sum(type(arg) is Value for arg in args)

    def __call__(self, *operands: Any) -> Any:
        if self._direct:
            return self._fn(*operands)
        rest = iter(operands)
        args, kwargs = map_leaves(
            self._given, lambda leaf: next(rest) if type(leaf) is Value else leaf
        )
        return self._fn(*args, **kwargs)
