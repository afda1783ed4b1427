"""Cutting a long run of operations, such as a Python loop's, into chunks of a bounded size.

That keeps each kernel quick to compile. A cut depends only on the operations around it, so the cuts
fall at the same place in each turn of a loop, and the chunks share a kernel.
"""

from __future__ import annotations

import itertools

from towline.fusion.frontend.ir import Graph, Kind, Value

MOST_OPERATIONS = 120


def store_between_chunks(graph: Graph, live: list[Value], stored: set[Value]) -> None:
    ops = [value for value in live if value.kind in (Kind.OP, Kind.REDUCE, Kind.WRITE)]
    if len(ops) <= MOST_OPERATIONS:
        return
    last_use = {operand.base: at for at, op in enumerate(ops) for operand in op.operands}
    ends = [at if op in stored else last_use[op] for at, op in enumerate(ops)]
    changes = [0] * len(ops)
    for at, op in enumerate(ops):
        changes[at] += graph.elements(op.shape)
        changes[ends[at]] -= graph.elements(op.shape)
    crossing = list(itertools.accumulate(changes))  # the elements that a cut after each would store

    def rank(at: int) -> object:
        return crossing[at], [op.name for op in ops[at - 8 : at + 1]], -at

    start = 0
    while (stop := start + MOST_OPERATIONS) < len(ops):
        reach = itertools.accumulate(ends[start:stop], max)
        free = [at for at, end in enumerate(reach, start) if end == at]
        cut = free[-1] if free else min(range(stop - MOST_OPERATIONS // 2, stop), key=rank)  # type: ignore[arg-type]
        stored.update(ops[at] for at in range(start, cut + 1) if ends[at] > cut)
        start = cut + 1
