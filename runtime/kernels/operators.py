"""`Operator`: a schema, its kernels, and the dispatch of a call to one of them.

A *route* is the function that serves one key set. Routes are cached in dicts that a registration
replaces, after it has changed the table. A call takes the dict first, so it stores nothing stale.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, overload

from towline.guards.cuda import devices
from towline.guards.profiler import records
from towline.guards.tasklocal import variables
from towline.kernels import arrays, resolution
from towline.kernels.functions import KernelFunction
from towline.kernels.keys import (
    AUTOGRAD,
    CPU,
    CUDA,
    META,
    PROFILE,
    DispatchError,
    DispatchKey,
    DispatchKeySet,
    Tier,
    checked,
    from_mask,
    with_local,
)
from towline.kernels.schema import Schema
from towline.kernels.tables import Registration, Table

Route = Callable[..., Any]
_NOT_GIVEN: Any = object()
_local_keys = variables.keys.get

fallbacks: Table[DispatchKey, KernelFunction] = Table(arrays.forget_all, __name__, "fallbacks")


def register_fallback(key: DispatchKey, kernel: KernelFunction | Route) -> Registration:
    """Have a boxed kernel serve `key` for every operator that has nothing better."""
    if checked(key)._tier is Tier.ALIAS:
        raise ValueError(f"{key} is an alias, which has no fallback; name a key that calls have")
    if not isinstance(kernel, KernelFunction):
        kernel = KernelFunction.from_boxed(kernel)
    kernel._fit(None)
    return fallbacks.add(key, kernel)


def define_op(fn: Callable[..., Any]) -> Operator:
    """An operator whose schema is `fn`'s signature. The body is never run."""
    return Operator(fn)


