"""NumPy's operations, in terms of the primitives that both back ends have.

add sub mul div neg abs min max and or xor not lt le eq ne where cast copy, for floats pow and those
in `_FLOATS`, and for integers quot rem shl shr (as in C).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from towline.fusion.frontend import ir
from towline.fusion.frontend.ir import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT8,
    UINT64,
    DType,
    Graph,
    Kind,
    Value,
    View,
)

Count = Callable[[], Value]  # gives the divisor of a mean or a variance, as a float64


class Unfusable(Exception):
    """This call has to go through its own library."""


_ANY_TYPE = {"add": "add", "subtract": "sub", "multiply": "mul", "negative": "neg"}
_ANY_TYPE |= {"absolute": "abs", "minimum": "min", "maximum": "max", "invert": "not"}
_ANY_TYPE |= {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_ANY_TYPE |= {"positive": "copy", "conjugate": "copy"}
_FLOATS = "sqrt floor ceil trunc rint copysign fmod exp expm1 log log2 log1p tanh erf sin cos hypot"
_FLOAT_ONLY = {"fabs": "abs", **{name: name for name in _FLOATS.split()}}
_FLOAT_ONLY |= {"arcsin": "asin", "arccos": "acos", "arctan2": "atan2"}
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_SWAPPED = {"greater": "lt", "greater_equal": "le"}
COMPARISONS = {"less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne", **_SWAPPED}
_LOGICAL = {"logical_and": "and", "logical_or": "or", "logical_xor": "xor", "logical_not": "not"}


def supported(*dtypes: DType) -> None:
    if not ir.TYPES.issuperset(dtypes):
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
    if operands[-1].dtype != x.dtype:
        raise Unfusable
    if name in _ANY_TYPE:
        return primitive(graph, _ANY_TYPE[name], *operands)
    if name in _FLOAT_ONLY and is_float:
        return graph.op(_FLOAT_ONLY[name], *operands)
    composed = _OF_ANY_TYPE.get(name) or (_OF_FLOATS if is_float else _OF_INTEGERS).get(name)
    if composed is None or x.dtype == BOOL:
        raise Unfusable
    return composed(graph, *operands)


def _known(value: Value) -> float:
    """Its number, if that is the same in every call. Otherwise NaN."""
    return float(value.detail) if value.kind is Kind.SCALAR and not value.operands else math.nan


def _divide(graph: Graph, x: Value, y: Value) -> Value:
    if 2**-60 < (divisor := _known(y)) < 2**60 and math.frexp(divisor)[0] == 0.5:  # it is exact
        exact = graph.add(Kind.SCALAR, dtype=y.dtype, detail=y.dtype.type(1 / divisor))
        return graph.op("mul", x, exact)
    return graph.op("div", x, y)


def _sign(graph: Graph, x: Value) -> Value:
    op, zero, one = graph.op, graph.constant(0, x.dtype), graph.constant(1, x.dtype)
    zero_or_nan = op("where", op("eq", x, zero), zero, x)
    return op(
        "where", op("lt", zero, x), one, op("where", op("lt", x, zero), op("neg", one), zero_or_nan)
    )


def _shift(name: str, graph: Graph, x: Value, y: Value) -> Value:
    """C leaves a shift by the whole width undefined. NumPy shifts every bit out."""
    op, number, bits = graph.op, partial(graph.constant, dtype=x.dtype), 8 * x.dtype.itemsize
    fits = op("and", op("le", number(0), y), op("lt", y, number(bits)))
    shifted = op(name, x, op("where", fits, y, number(bits - 1)))
    return (
        shifted if name == "shr" and x.dtype.kind == "i" else op("where", fits, shifted, number(0))
    )


def _is_infinite(test: str, graph: Graph, x: Value) -> Value:
    return graph.op(test, graph.op("abs", x), graph.constant(math.inf, x.dtype))


def _scaled(factor: Callable[[Any], Any], graph: Graph, x: Value) -> Value:
    return graph.op("mul", x, graph.constant(factor(x.dtype.type(1)), x.dtype))


def rounded(graph: Graph, x: Value, decimals: int) -> Value:
    if x.dtype.kind != "f" or abs(decimals) > 22:
        raise Unfusable
    if not decimals:
        return graph.op("rint", x)
    scale = graph.constant(10.0 ** abs(decimals), x.dtype)
    there, back = ("mul", "div") if decimals > 0 else ("div", "mul")
    return graph.op(back, graph.op("rint", graph.op(there, x, scale)), scale)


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
    exponent = _known(y)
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
    op, number = graph.op, partial(graph.constant, dtype=x.dtype)
    if exponent in (-1, -2, -3):
        result = number(1)
        for _ in range(-int(exponent)):
            result = op("div", result, x)
        return result
    if exponent in (1.5, -0.5, -1.5):  # as `pow` does, these ignore the sign of 0 and of infinity
        x = op("where", op("eq", x, number(-math.inf)), number(math.inf), op("add", x, number(0)))
        if exponent == 1.5:
            return op("mul", x, op("sqrt", x))
        return op("div", number(1) if exponent == -0.5 else op("div", number(1), x), op("sqrt", x))
    return op("pow", x, y)


def _rounded_up(graph: Graph, rest: Value, y: Value) -> Value:
    """Whether C's division has rounded up, where Python's rounds down."""
    op, zero = graph.op, graph.constant(0, y.dtype)
    return op("and", op("ne", rest, zero), op("xor", op("lt", rest, zero), op("lt", y, zero)))


def _int_divmod(graph: Graph, x: Value, y: Value) -> tuple[Value, Value]:
    op, number = graph.op, partial(graph.constant, dtype=x.dtype)
    if _known(y) > 0 and not (divisor := int(y.detail)) & (divisor - 1):
        return op("shr", x, number(divisor.bit_length() - 1)), op("and", x, number(divisor - 1))
    if _known(y) > 0:  # a compiler divides by a constant without dividing
        y = number(y.detail)
        quotient, rest = op("quot", x, y), op("rem", x, y)
        down = op("lt", rest, number(0))
        return op("sub", quotient, graph.cast(down, x.dtype)), op(
            "where", down, op("add", rest, y), rest
        )
    if x.dtype.itemsize < 8:  # floats divide these exactly, and in vectors
        wide, by_zero = FLOAT32 if x.dtype.itemsize < 4 else FLOAT64, op("eq", y, number(0))
        ratio = op("floor", op("div", graph.cast(x, wide), graph.cast(y, wide)))
        ratio = op("where", by_zero, graph.constant(0, wide), ratio)
        quotient = graph.cast(graph.cast(ratio, INT64) if x.dtype == "i4" else ratio, x.dtype)
        return quotient, op("where", by_zero, number(0), op("sub", x, op("mul", quotient, y)))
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


Composed = dict[str, Callable[..., Value]]
_OF_ANY_TYPE: Composed = {
    "power": _power,
    "square": lambda graph, x: graph.op("mul", x, x),
    "sign": _sign,
}
_OF_INTEGERS: Composed = {
    "floor_divide": lambda graph, x, y: _int_divmod(graph, x, y)[0],
    "remainder": lambda graph, x, y: _int_divmod(graph, x, y)[1],
    "left_shift": partial(_shift, "shl"),
    "right_shift": partial(_shift, "shr"),
}
_OF_FLOATS: Composed = {
    "divide": _divide,
    "floor_divide": lambda graph, x, y: _float_divmod(graph, x, y)[0],
    "remainder": lambda graph, x, y: _float_divmod(graph, x, y)[1],
    "reciprocal": lambda graph, x: graph.op("div", graph.constant(1, x.dtype), x),
    "arctan": lambda graph, x: graph.op("atan2", x, graph.constant(1, x.dtype)),
    "isnan": lambda graph, x: graph.op("ne", x, x),
    "isinf": partial(_is_infinite, "eq"),
    "isfinite": partial(_is_infinite, "lt"),
    **dict.fromkeys(["radians", "deg2rad"], partial(_scaled, np.radians)),
    **dict.fromkeys(["degrees", "rad2deg"], partial(_scaled, np.degrees)),
}


def reduction(graph: Graph, name: str, x: Value, axes: Any, dtype: Any, count: Count) -> Value:
    """With the axes kept."""
    supported(x.dtype)
    if name in ("max", "min", "any", "all"):
        x = graph.cast(x, BOOL) if name in ("any", "all") else x
        combine = {"any": "or", "all": "and"}.get(name, name)
        return graph.reduce(
            _ON_BOOLS.get(combine, combine) if x.dtype == BOOL else combine, x, axes, x.dtype
        )
    result = getattr(np, name)(np.zeros(1, x.dtype), dtype=dtype).dtype
    supported(result)
    if result == BOOL or (name == "mean" and result.kind != "f"):
        raise Unfusable
    if name == "prod":
        return graph.reduce("mul", graph.cast(x, result), axes, result)
    # Floats are summed as float64, which beats NumPy's pairwise float32.
    wide = FLOAT64 if result.kind == "f" else result
    total = graph.reduce("add", graph.cast(x, result), axes, wide)
    return graph.cast(total if name == "sum" else graph.op("div", total, count()), result)


def position_of(graph: Graph, name: str, x: Value, axes: tuple[int, ...]) -> Value:
    """The first position of the "max" or "min", or of a NaN. The axes are kept."""
    supported(x.dtype)
    op, x = graph.op, graph.cast(x, UINT8) if x.dtype == BOOL else x
    found = op("eq", x, graph.reduce(name, x, axes, x.dtype))
    if x.dtype.kind == "f":
        found = op("or", found, op("ne", x, x))
    position = None
    for axis in axes:
        if extent := x.shape[axis]:
            index = graph.add(Kind.INDEX, dtype=INT64, shape=(extent,))
            shape = tuple([extent if at == axis else None for at in range(len(x.shape))])
            index = graph.view(index, View(shape, (axis,), (None,)))
            if position:
                size = graph.add(Kind.SCALAR, dtype=INT64, operands=(extent.size,))
                index = op("add", op("mul", position, size), index)
            position = index
    first = op("where", found, position or graph.constant(0, INT64), graph.constant(2**62, INT64))
    return graph.reduce("min", first, axes, INT64)
