"""`Operator`, the public handle of a `Dispatcher`, and the functions that register kernels."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar, overload

from towline.guards.profiler import records
from towline.guards.tasklocal import variables
from towline.kernels import resolution
from towline.kernels.autograd import Backward
from towline.kernels.dispatcher import Dispatcher, Route, fallbacks
from towline.kernels.functions import KernelFunction, check_fit
from towline.kernels.keys import DispatchKey, DispatchKeySet, Tier, checked, tier_of, to_mask
from towline.kernels.schema import OperatorBase, Schema
from towline.kernels.tables import Registration, unwrapped

Op = TypeVar("Op", bound="Operator")
_NOT_GIVEN: Any = object()
_local_keys = variables.keys.get


def register_fallback(key: DispatchKey, kernel: KernelFunction | Route) -> Registration:
    """Make a boxed kernel serve `key` for every operator that has no kernel of its own for it.

    Args:
        key: The key to serve.
        kernel: A function `(op, keys, stack)` or `(op, stack)`, or a boxed `KernelFunction`.

    Returns:
        A handle. Its `remove()`, or the end of its `with` block, undoes the registration.

    Raises:
        TypeError: If `key` is not a key, or the kernel is not boxed.
        ValueError: If `key` is `Autograd` or `Composite`, which no call has.

    Example:
        >>> from towline.kernels import DispatchKey, define_op, register_fallback
        >>> Logging = DispatchKey.define("Logging")
        >>> def log(op, keys, stack):
        ...     print(op.name, stack)
        ...     op.redispatch_boxed(keys.below(), stack)
        >>> @define_op
        ... def size(x): ...
        >>> _ = size.impl(DispatchKey.CPU, abs)
        >>> with register_fallback(Logging, log), towline.include_keys(Logging):
        ...     size(-3)
        size [-3]
        3
    """
    if tier_of(checked(key)) is Tier.ALIAS:
        raise ValueError(f"{key} is an alias, which has no fallback; name a key that calls have")
    if not isinstance(kernel, KernelFunction):
        kernel = KernelFunction.from_boxed(kernel)
    check_fit(kernel, None)
    return fallbacks.add(key, kernel)


def define_op(fn: Callable[..., Any]) -> Operator:
    """Define an operator, which has no kernels yet.

    Args:
        fn: A function that gives the operator its name and signature. Its body never runs.

    Raises:
        TypeError: If `fn` is not callable, or takes `*args` or `**kwargs`.

    Example:
        >>> import towline.kernels
        >>> @towline.kernels.define_op
        ... def scale(x, factor=2): ...
        >>> scale
        <towline operator scale(x, factor=2)>
    """
    return Operator(fn)


class Operator(OperatorBase):
    """A function with a kernel for each case, such as each kind of array.

    A call has the dispatch keys of its arguments, plus those of `include_keys`, less those of
    `exclude_keys`. The kernel of the highest key serves it. `name` is the operator's name.

    Args:
        fn: As for `define_op`, which is the usual way to make an operator.

    Raises:
        DispatchError: From a call that no kernel serves, or whose arrays are on several devices.
        TypeError: From a call whose arguments do not fit the signature.

    Example:
        >>> from towline.kernels import DispatchKey, define_op
        >>> @define_op
        ... def scale(x, factor=2): ...
        >>> @scale.impl(DispatchKey.CPU)
        ... def _(x, factor):
        ...     return x * factor
        >>> scale(21)
        42
    """

    __qualname__: str

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"an operator is defined by a function's signature, not by {fn!r}")
        functools.update_wrapper(self, fn, updated=())
        del self.__wrapped__  # type: ignore[attr-defined]
        self._set_up(Schema(fn, getattr(fn, "__name__", type(fn).__name__)))

    def _set_up(self, schema: Schema) -> None:
        OperatorBase.__init__(self, schema)
        self._positional = -1 if schema.keywords else len(schema.names)
        self._dispatcher = Dispatcher(self, self.__module__, self.name, "_dispatcher")

    @overload
    def impl(self, key: DispatchKey) -> Callable[[KernelFunction | Route], Registration]: ...

    @overload
    def impl(self, key: DispatchKey, kernel: KernelFunction | Route) -> Registration: ...

    def impl(self, key: DispatchKey, kernel: Any = _NOT_GIVEN) -> Any:
        """Register a kernel. The newest registration for a key is the one that counts.

        Args:
            key: The key to serve.
            kernel: A plain callable or a `KernelFunction`. Without it, `impl` is a decorator.

        Returns:
            A handle. Its `remove()`, or the end of its `with` block, undoes the registration.

        Raises:
            TypeError: If `key` is not a key, or the kernel does not fit the signature.

        Example:
            >>> import towline.kernels
            >>> size = towline.kernels.define_op(lambda x: ...)
            >>> with size.impl(towline.kernels.DispatchKey.CPU, abs):
            ...     size(-3)
            3
        """
        checked(key)
        if kernel is _NOT_GIVEN:
            return functools.partial(self.impl, key)
        given = unwrapped(kernel)
        kernel = given if isinstance(given, KernelFunction) else KernelFunction.from_unboxed(given)
        check_fit(kernel, self._dispatcher.schema)
        return self._dispatcher.kernels.add(key, kernel, given)

    def backward(self, fn: Route) -> Registration:
        """Register the function that gives torch's autograd this operator's gradients.

        Args:
            fn: Called as `fn(grad, *args)`, it returns a tuple with a gradient, or `None`, for
                each argument. If the operator has several results, `grad` is a tuple.

        Returns:
            A handle, as `impl` does.

        Raises:
            TypeError: If `fn` does not take `grad` and then the operator's parameters.

        Example:
            >>> import towline.kernels
            >>> double = towline.kernels.define_op(lambda x: ...)
            >>> @double.backward
            ... def _(grad, x):
            ...     return (2 * grad,)
        """
        kernel = KernelFunction.from_boxed(Backward(fn, self._dispatcher.schema))
        return self._dispatcher.kernels.add(DispatchKey.Autograd, kernel, fn)

    def table(self) -> str:
        """Describe, for each key from the highest, the kernel that would serve it and why.

        Example:
            >>> import towline.kernels
            >>> size = towline.kernels.define_op(lambda x: ...)
            >>> _ = size.impl(towline.kernels.DispatchKey.CPU, abs)
            >>> size.table().splitlines()[-1].split()
            ['CPU', 'kernel', 'abs', '(unboxed)']
        """
        rows = resolution.table(self._dispatcher.kernels.current, fallbacks.current)
        return f"{self._dispatcher.schema}\n{rows}"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = self._dispatcher
        if kwargs or len(args) != self._positional:
            args = dispatcher.schema.bind(args, kwargs)
        if records.ceiling or _local_keys():
            return dispatcher.route_in_context(args, records.ceiling, _local_keys())(*args)
        # Fast path, which saves looking at each argument: their types alone often settle it.
        route = dispatcher.by_types.get((*map(type, args),))
        if route is None:
            route = dispatcher.route_by_types(args)
        return route(*args)

    def redispatch(self, keys: DispatchKeySet, /, *args: Any) -> Any:
        """Call the kernel of the highest of `keys`, whatever keys the arguments have.

        Args:
            keys: The keys to choose among. A kernel usually passes `keys.below()`.
            *args: One value for each of the operator's parameters.

        Raises:
            TypeError: If `keys` is not a `DispatchKeySet`, or the number of arguments is wrong.
            DispatchError: If no kernel serves these keys.

        Example:
            >>> from towline.kernels import DispatchKey, DispatchKeySet, define_op
            >>> size = define_op(lambda x: ...)
            >>> _ = size.impl(DispatchKey.Meta, abs)
            >>> size.redispatch(DispatchKeySet([DispatchKey.Meta]), -3)
            3
        """
        dispatcher = self._dispatcher
        if not isinstance(keys, DispatchKeySet) or len(args) != len(dispatcher.schema.names):
            raise TypeError(f"redispatch takes a DispatchKeySet, then all of {dispatcher.schema}")
        return dispatcher.route(to_mask(keys))(*args)

    def redispatch_boxed(self, keys: DispatchKeySet, stack: list[Any]) -> None:
        """Like `redispatch`, for a boxed kernel.

        Args:
            keys: The keys to choose among.
            stack: A list that ends with the arguments. The results replace them.

        Raises:
            TypeError: If the stack holds too few values.
            DispatchError: If no kernel serves these keys.
        """
        schema = self._dispatcher.schema
        schema.push_results(stack, self.redispatch(keys, *schema.pop_arguments(stack)))

    def __reduce__(self) -> tuple[Any, ...]:
        kernels = self._dispatcher.kernels
        if kernels.defining_module():  # later registrations travel with the caller's state
            return _find, (self.__module__, self.name)
        # The kernels are pickled as state, since they may refer to the operator itself.
        return from_schema, (Operator, self._dispatcher.schema), (list(kernels.current.items()),)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._dispatcher.kernels.restore([], state[0])

    def __copy__(self) -> Operator:
        return self

    def __deepcopy__(self, memo: object) -> Operator:
        return self

    def __repr__(self) -> str:
        return f"<towline operator {self._dispatcher.schema}>"


def dispatcher_of(op: Operator) -> Dispatcher:
    return op._dispatcher


def from_schema(kind: type[Op], schema: Schema) -> Op:
    """An operator with no kernels, for unpickling."""
    op = object.__new__(kind)
    op.__qualname__ = schema.name
    op._set_up(schema)
    return op


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
