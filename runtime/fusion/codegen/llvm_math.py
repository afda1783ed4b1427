"""The primitives on vectors. Transcendental functions are polynomials, so they vectorise too."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from towline.fusion.codegen import coefficients as fitted
from towline.fusion.codegen.llvm_ir import Vector
from towline.fusion.frontend.ir import FLOAT32, FLOAT64

# Constants in parts, the first of which have enough trailing zeros for a product to be exact.
_LN2 = {4: fitted.LN2_FLOAT32, 8: fitted.LN2_FLOAT64}
_LARGEST_ANGLE = 1e5  # beyond it the parts of pi / 2 are too few


def _fma(a: Vector, b: Vector | float, c: Vector | float) -> Vector:
    return a.intrinsic("fmuladd", b, c)


def _polynomial(x: Vector, terms: tuple[float, ...]) -> Vector:
    total = x.like(terms[0])
    for term in terms[1:]:
        total = _fma(total, x, term)
    return total


def _format(x: Vector) -> tuple[int, int, str]:
    """The bits of the mantissa, the exponent's bias, and the unsigned type of this size."""
    return (23, 127, "u4") if x.dtype == FLOAT32 else (52, 1023, "u8")


def _at_most(x: Vector, limit: float) -> Vector:
    return (x > limit).select(limit, x)  # one instruction, which keeps a NaN


def _round(x: Vector, scale: float, offset: int = 0) -> tuple[Vector, Vector]:
    """`x * scale` as a whole float, and bits whose lowest hold that plus `offset`."""
    mantissa, _, unsigned = _format(x)
    shifter = 1.5 * 2**mantissa + offset
    shifted = _fma(x, scale, shifter)
    return shifted - shifter, shifted.bits(unsigned)


def _split_exp(x: Vector, offset: int) -> tuple[Vector, Vector, Vector]:
    """`x = n ln 2 + r`. Returns r, (exp(r) - 1) / r, and the bits of `n + offset`."""
    n, bits = _round(x, 1 / math.log(2), offset)
    for part in _LN2[x.dtype.itemsize]:
        x = _fma(n, -part, x)
    return x, _fma(_polynomial(x, fitted.EXP[x.dtype.itemsize]), x, 1), bits


def exp(x: Vector) -> Vector:
    mantissa, bias, _ = _format(x)
    lowest, highest = (-104, 89) if x.dtype == FLOAT32 else (-746, 710)
    r, ratio, bits = _split_exp(_at_most((x < lowest).select(lowest, x), highest), 2 * bias)
    # 2 ** n as two factors, so that overflow and subnormal results come out by themselves.
    half = (bits >> 1) << mantissa
    return _fma(ratio, r, 1) * half.bits(x.dtype) * ((bits << mantissa) - half).bits(x.dtype)


def _moderate_expm1(x: Vector) -> Vector:
    mantissa, bias, _ = _format(x)
    r, ratio, bits = _split_exp(x, bias)
    scale = (bits << mantissa).bits(x.dtype)
    return _fma(ratio * r, scale, scale - 1)


def expm1(x: Vector) -> Vector:
    result = _moderate_expm1(_at_most((x < -40).select(-40, x), 40))
    return x.equals(0).select(x, result).unless(x > 40, lambda: exp(x))


def tanh(x: Vector) -> Vector:
    size = _at_most(x.intrinsic("fabs"), 20)
    less = _moderate_expm1(size + size)
    return (less / (less + 2)).intrinsic("copysign", x)


