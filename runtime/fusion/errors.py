"""The fuser's errors. This module must load without NumPy."""

from towline.guards.errors import TowlineError


class FusionError(TowlineError):
    """A strict fused function cannot be traced, or a fused function cannot take an argument.

    Example:
        >>> import llvmlite, numpy as np
        >>> try:
        ...     towline.fuse(lambda x: x if x.sum() > 0 else -x, strict=True)(np.ones(3))
        ... except towline.FusionError as error:
        ...     print(str(error).partition(",")[0])
        a fused function cannot branch on an array's value
    """


class UnsupportedArgument(FusionError, TypeError):
    """A fused function got a kind of argument that it cannot take."""
