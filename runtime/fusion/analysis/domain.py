"""The domain map: a segment as expressions over one nest of loops.

All reductions of a segment run over the same *reduced* loops, once for each index of the others:
for each *row*. A domain names no array, so equal segments of a Python loop have equal domains.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from towline.fusion.frontend.ir import DType

Loops = tuple[int, ...]


class Expr(NamedTuple):
    op: str  # a primitive, or "load", "scalar", "constant" or "reduce"
    dtype: DType
    args: tuple[int, ...]  # earlier expressions
    detail: Any  # the operand, the scalar's position, the number's bytes, or how to combine
    loops: frozenset[int]  # those that its value varies with
    level: int  # how many passes over the reduced loops must come before it


def is_ordered(reduction: Expr) -> bool:
    """A product of floats in another order than NumPy's could overflow where NumPy's does not."""
    return bool(reduction.detail == "mul" and reduction.dtype.kind == "f")


class Operand(NamedTuple):
    """A load or a store. Each launch gives it an address, and a stride along each of its loops."""

    loops: frozenset[int]
    dtype: DType
    stored: int | None = None  # the expression that an output holds
    is_index: bool = False  # it has no memory: its value is its address


class Pass(NamedTuple):
    """One pass over a row."""

    reductions: list[int]
    stores: list[int]  # operands


class Domain:
    def __init__(self, loops: int, reduced: Loops = ()) -> None:
        self.loops, self.reduced = loops, reduced
        self.exprs: list[Expr] = []
        self.operands: list[Operand] = []
        self.scalars: list[DType] = []
        self._known: dict[object, int] = {}

    def key(self) -> object:
        return self.loops, self.reduced, tuple(self._known), tuple(self.operands)

    def add(self, op: str, dtype: DType, args: Sequence[int] = (), detail: Any = None) -> int:
        exprs, args = self.exprs, tuple(args)
        index = self._known.setdefault((op, dtype.char, args, detail), len(exprs))
        if index == len(exprs):
            loops, level = self.operands[detail].loops if op == "load" else frozenset(), 0
            for arg in args:
                loops |= exprs[arg].loops
                level = max(level, exprs[arg].level)
            if op == "reduce":
                loops, level = self.rows, level + 1
            exprs.append(Expr(op, dtype, args, detail, loops, level))
        return index

    def load(self, loops: Iterable[int], dtype: DType, is_index: bool = False) -> int:
        self.operands.append(Operand(frozenset(loops), dtype, None, is_index))
        return self.add("load", dtype, (), len(self.operands) - 1)

    def store(self, loops: Iterable[int], expr: int) -> None:
        self.operands.append(Operand(frozenset(loops), self.exprs[expr].dtype, expr))

    @property
    def rows(self) -> frozenset[int]:
        return frozenset(range(self.loops)) - frozenset(self.reduced)

    @property
    def outputs(self) -> list[int]:
        return [index for index, operand in enumerate(self.operands) if operand.stored is not None]

    def stored(self, operand: int) -> int:
        expr = self.operands[operand].stored
        assert expr is not None
        return expr

    def row_outputs(self) -> list[int]:
        """Those that are stored once for each row, after the passes."""
        return [i for i in self.outputs if self.reduced and self.operands[i].loops == self.rows]

    def passes(self) -> list[Pass]:
        found = [Pass([], []) for _ in range(1 + max(expr.level for expr in self.exprs))]
        for index, expr in enumerate(self.exprs):
            if expr.op == "reduce":
                found[expr.level - 1].reductions.append(index)
        for operand in self.outputs:
            if operand not in self.row_outputs():
                found[self.exprs[self.stored(operand)].level].stores.append(operand)
        return [each for each in found if each.reductions or each.stores]

    def roots(self, sweep: Pass) -> list[int]:
        return [*(self.exprs[r].args[0] for r in sweep.reductions), *map(self.stored, sweep.stores)]

    def needed(self, roots: Iterable[int], known: Container[int] = ()) -> list[int]:
        """In order, what `roots` are computed from, down to reductions and what is `known`."""
        found, stack = set(), list(roots)
        while stack:
            if (index := stack.pop()) not in found:
                found.add(index)
                if index not in known and self.exprs[index].op != "reduce":
                    stack += self.exprs[index].args
        return sorted(found)


def copying(loops: int, dtype: DType) -> Domain:
    domain = Domain(loops)
    domain.store(range(loops), domain.load(range(loops), dtype))
    return domain
