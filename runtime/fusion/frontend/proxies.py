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
from towline.fusion.frontend.ir import Extent, Graph, Value, View

# Methods that mean the same as NumPy's function of that name.
_AS_FUNCTIONS = {"sum", "prod", "mean", "max", "min", "var", "std", "any", "all", "argmax"}
_AS_FUNCTIONS |= {"argmin", "round", "swapaxes", "ravel"}
_IN_PLACE = {"sort", "partition", "put"}
_NEED_VALUES = {"item", "tolist", "tobytes", "data", "strides", "flags", "ctypes", "flat", "base"}
_NEED_VALUES |= {"resize", "setflags", "setfield", "tofile", "dump", "dumps"}
_NUMBERS = int, float, complex, np.generic


class Tracer(Protocol):
    """What proxies report their operations to: a `Trace`."""

    graph: Graph
    is_active: bool

    def on_host(self, fn: Callable[..., Any], args: Any) -> Any: ...
    def pin(self, number: Number, convert: Callable[[Any], Any] = ...) -> Any: ...
    def size(self, extent: Extent | None) -> Number | int: ...
    def contents(self, array: Array, use: str) -> Any: ...
    def ufunc(self, fn: np.ufunc, method: str, args: Any, kwargs: Any) -> Any: ...
    def function(self, fn: Any, args: Any, kwargs: Any) -> Any: ...
    def method(self, name: str, args: Any, kwargs: Any, writes: bool = False) -> Any: ...
    def refuse(self, use: str) -> NoReturn: ...
    def traceable(self, fn: Callable[..., Any]) -> Callable[..., Any]: ...


class Proxy:
    recorder: Tracer

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.recorder.ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.recorder.function(fn, args, kwargs)


def has_proxies(value: object) -> bool:
    return any(isinstance(leaf, Proxy) for leaf in leaves(value))


