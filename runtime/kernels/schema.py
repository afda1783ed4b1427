"""An operator's schema, read from a signature, and whether a kernel fits it."""

from __future__ import annotations

import inspect
import operator
import re
import typing
from collections.abc import Callable, Sized
from inspect import Parameter
from typing import Any, cast


def _annotation(written: Any, fn: object) -> Any:
    """An annotation as an object. One that names something missing stays text."""
    if not isinstance(written, str):
        return written
    try:
        return eval(written, getattr(inspect.unwrap(fn), "__globals__", {}))  # type: ignore[arg-type]
    except Exception:
        return written


def _is_symbolic(parameter: Parameter, fn: object) -> bool:
    return bool(re.search(r"\bSymInt\b", str(_annotation(parameter.annotation, fn))))


def signature_of(fn: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(fn)
    except (TypeError, ValueError):  # many functions written in C have none
        return None


def takes_symbols(fn: Callable[..., Any]) -> bool:
    signature = signature_of(fn)
    return bool(signature and any(_is_symbolic(p, fn) for p in signature.parameters.values()))


def accepts(fn: Callable[..., Any], *args: object, **kwargs: object) -> bool:
    try:
        (signature_of(fn) or _ANYTHING).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


class Stack(list[Any]):
    """Remembers the last result, so that a named tuple survives a trip through a boxed kernel."""

    whole: tuple[Any, list[Any]] = None, []


class Schema:
    """A call's arguments are one value for each parameter, in order, with defaults filled in."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        signature = inspect.signature(fn)
        parameters = list(signature.parameters.values())
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise TypeError(f"operator {name!r} cannot take *args or **kwargs; take a list instead")
        self.name = name
        self.names = tuple(p.name for p in parameters)
        self.keywords = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        self.symbolic = tuple(i for i, p in enumerate(parameters) if _is_symbolic(p, fn))
        # Annotations would only make it hard to pickle.
        bare = [p.replace(annotation=Parameter.empty) for p in parameters]
        self.signature = inspect.Signature(bare)
        self._defaults = tuple(p.default for p in parameters if p.default is not p.empty)
        returned = _annotation(signature.return_annotation, fn)
        members = typing.get_args(returned) if typing.get_origin(returned) is tuple else ()
        self.returns = 0 if returned is None else 1
        if len(members) > 1 and ... not in members:
            self.returns = len(members)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        missing = len(self.names) - len(args)
        if not kwargs and not self.keywords and 0 < missing <= len(self._defaults):
            return args + self._defaults[-missing:]  # saves the microseconds of `Signature.bind`
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"operator {self}: {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def positional(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, taking even the keyword-only arguments by position."""
        if not self.keywords:
            return fn
        split, keywords = len(self.names) - len(self.keywords), self.keywords
        return lambda *args: fn(*args[:split], **dict(zip(keywords, args[split:], strict=True)))

    def check(self, fn: Callable[..., Any]) -> None:
        """Refuse an unboxed kernel that could not be called with this schema's arguments."""
        plain = self.names[: len(self.names) - len(self.keywords)]
        signature = signature_of(fn)
        inputs = getattr(fn, "nin", None)  # of a ufunc, or of CuPy's kernels
        theirs = tuple(signature.parameters)[: len(plain)] if signature else plain
        if type(fn).__name__ == "RawKernel":
            problem = "a RawKernel needs a grid, so wrap it in a function that launches it"
        elif isinstance(inputs, int) and inputs != len(plain):
            problem = f"it has {inputs} inputs"
        elif not accepts(fn, *plain, **dict.fromkeys(self.keywords)):
            problem = f"it takes {signature}"
        elif theirs != plain and set(theirs) == set(plain):
            problem = f"it takes the same names in another order, {signature}"
        else:
            return
        raise TypeError(f"the kernel does not fit operator {self}: {problem}")

    def pop_arguments(self, stack: list[Any]) -> list[Any]:
        start = len(stack) - len(self.names)
        if start < 0:
            raise TypeError(f"operator {self} needs {len(self.names)} values on the stack")
        args, stack[start:] = stack[start:], []
        return args

    def push_results(self, stack: list[Any], result: Any) -> None:
        if self.returns == 1:
            stack.append(result)
            return
        if self.returns and (not isinstance(result, Sized) or len(result) != self.returns):
            raise TypeError(f"a kernel of {self} must return a tuple of {self.returns} results")
        members = list(cast("Any", result)) if self.returns else []
        stack += members
        if isinstance(stack, Stack):
            stack.whole = result, members

    def result_of(self, stack: Stack) -> Any:
        if len(stack) != self.returns:
            raise TypeError(
                f"a boxed kernel of {self} left {len(stack)} values on the stack; it must pop "
                f"the {len(self.names)} arguments and push {self.returns} results"
            )
        whole, members = stack.whole
        if len(members) == len(stack) and all(map(operator.is_, members, stack)):
            return whole
        return stack[0] if self.returns == 1 else tuple(stack) or None

    def __str__(self) -> str:
        return f"{self.name}{self.signature}"


class OperatorBase:
    """The part of `Operator` that kernels use, so that their modules need not import it."""

    redispatch: Callable[..., Any]
    redispatch_boxed: Callable[..., None]

    def __init__(self, schema: Schema) -> None:
        self.name, self.__signature__, self._schema = schema.name, schema.signature, schema

    @property
    def arity(self) -> int:
        """The number of parameters, and so of the values that a boxed kernel pops."""
        return len(self._schema.names)


schema_of: Callable[[OperatorBase], Schema] = operator.attrgetter("_schema")
