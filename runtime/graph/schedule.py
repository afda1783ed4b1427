"""`Schedule`: what some outputs need, in an order that keeps few values alive. Runs share it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from towline.graph.nodes import Node

_need = attrgetter("_need")


def depth_first(outputs: Iterable[Node]) -> list[Node]:
    """Each needed node, as late as its first reader allows, and the neediest branches first."""
    order: list[Node] = []
    opened: set[Node] = set()
    placed: set[Node] = set()
    stack = list(outputs)[::-1]
    while stack:
        node = stack[-1]
        if node not in opened:
            opened.add(node)
            before: Sequence[Node] = node._inputs + node._after
            if len(before) > 1:
                before = sorted(before, key=_need, reverse=True)[::-1]  # ties keep their order
            stack += [other for other in before if other not in opened]
        elif stack.pop() not in placed:
            placed.add(node)
            order.append(node)
    return order


def _countdown(count: int) -> list[bool] | None:
    """Tokens of which the last to be popped is true. `pop` is atomic, so it needs no lock."""
    return None if count == 1 else [True] + [False] * (count - 1)


class Schedule:
    """Nodes are known by their position in `nodes`; the lowest ready one runs first."""

    def __init__(self, nodes: list[Node], outputs: Sequence[Node]) -> None:
        self.nodes = nodes
        self.position = position = {node: index for index, node in enumerate(nodes)}
        self.outputs = [position[node] for node in outputs]
        self.inputs = [index for index, node in enumerate(nodes) if node._fn is None]
        self.places = {n._placement.on for n in nodes if n._placement and n._placement.on}
        self.reads = [tuple([position[other] for other in node._inputs]) for node in nodes]
        self.followers: list[list[int]] = [[] for _ in nodes]  # highest first, to go on a stack
        self.roots: list[int] = []
        self._waits: list[list[bool] | None] = [None] * len(nodes)
        readers = [0] * len(nodes)
        for index in reversed(range(len(nodes))):
            node, before = nodes[index], self.reads[index]
            for other in before:
                readers[other] += 1
            if node._after:
                before = tuple({*before, *(position[other] for other in node._after)})
            for other in before:
                self.followers[other].append(index)
            if before:
                self._waits[index] = _countdown(len(before))
            elif node._fn is not None:
                self.roots.append(index)
        for index in self.outputs:
            readers[index] += 1  # the caller, who never finishes reading
        self.kept = [bool(count) for count in readers]
        self._readers = [_countdown(count) if count else None for count in readers]
        # Whether a node's arguments are exactly the values that it reads: the commonest case.
        self.simple = [
            not node._kwargs and len(node._args) == len(node._inputs) and not node._nested
            and all(type(arg) is Node for arg in node._args)
            for node in nodes
        ]  # fmt: skip
        self.checked: Any = None  # the shapes with which its Meta kernels last agreed

    def countdowns(self) -> tuple[list[list[bool] | None], list[list[bool] | None]]:
        """For one run: what each node waits for, and the readers of each value. `None` is one."""
        waits, readers = self._waits, self._readers
        return [t and t.copy() for t in waits], [t and t.copy() for t in readers]
