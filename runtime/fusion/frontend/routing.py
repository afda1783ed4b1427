"""`Router`: sending each operation on a proxy to its fused form, or else to its library."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from towline.containers import leaves
from towline.fusion.frontend import functions, indexing, joining, library_calls, writes
from towline.fusion.frontend.calls import is_array
from towline.fusion.frontend.ir import Value
from towline.fusion.frontend.operations import Unfusable
from towline.fusion.frontend.proxies import Array
from towline.fusion.frontend.recorder import NOT_FUSED, Recorder, plainly

Form = Callable[..., Any]  # takes a recorder, and then the call's own arguments

_WRITERS = {"copyto", "put", "place", "putmask", "put_along_axis", "fill_diagonal"}
_REDUCERS = {"add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min}
_OF_ANYTHING: dict[str, Form] = {"where": functions.where, "roll": joining.roll}
_OF_ANYTHING |= {"concatenate": joining.concatenate, "stack": joining.stack}
CONVERTERS = np.array, np.asarray, np.asanyarray, np.ascontiguousarray


class Router(Recorder):
    def record(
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
        return (
            library_calls.record(self, name, (fn, args, kwargs), is_known) if made is None else made
        )

    def _write(
        self, name: str, form: Form | None, fn: Any, args: Any, kwargs: Any, target: Any
    ) -> Any:
        """Like `record`, for a call that changes `target`."""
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
        return library_calls.record(self, name, (fn, args, kwargs), is_known, target)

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
            are_numbers = all(isinstance(arg, int | float | np.generic) for arg in args)
            if call is fn and fn.nout == 1 and are_numbers:
                return self.on_host(fn, args, kwargs)
            return plainly(call, args, kwargs, self)
        if call is np.divmod and not kwargs:
            return np.floor_divide(*args), np.remainder(*args)
        is_plain_reduce = method == "reduce" and kwargs.keys() <= {"axis", "keepdims"}
        if is_plain_reduce and name in _REDUCERS and np.ndim(args[0]):
            return self.function(_REDUCERS[name], args, {"axis": 0, **kwargs})
        return self.record(name, form, call, args, kwargs)

    def function(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = fn.__name__ if fn.__module__ == "numpy" else f"{fn.__module__}.{fn.__name__}"
        if not self.is_active or not (fn in CONVERTERS or _has_arrays([args, kwargs])):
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
        return self.record(name, form, fn, args, kwargs, name not in functions.NEVER_SCALARS)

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
        return self.record(label, functions.METHODS.get(name), fn, args, kwargs or {}, is_scalar)


def _has_arrays(args: Any) -> bool:
    return any(type(leaf) is Array or is_array(leaf) for leaf in leaves(args))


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
