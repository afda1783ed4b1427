"""Arguments that nest: lists, tuples (named ones too), plain dicts and slices, to any depth."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any

_SEQUENCES = list, tuple


def leaves(value: Any) -> list[Any]:
    """What `map_leaves` would pass to its function, in the same order."""
    if type(value) is dict:
        value = value.values()
    elif type(value) is slice:
        value = value.start, value.stop, value.step
    elif not isinstance(value, _SEQUENCES):
        return [value]
    return [leaf for member in value for leaf in leaves(member)]


def map_leaves(value: Any, fn: Callable[[Any], Any]) -> Any:
    """A copy of `value`, with each leaf replaced by `fn(leaf)`.

    An instance of a subclass of list or tuple is copied only if one of its members changes.
    """
    kind = type(value)
    if kind is dict:
        return {key: map_leaves(member, fn) for key, member in value.items()}
    if kind is slice:
        return slice(*map_leaves((value.start, value.stop, value.step), fn))
    if not isinstance(value, _SEQUENCES):
        return fn(value)
    members = [map_leaves(member, fn) for member in value]
    if kind is list or kind is tuple:
        return kind(members)
    if all(map(operator.is_, members, value)):
        return value
    if isinstance(value, list):
        made: Any = copy.copy(value)
        made[:] = members
        return made
    try:
        made = tuple.__new__(kind, members)  # the subclass's own constructor may take anything
    except TypeError:  # a class written in C, such as those of `torch.return_types`
        return kind(members)
    getattr(made, "__dict__", {}).update(getattr(value, "__dict__", {}))
    return made
