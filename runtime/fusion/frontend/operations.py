"""NumPy's operations, in terms of the primitives that both back ends have.

add sub mul div neg abs min max and or xor not lt le eq ne where cast, and for floats sqrt floor
ceil copysign fmod exp log log1p tanh erf sin cos pow, and for integers quot rem (as in C).
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from towline.fusion.frontend import ir
from towline.fusion.frontend.ir import (
    BOOL,
    FLOAT64,
    INT64,
    UINT8,
    UINT64,
    DType,
    Graph,
    Kind,
    Value,
)

Count = Callable[[], Value]  # gives the divisor of a mean or a variance, as a float64


class Unfusable(Exception):
    """This call has to go through its own library."""


_ANY_TYPE = {"add": "add", "subtract": "sub", "multiply": "mul", "negative": "neg"}
_ANY_TYPE |= {"absolute": "abs", "minimum": "min", "maximum": "max", "invert": "not"}
_ANY_TYPE |= {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_FLOATS = "sqrt floor ceil copysign fmod exp log log1p tanh erf sin cos"
_FLOAT_ONLY = {"divide": "div", "fabs": "abs", **{name: name for name in _FLOATS.split()}}
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_SWAPPED = {"greater": "lt", "greater_equal": "le"}
COMPARISONS = {"less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne", **_SWAPPED}
_LOGICAL = {"logical_and": "and", "logical_or": "or", "logical_xor": "xor", "logical_not": "not"}


def supported(*dtypes: DType) -> None:
    if any(dtype not in ir.TYPES for dtype in dtypes):
        raise Unfusable


def primitive(graph: Graph, name: str, *operands: Value) -> Value:
    if name == "abs" and operands[0].dtype.kind in "bu":
        return graph.op("or", operands[0], operands[0])
    return graph.op(_ON_BOOLS.get(name, name) if operands[0].dtype == BOOL else name, *operands)


def ufunc(graph: Graph, name: str, operands: list[Value]) -> Value:
    """A ufunc of operands that already have the types of its loop."""
    x, is_float = operands[0], operands[0].dtype.kind == "f"
    if name in _LOGICAL:
        return graph.op(_LOGICAL[name], *(graph.cast(operand, BOOL) for operand in operands))
    if name in COMPARISONS:
        numbers = [graph.cast(o, UINT8) if o.dtype == BOOL else o for o in operands]
        return _compare(graph, COMPARISONS[name], *numbers[:: -1 if name in _SWAPPED else 1])
    if any(operand.dtype != x.dtype for operand in operands):
        raise Unfusable
    if name in _ANY_TYPE:
        return primitive(graph, _ANY_TYPE[name], *operands)
    if name in _FLOAT_ONLY and is_float:
        return graph.op(_FLOAT_ONLY[name], *operands)
    if name in ("floor_divide", "remainder"):
        return (_float_divmod if is_float else _int_divmod)(graph, *operands)[name == "remainder"]
    if name == "power":
        return _power(graph, *operands)
    if name == "square":
        return graph.op("mul", x, x)
    if name == "reciprocal" and is_float:
        return graph.op("div", graph.constant(1, x.dtype), x)
    if name == "isnan" and is_float:
        return graph.op("ne", x, x)
    raise Unfusable


def _compare(graph: Graph, test: str, x: Value, y: Value) -> Value:
    if x.dtype == y.dtype:
        return graph.op(test, x, y)
    # NumPy's only mixed loops are of int64 and uint64. A negative number is below every uint64.
    signed = x if x.dtype == INT64 else y
    negative = graph.op("lt", signed, graph.constant(0, INT64))
    if_negative = graph.constant(test == "ne" or (test != "eq" and signed is x), BOOL)
    otherwise = graph.op(test, graph.cast(x, UINT64), graph.cast(y, UINT64))
    return graph.op("where", negative, if_negative, otherwise)


def _power(graph: Graph, x: Value, y: Value) -> Value:
    exponent = float(y.detail) if y.kind is Kind.CONSTANT else np.nan
    is_float = x.dtype.kind == "f"
    # Each multiplication of floats costs half an ULP, so only a few are as good as `pow`.
    if exponent.is_integer() and 1 <= exponent <= (4 if is_float else 2**31):
        result = graph.op("mul", x, graph.constant(1, x.dtype)) if exponent == 1 else x
        for bit in bin(int(exponent))[3:]:
            result = graph.op("mul", result, result)
            result = graph.op("mul", result, x) if bit == "1" else result
        return result
    if not is_float:
        raise Unfusable  # a negative exponent must raise
    if exponent == 0.5:
        return graph.op("sqrt", x)
    if exponent == -1:
        return graph.op("div", graph.constant(1, x.dtype), x)
    return graph.op("pow", x, y)


def _rounded_up(graph: Graph, rest: Value, y: Value) -> Value:
    """Whether C's division has rounded up, where Python's rounds down."""
    op, zero = graph.op, graph.constant(0, y.dtype)
    return op("and", op("ne", rest, zero), op("xor", op("lt", rest, zero), op("lt", y, zero)))


def _int_divmod(graph: Graph, x: Value, y: Value) -> tuple[Value, Value]:
    op, number = graph.op, partial(graph.constant, dtype=x.dtype)
    # The processor traps on both of these divisors; NumPy gives 0, and wraps round.
    by_zero = op("eq", y, number(0))
    by_minus_one = op("eq", y, number(-1 if x.dtype.kind == "i" else 0))
    safe = op("where", op("or", by_zero, by_minus_one), number(1), y)
    quotient, rest = op("quot", x, safe), op("rem", x, safe)
    down = _rounded_up(graph, rest, safe)
    quotient = op("where", down, op("sub", quotient, number(1)), quotient)
    quotient = op("where", by_zero, number(0), op("where", by_minus_one, op("neg", x), quotient))
    return quotient, op("where", down, op("add", rest, safe), rest)


def _float_divmod(graph: Graph, x: Value, y: Value) -> tuple[Value, Value]:
    op, number = graph.op, partial(graph.constant, dtype=x.dtype)
    zero, one, rest, ratio = number(0), number(1), op("fmod", x, y), op("div", x, y)
    down = _rounded_up(graph, rest, y)
    near = op("div", op("sub", x, rest), y)  # a whole number, but for rounding
    near = op("where", down, op("sub", near, one), near)
    whole = op("floor", near)
    whole = op("where", op("lt", number(0.5), op("sub", near, whole)), op("add", whole, one), whole)
    whole = op("where", op("eq", near, zero), op("copysign", zero, ratio), whole)
    signed = op("where", op("eq", rest, zero), op("copysign", zero, y), rest)
    remainder = op("where", down, op("add", rest, y), signed)
    return op("where", op("eq", y, zero), ratio, whole), remainder


def reduction(graph: Graph, name: str, x: Value, axes: Any, dtype: Any, count: Count) -> Value:
    """With the axes kept."""
    supported(x.dtype)
    if name in ("max", "min", "any", "all"):
        x = graph.cast(x, BOOL) if name in ("any", "all") else x
        combine = {"any": "or", "all": "and"}.get(name, name)
        if x.dtype == BOOL and name in ("max", "min"):  # these refuse an empty axis
            return graph.cast(graph.reduce(name, graph.cast(x, UINT8), axes, UINT8), BOOL)
        return graph.reduce(combine, x, axes, x.dtype)
    result = getattr(np, name)(np.zeros(1, x.dtype), dtype=dtype).dtype
    supported(result)
    if result == BOOL or (name != "sum" and result.kind != "f"):
        raise Unfusable
    # Floats are summed as float64, which beats NumPy's pairwise float32.
    wide = FLOAT64 if result.kind == "f" else INT64 if result.itemsize < 8 else result
    total = graph.reduce("add", graph.cast(x, result), axes, wide)
    return graph.cast(total if name == "sum" else graph.op("div", total, count()), result)
