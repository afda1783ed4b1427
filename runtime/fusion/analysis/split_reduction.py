"""Splitting a reduction that has too few rows to keep the machine busy into two kernels.

The first reduces parts of each row, and the second reduces the parts' results.
"""

from __future__ import annotations

from typing import Any

from towline.fusion.analysis.domain import Axes, Domain, Operand
from towline.fusion.analysis.schedulers import Launch


def _copy(source: Domain, target: Domain, roots: list[int], known: dict[int, int]) -> list[int]:
    for index in source.needed(roots):
        if index not in known:
            op, dtype, args, detail, _, _ = source.exprs[index]
            known[index] = target.add(op, dtype, [known[arg] for arg in args], detail)
    return [known[root] for root in roots]


def _loads(domain: Domain, roots: list[int]) -> dict[int, Operand]:
    exprs = domain.exprs
    loads = [index for index in domain.needed(roots) if exprs[index].op == "load"]
    return {index: domain.operands[exprs[index].detail] for index in loads}


class SplitReduction:
    """Cuts the reduced loop `cut` into a new loop of parts, and what is left of it."""

    def __init__(self, whole: Domain, cut: int) -> None:
        self._whole, self._cut = whole, cut
        (self._sweep,) = whole.passes()
        self._early = _loads(whole, whole.roots(self._sweep))
        self._late = _loads(whole, list(map(whole.stored, whole.outputs)))

    def first(self) -> Domain:
        whole, part = self._whole, self._whole.loops
        domain = Domain(len(self._early))
        domain.loops, domain.reduced, domain.scalars = part + 1, whole.reduced, whole.scalars
        known = {}
        for array, (index, operand) in enumerate(self._early.items()):
            axes = [a for loop in operand.axes for a in (part, loop)[loop != self._cut :]]
            known[index] = domain.load(array, tuple(axes), operand.dtype)
        values = _copy(whole, domain, whole.roots(self._sweep), known)
        for index, value in zip(self._sweep.reductions, values, strict=True):
            expr = whole.exprs[index]
            partial = domain.add("reduce", expr.dtype, [value], expr.detail)
            domain.store((part, *sorted(whole.rows)), partial)
        return domain

    def second(self) -> Domain:
        whole, reductions = self._whole, self._sweep.reductions
        renamed = {loop: new for new, loop in enumerate(sorted(whole.rows), 1)}

        def moved(axes: Axes) -> Axes:
            return tuple(None if loop is None else renamed[loop] for loop in axes)

        domain = Domain(len(reductions) + len(self._late))
        domain.loops, domain.reduced, domain.scalars = len(renamed) + 1, (0,), whole.scalars
        known = {}
        for array, index in enumerate(reductions):
            expr = whole.exprs[index]
            partial = domain.load(array, tuple(range(domain.loops)), expr.dtype)
            known[index] = domain.add("reduce", expr.dtype, [partial], expr.detail)
        for array, (index, operand) in enumerate(self._late.items(), len(reductions)):
            known[index] = domain.load(array, moved(operand.axes), operand.dtype)
        values = _copy(whole, domain, list(map(whole.stored, whole.outputs)), known)
        for index, value in zip(whole.outputs, values, strict=True):
            domain.store(moved(whole.operands[index].axes), value)
        return domain

    def _views(self, arrays: list[Any], start: int, parts: int, length: int) -> list[Any]:
        views = []
        for operand in self._early.values():
            array = arrays[operand.array]
            if self._cut in operand.axes:
                axis = operand.axes.index(self._cut)
                array = array[(slice(None),) * axis + (slice(start, start + parts * length),)]
                array = array.reshape(*array.shape[:axis], parts, length, *array.shape[axis + 1 :])
            views.append(array)
        return views

    def launcher(self, first: Any, second: Any, size: int, parts: int, library: Any) -> Launch:
        length = size // parts
        parts, rest = divmod(size, length)

        def launch(arrays: list[Any], scalars: list[Any]) -> list[Any]:
            partials = first(self._views(arrays, 0, parts, length), scalars)
            if rest:
                more = first(self._views(arrays, size - rest, 1, rest), scalars)
                partials = list(map(library.concatenate, zip(partials, more, strict=True)))
            late = [arrays[operand.array] for operand in self._late.values()]
            return list(second([*partials, *late], scalars))

        return launch