def _binary(fn: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def forward(self: Number, other: object) -> Any:
        if type(other) is Array:  # which may pass for a NumPy scalar
            return NotImplemented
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

    def __init__(self, recorder: Tracer, value: Value) -> None:
        self.recorder, self.ir_value, self.example = recorder, value, value.example

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    _power, __rpow__ = _binary(operator.pow)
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

    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        if modulus is None:
            return self._power(other)
        return self.recorder.on_host(pow, (self, other, modulus))

    def __deepcopy__(self, memo: object = None) -> Number:
        return self

    __copy__ = __deepcopy__

    def __format__(self, spec: str) -> str:
        return format(self.recorder.pin(self), spec)

    def __round__(self, digits: int | None = None) -> Any:
        return self.recorder.on_host(round, (self, digits))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.recorder.pin(self), dtype)

    def __getitem__(self, index: Any) -> Any:  # of a NumPy scalar
        return self.recorder.pin(self)[index]

    __iter__ = None  # or Python would iterate by `__getitem__`

    def __getattribute__(self, name: str) -> Any:
        is_the_examples = name in ("__iter__", "__getitem__")  # for `hasattr`
        return (
            getattr(self.example, name) if is_the_examples else object.__getattribute__(self, name)
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        of_its_type = name in ("dtype", "ndim", "shape", "size")
        return getattr(self.example if of_its_type else self.recorder.pin(self), name)

    def __repr__(self) -> str:
        return repr(self.recorder.pin(self))


class Memory:
    """What an array and its views share."""

    __slots__ = ("example", "is_frozen", "is_known", "is_shared", "value")

    def __init__(self, value: Value, is_known: bool) -> None:
        self.value = value  # a write to all of it may replace this
        self.is_known = is_known  # whether it is computed without the data of any argument
        self.is_shared = False  # something other than those views refers to it
        self.is_frozen = False  # code that is not traced holds it, and would miss a write
        self.example: Any = None  # see `Examples`


def _in_place(name: str) -> Any:
    update = getattr(NDArrayOperatorsMixin, f"__i{name}__")
    # Python then makes a new scalar, as it does for NumPy's.
    return lambda self, other: NotImplemented if self.is_scalar else update(self, other)


def _needing_contents(convert: Callable[[Any], Any], use: str) -> Any:
    return lambda self: convert(self.recorder.contents(self, use))


_AS_VALUE = "make a Python value of an array"


class Array(Proxy, NDArrayOperatorsMixin):
    """An array, or a NumPy scalar, whose operations are recorded and not run."""

    def __init__(
        self, recorder: Tracer, memory: Memory, part: View | None = None, is_scalar: bool = False
    ) -> None:
        # With `vars`, since `__setattr__` is for the function's own assignments.
        vars(self).update(recorder=recorder, memory=memory, part=part, is_scalar=is_scalar)

    memory: Memory
    part: View | None  # of the memory, unless it is the whole
    is_scalar: bool

    @property
    def ir_value(self) -> Value:
        value = self.memory.value
        return self.recorder.graph.view(value, self.part) if self.part else value

    @property
    def extents(self) -> tuple[Extent | None, ...]:
        return (self.part or self.memory.value).shape

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.dtype.type if self.is_scalar else np.ndarray  # for the function's `isinstance`

    __iadd__, __isub__, __imul__ = _in_place("add"), _in_place("sub"), _in_place("mul")
    __itruediv__, __ifloordiv__ = _in_place("truediv"), _in_place("floordiv")
    __imod__, __ipow__ = _in_place("mod"), _in_place("pow")
    __iand__, __ior__, __ixor__ = _in_place("and"), _in_place("or"), _in_place("xor")
    __ilshift__, __irshift__ = _in_place("lshift"), _in_place("rshift")

    __bool__ = _needing_contents(bool, "branch on an array's value; use np.where")
    __int__, __float__ = _needing_contents(int, _AS_VALUE), _needing_contents(float, _AS_VALUE)
    __index__ = _needing_contents(operator.index, _AS_VALUE)
    __complex__, __hash__ = (
        _needing_contents(complex, _AS_VALUE),
        _needing_contents(hash, _AS_VALUE),
    )
    __str__ = _needing_contents(str, "make text of an array")

    def __format__(self, spec: str) -> str:
        return format(self.recorder.contents(self, "make text of an array"), spec)

    def __repr__(self) -> str:
        if self.recorder.is_active:
            return repr(self.recorder.contents(self, "make text of an array"))
        return f"<traced {self.dtype} array of {self.ndim} dimensions>"

    def __contains__(self, item: object) -> bool:
        return bool((self == item).any())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        use = (
            "give an array to code that needs its values, such as SciPy's; join arrays by np.stack"
        )
        return np.array(self.recorder.contents(self, use), dtype, copy=copy)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.recorder.contents(self, "pickle an array").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object = None) -> Any:
        return self.copy("K")

    __copy__ = __deepcopy__

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return round(self.recorder.contents(self, _AS_VALUE))
        return self.round(digits)

    def __pow__(self, other: Any) -> Any:
        if self.dtype == bool:  # the operator and the ufunc give different types
            return self.recorder.method("__pow__", (self, other), {})
        return self.recorder.ufunc(np.power, "__call__", (self, other), {})

    @property
    def dtype(self) -> Any:
        return self.memory.value.dtype

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(self.recorder.size, self.extents))

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    def transpose(self, *axes: Any) -> Any:
        given = axes[0] if len(axes) == 1 and not hasattr(axes[0], "__index__") else axes or None
        return self.recorder.function(np.transpose, (self, given), {})

    def clip(self, min: Any = None, max: Any = None, *args: Any, **options: Any) -> Any:
        return self.recorder.function(np.clip, (self, min, max, *args), options)

    def fill(self, value: Any) -> None:
        if np.ndim(value):
            raise ValueError("fill takes one number")
        self[...] = value

    def __getitem__(self, index: Any) -> Any:
        return self.recorder.method("__getitem__", (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        self.recorder.method("__setitem__", (self, index, value), {}, writes=True)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of an array with no dimensions")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __setattr__(self, name: str, value: Any) -> None:
        self.recorder.refuse(f"set an array's {name}")

    def __getattr__(self, name: str) -> Any:
        recorder = self.recorder
        if name in _AS_FUNCTIONS:
            return lambda *args, **kwargs: recorder.function(
                getattr(np, name), (self, *args), kwargs
            )
        if name in _NEED_VALUES:
            return getattr(recorder.contents(self, f"use an array's {name}"), name)
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        if name == "itemsize":
            return self.dtype.itemsize
        if name == "nbytes":
            return self.size * self.dtype.itemsize
        if not callable(getattr(self.__class__, name)):
            return recorder.method(name, (self,), None)
        writes = name in _IN_PLACE
        return lambda *args, **kwargs: recorder.method(name, (self, *args), kwargs, writes)
