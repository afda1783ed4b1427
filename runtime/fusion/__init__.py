"""Compiling a function of NumPy code into kernels.

    frontend    runs the function on proxies, and records a graph of values
    analysis    cuts the graph into segments, and plans a kernel for each
    codegen     writes a kernel's source
    execution   compiles kernels, caches them and launches them

Each uses only those above it. `fused` is the operator that `fuse` returns.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from towline.guards.context import compatibility
from towline.guards.errors import TowlineError

if TYPE_CHECKING:
    from towline.fusion.fused import Fused


def fuse(fn: Callable[..., Any]) -> Fused:
    """Compile a function of plain NumPy code into as few native kernels as possible.

    The function is traced at its first call, and again for arrays of other types or ranks, or for
    other settings. Its globals and closure are read only then, so pass what changes as an argument.

    Args:
        fn: A function of NumPy or CuPy arrays, numbers, and settings such as flags, strings,
            tuples, functions and frozen dataclasses. It must not change its arguments.

    Returns:
        An operator that is called like `fn`. It also has `explain(*args)` and `cache_info()`.

    Raises:
        TypeError: If `fn` is a ufunc or a method, or takes `*args` or `**kwargs`.
        TowlineError: If NumPy or llvmlite is not installed.
        FusionError: From a call, if the function cannot be traced or cannot take an argument.

    Example:
        >>> import llvmlite, numpy as np
        >>> @towline.fuse
        ... def norm(x):
        ...     return np.sqrt((x * x).sum(-1))
        >>> norm(np.array([[3.0, 4.0], [5.0, 12.0]])).tolist()
        [5.0, 13.0]
    """
    try:
        import numpy

        if compatibility.is_older("numpy", "2.1"):
            raise TowlineError(
                f"fuse needs NumPy 2.1 or later, not {numpy.__version__}: upgrade it"
            )
        from towline.fusion.fused import Fused
    except ModuleNotFoundError as error:
        raise TowlineError(f"fuse needs {error.name}: install towline[fusion]") from error
    return Fused(fn)
