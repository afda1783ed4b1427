"""How a registry's values are combined and copied."""

from __future__ import annotations

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

Fold = Callable[[Any, Any], Any]

NUMBERS = frozenset({int, float, complex, bool})
# Their `copy` is one step that no other thread can interrupt.
_CONTAINERS = frozenset({list, dict, set, deque, Counter, defaultdict, OrderedDict})
_TRIES = 100


def counts_like_counter(value: object) -> bool:
    return isinstance(value, Counter) and type(value).__iadd__ is Counter.__iadd__


def plus(a: Any, b: Any) -> Any:
    """`a += b`, except that a `Counter` keeps its zero and negative counts."""
    if counts_like_counter(a) and isinstance(b, Mapping):
        # All the sums first, so that a bad count changes nothing.
        dict.update(a, {key: a.get(key, 0) + count for key, count in b.items()})
    else:
        a += b
    return a


def checked(fold: Fold) -> Fold:
    """A user's fold, which cannot replace a value by `None` through a forgotten `return`."""

    def call(a: Any, b: Any) -> Any:
        result = fold(a, b)
        if result is None and a is not None and b is not None:
            raise TypeError(f"the fold {fold!r} returned None; it must return the combined value")
        return result

    return call


def has_plus(value: object) -> bool:
    return hasattr(type(value), "__iadd__") or hasattr(type(value), "__add__")


def outlives_thread(value: object) -> bool:
    """Whether the default fold keeps `value`."""
    return has_plus(value) and not isinstance(value, str | bytes | bytearray)


def backup(fold: Fold, a: Any, b: Any) -> tuple[Any, Any]:
    """Values to take the place of `a` and `b` if `fold(a, b)` raises halfway."""
    is_numeric = type(a) in NUMBERS and type(b) in NUMBERS
    if fold is plus and (is_numeric or (type(a) is type(b) and type(a) in (list, Counter))):
        return a, b  # it changes all or nothing
    try:
        return duplicate(a), duplicate(b)
    except Exception:  # values that cannot be copied can still be folded
        return a, b


def steady(value: Any) -> Any:
    """`value`, in a form that can be walked while its owner goes on changing it."""
    return value.copy() if type(value) in _CONTAINERS else value


def duplicate(value: Any) -> Any:
    """A copy that shares nothing mutable with `value`."""
    if type(value) in NUMBERS:
        return value
    for _ in range(_TRIES):
        try:
            return copy.deepcopy(steady(value))
        except RuntimeError as error:  # an inner container was changed while it was being read
            if "during iteration" not in str(error):
                raise
    return copy.deepcopy(steady(value))
