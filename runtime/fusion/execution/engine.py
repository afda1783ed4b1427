"""`Engine`: finds what runs a call, or traces the function anew. `caches` has the locking."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from traceback import walk_stack, walk_tb
from typing import Any

from numpy import integer, ndarray

from towline.containers import leaves
from towline.fusion.errors import FusionError, UnsupportedArgument
from towline.fusion.execution.caches import SIZES, VARIANTS, CacheState, llvm_lock, remember
from towline.fusion.execution.plain import Plain
from towline.fusion.execution.program import Program, Run
from towline.fusion.execution.segment import Backend, Segments
from towline.fusion.execution.variants import Variants
from towline.fusion.frontend import user_code
from towline.fusion.frontend.budget import NoGain
from towline.fusion.frontend.cache_keys import is_other_array, key_of
from towline.fusion.frontend.calls import is_array
from towline.fusion.frontend.ir import Mismatch
from towline.fusion.frontend.proxies import Proxy
from towline.fusion.frontend.tracing import OwnError, Trace, home_of
from towline.guards.context import compatibility
from towline.guards.errors import TowlineError

Key = tuple[object, ...]
_NO_RUNS: dict[Program | None, Run] = {}
_MANY_TRACES = 2 * VARIANTS  # after which a pattern is traced only when it comes a second time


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
    `adapt(fn)` takes all of the function's parameters by position.
    """

    def __init__(
        self,
        fn: Any,
        backend: Callable[[], Backend],
        cache: CacheState,
        strict: bool = False,
        adapt: Callable[[Any], Any] = lambda fn: fn,
    ) -> None:
        self.__name__ = "fused"
        self._fn, self._adapt, self._strict = fn, adapt, strict
        self._backend, self._state = backend, cache
        code = getattr(fn, "__code__", None)
        self._plain = Plain(
            adapt(fn), "", code and user_code.line(code.co_filename, code.co_firstlineno)
        )
        self._segments: Segments | None = None
        self._by_pattern: dict[Key, Variants] = {}
        self._by_key: dict[Key, dict[Program | None, Run]] = {}  # each is replaced, never changed
        self._uncached = 0  # traces in a row that could not be kept

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if keywords:
            args = (*args, *keywords.values())
        # `_key` is inlined, which saves a call.
        key = (*[(a.shape, a.strides, a.dtype) if type(a) is ndarray else key_of(a) for a in args],)
        runs = self._by_key.get(key, _NO_RUNS)
        for run in runs.values():
            try:
                return run(args)
            except Mismatch:
                continue
        for leaf in leaves(args):
            if isinstance(leaf, Proxy):  # inside another's trace
                return self._adapt(leaf.recorder.traceable(self._fn))(*args)
        return self._find_and_run(args, key, set(runs))

    def explain(self, args: Sequence[Any]) -> list[str]:
        """Make a call, and describe each of its stages."""
        notes: list[str] = []
        self._find_and_run(args, _key(args), set(), notes)
        return notes

    def _find_and_run(
        self, args: Sequence[Any], key: Key, tried: set[Any], notes: Any = None
    ) -> Any:
        backend = self._backend()
        pattern = tuple([_pattern(a, part, backend) for a, part in zip(args, key, strict=True)])
        while True:
            with self._state.lock:
                if (variants := self._by_pattern.get(pattern)) is None:
                    variants = remember(self._by_pattern, pattern, Variants(), VARIANTS)
                    if self._state.traces >= _MANY_TRACES and notes is None and not self._strict:
                        break
                known = next((each for each in variants.programs if each not in tried), None)
                found = known or variants.plain_for(args) or self._trace(variants, args, key)
                if isinstance(found, Plain):
                    self._keep(key, None, found)
            if isinstance(found, Exception):
                return self._run_untraceable(found, variants, args, key, notes)
            if isinstance(found, Plain):
                return found(args, notes)
            try:
                is_kept = found in variants.programs
                run = found.for_sizes(args, may_be_plain=is_kept)
                if is_kept:
                    self._keep(key, found, run)
                return run(args, notes)
            except Mismatch as mismatch:
                cause = mismatch.__cause__ or mismatch
            if notes:
                notes.clear()
            if not known:  # another trace would fail in the same way
                with self._state.lock:
                    variants.programs = [each for each in variants.programs if each is not found]
                    self._by_key.pop(key, None)
                return self._run_untraceable(cause, None, args, key, notes)
            tried.add(found)
        return self._plain(args)

    def _keep(self, key: Key, program: Program | None, run: Run) -> None:
        with self._state.lock:
            others = {**self._by_key.get(key, _NO_RUNS)}
            others.pop(program, None)
            runs = {program: run, **others} if program else {**others, None: run}
            remember(self._by_key, key, runs, SIZES)

    def _trace(
        self, variants: Variants, args: Sequence[Any], key: Key
    ) -> Program | Plain | Exception:
        backend, self._state.traces = self._backend(), self._state.traces + 1
        self._segments = self._segments or Segments(backend, self._state)
        for arg in filter(is_other_array, args):
            return FusionError(f"a kernel cannot take a {type(arg).__name__}; pass a NumPy array")
        try:
            trace = Trace(self._fn, self._adapt, args, backend.library)
        except NoGain as error:
            ints = [(at, int(arg)) for at, arg in enumerate(args) if isinstance(arg, int | integer)]
            counts = [(at, count) for at, count in ints if count > 8]
            plain = replace(
                self._plain, reason=str(error), line=self._line_of(error), counts=counts
            )
            return variants.give_up(plain, args, error.growth)
        except Exception as error:
            return error
        program = Program(trace, args, self._segments, self._plain)
        if not self._may_keep(args, key):
            return program
        if plain_instead := variants.add(program, args):
            self._by_key.clear()
        return plain_instead or program

    def _run_untraceable(
        self,
        error: BaseException,
        variants: Variants | None,
        args: Sequence[Any],
        key: Key,
        notes: Any,
    ) -> Any:
        """Unless it is a refusal, only a plain call shows whether the error is the function's."""
        if isinstance(error, OwnError) and error.__cause__:
            raise error.__cause__
        is_refusal = isinstance(error, FusionError)
        reason = str(error) if is_refusal else f"its trace raised {error!r}"
        if isinstance(error, Mismatch):
            reason = str(error) or "a library's call gave other results than in the trace"
        plain = replace(self._plain, reason=reason, line=self._line_of(error))
        if self._strict and (is_refusal or _succeeds_on_copies(plain, args)):
            raise FusionError(plain.explanation()) from error
        result = None if is_refusal else plain(args, notes)
        with self._state.lock:
            self._keep(key, None, variants.give_up(plain, args) if variants else plain)
            is_news, self._state.has_warned = not self._state.has_warned, True
        if is_news:
            name = getattr(self._fn, "__name__", "the function")
            _warn(f"{name} {plain.describe()}\n  With fuse(strict=True) this is an error.")
        return plain(args, notes) if is_refusal else result

    def _line_of(self, error: BaseException) -> str | None:
        frames = reversed(list(walk_tb(error.__traceback__)))
        return user_code.first_line(frames, home_of(self._fn)) or self._plain.line

    def _may_keep(self, args: Sequence[Any], key: Key) -> bool:
        """Whether a new trace holds for later calls: not if its arguments' key has changed."""
        unchanged = _key(args) == key
        self._uncached = 0 if unchanged else self._uncached + 1
        if self._uncached == 2:  # once may be only a cached property being filled in
            _warn(
                "a fused function is traced and compiled again at every call, because it changes "
                "an argument, or an argument holds an object whose state cannot be read; "
                "pass it only the values that it needs"
            )
        return unchanged


def _key(args: Sequence[Any]) -> Key:
    return (*[(a.shape, a.strides, a.dtype) if type(a) is ndarray else key_of(a) for a in args],)


def _succeeds_on_copies(plain: Plain, args: Sequence[Any]) -> bool:
    def copy(arg: Any) -> Any:
        return arg.copy("K") if is_array(arg) and getattr(arg.flags, "writeable", True) else arg

    try:
        plain(list(map(copy, args)))
    except Exception:
        return False
    return True


def _warn(message: str) -> None:
    """At the user's line. The number of towline's frames depends on the dispatch keys."""
    names = [frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe())]
    own = next((at for at, name in enumerate(names) if not name.startswith("towline.")), 0)
    warnings.warn(message, RuntimeWarning, stacklevel=own + 1)


def _pattern(arg: Any, key: object, backend: Backend) -> object:
    if not is_array(arg):
        return key
    if not isinstance(arg, backend.library.ndarray):
        raise UnsupportedArgument(
            f"the {backend.name} kernel of a fused function takes {backend.library.__name__}'s "
            "arrays; pass a host array of no dimensions as a number"
        )
    return arg.dtype, tuple([size == 1 for size in arg.shape])
