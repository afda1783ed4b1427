"""Cutting a graph into stages: kernels, and the library and Python calls between them.

A value is either *stored*, in an array of its own at its place in the function's order, or computed
again by each kernel that uses it. The passes here each add to the stored values, for one reason.
"""

from __future__ import annotations

from collections.abc import Iterable

from towline.fusion.analysis import chunks, lifetimes, recomputation, write_order
from towline.fusion.analysis.lowering import Conflict, Lowering
from towline.fusion.analysis.repeats import Repeats
from towline.fusion.frontend.ir import Graph, Kind, Value

Stage = Lowering | Value
_LOOK_BACK = 8  # kernels that a value may try to join
_MOST_OUTPUTS = 16


def partition(graph: Graph, results: list[Value]) -> tuple[list[Stage], set[Value]]:
    """The stages in order, and the stored values."""
    write_order.merge_writes(graph)
    live = _live(graph, [*results, *graph.guards])
    stored = _needing_arrays(live, results)
    costs = recomputation.store_reused_in_kernel(live, stored)
    chunks.store_between_chunks(graph, live, stored)
    write_order.store_before_writes(graph, live, stored)
    lowered: dict[Value, Lowering] = {}
    stages = _stages(live, stored, lowered)
    kernels = [stage for stage in stages if isinstance(stage, Lowering)]
    more = lifetimes.holding_temporaries(graph, live, stored)
    if more := more | recomputation.reused_by_kernels(live, stored | more, costs, kernels):
        stored |= more
        stages = _stages(live, stored, lowered)
    return stages, stored


def _live(graph: Graph, wanted: Iterable[Value]) -> list[Value]:
    """In order. Any size may be that of a loop, so all are kept."""
    found, stack = set(), list(wanted)
    while stack:
        if (value := stack.pop()) not in found:
            found.add(value)
            stack += value.operands
            if value.target:
                stack.append(value.target)
    return [value for value in graph.values if value in found or _is_size(value)]


def _is_size(value: Value) -> bool:
    return value.kind is Kind.HOST and value.name == "size"


def _needing_arrays(live: list[Value], results: list[Value]) -> set[Value]:
    stored = set(results)
    for value in live:
        if not value.is_fusable:
            stored.update((value, *value.operands))
        if value.target:
            stored.update((value, value.target.base))
    return stored


def _lower_each(live: list[Value], stored: set[Value], lowered: dict[Value, Lowering]) -> None:
    """Lower each stored value alone, and store those whose loops do not fit their users'."""

    repeats = Repeats(stored)

    def is_due(value: Value) -> bool:
        return value not in lowered or len(stored.intersection(lowered[value].computed)) > 1

    while todo := [
        value for value in live if value.is_fusable and value in stored and is_due(value)
    ]:
        while todo:
            try:
                lowered[todo[-1]] = repeats.lower(todo[-1])
                todo.pop()
            except Conflict as conflict:
                stored.add(conflict.value)
                todo.append(conflict.value)


def _stages(live: list[Value], stored: set[Value], lowered: dict[Value, Lowering]) -> list[Stage]:
    _lower_each(live, stored, lowered)
    stages: list[Stage] = []
    joinable: list[int] = []  # the kernels since the last write or call
    for value in live:
        if value not in stored:
            continue
        if not value.is_fusable or value.target:
            if value.kind not in (Kind.HOST, Kind.INPUT):
                joinable = []
            stages.append(lowered.get(value, value))
        elif not _join(lowered[value], stages, joinable, stored):
            joinable = [*joinable[1 - _LOOK_BACK :], len(stages)]
            stages.append(lowered[value])
    return stages


def _join(own: Lowering, stages: list[Stage], joinable: list[int], stored: set[Value]) -> bool:
    """Add a value to an earlier kernel's outputs, if that saves reading something twice."""
    sliced = {access.array for access in own.accesses if any(w for _, w in access.axes)}
    for at in reversed(joinable):
        other = stages[at]
        assert isinstance(other, Lowering)
        is_needed = not own.reads.isdisjoint(other.outputs)
        fits = len(other.outputs) < _MOST_OUTPUTS and sliced.isdisjoint(other.outputs)
        fits &= len(own.computed | other.computed) <= chunks.MOST_OPERATIONS
        if fits and (is_needed or own.reads & other.reads) and not is_allocation(other):
            try:
                stages[at] = Lowering([*other.outputs, *own.outputs], stored)
                return True
            except Conflict:  # they need different loops
                pass
        if is_needed:
            break
    return False


def is_allocation(kernel: Lowering) -> bool:
    """Whether it only makes an array that is empty, or of zeros."""
    return kernel.outputs[0].kind is Kind.OP and kernel.outputs[0].detail is not None
