"""`Fused`: an operator whose CPU and CUDA kernels are generated from a function of NumPy code."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from contextlib import nullcontext
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from towline.fusion.execution.caches import SIZES, CacheState, remember
from towline.fusion.execution.engine import Engine, cpu_backend, cuda_backend
from towline.fusion.execution.plain import Heading
from towline.fusion.frontend.calls import is_array
from towline.guards.cuda import devices
from towline.guards.locks import new_lock
from towline.kernels import DispatchKey, KernelFunction
from towline.kernels.keys import CUDA_BIT
from towline.kernels.operators import Operator, dispatcher_of, from_schema
from towline.kernels.schema import Schema, schema_of

_received: dict[bytes, Fused] = {}  # so that a worker compiles once, not for each task
_received_lock = new_lock()


class CacheInfo(NamedTuple):
    traces: int
    analyses: int
    compilations: int


class Fused(Operator):
    """What `fuse` returns."""

    def __init__(self, fn: Callable[..., Any], strict: bool = False) -> None:
        if isinstance(fn, np.ufunc):
            raise TypeError(f"fuse needs a function written in Python: lambda x: {fn.__name__}(x)")
        super().__init__(_as_called(fn))
        if schema_of(self).names[:1] == ("self",):
            raise TypeError("fuse cannot take a method; give a plain function the arrays it needs")
        self._token = os.urandom(8)
        self._install(fn, strict)

    def _install(self, fn: Callable[..., Any], strict: bool) -> None:
        self._fn, self._strict, self._state = fn, strict, CacheState()
        self._engines = [
            Engine(fn, backend, self._state, strict, schema_of(self).positional)
            for backend in (cpu_backend, cuda_backend)
        ]
        self._generated = cpu, cuda = [KernelFunction(unboxed=engine) for engine in self._engines]
        self.impl(DispatchKey.CPU, cpu)
        self.impl(DispatchKey.CUDA, cuda)

    def cache_info(self) -> CacheInfo:
        """Count how often this process has traced, analysed and compiled the function."""
        return CacheInfo(self._state.traces, self._state.analyses, self._state.compilations)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Make a call, and describe its segments, their heuristics and their code.

        If the function runs unfused, the text starts with the reason and the line. The call is a
        real one, so it changes the arguments that the function writes into.

        Args:
            *args: The call's arguments.
            **kwargs: Its keyword arguments.

        Raises:
            FusionError: If the function cannot take an argument, or is strict and cannot be traced.

        Example:
            >>> import llvmlite, numpy as np
            >>> towline.fuse(lambda x: x * x + 1).explain(np.ones(3)).splitlines()[0]
            'segment 1: fused, pointwise scheduler: mul add'
        """
        args = schema_of(self).bind(args, kwargs)
        on_gpu = any(is_array(arg) and not isinstance(arg, np.ndarray) for arg in args)
        index = dispatcher_of(self).device(args, CUDA_BIT) if on_gpu else None
        with nullcontext() if index is None else devices.driver().on(index):
            report = self._engines[on_gpu].explain(args)
        headings = [note for note in report if isinstance(note, Heading)]
        notes = dict.fromkeys(report[len(headings) :])  # a loop repeats them
        segments = list(enumerate([note.partition("\n\n") for note in notes], 1))
        summaries = [f"segment {number}: {summary}" for number, (summary, _, _) in segments]
        codes = [
            f"\nthe code of segment {number}:\n{code}" for number, (_, _, code) in segments if code
        ]
        return "\n".join([*headings, *summaries, *codes])

    def __reduce__(self) -> tuple[Any, ...]:
        kernels = dispatcher_of(self).kernels
        if kernels.defining_module():
            return super().__reduce__()
        added = [pair for pair in kernels.current.items() if pair[1] not in self._generated]
        return _receive, (self._token, schema_of(self)), (added, self._fn, self._strict)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with _received_lock:
            if not hasattr(self, "_fn"):
                self._install(*state[1:])
        super().__setstate__(state)


def _as_called(fn: Any) -> Any:
    """A decorator's wrapper may take other parameters than the function that it wraps."""
    if type(fn) is not FunctionType or not hasattr(fn, "__wrapped__"):
        return fn
    if fn.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return fn
    model: Any = functools.wraps(fn)(lambda: None)
    model.__signature__ = inspect.signature(fn, follow_wrapped=False)
    return model


def _receive(token: bytes, schema: Schema) -> Fused:
    with _received_lock:
        if (known := _received.get(token)) is None:
            known = remember(_received, token, from_schema(Fused, schema), SIZES)
            known._token = token
    return known
