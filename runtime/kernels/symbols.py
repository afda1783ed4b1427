"""Symbolic sizes, and arrays that have only a shape and a type."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any

from towline.containers import map_leaves
from towline.kernels.keys import DispatchError

# A polynomial in normal form, so that `n + n` and `2 * n` are the same: {factors: coefficient}.
# A factor is a symbol, or a quotient that does not divide evenly, as (text, value if known).
Factor = tuple[str, int | None]
Terms = dict[tuple[Factor, ...], int]


class SymInt:
    """A size that is known by name, by value, or by both.

    It has `+`, `-`, `*`, `//` and `%`. Two sizes are equal if they are the same polynomial, or
    have equal values.

    Args:
        name: The symbol's name, or an int for a constant.
        value: The symbol's value, if it is known.

    Raises:
        DispatchError: If `int()`, or a comparison such as `<`, needs a value that is not known.

    Example:
        >>> import towline.kernels
        >>> n = towline.kernels.SymInt("n", 8)
        >>> n + n + 1, int(n + n + 1)
        (2*n + 1, 17)
    """

    __slots__ = ("_terms",)

    def __init__(self, name: str | int, value: int | None = None) -> None:
        if isinstance(name, str):
            self._terms: Terms = {((name, None if value is None else operator.index(value)),): 1}
        else:
            self._terms = {(): operator.index(name)} if name else {}

    @property
    def value(self) -> int | None:
        """Its value if every symbol in it has one, otherwise `None`."""
        total = 0
        for factors, coefficient in self._terms.items():
            values = [value for _, value in factors if value is not None]
            if len(values) < len(factors):
                return None
            total += coefficient * math.prod(values)
        return total

    def __index__(self) -> int:
        if (value := self.value) is None:
            raise DispatchError(
                f"the size {self} has no value; give it one, as in SymInt('n', 8), or annotate "
                "the kernel's parameter with SymInt so that it stays symbolic"
            )
        return value

    __int__ = __index__

    def __bool__(self) -> bool:
        return bool(int(self))

    def __add__(self, other: SymInt | int) -> SymInt:
        terms = Counter(self._terms)
        terms.update(_terms_of(other))
        return _from_terms(terms)

    def __mul__(self, other: SymInt | int) -> SymInt:
        terms: Counter[tuple[Factor, ...]] = Counter()
        for left, a in self._terms.items():
            for right, b in _terms_of(other).items():
                terms[tuple(sorted(left + right, key=repr))] += a * b
        return _from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> SymInt:
        return self * -1

    def __sub__(self, other: SymInt | int) -> SymInt:
        return self + other * -1

    def __rsub__(self, other: int) -> SymInt:
        return -self + other

    def __floordiv__(self, other: SymInt | int) -> SymInt:
        divisor = _from_terms(_terms_of(other))
        if not divisor._terms:
            raise ZeroDivisionError(f"{self} // 0")
        if (exact := _divided(self._terms, divisor._terms)) is not None:
            return _from_terms(exact)
        a, b = self.value, divisor.value
        value = None if a is None or b is None else a // b
        if value is not None and set(self._terms) | set(divisor._terms) == {()}:
            return SymInt(value)
        return SymInt(f"({_grouped(self)}//{_grouped(divisor)})", value)

    def __rfloordiv__(self, other: int) -> SymInt:
        return SymInt(other) // self

    def __mod__(self, other: SymInt | int) -> SymInt:
        return self - self // other * other

    def __rmod__(self, other: int) -> SymInt:
        return SymInt(other) % self

    def __eq__(self, other: object) -> bool:
        """True if they are the same expression, or both have values and those are equal."""
        if not isinstance(other, SymInt) and not hasattr(other, "__index__"):
            return NotImplemented
        return (self - _from_terms(_terms_of(other))).value == 0

    def __hash__(self) -> int:
        value = self.value
        return hash(frozenset(self._terms.items()) if value is None else value)

    def __lt__(self, other: SymInt | int) -> bool:
        return int(self - other) < 0

    def __le__(self, other: SymInt | int) -> bool:
        return int(self - other) <= 0

    def __gt__(self, other: SymInt | int) -> bool:
        return int(self - other) > 0

    def __ge__(self, other: SymInt | int) -> bool:
        return int(self - other) >= 0

    def __repr__(self) -> str:
        parts, terms = [], self._terms.items()
        for factors, coefficient in sorted(terms, key=lambda term: (-len(term[0]), repr(term))):
            names = [name for name, _ in factors]
            scale = [] if abs(coefficient) == 1 and names else [str(abs(coefficient))]
            parts.append(("- " if coefficient < 0 else "+ ") + "*".join(scale + names))
        return " ".join(parts).removeprefix("+ ") or "0"


def _terms_of(value: Any) -> Terms:
    return (value if isinstance(value, SymInt) else SymInt(operator.index(value)))._terms


def _from_terms(terms: Terms) -> SymInt:
    made = SymInt(0)
    made._terms = {factors: coefficient for factors, coefficient in terms.items() if coefficient}
    return made


def _grouped(size: SymInt) -> str:
    return f"({size})" if set(str(size)) & set(" *") else str(size)


def _divided(terms: Terms, divisor: Terms) -> Terms | None:
    if terms == divisor:
        return {(): 1}
    if len(divisor) != 1:
        return None
    ((below, scale),) = divisor.items()
    if any(c % scale or Counter(below) - Counter(factors) for factors, c in terms.items()):
        return None
    return {tuple((Counter(f) - Counter(below)).elements()): c // scale for f, c in terms.items()}


def concrete(value: Any) -> Any:
    """`value` with each `SymInt` in it turned into an int."""
    return map_leaves(value, lambda leaf: int(leaf) if isinstance(leaf, SymInt) else leaf)


class MetaArray:
    """An array with a `shape` and a `dtype` but no data. `Meta` kernels take and return these.

    Args:
        shape: The sizes. Each is an int, a `SymInt`, or the name of a new `SymInt`.
        dtype: A torch dtype, or anything that `numpy.dtype` accepts.

    Raises:
        TypeError: If `shape` is not a sequence of sizes.
        ValueError: If a size is negative.

    Example:
        >>> import towline.kernels
        >>> import numpy as np
        >>> towline.kernels.MetaArray(("batch", 3), np.float32)
        MetaArray((batch, 3), float32)
    """

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Iterable[int | str | SymInt], dtype: Any = "float64") -> None:
        import numpy as np

        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise TypeError(f"shape must be a tuple of sizes, such as ({shape!r},)")
        self.shape: tuple[Any, ...] = tuple(map(_size, shape))
        self.dtype = dtype if type(dtype).__module__ == "torch" else np.dtype(dtype)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MetaArray):
            return NotImplemented
        return self.shape == other.shape and str(self.dtype) == str(other.dtype)

    def __hash__(self) -> int:
        return hash(self.shape)

    def __repr__(self) -> str:
        return f"MetaArray({self.shape}, {self.dtype})"


def _size(size: int | str | SymInt) -> int | SymInt:
    if isinstance(size, str | SymInt):
        return SymInt(size) if isinstance(size, str) else size
    if size < 0:
        raise ValueError(f"a size cannot be negative: {size}")
    return operator.index(size)
