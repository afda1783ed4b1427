"""`fuse`: an operator whose CPU and CUDA kernels are generated from a function of NumPy code."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from towline.fusion.execution.program import Program, Shortcut
from towline.fusion.execution.segment import SIZES, VARIANTS, Backend, Ledger, remember
from towline.fusion.frontend.calls import Mismatch, is_array, leaves
from towline.fusion.frontend.proxies import Proxy
from towline.fusion.frontend.tracing import is_number
from towline.guards.errors import TowlineError
from towline.kernels import DispatchKey, Operator
from towline.kernels.arrays import arrays_in
from towline.kernels.schema import Schema

_ndarray = np.ndarray
_CODE = type, FunctionType, ModuleType, np.ufunc, Operator, type(np.sum), type(...)


class CacheInfo(NamedTuple):
    traces: int
    analyses: int
    compilations: int


@functools.cache
def _cpu() -> Backend:
    try:
        from towline.fusion.execution.cpu import CPUBackend
    except ModuleNotFoundError as error:
        raise TowlineError(f"fuse needs {error.name}: install towline[fusion]") from error
    return CPUBackend()


@functools.cache
def _cuda() -> Backend:
    from towline.fusion.execution.cuda import CUDABackend

    return CUDABackend()


class Engine:
    """One function's programs for one back end. It is the operator's kernel."""

    def __init__(
        self, fn: Callable[..., Any], backend: Callable[[], Backend], ledger: Ledger
    ) -> None:
        self.__name__ = "fused"
        self._fn, self._backend, self._ledger = fn, backend, ledger
        self._by_pattern: dict[object, list[Program]] = {}
        self._by_shape: dict[object, list[Program]] = {}  # the same lists, quicker to find
        self._shortcuts: dict[object, Shortcut | None] = {}

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if keywords:
            args = (*args, *keywords.values())
        key = tuple(
            [(a.shape, a.strides, a.dtype) if type(a) is _ndarray else _key(a) for a in args]
        )
        if shortcut := self._shortcuts.get(key):
            return shortcut(args)
        tried = [*self._by_shape.get(key, ())]
        for program in tried:
            try:
                result = program(args)
            except Mismatch:
                continue
            if key not in self._shortcuts:  # at a size's second call, since many have only one
                fixed = all(type(arg) is _ndarray for arg in args)
                with self._ledger.lock:
                    remember(self._shortcuts, key, program.shortcut(args) if fixed else None, SIZES)
            return result
        if any(isinstance(leaf, Proxy) for leaf in leaves(args)):  # inside another's trace
            return self._fn(*args)
        return self.run(args, key, tried)

    def run(self, args: Sequence[Any], key: object, tried: Any = (), report: Any = None) -> Any:
        backend, tried = self._backend(), list(tried)
        pattern = tuple([_pattern(arg, backend) for arg in args])
        for _ in range(VARIANTS + 2):
            with self._ledger.lock:
                programs = self._by_pattern.get(pattern)
                if programs is None:
                    programs = remember(self._by_pattern, pattern, [], VARIANTS)
                program = next((each for each in programs if each not in tried), None)
                if program is None:
                    program = Program(self._fn, args, backend, self._ledger)
                    programs[:] = [program, *programs[: VARIANTS - 1]]
                if key is not None:
                    remember(self._by_shape, key, programs, SIZES)
            try:
                return program(args, report)
            except Mismatch:
                tried.append(program)
                if report:
                    report.clear()
        raise TowlineError(
            "a library's call gives another type or shape each time; make it outside"
        )


def _key(arg: Any) -> object:
    kind = type(arg)
    if kind is float or kind is int or is_number(arg) or isinstance(arg, Proxy):
        return kind
    if is_array(arg):
        return kind, arg.shape, arg.dtype
    if isinstance(arg, tuple | list) and not arrays_in(arg):
        return kind, repr(arg)
    # An object that is equal only to itself, such as a random generator, may change unnoticed.
    by_identity: object = object.__hash__
    steady = arg is None or kind.__hash__ is not by_identity or isinstance(arg, _CODE)
    if arrays_in([arg]) or kind.__hash__ is None or not steady:
        raise TypeError(
            "a fused function takes NumPy or CuPy arrays, one to a parameter, numbers, and "
            f"immutable settings, not a {kind.__module__}.{kind.__qualname__} like this"
        )
    return kind, arg


def _pattern(arg: Any, backend: Backend) -> object:
    if not is_array(arg):
        return _key(arg)
    if not isinstance(arg, backend.library.ndarray):
        raise TypeError(
            f"the {backend.name} kernel of a fused function takes {backend.library.__name__}'s "
            "arrays; pass a host array of no dimensions as a number"
        )
    return arg.dtype, tuple([size == 1 for size in arg.shape])


class Fused(Operator):
    def __init__(self, fn: Callable[..., Any]) -> None:
        if isinstance(fn, np.ufunc):
            raise TypeError(f"fuse needs a function written in Python: lambda x: {fn.__name__}(x)")
        super().__init__(fn)
        if self._schema.names[:1] == ("self",):
            raise TypeError("fuse cannot take a method; give a plain function the arrays it needs")
        self._token = os.urandom(8)
        self._install(fn)

    def _install(self, fn: Callable[..., Any]) -> None:
        self._fn, self._ledger = fn, Ledger()
        plain = self._schema.positional(fn)
        self._engines = Engine(plain, _cpu, self._ledger), Engine(plain, _cuda, self._ledger)
        self.impl(DispatchKey.CPU, self._engines[0])
        self.impl(DispatchKey.CUDA, self._engines[1])
        _everywhere.add(self._ledger)

    def cache_info(self) -> CacheInfo:
        """How often this process has had to trace, analyse and compile the function."""
        return CacheInfo(self._ledger.traces, self._ledger.analyses, self._ledger.compilations)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Make the call, and describe its segments, their heuristics and their code."""
        args = self._schema.bind(args, kwargs)
        on_gpu = any(is_array(arg) and not isinstance(arg, _ndarray) for arg in args)
        report: list[str] = []
        self._engines[on_gpu].run(args, None, report=report)
        return "\n".join(f"segment {number}: {text}" for number, text in enumerate(report, 1))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._kernels._home():
            return super().__reduce__()
        added = [p for p in self._kernels.now.items() if not isinstance(p[1]._unboxed, Engine)]
        return _receive, (self._token, self._schema), (added, self._fn)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if not hasattr(self, "_fn"):
            self._install(state[1])
        super().__setstate__(state)


_received: dict[bytes, Fused] = {}  # so that a worker compiles once, not for each task
_everywhere: weakref.WeakSet[Ledger] = weakref.WeakSet()


def _receive(token: bytes, schema: Schema) -> Fused:
    if (known := _received.get(token)) is None:
        known = remember(_received, token, object.__new__(Fused), SIZES)
        known.__qualname__, known._token = schema.name, token
        known._set_up(schema)
    return known


def _after_fork() -> None:
    for ledger in _everywhere:
        ledger.lock = Ledger().lock


os.register_at_fork(after_in_child=_after_fork)
