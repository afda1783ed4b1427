"""Two passes over a graph's writes: dropping those that nothing sees, and respecting the rest."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque

from towline.fusion.frontend.ir import Graph, Kind, Value


def merge_writes(graph: Graph) -> None:
    """Make `a -= b; a /= c` one write, whose operations read the first one's value and not `a`."""
    dropped = set()
    for first, second in itertools.pairwise(graph.writes):
        target = first.target
        if not (target and target is second.target and first.kind is second.kind is Kind.WRITE):
            continue
        group = graph.group(target)
        between = [
            v for v in graph.values[first.index + 1 : second.index] if v.kind is not Kind.VIEW
        ]
        readers = [
            (v, o) for v in between for o in v.operands if o.dtype and graph.group(o) is group
        ]
        if all(value.is_fusable and operand is target for value, operand in readers):
            for value, _ in readers:
                value.operands = tuple(
                    [first.operands[0] if o is target else o for o in value.operands]
                )
            dropped.add(first)
    graph.writes = [write for write in graph.writes if write not in dropped]
    graph.guards = [guard for guard in graph.guards if guard not in dropped]


def store_before_writes(graph: Graph, live: list[Value], stored: set[Value]) -> None:
    """A value must be stored if it is used after a write to an array that it was computed from."""
    upcoming: dict[Value, deque[int]] = defaultdict(deque)
    for write in graph.writes:
        upcoming[graph.group(write.target or write)].append(write.index)
    valid_until: dict[Value, float] = {}
    for value in live if upcoming else ():
        if value.is_fusable and value.kind is not Kind.VIEW:
            until = math.inf
            for operand in value.operands:
                base = operand.base
                if base not in stored and valid_until[base] < value.index:
                    stored.add(base)
                if base not in stored:
                    until = min(until, valid_until[base])
                elif writes := upcoming.get(graph.group(base)):
                    until = min(until, writes[0])
            valid_until[value] = until
        if value.target:
            upcoming[graph.group(value.target)].popleft()
