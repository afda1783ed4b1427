"""Compiling a function of NumPy code into kernels.

    frontend    runs the function on proxies, and records a graph of values
    analysis    cuts the graph into segments, and plans a kernel for each
    codegen     writes a kernel's source
    execution   compiles kernels, caches them and launches them, or runs the function as it is

Each uses only those above it. `fused` is the operator that `fuse` returns.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, overload

from towline.guards.context import compatibility
from towline.guards.errors import TowlineError

if TYPE_CHECKING:
    from towline.fusion.fused import Fused

_NOT_GIVEN: Any = object()


@overload
def fuse(fn: Callable[..., Any], *, strict: bool = False) -> Fused: ...


@overload
def fuse(*, strict: bool = False) -> Callable[[Callable[..., Any]], Fused]: ...


def fuse(fn: Any = _NOT_GIVEN, *, strict: bool = False) -> Any:
    """Compile a function of plain NumPy code into as few native kernels as possible.

    The function is traced at its first call, and again for arrays of other types or ranks, or for
    other settings. Its globals and closure are read only then, so pass what changes as an argument.
    If it cannot be traced it runs as it is, with one `RuntimeWarning`. If fusing would gain nothing
    it also runs as it is.

    Args:
        fn: A function of NumPy or CuPy arrays, numbers, and settings such as flags, strings,
            tuples, functions and frozen dataclasses. It may write into its arrays. Without it,
            `fuse` returns a decorator.
        strict: Raise `FusionError` if the function cannot be traced.

    Returns:
        An operator that is called like `fn`. It also has `explain(*args)` and `cache_info()`.

    Raises:
        TypeError: If `fn` is a ufunc or a method, or takes `*args` or `**kwargs`.
        TowlineError: If NumPy or llvmlite is not installed.
        FusionError: From a call, if the function cannot take an argument, or is strict and cannot
            be traced.

    Example:
        >>> import llvmlite, numpy as np
        >>> @towline.fuse
        ... def smooth(u, steps):
        ...     for _ in range(steps):
        ...         u[1:-1] = (u[:-2] + u[2:]) / 2
        >>> smooth(u := np.array([0.0, 0.0, 0.0, 8.0]), 2)
        >>> u.tolist()
        [0.0, 2.0, 4.0, 8.0]
    """
    if fn is _NOT_GIVEN:
        return partial(fuse, strict=strict)
    try:
        import numpy

        if compatibility.is_older("numpy", "2.1"):
            raise TowlineError(
                f"fuse needs NumPy 2.1 or later, not {numpy.__version__}: upgrade it"
            )
        from towline.fusion.fused import Fused
    except ModuleNotFoundError as error:
        raise TowlineError(f"fuse needs {error.name}: install towline[fusion]") from error
    return Fused(fn, strict)
