"""One call in a graph and the edges in its arguments: `NodeSpec`, and its public handle `Node`."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from towline.executors.core.invoke import name_of
from towline.executors.core.options import Options
from towline.executors.pool import Pool
from towline.executors.core.task import Site, describe_site

_CONTAINERS = list, tuple, dict, set, frozenset, deque, slice
ValueOf = Callable[["NodeSpec"], Any]


class Placement(NamedTuple):
    """A node's options. A node that has none shares a task with others like it."""

    on: str | Pool | None
    options: Options


class Node:
    """A value that a graph will compute. `TaskGraph.add` and `TaskGraph.input` return one.

    Passing a node as an argument of another, also inside a list, tuple or dict, makes an edge.

    Raises:
        TypeError: If it is pickled, since it has no value outside a run.

    Example:
        >>> graph = towline.TaskGraph()
        >>> graph.add(abs, graph.input("x"))
        <towline node 'abs'>
    """

    __slots__ = ("_spec",)

    def __init__(self, spec: NodeSpec) -> None:
        self._spec = spec

    @property
    def name(self) -> str:
        """The input's name, or the `name` option, or else the function's name."""
        return self._spec.name

    def __reduce__(self) -> Any:
        raise TypeError(f"{self!r} has no value here: only lists, tuples and dicts can hold edges")

    def __repr__(self) -> str:
        return f"<towline node {self.name!r}>"


spec_of: Callable[[Node], NodeSpec] = attrgetter("_spec")


class NodeSpec:
    """What a `Node` stands for. `fn` is `None` for an input. It is fixed once it has its index."""

    __slots__ = (
        "_args",
        "_kwargs",
        "_label",
        "_nested",
        "_site",
        "after",
        "fn",
        "graph",
        "index",
        "inputs",
        "is_simple",
        "need",
        "placement",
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
        after: tuple[NodeSpec, ...] = (),
    ) -> None:
        self.graph, self.fn, self.index = graph, fn, -1
        self.placement, self.after = placement, after
        self._site, self._label, self._kwargs = site, label, kwargs
        found: dict[NodeSpec, None] = {}
        self._nested = bool(kwargs) and _find(kwargs.values(), found, set())
        for arg in args:
            if type(arg) is Node:
                found[arg._spec] = None
            elif isinstance(arg, _CONTAINERS) and _find((arg,), found, set()):
                self._nested = True
        self.inputs = inputs = tuple(found)
        # Whether the arguments are exactly the inputs' values, which is the commonest case.
        self.is_simple = len(args) == len(inputs) and not kwargs and not self._nested
        self._args = () if self.is_simple else args  # so that a large graph keeps no handles
        # How many values are alive at once to compute it, if the input that needs most goes first.
        self.need: int = inputs[0].need if inputs else 1
        if len(inputs) > 1:
            needs = sorted([node.need for node in inputs], reverse=True)
            self.need = max([need + rank for rank, need in enumerate(needs)])

    @property
    def name(self) -> str:
        return self._label or name_of(self.fn)

    def describe(self) -> str:
        return f"node {self.name!r} (number {self.index}, added at {describe_site(self._site)})"

    def arguments(self, value_of: ValueOf) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.is_simple:
            return tuple([value_of(node) for node in self.inputs]), self._kwargs
        if self._nested:
            return _filled(self._args, value_of, set()), _filled(self._kwargs, value_of, set())
        return tuple(
            [value_of(a._spec) if type(a) is Node else a for a in self._args]
        ), self._kwargs


def _find(values: Iterable[Any], found: dict[NodeSpec, None], seen: set[int]) -> bool:
    """Add the nodes among `values` to `found`. Whether there were any."""
    any_found = False
    for value in values:
        if type(value) is Node:
            found[value._spec], any_found = None, True
        elif isinstance(value, set | frozenset | deque | slice):
            members: Any = (value.start, value.stop) if isinstance(value, slice) else value
            if any(type(member) is Node for member in members):
                kind = type(value).__name__
                raise TypeError(f"a {kind} cannot hold a node; put it in a list, tuple or dict")
        elif isinstance(value, list | tuple | dict) and id(value) not in seen:
            members = value.values() if isinstance(value, dict) else value
            any_found |= _find(members, found, seen | {id(value)})
    return any_found


def _filled(value: Any, value_of: ValueOf, seen: set[int]) -> Any:
    """`value` with its nodes replaced. A container that holds none is not copied."""
    if type(value) is Node:
        return value_of(value._spec)
    if not isinstance(value, list | tuple | dict) or id(value) in seen:
        return value
    before = list(value.values() if isinstance(value, dict) else value)
    seen = seen | {id(value)}
    after = [_filled(member, value_of, seen) for member in before]
    if all(a is b for a, b in zip(after, before, strict=True)):
        return value
    if isinstance(value, tuple):
        return (
            tuple.__new__(type(value), after) if hasattr(value, "_fields") else type(value)(after)
        )
    made = copy.copy(value)
    if isinstance(made, dict):
        for key, member in zip(value, after, strict=True):
            made[key] = member
    else:
        made[:] = after
    return made
