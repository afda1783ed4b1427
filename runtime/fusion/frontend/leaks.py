"""Taking traced arrays back out of the caches and logs in which a function has put them.

A traced number may stay, since it acts as its value once the trace has ended.
"""

from __future__ import annotations

from collections import deque
from types import ModuleType
from typing import Any

from towline.containers import leaves
from towline.fusion.frontend.proxies import Array, Proxy

_DEEPEST, _MOST_MEMBERS = 3, 100_000


def _members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _arrays_in(value: Any, depth: int = _DEEPEST) -> list[Array]:
    found = []
    for leaf in leaves(value):
        if type(leaf) is Array:
            found.append(leaf)
        elif depth and not isinstance(leaf, type | ModuleType | Proxy):
            found += _arrays_in([*getattr(leaf, "__dict__", {}).values()], depth - 1)
    return found


class Snapshots:
    """Shallow copies of the containers that a function can reach from its globals."""

    def __init__(self) -> None:
        self._members = 0
        self._seen: dict[int, Any] = {}
        self._copies: list[tuple[Any, Any]] = []

    def take(self, value: Any, depth: int = _DEEPEST) -> None:
        kind = type(value)
        if kind is int or kind is float or id(value) in self._seen or not depth:
            return
        self._seen[id(value)] = value
        if issubclass(kind, dict | list | deque | tuple):
            if self._members + len(value) < _MOST_MEMBERS:
                self._members += len(value)
                self._copies.append((value, dict(value) if isinstance(value, dict) else [*value]))
                for member in _members(value):
                    self.take(member, depth - 1)
        elif not issubclass(kind, type | ModuleType | Proxy):
            self.take(getattr(value, "__dict__", None), depth)

    def undo_leaks(self) -> list[Array]:
        """Put back what each new member with a traced array has replaced. Returns those arrays."""
        leaked: list[Array] = []
        for container, before in self._copies:
            old, is_dict = set(map(id, _members(before))), isinstance(container, dict)
            members = [*(container.items() if is_dict else enumerate(container))]
            for key, member in reversed(members):
                if id(member) not in old and (found := _arrays_in(member)):
                    leaked += found
                    if key in before if is_dict else key < len(before):
                        container[key] = before[key]
                    else:
                        del container[key]
        self._seen, self._copies = {}, []
        return leaked
