"""Splitting a reduction that has too few rows to keep the machine busy into two kernels.

The first reduces parts of each row, and the second reduces the parts' results. Both have the whole
domain's loops: the first adds a last one over the parts, and the second has only that one reduced.
"""

from __future__ import annotations

from towline.fusion.analysis.domain import Domain


def _copy(source: Domain, target: Domain, roots: list[int], known: dict[int, int]) -> list[int]:
    for index in source.needed(roots):
        if index not in known:
            op, dtype, args, detail, _, _ = source.exprs[index]
            known[index] = target.add(op, dtype, [known[arg] for arg in args], detail)
    return [known[root] for root in roots]


def _loads(domain: Domain, roots: list[int]) -> dict[int, int]:
    """The operand of each."""
    exprs = domain.exprs
    return {
        index: exprs[index].detail for index in domain.needed(roots) if exprs[index].op == "load"
    }


class SplitReduction:
    """Cuts the reduced loop `cut` into a new loop of parts, and what is left of it."""

    def __init__(self, whole: Domain, cut: int) -> None:
        self.whole, self.cut, self.rows = whole, cut, sorted(whole.rows)
        (self._sweep,) = whole.passes()
        self.partials = [whole.exprs[index].dtype for index in self._sweep.reductions]
        self.early = _loads(whole, whole.roots(self._sweep))
        self.late = _loads(whole, list(map(whole.stored, whole.outputs)))

    def first(self) -> Domain:
        """Its operands are the early loads, and then the partial results."""
        whole, part = self.whole, self.whole.loops
        domain, known = Domain(part + 1, whole.reduced), {}
        domain.scalars = whole.scalars
        for index, operand in self.early.items():
            loops, dtype, _, is_index = whole.operands[operand]
            known[index] = domain.load(
                loops | {part} if self.cut in loops else loops, dtype, is_index
            )
        values = _copy(whole, domain, whole.roots(self._sweep), known)
        for index, value in zip(self._sweep.reductions, values, strict=True):
            expr = whole.exprs[index]
            domain.store(domain.rows, domain.add("reduce", expr.dtype, [value], expr.detail))
        return domain

    def second(self) -> Domain:
        """Its operands are the partial results, the late loads, and the whole domain's outputs."""
        whole, renamed = self.whole, self.rows.index
        domain, known = Domain(len(self.rows) + 1, (len(self.rows),)), {}
        domain.scalars = whole.scalars
        for index in self._sweep.reductions:
            expr = whole.exprs[index]
            partial = domain.load(range(domain.loops), expr.dtype)
            known[index] = domain.add("reduce", expr.dtype, [partial], expr.detail)
        for index, operand in self.late.items():
            loops, dtype, _, is_index = whole.operands[operand]
            known[index] = domain.load(map(renamed, loops), dtype, is_index)
        for value in _copy(whole, domain, list(map(whole.stored, whole.outputs)), known):
            domain.store(domain.rows, value)
        return domain
