"""`KernelFunction`: one kernel, with up to three ways to call it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from towline.kernels.keys import DispatchError, DispatchKeySet
from towline.kernels.schema import Schema, Stack, accepts, takes_symbols
from towline.kernels.symbols import guarded

if TYPE_CHECKING:
    from towline.kernels.operators import Operator

Boxed = Callable[["Operator", DispatchKeySet, list[Any]], object]


def _check(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"a kernel must be callable, not {fn!r}")
    if inspect.iscoroutinefunction(fn):
        raise TypeError("a kernel must be a plain function; an `async def` can be a graph's node")


class KernelFunction:
    """A boxed, an unboxed and a symbolic unboxed entry point. With none, it is invalid."""

    __slots__ = ("_boxed", "_sym_unboxed", "_unboxed")

    def __init__(
        self,
        *,
        boxed: Boxed | None = None,
        unboxed: Callable[..., Any] | None = None,
        sym_unboxed: Callable[..., Any] | None = None,
    ) -> None:
        for entry in (boxed, unboxed, sym_unboxed):
            if entry is not None:
                _check(entry)
        if boxed is not None and not accepts(boxed, "op", "keys", "stack"):
            raise TypeError("a boxed kernel must take (op, keys, stack) or (op, stack)")
        self._boxed, self._unboxed, self._sym_unboxed = boxed, unboxed, sym_unboxed

    @classmethod
    def from_boxed(cls, fn: Callable[..., object]) -> KernelFunction:
        """From `fn(op, keys, stack)` or `fn(op, stack)`, which swaps arguments for results."""
        _check(fn)
        return cls(boxed=_WithoutKeys(fn) if _wants_no_keys(fn) else fn)

    @classmethod
    def from_unboxed(cls, fn: Callable[..., Any]) -> KernelFunction:
        """From any plain callable. It is symbolic if a parameter is annotated with `SymInt`."""
        _check(fn)
        return cls(sym_unboxed=fn) if takes_symbols(fn) else cls(unboxed=fn)

    @classmethod
    def fallthrough(cls) -> KernelFunction:
        """Has the dispatcher skip this key, at no cost to the call."""
        return cls(boxed=_fallthrough)

    @classmethod
    def ambiguous_autograd_other(cls) -> KernelFunction:
        return cls(boxed=_ambiguous_autograd_other)

    @classmethod
    def named_not_supported(cls) -> KernelFunction:
        return cls(boxed=_named_not_supported)

    def is_valid(self) -> bool:
        return self._boxed is not None or self.is_valid_unboxed() or self.is_valid_sym_unboxed()

    def is_valid_unboxed(self) -> bool:
        return self._unboxed is not None

    def is_valid_sym_unboxed(self) -> bool:
        return self._sym_unboxed is not None

    def is_fallthrough(self) -> bool:
        return self._boxed is _fallthrough

    def call(self, op: Operator, keys: DispatchKeySet, /, *args: Any) -> Any:
        """Call it with one argument for each of the operator's parameters."""
        return self._entry(op, keys)(*args)

    def call_boxed(self, op: Operator, keys: DispatchKeySet, stack: list[Any]) -> None:
        """Replace the arguments on top of `stack` with the results."""
        schema = op._schema
        if self._boxed is not None:
            self._boxed(op, keys, stack)
            return
        # An unboxed kernel's boxed form. A symbolic one also takes plain ints.
        fn = self._plain(schema) or schema.positional(self._sym_unboxed or _invalid)
        schema.push_results(stack, fn(*schema.pop_arguments(stack)))

    def _plain(self, schema: Schema) -> Callable[..., Any] | None:
        if schema.symbolic and self._sym_unboxed is not None:
            return schema.positional(self._sym_unboxed)
        if self._unboxed is None:
            return None
        fn, symbolic = schema.positional(self._unboxed), schema.symbolic
        if not symbolic:
            return fn
        return lambda *args: fn(*[guarded(a) if i in symbolic else a for i, a in enumerate(args)])

    def _entry(self, op: Operator, keys: DispatchKeySet) -> Callable[..., Any]:
        """The quickest way to call it. For most kernels that is the user's function itself."""

        def boxing(*args: Any) -> Any:
            stack = Stack(args)
            self.call_boxed(op, keys, stack)
            return op._schema.result_of(stack)

        return self._plain(op._schema) or boxing

    def _fit(self, schema: Schema | None) -> None:
        """Refuse what cannot serve `schema`, or with `None`, every operator."""
        if not self.is_valid():
            raise TypeError("an empty KernelFunction() cannot be registered")
        if schema is None and self._boxed is None:
            raise TypeError("a fallback serves every operator, so it must be a boxed kernel")
        for fn in (self._unboxed, self._sym_unboxed):
            if schema and fn is not None:
                schema.check(fn)

    def __repr__(self) -> str:
        entries = {"boxed": self._boxed, "unboxed": self._unboxed, "symbolic": self._sym_unboxed}
        kinds = [kind for kind, fn in entries.items() if fn is not None]
        if not kinds:
            return "invalid"
        fn = getattr(entries[kinds[0]], "_fn", entries[kinds[0]])
        if fn in (_fallthrough, _ambiguous_autograd_other, _named_not_supported):
            return str(fn.__name__[1:])
        return f"{getattr(fn, '__name__', type(fn).__name__)} ({', '.join(kinds)})"


def _wants_no_keys(fn: Callable[..., object]) -> bool:
    return accepts(fn, "op", "stack") and not accepts(fn, "op", "keys", "stack")


class _WithoutKeys:
    def __init__(self, fn: Callable[..., object]) -> None:
        self._fn = fn

    def __call__(self, op: Operator, keys: DispatchKeySet, stack: list[Any]) -> None:
        self._fn(op, stack)


def _invalid(*args: object, **kwargs: object) -> NoReturn:
    raise DispatchError("an empty KernelFunction() cannot be called")


def _fallthrough(op: Operator, keys: DispatchKeySet, stack: list[Any]) -> None:
    op.redispatch_boxed(keys.below(), stack)  # only when called by hand


def _ambiguous_autograd_other(op: Operator, keys: DispatchKeySet, stack: list[Any]) -> NoReturn:
    raise DispatchError(
        f"operator {op.name!r} has a Composite kernel, and a kernel for a back end that shares "
        "AutogradOther. The Composite one would give gradients but bypass the back end's, so "
        "neither is chosen: register a kernel for DispatchKey.AutogradOther"
    )


def _named_not_supported(op: Operator, keys: DispatchKeySet, stack: list[Any]) -> NoReturn:
    raise DispatchError(
        f"operator {op.name!r} does not handle labelled arrays, and would lose or misalign their "
        "labels: pass `array.data`, or register a kernel or a fallthrough for DispatchKey.Named"
    )
