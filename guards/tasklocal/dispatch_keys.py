"""The local dispatch key set. Keys are kept by name, which is how they cross processes."""

from __future__ import annotations

from towline.guards.context.carriers import Undo
from towline.guards.tasklocal import holds, variables
from towline.guards.tasklocal.guard import Guard

NONE: tuple[frozenset[str], frozenset[str]] = frozenset(), frozenset()


class _KeyGuard(Guard):
    _includes: bool

    def __init__(self, *keys: object) -> None:
        for key in keys:
            if not isinstance(getattr(key, "name", key), str):
                raise TypeError(f"expected a dispatch key or its name, not {key!r}")
        self._names = frozenset(str(getattr(key, "name", key)) for key in keys)

    def take_effect(self, undos: list[Undo]) -> None:
        holds.unshare_variables()
        included, excluded = variables.keys.get() or NONE
        if self._includes:
            included |= self._names
        else:
            excluded |= self._names
        undos.append(holds.set_variable(variables.keys, (included, excluded)))


class include_keys(_KeyGuard):
    """Add dispatch keys to every operator call of this task, and of the tasks that it starts.

    Args:
        *keys: Dispatch keys, or their names.

    Raises:
        TypeError: If one is neither.

    Example:
        >>> from towline.kernels import DispatchKey, define_op
    >>> @define_op
    ... def scale(x): ...
    >>> _ = scale.impl(DispatchKey.CPU, lambda x: "plain")
    >>> _ = scale.impl(DispatchKey.NaNCheck, lambda x: "checked")
    >>> with towline.include_keys("NaNCheck"):
    ...     scale(1.0)
    'checked'
    """

    _includes = True


class exclude_keys(_KeyGuard):
    """Take dispatch keys out of this task's operator calls, even keys that are included.

    Args:
        *keys: Dispatch keys, or their names.

    Raises:
        TypeError: If one is neither.

    Example:
        >>> from towline.kernels import DispatchKey, define_op
    >>> @define_op
    ... def shift(x): ...
    >>> _ = shift.impl(DispatchKey.CPU, lambda x: "plain")
    >>> with towline.include_keys("NaNCheck"), towline.exclude_keys("NaNCheck"):
    ...     shift(1.0)
    'plain'
    """

    _includes = False