def _split_log(x: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """`log(x) = n ln 2 + f + s * t`. Returns n, f, s and t."""
    mantissa, _, unsigned = _format(x)
    tiny = x < float(np.finfo(x.dtype).smallest_normal)
    bits = tiny.select(x * 2.0**mantissa, x).bits(unsigned)
    # x = 2 ** n * (1 + f), with 1 + f between the square roots of a half and of two.
    root = int(np.array(math.sqrt(0.5), x.dtype).view(unsigned))
    whole = (bits - root).bits(unsigned.replace("u", "i")) >> mantissa
    f = (bits - (whole << mantissa).bits(unsigned)).bits(x.dtype) - 1
    n = whole.cast("i4").cast(x.dtype) - tiny.select(x.like(mantissa), 0)
    s = f / (f + 2)
    z = s * s
    return n, f, s, _fma(_polynomial(z, fitted.LOG[x.dtype.itemsize]), z, -f)


def _finite_log(x: Vector) -> Vector:
    (n, f, s, t), (high, low) = _split_log(x), _LN2[x.dtype.itemsize]
    return _fma(n, high, _fma(s, t, n * low) + f)


def _any_log(x: Vector, finite: Vector) -> Vector:
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(finite, special)


def log(x: Vector) -> Vector:
    return _any_log(x, _finite_log(x))


def log2(x: Vector) -> Vector:
    n, f, s, t = _split_log(x)
    return _any_log(x, _fma(_fma(s, t, f), 1 / math.log(2), n))


def log1p(x: Vector) -> Vector:
    u = x + 1
    lost = ((u > 0) & (u < math.inf)).select((x - (u - 1)) / u, 0)
    return u.equals(1).select(x, log(u) + lost)


def erf(x: Vector) -> Vector:
    size = _at_most(x.intrinsic("fabs"), fitted.ERF_END[x.dtype.itemsize])
    z = size * size
    near = _fma(_polynomial(z, fitted.ERF_NEAR[x.dtype.itemsize]), size, size)
    rest = _polynomial(1 / size - fitted.ERF_CENTRE, fitted.ERF_FAR[x.dtype.itemsize])
    return (size < 1).select(near, _fma(-exp(-z), rest, 1)).intrinsic("copysign", x)


def _sine(given: Vector, name: str) -> Vector:
    x, precision = given.cast(FLOAT64), given.dtype.itemsize
    n, quarter = _round(x, 2 / math.pi, offset=name == "cos")
    r = x
    for part in fitted.HALF_PI:
        r = _fma(n, -part, r)
    z = r * r
    sine = _fma(_polynomial(z, fitted.SIN[precision]) * z, r, r)
    cosine = _fma(_fma(_polynomial(z, fitted.COS[precision]), z, -0.5), z, 1)
    value = (quarter & 1).equals(0).select(sine, cosine).bits("u8") ^ ((quarter >> 1) << 63)
    result = value.bits(FLOAT64).cast(given.dtype)
    result = given.equals(0).select(given, result) if name == "sin" else result  # the sign of zero
    huge = given.intrinsic("fabs") > _LARGEST_ANGLE
    return result.unless(huge, lambda: given.intrinsic(name))


def _from_right_angles(count: Vector, angle: Vector) -> Vector:
    """`count * pi / 2 + angle`, with more bits of pi than a float has."""
    high = float(angle.dtype.type(math.pi / 2))
    low = (fitted.HALF_PI[0] - high) + fitted.HALF_PI[1]
    return _fma(count, high, _fma(count, low, angle))


def atan2(y: Vector, x: Vector) -> Vector:
    up, across = y.intrinsic("fabs"), x.intrinsic("fabs")
    is_steep = up > across
    small, large = is_steep.select(across, up), is_steep.select(up, across)
    # Above a half, atan(t) = pi / 4 + atan((t - 1) / (t + 1)), and the difference is exact.
    is_far = small + small > large
    t = is_far.select(small - large, small) / is_far.select(small + large, large)
    t = (small + large).equals(0).select(0, t)
    angle = _fma(_polynomial(t * t, fitted.ATAN[x.dtype.itemsize]) * (t * t), t, t)
    count, is_left = is_far.select(x.like(0.5), 0), x.like(1).intrinsic("copysign", x) < 0
    count = is_steep.select(1 - count, count)
    count = is_left.select(2 - count, count)
    result = _from_right_angles(count, (is_steep ^ is_left).select(-angle, angle))
    huge = large > float(np.finfo(x.dtype).max) / 2
    return result.intrinsic("copysign", y).unless(huge, lambda: y.intrinsic("atan2", x))


def _split_asin(x: Vector) -> tuple[Vector, Vector]:
    """Whether `x` is over a half in size. Then `asin(sqrt((1 - |x|) / 2))`, or else `asin(|x|)`."""
    size = x.intrinsic("fabs")
    is_far = size > 0.5
    z = is_far.select((1 - size) * 0.5, size * size)
    root = is_far.select(z.intrinsic("sqrt"), size)
    return is_far, _fma(_polynomial(z, fitted.ASIN[x.dtype.itemsize]) * z, root, root)


def asin(x: Vector) -> Vector:
    is_far, angle = _split_asin(x)
    return is_far.select(_from_right_angles(x.like(1), angle * -2), angle).intrinsic("copysign", x)


def acos(x: Vector) -> Vector:
    is_far, angle = _split_asin(x)
    count, angle = is_far.select((x < 0).select(x.like(2), 0), 1), angle.intrinsic("copysign", x)
    return _from_right_angles(count, is_far.select(angle + angle, -angle))


def hypot(x: Vector, y: Vector) -> Vector:
    a, b = (each.intrinsic("fabs").cast(FLOAT64) for each in (x, y))
    if x.dtype == FLOAT32:
        result = _fma(a, a, b * b).intrinsic("sqrt").cast(FLOAT32)
    else:  # scaled, so that the squares neither overflow nor vanish
        is_huge, is_tiny = a + b > 2.0**500, a + b < 2.0**-500
        scale = is_huge.select(a.like(2.0**-600), is_tiny.select(a.like(2.0**600), 1))
        back = is_huge.select(a.like(2.0**600), is_tiny.select(a.like(2.0**-600), 1))
        result = _fma(a * scale, a * scale, (b * scale) * (b * scale)).intrinsic("sqrt") * back
    return (a.equals(math.inf) | b.equals(math.inf)).select(math.inf, result)


def power(x: Vector, y: Vector) -> Vector:
    if x.dtype == FLOAT64:  # that would need a logarithm of more than 64 bits
        return x.intrinsic("pow", y)
    usual = (x > 0) & (x < math.inf) & (y.intrinsic("fabs") < math.inf)
    result = exp(y.cast(FLOAT64) * _finite_log(x.cast(FLOAT64))).cast(FLOAT32)
    return result.unless(~usual, lambda: x.intrinsic("pow", y))


def _extreme(a: Vector, b: Vector, first: Vector) -> Vector:
    chosen = first.select(a, b)
    return a.differs(a).select(a, chosen) if a.dtype.kind == "f" else chosen


_SPECIAL: dict[str, Callable[..., Vector]] = {
    "neg": Vector.__neg__,
    "not": Vector.__invert__,
    "where": Vector.select,
    "abs": lambda x: x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x),
    "min": lambda a, b: _extreme(a, b, a < b),
    "max": lambda a, b: _extreme(a, b, a > b),
    "sin": lambda x: _sine(x, "sin"),
    "cos": lambda x: _sine(x, "cos"),
    "pow": power,
    **{fn.__name__: fn for fn in (exp, expm1, tanh, log, log2, log1p, erf)},
    **{fn.__name__: fn for fn in (atan2, asin, acos, hypot)},
}


def apply(op: str, first: Vector, *rest: Vector) -> Vector:
    if op in _SPECIAL:
        return _SPECIAL[op](first, *rest)
    if op in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign"):
        return first.intrinsic(op, *rest)
    return first.binary(op, *rest)
