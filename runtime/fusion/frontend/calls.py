"""Calls that a trace records to make again, and the guards that check their outcomes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from towline.containers import leaves, map_leaves
from towline.fusion.frontend.ir import Mismatch, Value


def is_array(value: object) -> bool:
    kind = type(value)
    return kind.__name__ in ("ndarray", "memmap") and kind.__module__ in ("numpy", "cupy")


def is_number(value: object) -> bool:
    """Whether an argument is passed at run time. A flag is part of the trace instead."""
    return type(value) in (int, float) or isinstance(value, np.number)


class Call:
    """`fn(*args, **kwargs)`, where some of the arguments are a graph's values."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.fn, self._args, self._kwargs = fn, args, kwargs
        self.operands = tuple(leaf for leaf in leaves((args, kwargs)) if type(leaf) is Value)
        self._places = [at for at, arg in enumerate(args) if type(arg) is Value]

    def __call__(self, *operands: Any) -> Any:
        if len(operands) == len(self._places):  # none is in a container, which saves a search
            args = [*self._args]
            for at, operand in zip(self._places, operands, strict=False):
                args[at] = operand
            return self.fn(*args, **self._kwargs)
        rest = iter(operands)
        args, kwargs = map_leaves(
            (self._args, self._kwargs), lambda x: next(rest) if type(x) is Value else x
        )
        return self.fn(*args, **kwargs)

    def quickest(self) -> Callable[..., Any]:
        return self.fn if len(self._args) == len(self._places) and not self._kwargs else self


def expect(convert: Callable[[Any], Any], expected: Any, number: Any) -> None:
    got = convert(number)
    # NaN and -0.0 go by their text.
    if got is not expected and (got != expected or not got) and repr(got) != repr(expected):
        raise Mismatch


def raises(convert: Callable[[Any], Any], number: Any) -> bool:
    try:
        convert(number)
    except (OverflowError, ValueError):
        return True
    return False


def expect_apart(library: Any, result: Any, operand: Any) -> None:
    if (result is operand or result.base is not None) and library.may_share_memory(result, operand):
        raise Mismatch


def expect_type(call: Any, kind: type, *operands: Any) -> Any:
    result = call(*operands)
    if type(result) is not kind:  # as `2 ** n` is, for a negative n
        raise Mismatch
    return result


def expect_error(call: Call, kind: type, message: str, *operands: Any) -> None:
    try:
        call(*operands)
    except Exception as error:
        if type(error) is kind and str(error) == message:
            return
    raise Mismatch


def expect_results(call: Any, count: int, *operands: Any) -> list[Any]:
    outcome = call(*operands)
    if type(outcome) is np.ndarray and count == 1:
        return [outcome]
    results = leaves(outcome)
    if len(results) != count:
        raise Mismatch
    return results
