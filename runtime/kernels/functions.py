"""`KernelFunction`: one kernel, with up to three ways to call it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from towline.kernels.keys import DispatchError, DispatchKeySet
from towline.kernels.schema import OperatorBase, Schema, Stack, accepts, schema_of, takes_symbols
from towline.kernels.symbols import concrete

Boxed = Callable[[Any, DispatchKeySet, list[Any]], object]
Unboxed = Callable[..., Any]


def _check(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"a kernel must be callable, not {fn!r}")
    if inspect.iscoroutinefunction(fn):
        raise TypeError("a kernel must be a plain function; an `async def` can be a graph's node")


class KernelFunction:
    """One kernel, with up to three entry points. With none, it is invalid.

    Args:
        boxed: A function `(op, keys, stack)` that pops `op.arity` arguments from the list `stack`
            and pushes the results. One such function can serve any operator.
        unboxed: A function of the operator's own parameters. Each `SymInt` reaches it as an int.
        sym_unboxed: Like `unboxed`, but it receives each `SymInt` as it is.

    Raises:
        TypeError: If one is not callable or is an `async def`, or `boxed` takes other parameters.

    Example:
        >>> import towline.kernels
        >>> kernel = towline.kernels.KernelFunction(unboxed=abs)
        >>> kernel, kernel.is_valid_unboxed(), kernel.is_fallthrough()
        (abs (unboxed), True, False)
    """

    __slots__ = ("_boxed", "_sym_unboxed", "_unboxed")

    def __init__(
        self,
        *,
        boxed: Boxed | None = None,
        unboxed: Unboxed | None = None,
        sym_unboxed: Unboxed | None = None,
    ) -> None:
        for entry in (boxed, unboxed, sym_unboxed):
            if entry is not None:
                _check(entry)
        if boxed is not None and not accepts(boxed, "op", "keys", "stack"):
            raise TypeError("a boxed kernel must take (op, keys, stack) or (op, stack)")
        self._boxed, self._unboxed, self._sym_unboxed = boxed, unboxed, sym_unboxed

    @classmethod
    def from_boxed(cls, fn: Callable[..., object]) -> KernelFunction:
        """Make a kernel from a function that replaces the arguments on a stack with the results.

        Args:
            fn: Any callable that takes `(op, keys, stack)` or `(op, stack)`.

        Raises:
            TypeError: If it takes neither, or is an `async def`.

        Example:
            >>> import towline.kernels
            >>> towline.kernels.KernelFunction.from_boxed(lambda op, stack: None)
            <lambda> (boxed)
        """
        _check(fn)
        no_keys = accepts(fn, "op", "stack") and not accepts(fn, "op", "keys", "stack")
        return cls(boxed=_WithoutKeys(fn) if no_keys else fn)

    @classmethod
    def from_unboxed(cls, fn: Unboxed) -> KernelFunction:
        """Make a kernel from a function of the operator's own parameters.

        Args:
            fn: Any callable. It is symbolic if a parameter is annotated with `SymInt`.

        Raises:
            TypeError: If it is not callable, or is an `async def`.

        Example:
            >>> import towline.kernels
            >>> towline.kernels.KernelFunction.from_unboxed(abs)
            abs (unboxed)
        """
        _check(fn)
        return cls(sym_unboxed=fn) if takes_symbols(fn) else cls(unboxed=fn)

    @classmethod
    def fallthrough(cls) -> KernelFunction:
        """Make a kernel that has the dispatcher skip its key, at no cost to the call."""
        return cls(boxed=_fallthrough)

    @classmethod
    def ambiguous_autograd_other(cls) -> KernelFunction:
        """Make a kernel that raises `DispatchError`, and asks for an `AutogradOther` kernel."""
        return cls(boxed=_ambiguous_autograd_other)

    @classmethod
    def named_not_supported(cls) -> KernelFunction:
        """Make a kernel that raises `DispatchError`, since labelled arrays are not handled."""
        return cls(boxed=_named_not_supported)

    def is_valid(self) -> bool:
        """Whether it has any entry point."""
        return self._boxed is not None or self.is_valid_unboxed() or self.is_valid_sym_unboxed()

    def is_valid_unboxed(self) -> bool:
        """Whether it has an unboxed entry point."""
        return self._unboxed is not None

    def is_valid_sym_unboxed(self) -> bool:
        """Whether it has a symbolic unboxed entry point."""
        return self._sym_unboxed is not None

    def is_fallthrough(self) -> bool:
        """Whether `fallthrough()` made it."""
        return self._boxed is _fallthrough

    def call(self, op: OperatorBase, keys: DispatchKeySet, /, *args: Any) -> Any:
        """Call the kernel directly, through the best entry point that it has.

        That is the symbolic one if the operator has symbolic sizes, otherwise the unboxed one,
        otherwise the boxed one.

        Args:
            op: The operator that the kernel serves.
            keys: The call's keys, which a boxed entry point receives.
            *args: One value for each of the operator's parameters.

        Raises:
            DispatchError: If the kernel is invalid.
            TypeError: If a boxed entry point leaves the wrong number of results.

        Example:
            >>> from towline.kernels import DispatchKeySet, KernelFunction, define_op
            >>> op = define_op(lambda x: ...)
            >>> KernelFunction(unboxed=abs).call(op, DispatchKeySet(), -3)
            3
        """
        return entry_point(self, op, keys)(*args)

    def call_boxed(self, op: OperatorBase, keys: DispatchKeySet, stack: list[Any]) -> None:
        """Call any valid kernel with its arguments on a stack.

        Args:
            op: The operator that the kernel serves.
            keys: The call's keys, which a boxed entry point receives.
            stack: A list that ends with the arguments. The results replace them.

        Raises:
            DispatchError: If the kernel is invalid.
            TypeError: If the stack holds too few values.

        Example:
            >>> from towline.kernels import DispatchKeySet, KernelFunction, define_op
            >>> op, stack = define_op(lambda x: ...), [-3]
            >>> KernelFunction(unboxed=abs).call_boxed(op, DispatchKeySet(), stack)
            >>> stack
            [3]
        """
        if self._boxed is not None:
            self._boxed(op, keys, stack)
            return
        schema = schema_of(op)
        # An unboxed kernel's boxed form. A symbolic one also takes plain ints.
        fn = _unboxed_entry(self, schema) or schema.positional(self._sym_unboxed or _invalid)
        schema.push_results(stack, fn(*schema.pop_arguments(stack)))

    def __repr__(self) -> str:
        entries = {"boxed": self._boxed, "unboxed": self._unboxed, "symbolic": self._sym_unboxed}
        kinds = [kind for kind, fn in entries.items() if fn is not None]
        if not kinds:
            return "invalid"
        fn = getattr(entries[kinds[0]], "_fn", entries[kinds[0]])
        if fn in (_fallthrough, _ambiguous_autograd_other, _named_not_supported):
            return str(fn.__name__[1:])
        return f"{getattr(fn, '__name__', type(fn).__name__)} ({', '.join(kinds)})"


def _unboxed_entry(kernel: KernelFunction, schema: Schema) -> Unboxed | None:
    if schema.symbolic and kernel._sym_unboxed is not None:
        return schema.positional(kernel._sym_unboxed)
    if kernel._unboxed is None:
        return None
    fn, symbolic = schema.positional(kernel._unboxed), schema.symbolic
    if not symbolic:
        return fn
    return lambda *args: fn(*[concrete(a) if i in symbolic else a for i, a in enumerate(args)])


def entry_point(kernel: KernelFunction, op: OperatorBase, keys: DispatchKeySet) -> Unboxed:
    """The quickest way to call a kernel. For most, that is the user's function itself."""
    schema = schema_of(op)

    def boxing(*args: Any) -> Any:
        stack = Stack(args)
        kernel.call_boxed(op, keys, stack)
        return schema.result_of(stack)

    return _unboxed_entry(kernel, schema) or boxing


