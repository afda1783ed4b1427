"""The nine facts about a segment that do not depend on its inputs' sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from towline.fusion.analysis.costs import cost_of
from towline.fusion.analysis.domain import Domain, Loops
from towline.fusion.analysis.summary import HeuristicSummary, fact

# For each operand, its loops from the largest stride to the smallest, unless the kernel chooses.
Layout = tuple[Loops | None, ...]


class Unrollable(NamedTuple):
    tensors: tuple[int, ...]  # those that vary along every loop
    cost: int  # of an iteration
    widest: int  # bytes of the largest type in it


class Buffer(NamedTuple):
    """A value of one pass that a later one needs."""

    expr: int
    size: int  # bytes for each element
    first: int
    last: int
    cost: int  # of computing it again
    inputs: tuple[int, ...]  # the loads that it could be computed from


class KeptValues(NamedTuple):
    """A choice of values that stay on the chip."""

    slots: tuple[tuple[int, int, int], ...]  # expression, first pass, offset for each element
    size: int  # bytes for each element, in the pass where most are alive


class Factors(NamedTuple):
    values: KeptValues
    costly_values: KeptValues
    inputs: KeptValues


@dataclass
class Facts:
    lower: Callable[[], Domain]
    layout: Layout = ()  # choosing a scheduler needs none
    summary: HeuristicSummary | None = None

    @fact
    def domain_map(self) -> Domain:
        return self.lower()

    def _orders(self) -> dict[int, Loops]:
        return {index: loops for index, loops in enumerate(self.layout) if loops is not None}

    @fact
    def reference_order(self) -> Loops:
        """Outermost first, as the largest operands lie in memory."""
        domain, orders = self.domain_map(), self._orders()

        def weight(index: int) -> tuple[int, bool, int]:
            alike = [domain.operands[i] for i in orders if orders[i] == orders[index]]
            is_written = domain.operands[index].stored is not None  # a scatter costs most
            return len(orders[index]), is_written, sum(each.dtype.itemsize for each in alike)

        order: list[int] = []
        ranked = [orders[index] for index in sorted(orders, key=weight, reverse=True)]
        for loops in [*ranked, range(domain.loops)]:
            if new := [loop for loop in loops if loop not in order]:
                # Loops that no larger operand relates keep their written order.
                order = new + order if order and new[0] < min(order) else order + new
        return tuple(order)

    def _innermost(self) -> dict[int, int]:
        domain, order, orders = self.domain_map(), self.reference_order(), self._orders()
        found = {index: loops[-1] for index, loops in orders.items() if loops}
        for index in domain.outputs:  # new ones are laid out in the order of the loops
            if index not in orders and (loops := domain.operands[index].loops):
                found[index] = max(loops, key=order.index)
        return found

    @fact
    def vectorizable(self) -> tuple[int, ...]:
        order = self.reference_order()
        return tuple(index for index, loop in self._innermost().items() if loop == order[-1])

    @fact
    def inner_dimension_groups(self) -> dict[int, list[int]]:
        """Of the tensors that vary along the innermost loop."""
        operands, order = self.domain_map().operands, self.reference_order()
        groups: dict[int, list[int]] = {}
        for index, loop in self._innermost().items():
            if order[-1] in operands[index].loops:
                groups.setdefault(loop, []).append(index)
        return groups

    @fact
    def unrollable(self) -> Unrollable:
        domain, inner = self.domain_map(), set(self.reference_order()[-1:])
        arrays = [(i, o) for i, o in enumerate(domain.operands) if not o.is_index]
        tensors = [i for i, o in arrays if len(o.loops) == domain.loops]
        body = [e for e in domain.exprs if inner <= e.loops and e.op != "reduce"]
        cost = sum(cost_of(expr.op) for expr in body)
        widest = max(expr.dtype.itemsize for expr in body or domain.exprs)
        return Unrollable(tuple(tensors), cost, widest)

    @fact
    def reduction_tensors(self) -> tuple[int, ...]:
        return tuple(i for i, e in enumerate(self.domain_map().exprs) if e.op == "reduce")

    @fact
    def persistent_buffers(self) -> list[Buffer]:
        domain, inner = self.domain_map(), self.reference_order()[-1]
        exprs = domain.exprs
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for number, sweep in enumerate(domain.passes()):
            for index in domain.needed(domain.roots(sweep), first.copy()):
                # What is the same in every row comes from the cache anyway.
                loops = exprs[index].loops
                varies = inner in loops and (loops & domain.rows or not domain.rows)
                if varies and exprs[index].op != "reduce":
                    first.setdefault(index, number)
                    last[index] = number
        last = {index: number for index, number in last.items() if number > first[index]}
        buffers = []
        for index in last:
            parts = [i for i in domain.needed([index]) if i in first]
            cost = sum(cost_of(exprs[i].op) for i in parts)
            loads = tuple(i for i in parts if exprs[i].op == "load")
            size = exprs[index].dtype.itemsize
            buffers.append(Buffer(index, size, first[index], last[index], cost, loads))
        # The inputs' own lifetimes, for when they are kept in the values' place.
        return buffers + [
            Buffer(index, exprs[index].dtype.itemsize, first[index], -1, 1, (index,))
            for index in sorted({i for b in buffers for i in b.inputs} - last.keys())
        ]

    @fact
    def persistent_factors(self) -> Factors:
        buffers = self.persistent_buffers()
        values = [buffer for buffer in buffers if buffer.last >= 0]
        inputs = [
            buffer._replace(last=max(b.last for b in values if buffer.expr in b.inputs))
            for buffer in buffers
            if buffer.inputs == (buffer.expr,)
        ]
        costly = [buffer for buffer in values if buffer.cost > 4]
        return Factors(_share_slots(values), _share_slots(costly), _share_slots(inputs))

    @fact
    def broadcast_byte_multiples(self) -> list[tuple[int, int]]:
        """For a split before each loop: bytes of the tensors that vary on its left, and right."""
        operands, order = self.domain_map().operands, self.reference_order()

        def moved(loops: tuple[int, ...]) -> int:
            return sum(o.dtype.itemsize for o in operands if not o.loops.isdisjoint(loops))

        return [(moved(order[:at]), moved(order[at:])) for at in range(len(order) + 1)]


def _share_slots(buffers: list[Buffer]) -> KeptValues:
    """A value takes the slot of one whose last pass is its first: that is read before it."""
    slots: list[tuple[int, int, int]] = []
    occupants: dict[int, Buffer] = {}
    size = 0
    for buffer in sorted(buffers, key=lambda b: (-b.size, b.first)):
        free = [o for o, b in occupants.items() if b.size == buffer.size and b.last <= buffer.first]
        offset = free[0] if free else size
        size += 0 if free else buffer.size
        occupants[offset] = buffer
        slots.append((buffer.expr, buffer.first, offset))
    return KeptValues(tuple(slots), size)
