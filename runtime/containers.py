"""Arguments that nest: lists, tuples, dicts, their subclasses, and slices, to any depth.

Anything else is a *leaf*. So is a container where it appears inside itself: `outer` holds the ids
of the containers that are open.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any

CONTAINERS = list, tuple, dict, slice


def _members(value: Any) -> Any:
    if type(value) is slice:
        return value.start, value.stop, value.step
    return value.values() if isinstance(value, dict) else value


def leaves(value: Any, outer: tuple[int, ...] = ()) -> list[Any]:
    """What `map_leaves` would pass to its function, in the same order."""
    if not isinstance(value, CONTAINERS) or id(value) in outer:
        return [value]
    found: list[Any] = []
    outer += (id(value),)
    for member in _members(value):
        found += leaves(member, outer) if isinstance(member, CONTAINERS) else (member,)
    return found


def map_leaves(
    value: Any, fn: Callable[[Any], Any], fresh: bool = False, outer: tuple[int, ...] = ()
) -> Any:
    """`value`, with each leaf replaced by `fn(leaf)`. Each container keeps its type.

    A container is copied only if a member changes. With `fresh`, every list and dict is copied.
    """
    if not isinstance(value, CONTAINERS) or id(value) in outer:
        return fn(value)
    kind: Any = type(value)
    old, outer = _members(value), (*outer, id(value))
    new: Any = [map_leaves(member, fn, fresh, outer) for member in old]
    if not (fresh and isinstance(value, (list, dict))) and all(map(operator.is_, new, old)):
        return value
    if kind is tuple or kind is list:
        return kind(new)
    if isinstance(value, dict):
        new = dict(zip(value, new, strict=True))
    if kind is dict or kind is slice:
        return new if kind is dict else slice(*new)
    try:  # without the subclass's own constructor, which may take anything
        if isinstance(value, tuple):
            made: Any = tuple.__new__(kind, new)
            getattr(made, "__dict__", {}).update(getattr(value, "__dict__", {}))
            return made
        made = copy.copy(value)
        for key, member in new.items() if isinstance(new, dict) else enumerate(new):
            made[key] = member
        return made
    except TypeError:  # it is read-only, or is written in C as `torch.return_types` are
        return kind(new)
