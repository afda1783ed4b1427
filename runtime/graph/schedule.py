"""`Schedule`: what some outputs need, in an order that keeps few values alive. Runs share it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from towline.graph.nodes import NodeSpec, is_operator

_need = attrgetter("need")
_MOST_IN_TUPLE = 8


def depth_first(outputs: Iterable[NodeSpec]) -> list[NodeSpec]:
    """Each needed node, as late as its first reader allows, with the largest branches first."""
    order: list[NodeSpec] = []
    opened: set[NodeSpec] = set()
    placed: set[NodeSpec] = set()
    stack = list(outputs)[::-1]
    while stack:
        node = stack[-1]
        if node not in opened:
            opened.add(node)
            before: Sequence[NodeSpec] = node.inputs + node.after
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

    def __init__(self, nodes: list[NodeSpec], outputs: Sequence[NodeSpec]) -> None:
        self.nodes = nodes
        self.position = position = {node: index for index, node in enumerate(nodes)}
        self.outputs = [position[node] for node in outputs]
        self.inputs = [index for index, node in enumerate(nodes) if node.fn is None]
        self.places = {n.placement.on for n in nodes if n.placement and n.placement.on}
        self.reads = [tuple([position[other] for other in node.inputs]) for node in nodes]
        # Highest first, to go on a stack. A list for each would set off a full garbage collection.
        followers: list[Any] = [()] * len(nodes)
        self.followers: list[Sequence[int]] = followers
        self.roots: list[int] = []
        self._waits: list[list[bool] | None] = [None] * len(nodes)
        readers = [0] * len(nodes)
        for index in reversed(range(len(nodes))):
            node, before = nodes[index], self.reads[index]
            for other in before:
                readers[other] += 1
            if node.after:
                before = tuple({*before, *(position[other] for other in node.after)})
            for other in before:
                if len(followers[other]) == _MOST_IN_TUPLE:
                    followers[other] = [*followers[other]]
                followers[other] += (index,)
            if before:
                self._waits[index] = _countdown(len(before))
            elif node.fn is not None:
                self.roots.append(index)
        for index in self.outputs:
            readers[index] += 1  # the caller, who never finishes reading
        self.kept = [bool(count) for count in readers]
        self._readers = [_countdown(count) if count else None for count in readers]
        self.simple = [node.is_simple for node in nodes]
        self.has_operators = any(map(is_operator, {type(n.fn): n.fn for n in nodes}.values()))
        self.checked: Any = None  # the shapes with which its Meta kernels last agreed

    def countdowns(self) -> tuple[list[list[bool] | None], list[list[bool] | None]]:
        """For one run: what each node waits for, and the readers of each value. `None` is one."""
        waits, readers = self._waits, self._readers
        return [t and t.copy() for t in waits], [t and t.copy() for t in readers]
