"""`Trace`: running a function on proxies, and sending each operation to its fused form."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from towline.containers import leaves, map_leaves
from towline.fusion.errors import FusionError
from towline.fusion.frontend import calls, creation, functions, indexing, joining, user_code, writes
from towline.fusion.frontend.cache_keys import fingerprint, is_constant
from towline.fusion.frontend.calls import is_array, is_number
from towline.fusion.frontend.ir import TYPES, Kind, Value
from towline.fusion.frontend.namespace import Namespace
from towline.fusion.frontend.operations import Unfusable
from towline.fusion.frontend.proxies import Array, Proxy, has_proxies
from towline.fusion.frontend.recorder import NOT_FUSED, Recorder, plainly, unwrapped

Form = Callable[..., Any]  # takes a recorder, and then the call's own arguments

_WRITERS = {"copyto", "put", "place", "putmask", "put_along_axis", "fill_diagonal"}
_REDUCERS = {"add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min}
_OF_ANYTHING: dict[str, Form] = {"where": functions.where, "roll": joining.roll}
_OF_ANYTHING |= {"concatenate": joining.concatenate, "stack": joining.stack}
_CONVERTERS = np.array, np.asarray, np.asanyarray, np.ascontiguousarray
_MATH = "sqrt exp expm1 log log2 log10 log1p pow sin cos tan tanh asin acos atan atan2 hypot erf"
_MATH += " fabs floor ceil radians degrees"
_OF_NUMBERS = [float, int, *[getattr(math, name) for name in _MATH.split()]]


class OwnError(Exception):
    """Its cause is what the plain function would raise, before it has changed any array."""


def home_of(fn: Any) -> str:
    return user_code.package_of({"__name__": getattr(fn, "__module__", None)})


class Trace(Recorder):
    """`adapt(fn)` takes all of the function's parameters by position."""

    def __init__(self, fn: Any, adapt: Any, args: Sequence[Any], library: Any) -> None:
        super().__init__(library, home_of(fn))
        graph = self.graph
        self.checks: list[
            Callable[[], None]
        ] = []  # guards of what may change between any two calls
        self._namespace = Namespace(self._replacement, self.home)
        self.parameters = [
            graph.add(Kind.INPUT, dtype=arg.dtype) if is_array(arg) else graph.add(Kind.HOST)
            for arg in args
        ]
        try:
            proxies = list(map(self._argument, self.parameters, args))
            self.result = map_leaves(adapt(self.traceable(fn))(*proxies), self._output, fresh=True)
            if self.failure:
                raise self.failure
            self._finish([arg for arg in args if not (is_array(arg) or is_constant(arg))])
        except Exception as error:
            if self.failure and error is not self.failure:
                raise self.failure from None
            if error is self.own_error and not graph.writes:
                raise OwnError from error
            raise
        finally:
            self.close()

    def _argument(self, value: Value, arg: Any) -> Any:
        if is_number(arg):
            value.example = arg
            return self.number(value)
        if not is_array(arg):
            return arg
        self.graph.measure(value, arg)
        self.note_sharing(value, arg)
        self.arguments[value] = arg
        return self.given(value, arg, is_known=False)

    def _output(self, leaf: Any) -> object:
        if isinstance(leaf, Proxy) and leaf.recorder is not self:
            leaf = unwrapped(leaf)
        if is_array(leaf):  # every call must return an array of its own
            leaf = self.function(np.copy, (leaf,), {})
        elif not isinstance(leaf, Proxy) and not is_constant(leaf) and _may_hold_proxies(leaf):
            kind = type(leaf).__name__
            raise FusionError(f"return arrays in a tuple, list or dict, not a {kind}")
        return self.real(leaf)

    def _finish(self, settings: list[Any]) -> None:
        graph = self.graph
        written = {graph.group(write.target) for write in graph.writes if write.target}
        for value in graph.values:
            if (
                value.kind is Kind.INPUT
                and value.detail is not None
                and graph.group(value) in written
            ):
                self.refuse("write into an array that is neither its argument nor its own")
        if self.changes_arrays and self.given_out:  # it now matters which of those are views
            graph.guards += self.if_changed
            self.pin_orders()
            for value in self.given_out:
                value.has_fixed_order = True
        lazy = {
            old: new for old, new in self.unless_written.items() if graph.group(old) not in written
        }
        for value in graph.values if lazy else ():
            if value.is_fusable:
                value.operands = tuple([lazy.get(operand, operand) for operand in value.operands])
        # A later call with equal settings uses these objects, so they must not have changed.
        if (
            self.keeps_objects
            and settings
            and (key := fingerprint(settings)) == fingerprint(settings)
        ):
            self.checks.append(partial(calls.expect, fingerprint, key, settings))

    def _record(
        self, name: str, form: Form | None, fn: Any, args: Any, kwargs: Any, is_scalar: bool = True
    ) -> Any:
        """The fused form of `fn(*args, **kwargs)` if it has one, else a library's call."""
        args, kwargs, is_known = self.adopt(args, kwargs)
        try:
            if form is None:
                raise Unfusable
            made = form(self, *args, **kwargs)
        except functions.EmptyAxis as empty:
            self.own_error = ValueError(*empty.args)
            raise self.own_error from None
        except NOT_FUSED:
            made = None
        if type(made) is Value:
            return self.made(made, is_known, (fn, args, kwargs), is_scalar)
        return self.call_library(name, (fn, args, kwargs), is_known) if made is None else made

    def _write(
        self, name: str, form: Form | None, fn: Any, args: Any, kwargs: Any, target: Any
    ) -> Any:
        """Like `_record`, for a call that changes `target`."""
        if type(target) is not Array or target.recorder is not self:
            self.refuse("write into an array that is neither its argument nor its own")
        args, kwargs, is_known = self.adopt(args, kwargs)
        try:
            if form is None:
                raise Unfusable
            form(self, *args, **kwargs)
        except NOT_FUSED:
            pass
        else:
            self.changed(target, is_known)
            self.examples.queue(target.memory, True, fn, args, kwargs)
            return target
        return self.call_library(name, (fn, args, kwargs), is_known, target)

    def _into(self, name: str, form: Form | None, fn: Any, args: Any, kwargs: Any, out: Any) -> Any:
        """A call with `out=`."""

        def store(recorder: Recorder, *args: Any, where: Any = True, **kwargs: Any) -> None:
            del kwargs["out"]
            value = form(recorder, *args, **kwargs) if form else None
            if type(value) is not Value:
                raise Unfusable
            # Only a ufunc broadcasts to its output, and all others treat its type in their own way.
            if not isinstance(fn, np.ufunc) and (name != "clip" or where is not True):
                raise Unfusable
            writes.store_result(recorder, out, value, where)

        return self._write(name, store, fn, args, kwargs, out)

    # What the proxies call.

    def ufunc(self, fn: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        name, call = fn.__name__, fn if method == "__call__" else getattr(fn, method)
        if not self.is_active:
            return plainly(call, args, kwargs, self)
        if method == "at":
            return self._write(name, None, call, args, kwargs, args[0])
        forms = {"__call__": functions.elementwise, "outer": functions.outer}
        form = _with_ufunc(forms[method], fn) if method in forms else None
        if out := kwargs.get("out"):
            if len(out) > 1:
                self.refuse(f"let {name} write into several arrays")
            return self._into(name, form, call, args, kwargs, out[0])
        if not any(type(arg) is Array for arg in args) and not _has_arrays(args):
            if (
                call is fn
                and fn.nout == 1
                and all(isinstance(x, int | float | np.generic) for x in args)
            ):
                return self.on_host(fn, args, kwargs)
            return plainly(call, args, kwargs, self)
        if call is np.divmod and not kwargs:
            return np.floor_divide(*args), np.remainder(*args)
        if (
            method == "reduce"
            and name in _REDUCERS
            and kwargs.keys() <= {"axis", "keepdims"}
            and args[0].ndim
        ):
            return self.function(_REDUCERS[name], args, {"axis": 0, **kwargs})
        return self._record(name, form, call, args, kwargs)

    def function(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = fn.__name__ if fn.__module__ == "numpy" else f"{fn.__module__}.{fn.__name__}"
        if not self.is_active or not (fn in _CONVERTERS or _has_arrays([args, kwargs])):
            return plainly(fn, args, kwargs, self)
        if name in ("shape", "ndim", "size") and len(args) == 1 and type(args[0]) is Array:
            return getattr(args[0], name)
        if name == "result_type":
            return np.result_type(*map(functions.weak, args))
        if name in _WRITERS:
            self._write(name, _copyto if name == "copyto" else None, fn, args, kwargs, args[0])
            return None
        form = _OF_ANYTHING.get(name) or _of_an_array(functions.FUNCTIONS.get(name))
        if kwargs.get("out") is not None:
            return self._into(name, form, fn, args, kwargs, kwargs["out"])
        return self._record(name, form, fn, args, kwargs, name not in functions.NEVER_SCALARS)

    def method(self, name: str, args: Any, kwargs: Any, writes: bool = False) -> Any:
        """`kwargs` is `None` for an attribute."""
        fn = operator.attrgetter(name) if kwargs is None else partial(_call_method, name)
        if not self.is_active:
            return plainly(fn, args, kwargs or {}, self)
        label = "indexing" if name.endswith("item__") else name.strip("_")
        if writes:
            form = indexing.setitem if name == "__setitem__" else None
            self._write(label, form, fn, args, kwargs, args[0])
            return None
        if kwargs and kwargs.get("out") is not None:
            return self._into(label, None, fn, args, kwargs, kwargs["out"])
        is_scalar = name == "__getitem__" or args[0].is_scalar
        return self._record(label, functions.METHODS.get(name), fn, args, kwargs or {}, is_scalar)

    def traceable(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return self._namespace.copy(fn) if self.is_active else fn

    # What the function's copy calls, in place of some globals.

    def _replacement(self, fn: Any) -> Any:
        handler = _REPLACED.get(id(fn))
        return partial(handler, self, fn) if handler and self.is_active else None

    def _create(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active:
            return plainly(fn, args, kwargs, self)
        name, own = fn.__name__, getattr(self.library, fn.__name__)
        return self._record(name, creation.FROM_SIZES[fn], own, args, kwargs, is_scalar=False)

    def _convert(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(fn, args, kwargs) if has_proxies(args[:1]) else fn(*args, **kwargs)

    def _cast(self, fn: Any, /, *args: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Array and args[0].ndim:
            return args[0].astype(fn)
        if len(args) == 1 and type(args[0]) is Array:
            return args[0][()].astype(fn)
        return self._of_numbers(fn, *args)

    def _of_numbers(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or any(type(arg) is Array for arg in args):
            return fn(*args, **kwargs)
        return self.compute(fn, *args)

    def _len(self, fn: Any, sized: Any, /) -> Any:
        return sized.shape[0] if type(sized) is Array and sized.ndim else len(sized)

    def _type(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_proxy = len(args) == 1 and isinstance(args[0], Proxy)
        return args[0].__class__ if is_proxy else type(*args, **kwargs)


_REPLACED: dict[int, Any] = {
    **dict.fromkeys(map(id, creation.FROM_SIZES), Trace._create),
    **dict.fromkeys(map(id, _CONVERTERS), Trace._convert),
    **dict.fromkeys([id(dtype.type) for dtype in TYPES], Trace._cast),
    **dict.fromkeys(map(id, _OF_NUMBERS), Trace._of_numbers),
    id(len): Trace._len,
    id(type): Trace._type,
}


def _has_arrays(args: Any) -> bool:
    return any(type(leaf) is Array or is_array(leaf) for leaf in leaves(args))


def _may_hold_proxies(result: Any) -> bool:
    """`fingerprint` reads all that an object holds, and cannot read a proxy."""
    return fingerprint(result) != fingerprint(result)


def _call_method(name: str, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(array, name)(*args, **kwargs)


def _with_ufunc(form: Form, fn: np.ufunc) -> Form:
    return lambda recorder, *args: form(recorder, fn, *args)


def _of_an_array(form: Form | None) -> Form:
    def checked(recorder: Recorder, a: Any, /, *args: Any, **kwargs: Any) -> Any:
        if form is None or type(a) is not Array:
            raise Unfusable
        return form(recorder, a, *args, **kwargs)

    return checked


def _copyto(recorder: Recorder, dst: Array, src: Any, *, where: Any = True) -> None:
    if type(src) is not Array:
        raise Unfusable
    writes.store_result(recorder, dst, src.ir_value, where)