class Operator:
    """Calls the kernel of the highest key among its arguments' and its context's."""

    __qualname__: str

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"an operator is defined by a function's signature, not by {fn!r}")
        functools.update_wrapper(self, fn, updated=())
        del self.__wrapped__  # type: ignore[attr-defined]
        self._set_up(Schema(fn, getattr(fn, "__name__", type(fn).__name__)))

    def _set_up(self, schema: Schema) -> None:
        self.name = schema.name
        self.__signature__ = schema.signature
        self._schema = schema
        self._arity = -1 if schema.keywords else len(schema.names)
        self._kernels: Table[DispatchKey, KernelFunction] = Table(
            self._forget, self.__module__, self.name, "_kernels"
        )
        self._forget()
        arrays.register_dependent(self)

    def _forget(self) -> None:
        self._by_mask: dict[int, Route] = {}
        self._by_types: dict[tuple[type, ...], Route] = {}

    @property
    def arity(self) -> int:
        """How many values a boxed kernel pops."""
        return len(self._schema.names)

    # Registration.

    @overload
    def impl(self, key: DispatchKey) -> Callable[[KernelFunction | Route], Registration]: ...

    @overload
    def impl(self, key: DispatchKey, kernel: KernelFunction | Route) -> Registration: ...

    def impl(self, key: DispatchKey, kernel: Any = _NOT_GIVEN) -> Any:
        """Register a kernel for `key`, or without one, decorate the function that is to be it."""
        checked(key)
        if kernel is _NOT_GIVEN:
            return functools.partial(self.impl, key)
        given = kernel._given if isinstance(kernel, Registration) else kernel
        kernel = given if isinstance(given, KernelFunction) else KernelFunction.from_unboxed(given)
        kernel._fit(self._schema)
        registration = self._kernels.add(key, kernel)
        registration._given = given
        return registration

    def backward(self, fn: Route) -> Registration:
        """Join torch's autograd: `fn(grad, *args)` gives each argument's gradient."""
        from towline.kernels.autograd import Backward

        registration = self.impl(AUTOGRAD, KernelFunction.from_boxed(Backward(fn, self._schema)))
        registration._given = fn
        return registration

    def table(self) -> str:
        """For each key, from the highest, the kernel that would serve it and why."""
        return f"{self._schema}\n{resolution.table(self._kernels.now, fallbacks.now)}"

    # Calling.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != self._arity:
            args = self._schema.bind(args, kwargs)
        if records.ceiling or _local_keys():
            return self._route(self._mask(args))(*args)
        # Fast path, which saves looking at each argument: their types alone often settle it.
        by_types, types = self._by_types, tuple(map(type, args))
        route = by_types.get(types)
        if route is None:
            route = self._learn(by_types, types, args)
        return route(*args)

    def _learn(self, cache: dict[Any, Route], types: tuple[type, ...], args: Any) -> Route:
        route: Route = self._by_values
        if all(isinstance(arrays.rule_of(kind), int) for kind in types):
            route = self._route(self._argument_mask(args))
        if len(cache) > 1024:
            cache.clear()
        cache[types] = route
        return route

    def _by_values(self, *args: Any) -> Any:
        return self._route(self._argument_mask(args))(*args)

    def _argument_mask(self, args: Any) -> int:
        mask = arrays.mask_of(args)
        if mask == CPU._bit:
            return mask
        if mask & CUDA._bit and not mask & META._bit:
            self._device(args, mask)
        return mask if any(k._tier is Tier.BACKEND for k in from_mask(mask)) else mask | CPU._bit

    def _mask(self, args: Any) -> int:
        mask = self._argument_mask(args) | (PROFILE._bit if records.ceiling else 0)
        return with_local(mask, switched) if (switched := _local_keys()) else mask

    def _device(self, args: Any, mask: int) -> int | None:
        try:
            return arrays.cuda_device(args, self.name)
        except DispatchError as error:
            raise self._refusal(f"{error}; copy them to one device", mask) from None

    def _refusal(self, problem: str, mask: int) -> DispatchError:
        registered = ", ".join(key.name for key in self._kernels.now) or "nothing"
        return DispatchError(
            f"{problem}. The call's keys are {from_mask(mask)}, and it has kernels for {registered}"
        )

    def _route(self, mask: int) -> Route:
        by_mask = self._by_mask
        route = by_mask.get(mask)
        if route is None:
            key, kernel, keys = self._choose(mask)
            route = kernel._entry(self, keys)
            if key is CUDA:
                route = functools.partial(self._on_device, route, mask)
            by_mask[mask] = route
        return route

    def _choose(self, mask: int) -> tuple[DispatchKey, KernelFunction, DispatchKeySet]:
        keys = from_mask(mask)
        while key := keys.highest:
            kernel, _ = resolution.resolve(key, self._kernels.now, fallbacks.now)
            if kernel is None:
                hint = ", or include_keys(DispatchKey.CopyToCPU)" if key is CUDA else ""
                remedy = f"register one with {self.name}.impl(DispatchKey.{key}){hint}"
                raise self._refusal(f"operator {self.name!r} has no {key} kernel; {remedy}", mask)
            if not kernel.is_fallthrough():
                return key, kernel, keys
            keys = keys.below()
        problem = f"every back end of this call of {self.name!r} is excluded or falls through"
        raise self._refusal(problem, mask)

    def _on_device(self, route: Route, mask: int, *args: Any) -> Any:
        index = self._device(args, mask)
        if index is None:
            return route(*args)
        undo = devices.selector().apply(index)
        try:
            return route(*args)
        finally:
            undo()

    def redispatch(self, keys: DispatchKeySet, /, *args: Any) -> Any:
        """Call the kernel of the highest of `keys`, with one argument for each parameter."""
        if not isinstance(keys, DispatchKeySet) or len(args) != self.arity:
            raise TypeError(f"redispatch takes a DispatchKeySet, then all of {self._schema}")
        return self._route(keys._mask)(*args)

    def redispatch_boxed(self, keys: DispatchKeySet, stack: list[Any]) -> None:
        """The same, replacing the arguments on top of `stack` with the results."""
        schema = self._schema
        schema.push_results(stack, self.redispatch(keys, *schema.pop_arguments(stack)))

    # Crossing processes. The kernels are state, since they may refer to the operator itself.

    def __reduce__(self) -> tuple[Any, ...]:
        if self._kernels._home():  # later registrations travel with the caller's state
            return _find, (self.__module__, self.name)
        return _rebuild, (self._schema,), (list(self._kernels.now.items()),)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._kernels.adopt([], state[0])

    def __copy__(self) -> Operator:
        return self

    def __deepcopy__(self, memo: object) -> Operator:
        return self

    def __repr__(self) -> str:
        return f"<towline operator {self._schema}>"


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _rebuild(schema: Schema) -> Operator:
    op = object.__new__(Operator)
    op.__qualname__ = schema.name
    op._set_up(schema)
    return op
