"""`Engine`: finds the program that fits a call, or traces a new one. `caches` has the locking."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from traceback import walk_stack
from typing import Any

from numpy import ndarray

from towline.fusion.errors import FusionError, UnsupportedArgument
from towline.fusion.execution.caches import SIZES, VARIANTS, CacheState, llvm_lock, remember
from towline.fusion.execution.program import Program, Shortcut
from towline.fusion.execution.segment import Backend
from towline.fusion.frontend.cache_keys import key_of
from towline.fusion.frontend.calls import Mismatch, is_array
from towline.fusion.frontend.proxies import has_proxies
from towline.guards.context import compatibility
from towline.guards.errors import TowlineError

Key = tuple[object, ...]


@functools.cache
def cpu_backend() -> Backend:
    with llvm_lock:
        try:
            from towline.fusion.execution.cpu import CPUBackend
        except ModuleNotFoundError as error:
            raise TowlineError(f"fuse needs {error.name}: install towline[fusion]") from error
        backend = CPUBackend()
    compatibility.check_version("llvmlite", "`fuse`")
    return backend


@functools.cache
def cuda_backend() -> Backend:
    from towline.fusion.execution.cuda import CUDABackend

    return CUDABackend()


class Engine:
    """One function's programs for one back end. It is the operator's kernel.

    A call's *key* describes all its arguments. Its *pattern* is the key without sizes and strides,
    so calls with one pattern can share a trace, as far as the trace's guards allow.
    """

    def __init__(self, fn: Any, backend: Callable[[], Backend], cache: CacheState) -> None:
        self.__name__ = "fused"
        self._fn, self._backend, self._state = fn, backend, cache
        self._by_pattern: dict[Key, list[Program]] = {}
        self._by_key: dict[Key, list[Program]] = {}  # the same lists, quicker to find
        self._shortcuts: dict[Key, Shortcut | None] = {}
        self._uncached = 0  # traces in a row that could not be kept

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if keywords:
            args = (*args, *keywords.values())
        # `key_of` is inlined for arrays, which saves a call for each.
        key = (*[(a.shape, a.strides, a.dtype) if type(a) is ndarray else key_of(a) for a in args],)
        if shortcut := self._shortcuts.get(key):
            return shortcut(args)
        tried = [*self._by_key.get(key, ())]
        for program in tried:
            try:
                result = program(args)
            except Mismatch:
                continue
            if key not in self._shortcuts:  # at a size's second call, since many have only one
                fixed = all(type(arg) is ndarray for arg in args)
                with self._state.lock:
                    remember(self._shortcuts, key, program.shortcut(args) if fixed else None, SIZES)
            return result
        if has_proxies(args):  # inside another's trace
            return self._fn(*args)
        return self._run(args, key, tried)

    def explain(self, args: Sequence[Any]) -> list[str]:
        """Make a call, and describe each of its stages."""
        report: list[str] = []
        self._run(args, tuple(map(key_of, args)), [], report)
        return report

    def _run(self, args: Sequence[Any], key: Key, tried: list[Program], report: Any = None) -> Any:
        backend = self._backend()
        pattern = tuple([_pattern(a, part, backend) for a, part in zip(args, key, strict=True)])
        for _ in range(VARIANTS + 2):
            with self._state.lock:
                programs = self._by_pattern.get(pattern, [])
                known = next((each for each in programs if each not in tried), None)
                program = known or Program(self._fn, args, backend, self._state)
                if known:
                    remember(self._by_key, key, programs, SIZES)
                elif self._may_keep(args, key):
                    programs[:] = [program, *programs[: VARIANTS - 1]]
                    remember(self._by_pattern, pattern, programs, VARIANTS)
                    remember(self._by_key, key, programs, SIZES)
            try:
                return program(args, report)
            except Mismatch as mismatch:
                error = mismatch.__cause__
            if error is not None and not known:  # another trace would fail in the same way
                with self._state.lock:
                    programs[:] = [each for each in programs if each is not program]
                raise error
            tried.append(program)
            if report:
                report.clear()
        raise FusionError(
            "a library's call gives another type or shape each time; "
            "make that call outside the fused function"
        )

    def _may_keep(self, args: Sequence[Any], key: Key) -> bool:
        """Whether a new trace holds for later calls: not if its arguments' key has changed."""
        unchanged = tuple(map(key_of, args)) == key
        self._uncached = 0 if unchanged else self._uncached + 1
        if self._uncached == 2:  # once may be only a cached property being filled in
            warnings.warn(
                "a fused function is traced and compiled again at every call, because it changes "
                "an argument, or an argument holds an object whose state cannot be read; "
                "pass it only the values that it needs",
                RuntimeWarning,
                stacklevel=_own_frames() + 1,
            )
        return unchanged


def _own_frames() -> int:
    """How many of towline's frames lie above the user's, which depends on the dispatch keys."""
    names = [frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(1))]
    return next((at for at, name in enumerate(names) if not name.startswith("towline.")), 0)


def _pattern(arg: Any, key: object, backend: Backend) -> object:
    if not is_array(arg):
        return key
    if not isinstance(arg, backend.library.ndarray):
        raise UnsupportedArgument(
            f"the {backend.name} kernel of a fused function takes {backend.library.__name__}'s "
            "arrays; pass a host array of no dimensions as a number"
        )
    return arg.dtype, tuple([size == 1 for size in arg.shape])
