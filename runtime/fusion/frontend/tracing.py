"""`Trace`: running a function on proxies, and recording what it does in a graph."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from towline.fusion.frontend import ir, operations
from towline.fusion.frontend.calls import Call, Mismatch, is_array, leaves, walk
from towline.fusion.frontend.ir import Extent, FusionError, Graph, Kind, Value
from towline.fusion.frontend.operations import Unfusable, supported
from towline.fusion.frontend.proxies import Array, Number, Proxy

_REDUCTIONS = {"sum", "mean", "max", "min", "amax", "amin", "var", "std", "any", "all"}
_WRITERS = {"copyto", "put", "place", "putmask", "put_along_axis", "fill_diagonal"}


def is_number(value: object) -> bool:
    """Whether an argument is passed at run time. A flag is part of the trace instead."""
    return type(value) in (int, float) or isinstance(value, np.number)


class Trace:
    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], library: Any) -> None:
        self.graph = graph = Graph()
        self.guards: list[Value] = []
        self._library = library
        self._examples: dict[Value, Any] = {}
        # How NumPy itself would compute a value, in case a library's call needs an example of it.
        self._recipes: dict[Value, Call] = {}
        self._captured: dict[int, Value] = {}
        proxies = []
        for arg in args:
            value = graph.array(Kind.INPUT, arg) if is_array(arg) else graph.add(Kind.HOST)
            self._examples[value] = arg
            proxy = Number(self, value, arg) if is_number(arg) else arg
            proxies.append(self._frozen(Array(self, value)) if is_array(arg) else proxy)
        try:
            self.result = walk(fn(*proxies), self._output)
        finally:
            del self._examples, self._recipes, self._captured  # a cache must not keep the arrays

    def _output(self, leaf: object) -> object:
        if is_array(leaf):  # every call must return an array of its own
            leaf = self.library("copy", lambda array: array.copy(), (leaf,), {})
        elif hasattr(leaf, "__dict__") and any(
            isinstance(member, Proxy)
            for member in leaves(vars(leaf))
            if not isinstance(leaf, Proxy)
        ):
            raise FusionError(
                f"return arrays in a tuple, list or dict, not a {type(leaf).__name__}"
            )
        return self._own(leaf) if isinstance(leaf, Proxy) else leaf

    def _own(self, proxy: Proxy) -> Value:
        if proxy._trace is not self or not hasattr(self, "_examples"):
            raise FusionError("a traced array has outlived its call; pass it on as an argument")
        return proxy._value

    @staticmethod
    def _frozen(array: Array) -> Array:
        array._frozen = True
        return array

    def _example(self, wanted: Value) -> Any:
        needed, stack = set(), [wanted]
        while stack:
            if (value := stack.pop()) not in self._examples and value not in needed:
                needed.add(value)
                stack += self._recipes[value].operands
        for value in sorted(needed, key=lambda value: value.index):
            call = self._recipes[value]
            self._examples[value] = call(*(self._examples[o] for o in call.operands))
        return self._examples[wanted]

    def _call(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Call:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, Proxy):
                return self._own(leaf)
            return self._capture(leaf) if is_array(leaf) else leaf

        return Call(fn, walk(tuple(args), convert), walk(kwargs, convert))

    def _capture(self, array: Any) -> Value:
        """A copy, since the function may go on to change the array."""
        here, known = self._library.array(array), self._captured.get(id(array))
        if not (known and known.dtype == here.dtype and _same_bits(known.detail, here)):
            known = self._captured[id(array)] = self.graph.array(Kind.INPUT, here, detail=here)
            self._examples[known] = here
        return known

    # Numbers.

    def on_host(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Any = None) -> Number:
        call = self._call(fn, args, kwargs or {})
        example = call(*(self._examples[operand] for operand in call.operands))
        key = fn, tuple(a._value if isinstance(a, Proxy) else repr(a) for a in args), repr(kwargs)
        value = self.graph.host(key, partial(_typed, call, type(example)), *call.operands)
        self._examples[value] = example
        return Number(self, value, example)

    def pin(self, number: Number, convert: Callable[[Any], Any]) -> Any:
        """The number's value. The trace then holds only for calls that give the same."""
        expected = convert(number._example)
        check = partial(_expect, convert, expected)
        self.guards.append(self.graph.host((convert, repr(expected)), check, self._own(number)))
        return expected

    def size(self, extent: Extent | None) -> Number | int:
        if extent is None:
            return 1
        axis = extent.axis
        value = self.graph.host(axis, lambda array: array.shape[axis], extent.source)
        self._examples[value] = extent.example
        return Number(self, value, extent.example)

    # Arrays.

    def _as(self, operand: Any, dtype: ir.DType) -> Value:
        if isinstance(operand, Number):
            return self.graph.add(Kind.SCALAR, dtype=dtype, operands=(self._own(operand),))
        if isinstance(operand, int | float | np.generic):
            try:
                return self.graph.constant(operand, dtype)
            except OverflowError:
                raise Unfusable from None
        value = self._own(operand) if isinstance(operand, Array) else self._capture(operand)
        supported(value.dtype, dtype)
        return self.graph.cast(value, dtype)

    def _either(self, name: str, fuse: Callable[[], Value], fn: Any, args: Any, kwargs: Any) -> Any:
        """The fused form of `fn(*args, **kwargs)` if it has one, else a library's call."""
        if not any(isinstance(x, Array) or is_array(x) for x in leaves([args, kwargs])):
            numbers = all(isinstance(x, Number | int | float | np.generic) for x in args)
            if isinstance(fn, np.ufunc) and fn.nout == 1 and numbers:
                return self.on_host(fn, args, kwargs)
            pinned = walk((args, kwargs), self._pinned)
            return fn(*pinned[0], **pinned[1])
        try:
            value = fuse()
        except Unfusable:
            return self.library(name, fn, args, kwargs)
        if value not in self._examples:
            self._recipes.setdefault(value, self._call(fn, args, kwargs))
        if value.kind is Kind.VIEW and name not in _REDUCTIONS:
            self._frozen(args[0])
            return self._frozen(Array(self, value))
        return Array(self, value)

    def _pinned(self, leaf: Any) -> Any:
        return self.pin(leaf, _itself) if isinstance(leaf, Number) else leaf

    def library(self, name: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name in _WRITERS or kwargs.get("out") is not None:
            Array.__setitem__(args[0], None, None)
        call = self._call(fn, args, kwargs)
        examples = [self._example(operand) for operand in call.operands]
        outcome = call(*examples)
        whole = self.graph.add(Kind.LIBRARY, name, operands=call.operands, detail=call)
        members = iter(range(len(leaves(outcome))))

        def proxy(leaf: Any) -> Any:
            index = next(members)
            if not is_array(leaf) and not isinstance(leaf, bool | int | float | np.generic):
                return leaf
            array = self._library.asarray(leaf)
            value = self.graph.array(Kind.RESULT, array, (whole,), index)
            self._examples[value] = array
            made = Array(self, value)
            for operand, example in zip(call.operands, examples, strict=True):
                if is_array(example) and self._library.may_share_memory(array, example):
                    made._frozen = True
                    for source in leaves([args, kwargs]):
                        if isinstance(source, Array) and source._value is operand:
                            source._frozen = True
            return made

        whole.dtype = len(leaves(outcome))
        return walk(outcome, proxy)

    def ufunc(self, fn: np.ufunc, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if out := kwargs.pop("out", None):
            if "where" in kwargs or len(out) > 1:
                Array.__setitem__(out[0], None, None)
            return self._assign(out[0], self.ufunc(fn, method, args, kwargs))
        if method == "at":
            Array.__setitem__(args[0], None, None)
        name = fn.__name__

        def fuse() -> Value:
            if method != "__call__" or kwargs or fn.nout != 1 or fn.signature:
                raise Unfusable
            kinds = [_kind_of(arg) for arg in args]
            *loop, result = fn.resolve_dtypes((*kinds, None))
            if name in operations.COMPARISONS and int in kinds and loop[0].kind in "iu":
                # NumPy compares exactly with a Python int, even one outside the array's range.
                loop = [ir.UINT64 if ir.UINT64 in loop else ir.INT64] * 2
            supported(*loop, result)
            return operations.ufunc(self.graph, name, list(map(self._as, args, loop)))

        return self._either(
            name, fuse, fn if method == "__call__" else getattr(fn, method), args, kwargs
        )

    def _assign(self, target: object, result: Array) -> Array:
        if isinstance(target, Array) and not target.ndim and not target._frozen:
            return result  # NumPy would have a scalar here, which `+=` does not change
        if not isinstance(target, Array) or target._frozen:
            raise FusionError(
                "a fused function cannot change its arguments, views or other arrays in place; "
                "write `x = x + y` for `x += y`"
            )
        if not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise TypeError(f"cannot store a {result.dtype} result in a {target.dtype} array")
        shapes = [ir.example_shape(array._value.shape) for array in (target, result)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"cannot store a result of shape {shapes[1]} in one of {shapes[0]}")
        target._value = result.astype(target.dtype)._value
        return target

    def astype(self, array: Array, dtype: ir.DType, options: dict[str, Any]) -> Any:
        if dtype == array.dtype and options == {"copy": False}:
            return array

        def fuse() -> Value:
            supported(array.dtype, dtype)
            if options.keys() - {"copy"}:
                raise Unfusable
            return self.graph.op("cast", self._own(array), dtype=dtype)

        convert = lambda x, **options: x.astype(dtype, **options)  # noqa: E731
        return self._either("astype", fuse, convert, (array,), options)

    def subscript(self, array: Array, index: Any) -> Any:
        def fuse() -> Value:
            parts = list(index if isinstance(index, tuple) else [index])
            whole = [p for p in parts if type(p) is slice and p.start is p.stop is p.step is None]
            dots = [p for p in parts if p is ...]
            if len(whole) + len(dots) + sum(p is None for p in parts) < len(parts):
                raise Unfusable
            if len(dots) > 1 or len(whole) > array.ndim:
                raise Unfusable
            axes, kept = iter(range(array.ndim)), list[int | None]()
            for part in parts if dots else [*parts, ...]:
                count = array.ndim - len(whole) if part is ... else 1
                kept += [None if part is None else next(axes) for _ in range(count)]
            return self.graph.view(self._own(array), kept)

        return self._either("indexing", fuse, operator.getitem, (array, index), {})

    def function(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = fn.__name__ if fn.__module__ == "numpy" else f"{fn.__module__}.{fn.__name__}"
        if name in ("shape", "ndim", "size") and len(args) == 1 and isinstance(args[0], Array):
            return getattr(args[0], name)
        if name == "result_type":
            return np.result_type(*map(_weak, args))

        def fuse() -> Value:
            if name == "where" and len(args) == 3:
                dtype = np.result_type(*map(_weak, args[1:]))
                supported(dtype)
                choices = [self._as(arg, dtype) for arg in args[1:]]
                return self.graph.op("where", self._as(args[0], ir.BOOL), *choices)
            if name not in (*_REDUCTIONS, "clip", "transpose"):
                raise Unfusable
            given = dict(inspect.signature(fn).bind(*args, **kwargs).arguments)
            given.update(given.pop("kwargs", {}))
            if not isinstance(array := given.pop("a"), Array):
                raise Unfusable
            if name in _REDUCTIONS:
                return self._reduce(name.replace("am", "m"), array, **given)
            return (self._clip if name == "clip" else self._transpose)(array, **given)

        return self._either(name, fuse, fn, args, kwargs)

    def _transpose(self, array: Array, axes: Any = None) -> Value:
        order = range(array.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, array.ndim)
        if len(order) != array.ndim:
            raise Unfusable
        return self.graph.view(self._own(array), order)

    def _clip(self, array: Array, **given: Any) -> Value:
        pairs = [("max", given.pop("a_min", None)), ("min", given.pop("a_max", None))]
        pairs += [("max", given.pop("min", None)), ("min", given.pop("max", None))]
        bounds = [pair for pair in pairs if pair[1] is not None]
        dtype = np.result_type(array.dtype, *(_weak(bound) for _, bound in bounds))
        if any(value is not None for value in given.values()) or not bounds:
            raise Unfusable
        value = self._as(array, dtype)
        for name, bound in bounds:
            value = operations.primitive(self.graph, name, value, self._as(bound, dtype))
        return value

    def _reduce(
        self,
        name: str,
        array: Array,
        axis: Any = None,
        dtype: Any = None,
        keepdims: Any = False,
        ddof: Any = 0,
        **others: Any,
    ) -> Value:
        if any(value is not None for value in others.values()) or (
            not array.ndim and axis is not None
        ):
            raise Unfusable
        graph, x = self.graph, self._own(array)
        every = range(array.ndim)
        axes = tuple(sorted(every if axis is None else normalize_axis_tuple(axis, array.ndim)))

        def count(less: Any = 0) -> Value:
            total: Any = math.prod(self.size(x.shape[axis]) for axis in axes)
            if isinstance(less, Number) or less:
                total = self.on_host(max, (total - less, 0))
            return self._as(total, ir.FLOAT64)

        if name in ("var", "std"):
            if dtype is not None:
                raise Unfusable
            mean = operations.reduction(graph, "mean", x, axes, None, count)
            apart = graph.op("sub", graph.cast(x, mean.dtype), mean)
            squares = graph.op("mul", apart, apart)
            value = operations.reduction(graph, "mean", squares, axes, None, partial(count, ddof))
            value = graph.op("sqrt", value) if name == "std" else value
        else:
            value = operations.reduction(graph, name, x, axes, dtype, count)
        return value if keepdims else graph.view(value, [a for a in every if a not in axes])


def _same_bits(a: Any, b: Any) -> bool:
    return bool(a.shape == b.shape and a.tobytes() == b.tobytes())


def _itself(number: Any) -> Any:
    return number


def _typed(call: Call, kind: type, *operands: Any) -> Any:
    result = call(*operands)
    if type(result) is not kind:  # as `2 ** n` is, for a negative n
        raise Mismatch
    return result


def _expect(convert: Callable[[Any], Any], expected: Any, number: Any) -> None:
    got = convert(number)
    if (got != expected or not got) and repr(got) != repr(expected):  # NaN and -0.0 go by text
        raise Mismatch


def _weak(operand: Any) -> Any:
    """What stands for an operand in NumPy's type promotion."""
    if isinstance(operand, Number):
        return operand._example
    if isinstance(operand, list | tuple):
        raise Unfusable
    return operand.dtype if isinstance(operand, Array) or is_array(operand) else operand


def _kind_of(operand: Any) -> Any:
    weak = _weak(operand)
    if type(weak) in (int, float):
        return type(weak)
    if not isinstance(weak, np.dtype | np.generic | bool):
        raise Unfusable
    return np.result_type(weak)
