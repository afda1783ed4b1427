"""One call in a graph and the edges in its arguments: `NodeSpec`, and its public handle `Node`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from towline.containers import CONTAINERS, leaves, map_leaves
from towline.executors.core.invoke import name_of
from towline.executors.core.options import Options
from towline.executors.core.outcome import Site, describe_site
from towline.executors.pool import Pool

_NO_EDGES = set, frozenset, deque
_CONTAINERS = *CONTAINERS, *_NO_EDGES
ValueOf = Callable[["NodeSpec"], Any]


def is_operator(fn: object) -> bool:
    return hasattr(type(fn), "redispatch")  # without importing the dispatcher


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
        "_args", "_kwargs", "_label", "_nested", "_site",
        "after", "fn", "graph", "index", "inputs", "is_simple", "need", "placement",
    )  # fmt: skip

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
        self._nested = bool(kwargs) and _find(kwargs, found)
        for arg in args:
            if type(arg) is Node:
                found[arg._spec] = None
            elif isinstance(arg, _CONTAINERS) and _find(arg, found):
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
            given = self._args, self._kwargs
            args, kwargs = map_leaves(given, lambda a: value_of(a._spec) if type(a) is Node else a)
            return args, kwargs
        args = tuple([value_of(a._spec) if type(a) is Node else a for a in self._args])
        return args, self._kwargs


def _find(value: object, found: dict[NodeSpec, None]) -> bool:
    """Add the nodes in `value` to `found`. Whether there were any."""
    any_found = False
    for leaf in leaves(value):
        if type(leaf) is Node:
            found[leaf._spec], any_found = None, True
        elif isinstance(leaf, _NO_EDGES) and Node in map(type, leaf):
            kind = type(leaf).__name__
            raise TypeError(f"a {kind} cannot hold a node; put it in a list, tuple or dict")
    return any_found
