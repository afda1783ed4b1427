"""Calls that are recorded to be made again, and the nested arguments that they have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from towline.fusion.frontend.ir import Value


class Mismatch(Exception):
    """A trace does not hold for this call."""


def is_array(value: object) -> bool:
    kind = type(value)
    return kind.__name__ in ("ndarray", "memmap") and kind.__module__ in ("numpy", "cupy")


def walk(value: Any, fn: Callable[[Any], Any]) -> Any:
    """`value`, with `fn` applied to whatever is not a tuple, list, dict or slice."""
    if isinstance(value, tuple | list):
        members = [walk(member, fn) for member in value]
        return value._make(members) if hasattr(value, "_make") else type(value)(members)
    if type(value) is dict:
        return {key: walk(member, fn) for key, member in value.items()}
    if type(value) is slice:
        return slice(*walk((value.start, value.stop, value.step), fn))
    return fn(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    walk(value, found.append)
    return found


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
        args, kwargs = walk(self._given, lambda leaf: next(rest) if type(leaf) is Value else leaf)
        return self._fn(*args, **kwargs)
