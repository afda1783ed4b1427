"""The three schedulers: pure functions from a segment's facts and sizes to a kernel's plan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from towline.fusion.analysis.domain import Domain, is_ordered
from towline.fusion.analysis.facts import Facts


class Target(NamedTuple):
    is_gpu: bool
    vector: int  # bytes
    on_chip: int  # bytes that one row may keep
    workers: int  # rows, or groups of 32 columns, that keep the machine busy


class Geometry(NamedTuple):
    """One call's sizes."""

    sizes: Sequence[int]  # of each loop
    strides: Sequence[Sequence[int]]  # in bytes, of each operand along each loop
    alignments: Sequence[int]  # of each operand's address, where the target cares
    is_in_place: bool  # whether each element of the output is also read


class Heuristics(NamedTuple):
    """All that the generated code depends on. Sizes that agree on it share a kernel."""

    nest: tuple[tuple[int, ...], ...]  # outermost first; loops that memory allows are merged
    reduced: tuple[bool, ...]  # for each member of `nest`
    wide: tuple[int, ...]  # operands that are contiguous along the innermost
    lanes: int
    unroll: int
    is_in_place: bool
    split: int = 0  # on a GPU, the loops before this one are rows of the grid
    kept: tuple[tuple[int, int, int], ...] = ()  # see `KeptValues`
    kept_bytes: int = 0


class Plan(NamedTuple):
    heuristics: Heuristics
    sizes: list[int]  # of the merged loops
    tile: tuple[int, int]  # rows and columns that are worked on together
    work: int  # roughly, instructions in all
    parts: int = 1  # if more, reduce that many parts of each row, then their results

    def with_heuristics(self, **changes: Any) -> Plan:
        return self._replace(heuristics=self.heuristics._replace(**changes))


_COMMON = ("domain_map", "reference_order", "vectorizable", "unrollable")
_TILE = 16384  # elements
_NEAR = 16384  # bytes: half of a first-level cache
COLUMNS = 1024  # of a reduction down columns, whose accumulators are in memory


