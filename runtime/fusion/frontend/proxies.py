"""What a traced function gets in place of its arrays and numbers."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from towline.containers import leaves
from towline.fusion.errors import FusionError
from towline.fusion.frontend.ir import DType, Extent, Value

_AS_FUNCTIONS = {"sum", "mean", "max", "min", "var", "std", "any", "all"}
_IN_PLACE = {"fill", "sort", "partition", "put", "resize", "setflags", "setfield"}
_NEED_VALUES = {"item", "tolist", "tobytes", "data", "strides", "flags", "ctypes", "flat"}
_NUMBERS = int, float, complex, np.generic


class Recorder(Protocol):
    """What proxies report their operations to: a `Trace`."""

    is_active: bool

    def on_host(self, fn: Callable[..., Any], args: Any) -> Any: ...
    def pin(self, number: Number, convert: Callable[[Any], Any] = ...) -> Any: ...
    def size(self, extent: Extent | None) -> Number | int: ...
    def ufunc(self, fn: np.ufunc, method: str, args: Any, kwargs: Any) -> Any: ...
    def function(self, fn: Any, args: Any, kwargs: Any) -> Any: ...
    def library(self, name: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
    def astype(self, array: Array, dtype: DType, options: dict[str, Any]) -> Any: ...
    def subscript(self, array: Array, index: Any) -> Any: ...


def refuse_write() -> NoReturn:
    raise FusionError(
        "a fused function cannot write into an array; make a new one, as with "
        "np.where(mask, new, x) or np.sort(x)"
    )


class Proxy:
    def __init__(self, recorder: Recorder, value: Value) -> None:
        self.recorder, self.ir_value = recorder, value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.recorder.ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.recorder.function(fn, args, kwargs)


def has_proxies(value: object) -> bool:
    return any(isinstance(leaf, Proxy) for leaf in leaves(value))


def _binary(fn: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def forward(self: Number, other: object) -> Any:
        if not isinstance(other, (Number, *_NUMBERS)):
            is_number = isinstance(other, numbers.Number)  # such as a `Decimal`
            return fn(self.recorder.pin(self), other) if is_number else NotImplemented
        return self.recorder.on_host(fn, (self, other))

    def backward(self: Number, other: object) -> Any:
        if not isinstance(other, _NUMBERS):
            return fn(other, self.recorder.pin(self))  # as in `[0] * n`
        return self.recorder.on_host(fn, (other, self))

    return forward, backward


def _unary(fn: Callable[[Any], Any]) -> Any:
    return lambda self: self.recorder.on_host(fn, (self,))


def _pinning(fn: Callable[..., Any]) -> Any:
    return lambda self: self.recorder.pin(self, fn)


class Number(Proxy):
    """A scalar argument or a size. Code that needs its value gets a trace for that value."""

    def __init__(self, recorder: Recorder, value: Value, example: Any) -> None:
        super().__init__(recorder, value)
        self.example = example

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
    __divmod__, __rdivmod__ = (lambda a, b: (a // b, a % b)), (lambda b, a: (a // b, a % b))
    __lt__, __gt__ = _binary(operator.lt)[0], _binary(operator.gt)[0]
    __le__, __ge__ = _binary(operator.le)[0], _binary(operator.ge)[0]
    __eq__, __ne__ = _binary(operator.eq)[0], _binary(operator.ne)[0]
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(abs), _unary(operator.invert)
    __bool__, __int__, __float__ = _pinning(bool), _pinning(int), _pinning(float)
    __index__, __complex__ = _pinning(operator.index), _pinning(complex)
    # Without these, `math` would round a large int to a float first.
    __floor__, __ceil__, __trunc__ = _pinning(math.floor), _pinning(math.ceil), _pinning(math.trunc)
    __hash__, __str__ = _pinning(hash), _pinning(str)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.example)  # for the function's own `isinstance`

    def __format__(self, spec: str) -> str:
        return format(self.recorder.pin(self), spec)

    def __round__(self, digits: int | None = None) -> Any:
        return self.recorder.on_host(round, (self, digits))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.recorder.pin(self), dtype)

    def __getitem__(self, index: Any) -> Any:
        return self.recorder.pin(self)[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        of_its_type = name in ("dtype", "ndim", "shape", "size")
        return getattr(self.example if of_its_type else self.recorder.pin(self), name)

    def __repr__(self) -> str:
        return repr(self.recorder.pin(self) if self.recorder.is_active else self.example)


class Array(Proxy, NDArrayOperatorsMixin):
    """An array whose operations are recorded, not run."""

    frozen = False  # something else refers to its memory, so `+=` cannot be a new value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return np.ndarray  # for the function's own `isinstance`

    def __round__(self, digits: int = 0) -> Any:
        return self.recorder.function(np.round, (self, digits), {})

    def __pow__(self, other: Any) -> Any:
        if self.dtype == bool:  # the operator and the ufunc give different types
            return self.recorder.library("power", operator.pow, (self, other), {})
        return self.recorder.ufunc(np.power, "__call__", (self, other), {})

    @property
    def dtype(self) -> Any:
        return self.ir_value.dtype

    @property
    def ndim(self) -> int:
        return len(self.ir_value.shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.recorder.size(extent) for extent in self.ir_value.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    def transpose(self, *axes: Any) -> Any:
        given = axes[0] if len(axes) == 1 and not hasattr(axes[0], "__index__") else axes or None
        return self.recorder.function(np.transpose, (self, given), {})

    def astype(self, dtype: Any, **options: Any) -> Any:
        return self.recorder.astype(self, np.dtype(dtype), options)

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Any:
        return self.recorder.function(np.clip, (self, min, max), options)

    def __getitem__(self, index: Any) -> Any:
        return self.recorder.subscript(self, index)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of an array with no dimensions")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name in _AS_FUNCTIONS:
            return lambda *a, **k: self.recorder.function(getattr(np, name), (self, *a), k)
        if name in _IN_PLACE:
            refuse_write()
        if name in _NEED_VALUES:
            self.__bool__()
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        if name == "itemsize":
            return self.dtype.itemsize
        if not callable(getattr(np.ndarray, name)):
            return self.recorder.library(name, operator.attrgetter(name), (self,), {})

        def method(array: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(array, name)(*args, **kwargs)

        return lambda *args, **kwargs: self.recorder.library(name, method, (self, *args), kwargs)

    def __setitem__(self, index: object, value: object) -> NoReturn:
        refuse_write()

    def __bool__(self) -> NoReturn:
        raise FusionError(
            "a fused function cannot branch on an array's value, or make a Python value of it, "
            "since it is traced once for all values; use np.where, or do that outside the function"
        )

    __int__ = __float__ = __index__ = __complex__ = __bool__

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise FusionError(
            "np.asarray, or code that calls it, needs the values of a traced array; make that "
            "call outside the fused function. To index a table by it, make the table an argument"
        )

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of {self.ndim} dimensions>"
