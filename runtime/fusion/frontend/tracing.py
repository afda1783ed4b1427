"""`Trace`: running a function on proxies, and recording what it does in a graph.

The function's Python code takes one path, which may depend on numbers, on sizes, and on which
operations raise. Each such fact gets a *guard*: a value that every call computes, in the function's
order, and that raises if the fact no longer holds. The call then needs another trace.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from towline.containers import leaves, map_leaves
from towline.fusion.errors import FusionError
from towline.fusion.frontend import calls, ir, operations
from towline.fusion.frontend.cache_keys import fingerprint, is_constant
from towline.fusion.frontend.calls import Call, is_array, is_number
from towline.fusion.frontend.ir import Extent, Graph, Kind, Value
from towline.fusion.frontend.operations import Unfusable, supported
from towline.fusion.frontend.proxies import Array, Number, Proxy, has_proxies, refuse_write

_REDUCTIONS = {"sum", "mean", "max", "min", "amax", "amin", "var", "std", "any", "all"}
_WRITERS = {"copyto", "put", "place", "putmask", "put_along_axis", "fill_diagonal"}


def _itself(number: Any) -> Any:
    return number


class Trace:
    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], library: Any) -> None:
        self.graph = graph = Graph()
        self.guards: list[Value] = []
        self.is_active = True
        self._library, self._errstate = library, np.geterr()
        self._examples: dict[Value, Any] = {}
        # How NumPy itself would compute a value, in case a library's call needs an example of it.
        self._unfused: dict[Value, Call] = {}
        self._captured: dict[int, Value] = {}
        self._keeps_objects = False  # in its result, or as arguments of a library's call
        proxies = []
        for arg in args:
            value = graph.array(Kind.INPUT, arg) if is_array(arg) else graph.add(Kind.HOST)
            self._examples[value] = arg
            proxy = self._number(value, arg) if is_number(arg) else arg
            proxies.append(_freeze(Array(self, value)) if is_array(arg) else proxy)
        try:
            self.result = map_leaves(fn(*proxies), self._output, fresh=True)
        finally:
            self.is_active = False
            del self._examples, self._unfused, self._captured  # a cache must not keep the arrays
        if self._keeps_objects:
            self._guard_settings([arg for arg in args if not (is_array(arg) or is_constant(arg))])

    def _guard_settings(self, settings: list[Any]) -> None:
        """A later call with equal settings uses these objects, so they must not have changed."""
        key = fingerprint(settings)
        if settings and key == fingerprint(settings):
            check = partial(calls.expect, fingerprint, key, settings)
            self.guards.append(self.graph.add(Kind.HOST, detail=check))

    def _keep(self, leaf: object) -> object:
        """What the trace stores for a leaf of a result, or of a call's arguments."""
        if isinstance(leaf, Proxy):
            return self._own(leaf)
        self._keeps_objects |= not is_constant(leaf)
        return leaf

    def _output(self, leaf: object) -> object:
        if is_array(leaf):  # every call must return an array of its own
            leaf = self.library("copy", lambda array: array.copy(), (leaf,), {})
        elif not isinstance(leaf, Proxy) and has_proxies(getattr(leaf, "__dict__", None)):
            kind = type(leaf).__name__
            raise FusionError(f"return arrays in a tuple, list or dict, not a {kind}")
        return self._keep(leaf)

    def _own(self, proxy: Proxy) -> Value:
        if proxy.recorder is not self or not self.is_active:
            raise FusionError("a traced array has outlived its call; pass it on as an argument")
        return proxy.ir_value

    def _example(self, wanted: Value) -> Any:
        needed, stack = set(), [wanted]
        while stack:
            if (value := stack.pop()) not in self._examples and value not in needed:
                needed.add(value)
                stack += self._unfused[value].operands
        for value in sorted(needed, key=lambda value: value.index):
            call = self._unfused[value]
            self._examples[value] = call(*(self._examples[o] for o in call.operands))
        return self._examples[wanted]

    def _call(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Call:
        def convert(leaf: Any) -> Any:
            return self._capture(leaf) if is_array(leaf) else self._keep(leaf)

        return Call(fn, *map_leaves((tuple(args), kwargs), convert, fresh=True))

    def _capture(self, array: Any) -> Value:
        """A copy, since the function may go on to change the array."""
        here, known = self._library.array(array), self._captured.get(id(array))
        if not known or _bits(known.detail) != _bits(here):
            known = self._captured[id(array)] = self.graph.array(Kind.INPUT, here, detail=here)
            self._examples[known] = here
        return known

    # Numbers.

    def _example_of_call(self, kind: Kind, name: str, call: Call) -> Any:
        """Make a call now. If it raises, the trace holds only for calls in which it does again."""
        examples = [self._example(operand) for operand in call.operands]
        try:
            return call(*examples)
        except Exception as error:  # which the function may go on to catch
            check = partial(calls.expect_error, call, type(error), str(error))
            self.guards.append(self.graph.add(kind, name, operands=call.operands, detail=check))
            raise

    def _under_errstate(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, under any `np.errstate` that the function has entered, which may make it raise."""
        changed: Any = dict(np.geterr().items() - self._errstate.items())
        return np.errstate(**changed)(fn) if changed else fn

    def on_host(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Any = None) -> Any:
        """An operation on numbers. Even if its result is unused, it may raise, so it is a guard."""
        fn = self._under_errstate(fn)
        call = self._call(fn, args, kwargs or {})
        example = self._example_of_call(Kind.HOST, "", call)
        constants = map_leaves((args, kwargs), lambda x: Proxy if isinstance(x, Proxy) else x)
        checked = partial(calls.expect_type, call, type(example))
        value = self.graph.host((fn, fingerprint(constants)), checked, *call.operands)
        self._examples[value] = example
        self.guards.append(value)
        return self._number(value, example)

    def _number(self, value: Value, example: Any) -> Any:
        number = Number(self, value, example)
        # `math.log` takes an int that no float can hold, but not a proxy of one.
        return self.pin(number) if type(example) is int and example.bit_length() > 1023 else number

    def pin(self, number: Number, convert: Callable[[Any], Any] = _itself) -> Any:
        """`convert(number)`. The trace then holds only for calls in which that is the same."""
        expected = self._example_of_call(Kind.HOST, "", self._call(convert, (number,), {}))
        check = partial(calls.expect, convert, expected)
        self.guards.append(self.graph.host(convert, check, self._own(number)))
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
            # NumPy compares or clips such an int, but refuses to add it, so leave it to NumPy.
            # A kernel that later gets one raises `OverflowError`, which leads to this trace.
            if type(operand.example) is int and _overflows(dtype, operand.example):
                self.pin(operand, partial(_overflows, dtype))
                raise Unfusable
            return self.graph.add(Kind.SCALAR, dtype=dtype, operands=(self._own(operand),))
        if isinstance(operand, int | float | np.generic):
            try:
                return self.graph.constant(operand, dtype)
            except OverflowError:
                raise Unfusable from None
        value = self._own(operand) if isinstance(operand, Array) else self._capture(operand)
        supported(value.dtype, dtype)
        return self.graph.cast(value, dtype)

    def _record(self, name: str, fuse: Callable[[], Value], fn: Any, args: Any, kwargs: Any) -> Any:
        """The fused form of `fn(*args, **kwargs)` if it has one, else a library's call."""
        if not any(isinstance(x, Array) or is_array(x) for x in leaves([args, kwargs])):
            numbers = all(isinstance(x, Number | int | float | np.generic) for x in args)
            if isinstance(fn, np.ufunc) and fn.nout == 1 and numbers:
                return self.on_host(fn, args, kwargs)
            pinned = map_leaves((args, kwargs), self._pinned)
            return fn(*pinned[0], **pinned[1])
        try:
            value = fuse()
        except Unfusable:
            return self.library(name, fn, args, kwargs)
        except ValueError:  # for these sizes; the function may go on to catch it
            shapes = [leaf.shape for leaf in leaves([args, kwargs]) if isinstance(leaf, Array)]
            map_leaves(shapes, self._pinned)
            raise
        if value not in self._examples:
            self._unfused.setdefault(value, self._call(fn, args, kwargs))
        if value.kind is Kind.VIEW and name not in _REDUCTIONS:
            _freeze(args[0])
            return _freeze(Array(self, value))
        return Array(self, value)

    def _pinned(self, leaf: Any) -> Any:
        return self.pin(leaf) if isinstance(leaf, Number) else leaf

    def library(self, name: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name in _WRITERS or kwargs.get("out") is not None:
            refuse_write()
        call = self._call(self._under_errstate(fn), args, kwargs)
        outcome = self._example_of_call(Kind.LIBRARY, name, call)
        examples, count = [self._examples[o] for o in call.operands], len(leaves(outcome))
        checked = partial(calls.expect_results, call, count)
        whole = self.graph.add(Kind.LIBRARY, name, operands=call.operands, detail=checked)
        self.guards.append(whole)
        members = iter(range(count))

        def proxy(leaf: Any) -> Any:
            index = next(members)
            if not is_array(leaf) and not isinstance(leaf, bool | int | float | np.generic):
                return leaf
            array = self._library.asarray(leaf)
            value = self.graph.array(Kind.RESULT, array, whole, detail=index)
            self._examples[value] = array
            self.guards.append(value)  # the function may use only its type or shape
            made = Array(self, value)
            for operand, example in zip(call.operands, examples, strict=True):
                if is_array(example) and self._library.may_share_memory(array, example):
                    made.frozen = True
                    for source in leaves([args, kwargs]):
                        if isinstance(source, Array) and source.ir_value is operand:
                            source.frozen = True
            return made

        return map_leaves(outcome, proxy)

    def ufunc(self, fn: np.ufunc, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if out := kwargs.pop("out", None):
            if "where" in kwargs or len(out) > 1:
                refuse_write()
            return self._assign(out[0], self.ufunc(fn, method, args, kwargs))
        if method == "at":
            refuse_write()
        name = fn.__name__

        def fuse() -> Value:
            if method != "__call__" or kwargs or fn.nout != 1 or fn.signature:
                raise Unfusable
            kinds = [_kind_of(arg) for arg in args]
            *loop, result = fn.resolve_dtypes((*kinds, None))
            has_int = any(kind is int for kind in kinds)  # not `in`, since int64's dtype equals int
            if name in operations.COMPARISONS and has_int and loop[0].kind in "iu":
                # NumPy compares exactly with a Python int, even one outside the array's range.
                loop = [ir.UINT64 if ir.UINT64 in loop else ir.INT64] * 2
            supported(*loop, result)
            return operations.ufunc(self.graph, name, list(map(self._as, args, loop)))

        unfused = fn if method == "__call__" else getattr(fn, method)
        return self._record(name, fuse, unfused, args, kwargs)

    def _assign(self, target: object, result: Array) -> Array:
        if isinstance(target, Array) and not target.ndim and not target.frozen:
            return result  # NumPy would have a scalar here, which `+=` does not change
        if not isinstance(target, Array) or target.frozen:
            raise FusionError(
                "a fused function cannot change its arguments, views or other arrays in place; "
                "write `x = x + y` for `x += y`"
            )
        if not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise TypeError(f"cannot store a {result.dtype} result in a {target.dtype} array")
        shapes = [ir.example_shape(array.ir_value.shape) for array in (target, result)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"cannot store a result of shape {shapes[1]} in one of {shapes[0]}")
        target.ir_value = result.astype(target.dtype).ir_value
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
        return self._record("astype", fuse, convert, (array,), options)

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

        return self._record("indexing", fuse, operator.getitem, (array, index), {})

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

        return self._record(name, fuse, fn, args, kwargs)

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

    def _reduce(self, name: str, array: Array, axis: Any = None, **given: Any) -> Value:
        dtype, keepdims, ddof = (given.pop(key, None) for key in ("dtype", "keepdims", "ddof"))
        if any(v is not None for v in given.values()) or (not array.ndim and axis is not None):
            raise Unfusable
        graph, x = self.graph, self._own(array)
        every = range(array.ndim)
        axes = tuple(sorted(every if axis is None else normalize_axis_tuple(axis, array.ndim)))
        if name in ("max", "min") and 0 in [ir.example_shape(x.shape)[axis] for axis in axes]:
            raise ValueError(f"an axis of size zero has no {name}imum")

        def count(less: Any = 0) -> Value:
            total: Any = math.prod(self.size(x.shape[axis]) for axis in axes)
            if isinstance(less, Number) or less:
                total = self.on_host(max, (total - less, 0))
            return self._as(total, ir.FLOAT64)

        if name in ("var", "std"):
            if dtype is not None:
                raise Unfusable
            mean = operations.reduction(graph, "mean", x, axes, None, count)
            deviation = graph.op("sub", graph.cast(x, mean.dtype), mean)
            squares = graph.op("mul", deviation, deviation)
            value = operations.reduction(graph, "mean", squares, axes, None, partial(count, ddof))
            value = graph.op("sqrt", value) if name == "std" else value
        else:
            value = operations.reduction(graph, name, x, axes, dtype, count)
        return value if keepdims else graph.view(value, [a for a in every if a not in axes])


def _bits(array: Any) -> object:
    return array.dtype, array.shape, array.tobytes()


def _freeze(array: Array) -> Array:
    array.frozen = True
    return array


def _overflows(dtype: ir.DType, number: int) -> bool:
    try:
        dtype.type(number)
    except OverflowError:
        return True
    return False


def _weak(operand: Any) -> Any:
    """What stands for an operand in NumPy's type promotion."""
    if isinstance(operand, Number):
        return operand.example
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