def _base(facts: Facts, geometry: Geometry, target: Target, order: Sequence[int]) -> Plan:
    domain, (sizes, strides, alignments, is_in_place) = facts.domain_map(), geometry
    nest: list[tuple[int, ...]] = []
    for loop in order:
        outer = nest[-1][-1] if nest else loop
        alike = nest and (outer in domain.reduced) == (loop in domain.reduced)
        if alike and all(each[outer] == each[loop] * sizes[loop] for each in strides):
            nest[-1] += (loop,)
        else:
            nest.append((loop,))
    merged = [math.prod([sizes[loop] for loop in loops]) for loops in nest] or [1]
    operands, unrollable = domain.operands, facts.unrollable()
    wide = [i for i in facts.vectorizable() if strides[i][order[-1]] == operands[i].dtype.itemsize]
    lanes = max(target.vector // unrollable.widest, 1)
    if target.is_gpu:  # a wide access must be aligned, and whole
        lanes = 1 if merged[-1] % min(lanes, 4) or not wide else min(lanes, 4)
        for index in wide:
            outer_strides = [strides[index][loops[-1]] for loops in nest[:-1]]
            size = lanes * operands[index].dtype.itemsize
            if math.gcd(alignments[index], *outer_strides) % size:
                lanes = 1
    # Unrolling hides latency, until the registers run out. A gather is slow whatever is done.
    gathers = not target.is_gpu and not set(unrollable.tensors) <= set(wide)
    load = unrollable.cost * max(len(unrollable.tensors), 2)
    unroll = 1 if gathers or load > 240 else 2 if load > 120 else 4
    reduced = tuple([loops[0] in domain.reduced for loops in nest]) or (False,)
    if reduced[-1] and unroll == 4 and load <= 48 and not target.is_gpu:
        unroll = 8  # a sum is widened once for each turn of the loop
    heuristics = Heuristics(tuple(nest) or ((),), reduced, tuple(wide), lanes, unroll, is_in_place)
    work = math.prod(merged) * (unrollable.cost + 8) // lanes
    return Plan(heuristics, merged, (1, COLUMNS), work)


def _side(size: int, most: int, tiles: int, multiple: int) -> int:
    """Of a tile, so that there are enough tiles for threads to share them evenly."""
    return min(most, max(-(-size // (tiles * multiple)), 1) * multiple)


class Pointwise:
    name = "pointwise"
    entries = (*_COMMON, "inner_dimension_groups", "broadcast_byte_multiples")

    def heuristics(self, facts: Facts, geometry: Geometry, target: Target) -> Plan:
        order = facts.reference_order()
        groups, multiples = facts.inner_dimension_groups(), facts.broadcast_byte_multiples()
        across = [loop for loop in groups if loop != order[-1]]
        if across:  # Tile, so that a transposed operand's cache lines are used up.
            loop = max(across, key=lambda loop: len(groups[loop]))
            moved = [*(other for other in order[:-1] if other != loop), loop, order[-1]]
            plan = _base(facts, geometry, target, moved)
            split = len(plan.sizes) - 1 if target.is_gpu else 0
            tile = _side(plan.sizes[-2], 256, target.workers, 32), 32
            return plan.with_heuristics(split=split)._replace(tile=tile)
        plan = _base(facts, geometry, target, order)
        nest, total = plan.heuristics.nest, multiples[0][1]
        if len(nest) == 1:
            return plan._replace(tile=(1, _side(plan.sizes[0], _TILE, target.workers, 128)))
        splits = {at: multiples[order.index(nest[at][0])] for at in range(1, len(nest))}
        if target.is_gpu:  # Split where most bytes are the same along a side.
            roomy = [at for at in splits if math.prod(plan.sizes[at:]) >= 128]
            split = min(roomy, key=lambda at: sum(splits[at]), default=0)
            return plan.with_heuristics(split=split)
        # What is the same in every row should stay in the cache from one to the next.
        reused = total - splits[len(nest) - 1][0]
        columns = max(min(plan.sizes[-1], _NEAR // reused if reused else _TILE), 1)
        wanted = -(-target.workers // max(math.prod(plan.sizes[:-2]), 1))
        rows = _side(plan.sizes[-2], max(4 * _TILE // columns, 1), wanted, 1)
        return plan._replace(tile=(rows, columns))


class Reduction:
    """One pass, and a result for each row."""

    name = "reduction"
    entries: tuple[str, ...] = (*_COMMON, "reduction_tensors")

    def _rows(self, facts: Facts, geometry: Geometry, target: Target) -> tuple[Plan, int, bool]:
        """The plan, a row's length, and whether the innermost loop runs along it."""
        domain, order = facts.domain_map(), facts.reference_order()
        length = math.prod([geometry.sizes[loop] for loop in domain.reduced])
        plan, along = _base(facts, geometry, target, order), order[-1] in domain.reduced
        if target.is_gpu and not along:
            plan = plan.with_heuristics(lanes=1)
        return plan, length, along

    def heuristics(self, facts: Facts, geometry: Geometry, target: Target) -> Plan:
        plan, length, along = self._rows(facts, geometry, target)
        domain, reductions = facts.domain_map(), facts.reduction_tensors()
        rows = math.prod(plan.sizes) // max(length, 1)
        busy = rows if along else -(-rows // (32 if target.is_gpu else COLUMNS))
        if plan.work < 2**20 and not (target.is_gpu and length >= 2**14):
            return plan
        if not target.is_gpu and any(is_ordered(domain.exprs[r]) for r in reductions):
            return plan
        longest = max(geometry.sizes[loop] for loop in domain.reduced)
        parts = min(target.workers // max(busy, 1), longest, length // (4096 if along else 64))
        return plan._replace(parts=parts if parts >= 4 else 1)


class Persistent(Reduction):
    """Several passes over each row, which is read from memory once."""

    name = "persistent"
    entries = (*_COMMON, "persistent_buffers", "persistent_factors")

    def heuristics(self, facts: Facts, geometry: Geometry, target: Target) -> Plan:
        plan, length, along = self._rows(facts, geometry, target)
        factors = facts.persistent_factors()
        # A CPU's cache keeps a contiguous input by itself, so only costly values need a buffer.
        cached = not target.is_gpu and set(facts.unrollable().tensors) <= set(plan.heuristics.wide)
        choices = [factors.costly_values] if cached else [factors.values, factors.inputs]
        for choice in choices if along else ():
            if choice.size * length <= target.on_chip:
                return plan.with_heuristics(kept=choice.slots, kept_bytes=choice.size)
        return plan


def choose(domain: Domain) -> Pointwise | Reduction:
    levels = {domain.exprs[index].level for index in Facts(lambda: domain).reduction_tensors()}
    if not levels:
        return Pointwise()
    return Reduction() if levels == {1} and domain.outputs == domain.row_outputs() else Persistent()
