"""Two passes that store a value, where computing it at each use would cost more."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from towline.fusion.analysis.costs import cost_of
from towline.fusion.analysis.lowering import Lowering
from towline.fusion.frontend.ir import Kind, Value

# What may be spent on computing a value again.
_FOR_VIEWS, _FOR_BROADCAST, _FOR_KERNELS = 12, 6, 24


def _long_axes(value: Value) -> int:
    return len(value.shape) - value.shape.count(None)


def store_reused_in_kernel(live: list[Value], stored: set[Value]) -> dict[Value, int]:
    """Those that are sliced several times, or broadcast. Returns what each value costs."""
    uses: dict[Value, set[Value]] = defaultdict(set)
    sliced, broadcast = set(), set()
    for value in live:
        if value.kind is Kind.VIEW:
            if any(value.detail.windows):
                sliced.add(value.base)
            if value.detail.broadcasts:
                broadcast.add(value.base)
        elif value.kind is Kind.OP or value.kind is Kind.REDUCE:
            for operand in value.operands:
                if operand.shape and (base := operand.base) not in stored:
                    uses[base].add(operand)
                    if 0 < _long_axes(operand) < _long_axes(value):
                        broadcast.add(base)
    costs: dict[Value, int] = {}
    reduced = set()  # once a row: the lowering finds out whether that fits a kernel's loops
    for value in live:
        if value.kind is Kind.OP or value.kind is Kind.REDUCE:
            cost = cost_of(value.name) + (_FOR_KERNELS if value.kind is Kind.REDUCE else 0)
            for base in {operand.base for operand in value.operands}:
                cost += 1 if base in stored and base.shape else costs.get(base, 0)
                if base in reduced and base not in stored:
                    reduced.add(value)
            if value.kind is Kind.REDUCE:
                reduced.add(value)
            costs[value] = min(cost, 1000)
            if value in sliced and cost * (len(uses[value]) - 1) > _FOR_VIEWS:
                stored.add(value)
            if value in broadcast and cost > _FOR_BROADCAST and value not in reduced:
                stored.add(value)
    return costs


def reused_by_kernels(
    live: list[Value], stored: set[Value], costs: dict[Value, int], kernels: Iterable[Lowering]
) -> set[Value]:
    """The costly values that several kernels compute, without those that they are made from."""
    counts = Counter(value for kernel in kernels for value in kernel.computed)
    chosen: set[Value] = set()
    repeated = set(stored)  # those that some use would still compute, after the choices so far
    for value in reversed(live):
        if value in repeated:
            if value not in stored and costs.get(value, 0) * (counts[value] - 1) > _FOR_KERNELS:
                chosen.add(value)
            else:
                repeated.update(value.operands)
    return chosen
