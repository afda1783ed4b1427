"""A copy of a function in which some global names mean something else.

NumPy asks no proxy about `np.zeros(n)`, and Python asks none about `math.sqrt(n)`. So a trace runs
a copy of the function, and of the user's functions that it calls, in which those are replaced. No
module is changed, so other threads notice nothing. A name is replaced only if the code does nothing
but call it, so that `dtype=float` and `fn is math.exp` mean what they did.
"""

from __future__ import annotations

import builtins
import dis
import functools
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from towline.fusion.frontend import user_code

Replace = Callable[[Any], Any]  # gives a callable's replacement, or `None`
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _is_looped_over(steps: list[dis.Instruction], at: int) -> bool:
    """Whether the result of calling what is loaded at `at` goes straight to a `for`."""

    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    calls = (
        i
        for i in range(at, len(steps))
        if steps[i].opname == "CALL" and start(steps[i]) == start(steps[at])
    )
    return steps[next(calls, at - 1) + 1].opname == "GET_ITER"


@functools.lru_cache(256)
def _not_only_called(code: CodeType) -> frozenset[str] | None:
    """Such names and attributes. `None` if it assigns to a global, which a copy would hide."""
    found = set()
    for each in _codes(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or step.argval == "globals":
                return None
            if step.opname in ("STORE_DEREF", "DELETE_DEREF"):
                found.add(step.argval)
            if step.opname not in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"):
                continue
            end = at + 1
            while steps[end].opname in _ATTRIBUTES:
                end += 1
            if step.argval == "range" and not _is_looped_over(steps, at):
                found.add("range")
            # The compiler marks what it will call with a NULL on the stack.
            beside = steps[end if sys.version_info >= (3, 13) else at - 1]
            marks = [s for s in steps[at:end] if s.opname == "LOAD_METHOD" or "NULL" in s.argrepr]
            if not marks and beside.opname != "PUSH_NULL":
                found.add(steps[end - 1].argval)
    return frozenset(found)


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any], find: Callable[[str, Any], Any]) -> None:
        super().__init__({name: real[name] for name in [*real] if name.startswith("__")})
        self._real, self._find = real, find

    def __missing__(self, name: str) -> Any:
        return self._find(name, self._real[name] if name in self._real else vars(builtins)[name])


class _Module:
    def __init__(self, real: ModuleType, find: Callable[[str, Any], Any]) -> None:
        self._real, self._find = real, find

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        return own["_find"](name, getattr(own["_real"], name))


class Namespace:
    """`notice` is given each global, default and closure's variable that the copies may use."""

    def __init__(self, replace: Replace, notice: Callable[[Any], None], home: str) -> None:
        self._replacement, self._notice, self._home = replace, notice, home
        self._copies: dict[FunctionType, FunctionType] = {}

    def copy(self, fn: Any) -> Any:
        if type(fn) is not FunctionType or (kept := _not_only_called(fn.__code__)) is None:
            return fn
        if fn in self._copies:
            return self._copies[fn]
        find = functools.partial(self._find, kept)
        self._copies[fn] = fn  # for a closure that calls itself
        cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
        closure = tuple([_cell(name, cell, find) for name, cell in cells])
        made = FunctionType(
            fn.__code__, _Globals(fn.__globals__, find), fn.__name__, fn.__defaults__, closure
        )
        made.__kwdefaults__, made.__dict__ = fn.__kwdefaults__, fn.__dict__
        self._copies[fn] = made
        for value in [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]:
            self._notice(value)
        return made

    def _find(self, kept: frozenset[str], name: str, value: Any) -> Any:
        self._notice(value)
        if name in kept or (value is range and name != "range"):
            return value
        if type(value) is ModuleType:
            return _Module(value, functools.partial(self._find, kept))
        if replacement := self._replacement(value):
            return replacement
        is_users = type(value) is FunctionType and user_code.is_users(value.__globals__, self._home)
        return self.copy(value) if is_users else value


def _cell(name: str, cell: CellType, find: Callable[[str, Any], Any]) -> CellType:
    try:
        value = cell.cell_contents
    except ValueError:  # the variable has no value yet
        return cell
    return cell if (found := find(name, value)) is value else CellType(found)
