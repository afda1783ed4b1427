"""The nine facts about a segment that do not depend on its inputs' sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from towline.fusion.analysis.domain import Domain
from towline.fusion.analysis.summary import HeuristicSummary, fact

Layout = tuple[tuple[int, ...], ...]  # each input's axes, from the largest stride to the smallest

# Roughly, in vector instructions. Others count 1.
_COSTS = {"div": 4, "sqrt": 6, "exp": 18, "tanh": 22, "log": 30, "log1p": 40, "erf": 45}
_COSTS |= dict.fromkeys(["sin", "cos", "pow", "fmod", "quot", "rem"], 120)
_COSTS |= dict.fromkeys(["constant", "scalar", "reduce"], 0)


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

    def _orders(self, domain: Domain) -> dict[int, list[int]]:
        """Each load's loops, outermost in memory first."""
        return {
            index: [loop for a in self.layout[o.array] if (loop := o.axes[a]) is not None]
            for index, o in enumerate(domain.operands)
            if o.stored is None
        }

    @fact
    def reference_order(self) -> tuple[int, ...]:
        """Outermost first, as the largest inputs lie in memory."""
        domain = self.domain_map()
        orders = self._orders(domain)

        def weight(index: int) -> tuple[int, int]:
            alike = [i for i in orders if orders[i] == orders[index]]
            return len(orders[index]), sum(domain.operands[i].dtype.itemsize for i in alike)

        order: list[int] = []
        for index in sorted(orders, key=weight, reverse=True):
            if new := [loop for loop in orders[index] if loop not in order]:
                # Loops that no larger input relates keep their written order.
                order = new + order if order and new[0] < min(order) else order + new
        return tuple(order)

    def _innermost(self) -> dict[int, int]:
        domain, order = self.domain_map(), self.reference_order()
        found = {index: loops[-1] for index, loops in self._orders(domain).items() if loops}
        for index in domain.outputs:  # they are laid out in the order of the loops
            if loops := domain.operands[index].loops:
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
        tensors = [i for i, o in enumerate(domain.operands) if len(o.loops) == domain.loops]
        body = [e for e in domain.exprs if inner <= e.loops and e.op != "reduce"]
        cost = sum(_COSTS.get(expr.op, 1) for expr in body)
        return Unrollable(tuple(tensors), cost, max(expr.dtype.itemsize for expr in body))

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
            cost = sum(_COSTS.get(exprs[i].op, 1) for i in parts)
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
