"""What both emitters work out from a domain and its heuristics."""

from __future__ import annotations

from typing import Any

import numpy as np

from towline.fusion.analysis.domain import Domain, Expr
from towline.fusion.analysis.schedulers import Heuristics
from towline.fusion.frontend.ir import DType


def identity(reduction: Expr) -> Any:
    dtype, combine = reduction.dtype, reduction.detail
    if combine not in ("min", "max"):
        return dtype.type(combine in ("and", "mul"))
    if dtype.kind == "f":
        return dtype.type(np.inf if combine == "min" else -np.inf)
    return dtype.type(np.iinfo(dtype).max if combine == "min" else np.iinfo(dtype).min)


def by_way_of(dtype: DType) -> DType | None:
    """NumPy casts a float to a small integer through a wider one, so that it wraps round."""
    if dtype.kind not in "iu" or dtype.itemsize == 8 or dtype == "i4":
        return None
    return np.dtype("i8" if dtype.itemsize == 4 else "i4")


def number(constant: Expr) -> Any:
    return np.frombuffer(constant.detail, constant.dtype)[0]


class Nest:
    """Dimensions are the merged loops, by position."""

    def __init__(self, domain: Domain, heuristics: Heuristics) -> None:
        self.domain, self.chosen = domain, heuristics
        self.dimensions = range(len(heuristics.nest))
        self.inner = self.dimensions[-1]
        self.reduced = [d for d in self.dimensions if heuristics.reduced[d]]
        self.rows = [d for d in self.dimensions if d not in self.reduced]
        self.along = self.inner in self.reduced  # the innermost loop runs along a row
        self.slots = {expr: offset for expr, _, offset in heuristics.kept}

    def uses(self, operand: int, dimension: int) -> bool:
        return not self.domain.operands[operand].loops.isdisjoint(self.chosen.nest[dimension])

    def varies(self, expr: int) -> bool:
        """Whether it changes along the innermost loop."""
        return not self.domain.exprs[expr].loops.isdisjoint(self.chosen.nest[-1])

    def kept(self, number: int) -> tuple[list[int], list[int]]:
        """The values that a pass finds kept, and those that it has to keep."""
        found = [expr for expr, first, _ in self.chosen.kept if first < number]
        return found, [expr for expr, first, _ in self.chosen.kept if first == number]
