"""The local dispatch key set. Keys are kept by name, which is how they cross processes."""

from __future__ import annotations

from towline.guards.tasklocal.guard import Scope

NONE: tuple[frozenset[str], frozenset[str]] = frozenset(), frozenset()


class _KeyScope(Scope):
    _includes: bool

    def __init__(self, *keys: object) -> None:
        for key in keys:
            if not isinstance(getattr(key, "name", key), str):
                raise TypeError(f"expected a dispatch key or its name, not {key!r}")
        self._names = frozenset(str(getattr(key, "name", key)) for key in keys)

    def _act(self) -> None:
        from towline.guards.tasklocal import variables

        included, excluded = variables.keys.get() or NONE
        if self._includes:
            self._set(variables.keys, (included | self._names, excluded))
        else:
            self._set(variables.keys, (included, excluded | self._names))


class include_keys(_KeyScope):
    """Adds dispatch keys to every operator call of this task, and of the tasks that it launches."""

    _includes = True


class exclude_keys(_KeyScope):
    """Takes dispatch keys out of every call, even those that are included."""

    _includes = False
