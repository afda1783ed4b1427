"""The domain map: a segment as expressions over one nest of loops.

Each axis of each tensor is mapped to a loop, from the outputs backwards. A value that is reached
with two mappings, as in `x + x.T`, becomes two expressions. All reductions of a segment run over
the same *reduced* loops, once for each index of the others: for each *row*.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from towline.fusion.frontend.ir import DType, Extent, Kind, Value

Loops = tuple[int, ...]
Axes = tuple[int | None, ...]  # the loop of each axis; `None` for an axis of size 1


def _loops(axes: Axes) -> frozenset[int]:
    return frozenset(loop for loop in axes if loop is not None)


class Expr(NamedTuple):
    op: str  # a primitive, or "load", "scalar", "constant" or "reduce"
    dtype: DType
    args: tuple[int, ...]  # earlier expressions
    detail: Any  # the operand, the scalar's position, the number's bytes, or how to combine
    loops: frozenset[int]  # those that its value varies with
    level: int  # how many passes over the reduced loops must come before it


class Operand(NamedTuple):
    """A load or a store."""

    array: int  # among the kernel's arrays: its inputs, then its outputs
    axes: Axes
    dtype: DType
    stored: int | None = None  # the expression that an output holds

    @property
    def loops(self) -> frozenset[int]:
        return _loops(self.axes)


class Pass(NamedTuple):
    """One pass over a row."""

    reductions: list[int]
    stores: list[int]  # operands


class Domain:
    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.loops = 0
        self.reduced: Loops = ()
        self.exprs: list[Expr] = []
        self.operands: list[Operand] = []
        self.scalars: list[DType] = []
        self._known: dict[Expr, int] = {}

    def add(self, op: str, dtype: DType, args: Sequence[int] = (), detail: Any = None) -> int:
        loops = frozenset[int]().union(*(self.exprs[arg].loops for arg in args))
        level = max((self.exprs[arg].level for arg in args), default=0)
        if op == "load":
            loops = self.operands[detail].loops
        elif op == "reduce":
            loops, level = self.rows, level + 1
        expr = Expr(op, dtype, tuple(args), detail, loops, level)
        if self._known.setdefault(expr, len(self.exprs)) == len(self.exprs):
            self.exprs.append(expr)
        return self._known[expr]

    def load(self, array: int, axes: Axes, dtype: DType) -> int:
        if (operand := Operand(array, axes, dtype)) not in self.operands:
            self.operands.append(operand)
        return self.add("load", dtype, (), self.operands.index(operand))

    def store(self, axes: Axes, expr: int) -> None:
        array = self.inputs + len(self.outputs)
        self.operands.append(Operand(array, axes, self.exprs[expr].dtype, expr))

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


class Conflict(Exception):
    """`value` needs other loops than the segment has, so it must be stored by an earlier one."""

    def __init__(self, value: Value, loops: frozenset[int]) -> None:
        self.value, self.loops = value, loops


class Lowering:
    """Maps some outputs, which are computed from values that are `stored`, to a domain."""

    def __init__(self, outputs: Sequence[Value], stored: Container[Value]) -> None:
        self.arrays: list[Value] = []
        self.scalars: list[Value] = []
        self.domain = domain = Domain(0)
        self._outputs, self._stored = outputs, stored
        self._done: dict[tuple[Value, Axes], int] = {}
        self._reducing = 0
        largest = max(outputs, key=lambda value: sum(map(bool, value.shape)))
        self._extents = [extent.root for extent in largest.shape if extent]
        domain.loops = len(self._extents)
        whole = frozenset(range(domain.loops))
        mapped = [self._match(output) for output in outputs]
        exprs = [self._lower(output, axes) for output, axes in zip(outputs, mapped, strict=True)]
        domain.inputs = len(self.arrays)
        for output, axes, expr in zip(outputs, mapped, exprs, strict=True):
            if _loops(axes) not in (whole, domain.rows):
                raise Conflict(output, whole)
            domain.store(axes, expr)

    def _match(self, output: Value) -> Axes:
        axes: list[int | None] = []
        for extent in output.shape:
            fits = [i for i, e in enumerate(self._extents) if extent and e is extent.root]
            free = [loop for loop in fits if loop not in axes]
            if extent and not free:
                raise Conflict(output, frozenset())
            axes.append(free[0] if extent else None)
        return tuple(axes)

    def _lower(self, value: Value, axes: Axes) -> int:
        if (value, axes) not in self._done:
            try:
                self._done[value, axes] = self._expression(value, axes)
            except Conflict as conflict:
                # Cut as late as it costs no more memory, so that `sum / n` is not done repeatedly.
                if _loops(axes) == conflict.loops and value not in self._outputs:
                    conflict.value = value
                else:
                    conflict.loops = frozenset([-1])
                raise
        return self._done[value, axes]

    def _expression(self, value: Value, axes: Axes) -> int:
        domain, kind = self.domain, value.kind
        if not value.is_fusable or (value in self._stored and value not in self._outputs):
            if value not in self.arrays:
                self.arrays.append(value)
            return domain.load(self.arrays.index(value), axes, value.dtype)
        if kind is Kind.CONSTANT:
            return domain.add("constant", value.dtype, (), value.detail.tobytes())
        operand = value.operands[0]
        if kind is Kind.SCALAR:
            known = list(zip(self.scalars, domain.scalars, strict=True))
            if (operand, value.dtype) not in known:
                known.append((operand, value.dtype))
                self.scalars.append(operand)
                domain.scalars.append(value.dtype)
            return domain.add("scalar", value.dtype, (), known.index((operand, value.dtype)))
        if kind is Kind.VIEW:
            loop_of = dict(zip(value.detail, axes, strict=True))
            return self._lower(operand, tuple(map(loop_of.get, range(len(operand.shape)))))
        if kind is Kind.REDUCE:
            return self._reduction(value, axes)
        args = []
        for operand in value.operands:
            own = zip(operand.shape, axes[len(axes) - len(operand.shape) :], strict=True)
            args.append(self._lower(operand, tuple(loop if e else None for e, loop in own)))
        return domain.add(value.name, value.dtype, args)

    def _reduction(self, value: Value, axes: Axes) -> int:
        domain, (operand,) = self.domain, value.operands
        real = {a: extent.root for a in value.detail if (extent := operand.shape[a])}
        if not real:
            only = domain.add("cast", value.dtype, [self._lower(operand, axes)])
            zero = domain.add("constant", value.dtype, (), value.dtype.type(0).tobytes())
            return domain.add("add", value.dtype, [zero, only]) if value.name == "add" else only
        whole = len(value.detail) == len(axes)
        reduced = self._reduced_loops(axes, list(real.values()), whole)
        if reduced is None:
            raise Conflict(value, _loops(axes))
        loop_of = dict(zip(real, reduced, strict=True))
        self._reducing += 1
        inner = self._lower(operand, tuple(loop_of.get(a, loop) for a, loop in enumerate(axes)))
        self._reducing -= 1
        return domain.add("reduce", value.dtype, [inner], value.name)

    def _reduced_loops(self, axes: Axes, extents: list[Extent], whole: bool) -> Loops | None:
        domain = self.domain
        others = tuple(loop for loop in range(domain.loops) if loop not in axes)
        if not domain.reduced and not others:
            others = tuple(range(domain.loops, domain.loops + len(extents)))
            self._extents += extents
            domain.loops += len(extents)
        elif whole and (self._reducing or any(any(o.shape) for o in self._outputs)):
            return None  # several passes over a whole array, as one row, would use one processor
        if [self._extents[loop] for loop in others] != extents:
            return None
        domain.reduced = domain.reduced or others
        return others if others == domain.reduced else None
