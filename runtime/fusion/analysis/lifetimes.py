"""Storing a value that would otherwise keep many temporaries alive.

In a loop of `total += a @ b`, one kernel could add up all the products, but they would all have to
exist at once.
"""

from __future__ import annotations

from towline.fusion.frontend.ir import Graph, Kind, Value

_MOST_HELD = 3


def holding_temporaries(graph: Graph, live: list[Value], stored: set[Value]) -> set[Value]:
    chosen: set[Value] = set()
    held: dict[Value, set[Value]] = {}  # for each value that is not stored
    newest = -1  # the index of the last temporary
    for value in live:
        if value.kind is Kind.OP or value.kind is Kind.REDUCE:
            own, least = set[Value](), graph.elements(value.shape) // 2
            for base in [operand.base for operand in value.operands]:
                if len(held.get(base, ())) > _MOST_HELD and base.index < newest:
                    chosen.add(base)
                    del held[base]
                if base in held:
                    own |= held[base]
                elif (
                    base.kind not in (Kind.INPUT, Kind.ALIAS) and graph.elements(base.shape) > least
                ):
                    own.add(base)
            if value not in stored:
                held[value] = own
        if value in stored and any(value.shape) and not value.target:
            newest = value.index
    return chosen