def check_fit(kernel: KernelFunction, schema: Schema | None) -> None:
    """Refuse a kernel that cannot serve `schema`, or with `None`, every operator."""
    if not kernel.is_valid():
        raise TypeError("an empty KernelFunction() cannot be registered")
    if schema is None and kernel._boxed is None:
        raise TypeError("a fallback serves every operator, so it must be a boxed kernel")
    for fn in (kernel._unboxed, kernel._sym_unboxed):
        if schema and fn is not None:
            schema.check(fn)


class _WithoutKeys:
    def __init__(self, fn: Callable[..., object]) -> None:
        self._fn = fn

    def __call__(self, op: OperatorBase, keys: DispatchKeySet, stack: list[Any]) -> None:
        self._fn(op, stack)


def _invalid(*args: object, **kwargs: object) -> NoReturn:
    raise DispatchError("an empty KernelFunction() cannot be called")


def _fallthrough(op: OperatorBase, keys: DispatchKeySet, stack: list[Any]) -> None:
    op.redispatch_boxed(keys.below(), stack)  # only when called by hand


def _ambiguous_autograd_other(op: OperatorBase, keys: DispatchKeySet, stack: list[Any]) -> NoReturn:
    raise DispatchError(
        f"operator {op.name!r} has a Composite kernel, and a kernel for a back end that shares "
        "AutogradOther. The Composite one would give gradients but bypass the back end's, so "
        "neither is chosen: register a kernel for DispatchKey.AutogradOther"
    )


def _named_not_supported(op: OperatorBase, keys: DispatchKeySet, stack: list[Any]) -> NoReturn:
    raise DispatchError(
        f"operator {op.name!r} does not handle labelled arrays, and would lose or misalign their "
        "labels: pass `array.data`, or register a kernel or a fallthrough for DispatchKey.Named"
    )
