"""`Node`: one call in a graph, and the edges in its arguments."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from towline.executors.core.invoke import name_of
from towline.executors.core.options import Options
from towline.executors.pool import Pool
from towline.executors.core.task import Site, describe_site

_CONTAINERS = list, tuple, dict, set, frozenset, deque, slice


class Placement(NamedTuple):
    """A node's options. A node with none of its own runs in a lane, without a task of its own."""

    on: str | Pool | None
    options: Options


class Node:
    """A value that a graph will compute. Among the arguments of another node it is an edge."""

    __slots__ = (
        "_after",
        "_args",
        "_fn",
        "_graph",
        "_index",
        "_inputs",
        "_kwargs",
        "_label",
        "_need",
        "_nested",
        "_placement",
        "_site",
    )

    def __init__(
        self,
        graph: object,
        fn: Callable[..., Any] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        site: Site,
        label: str | None = None,
        placement: Placement | None = None,
        after: tuple[Node, ...] = (),
    ) -> None:
        self._graph, self._fn, self._args, self._kwargs = graph, fn, args, kwargs
        self._site, self._label, self._placement, self._after = site, label, placement, after
        self._index = -1
        found: dict[Node, None] = {}
        self._nested = bool(kwargs) and _find(kwargs.values(), found, set())
        for arg in args:
            if type(arg) is Node:
                found[arg] = None
            elif isinstance(arg, _CONTAINERS) and _find((arg,), found, set()):
                self._nested = True
        self._inputs = tuple(found)
        # How many values are alive at once to compute it, if its neediest input goes first.
        needs = sorted([node._need for node in found], reverse=True)
        self._need: int = max([need + rank for rank, need in enumerate(needs)], default=1)

    @property
    def name(self) -> str:
        """Its `name` option, else its function's name."""
        return self._label or name_of(self._fn)

    def _describe(self) -> str:
        return f"node {self.name!r} (number {self._index}, added at {describe_site(self._site)})"

    def _arguments(self, value_of: Callable[[Node], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._nested:
            return _filled(self._args, value_of, set()), _filled(self._kwargs, value_of, set())
        return tuple([value_of(a) if type(a) is Node else a for a in self._args]), self._kwargs

    def __reduce__(self) -> Any:
        raise TypeError(f"{self!r} has no value here: only lists, tuples and dicts can hold edges")

    def __repr__(self) -> str:
        return f"<towline node {self.name!r}>"


def _find(values: Iterable[Any], found: dict[Node, None], seen: set[int]) -> bool:
    """Add the nodes among `values` to `found`. Whether there were any."""
    any_found = False
    for value in values:
        if type(value) is Node:
            found[value], any_found = None, True
        elif isinstance(value, set | frozenset | deque | slice):
            members: Any = (value.start, value.stop) if isinstance(value, slice) else value
            if any(type(member) is Node for member in members):
                kind = type(value).__name__
                raise TypeError(f"a {kind} cannot hold a node; put it in a list, tuple or dict")
        elif isinstance(value, list | tuple | dict) and id(value) not in seen:
            members = value.values() if isinstance(value, dict) else value
            any_found |= _find(members, found, seen | {id(value)})
    return any_found


def _filled(value: Any, value_of: Callable[[Node], Any], seen: set[int]) -> Any:
    """`value` with its nodes replaced. A container that holds none is not copied."""
    if type(value) is Node:
        return value_of(value)
    if not isinstance(value, list | tuple | dict) or id(value) in seen:
        return value
    before = list(value.values() if isinstance(value, dict) else value)
    seen = seen | {id(value)}
    after = [_filled(member, value_of, seen) for member in before]
    if all(a is b for a, b in zip(after, before, strict=True)):
        return value
    if isinstance(value, tuple):
        return value._make(after) if hasattr(value, "_make") else type(value)(after)
    made = copy.copy(value)
    if isinstance(made, dict):
        for key, member in zip(value, after, strict=True):
            made[key] = member
    else:
        made[:] = after
    return made
