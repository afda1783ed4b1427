"""A segment as LLVM's IR.

The kernel does a range of *units*, so that threads can share a call. A unit is a row, if the
innermost loop runs along rows. Otherwise it is a tile of columns, whose accumulators are in memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from towline.fusion.analysis.domain import Domain, Operand, Pass, is_ordered
from towline.fusion.analysis.schedulers import COLUMNS, Heuristics
from towline.fusion.codegen.llvm_ir import Code, Vector
from towline.fusion.codegen.llvm_math import apply
from towline.fusion.codegen.loop_nest import Nest, identity, number

# The kernel gets a tuple of NumPy arrays, and reads their addresses itself, which saves a
# microsecond for each. These are the places of a tuple's items, and of an array's address.
_ITEMS, _DATA = tuple.__basicsize__, object.__basicsize__
_LONGEST_PREFETCHED = 8192  # elements of a row, of which the cache must hold two
PARAMETERS = "ptr %numbers, ptr %scalars, ptr %arrays, i64 %begin, i64 %end"

Known = dict[int, Vector]  # the values of expressions
Body = Callable[[Known, str], None]  # of the innermost loop, given its index


class Emitter(Nest):
    def __init__(self, domain: Domain, heuristics: Heuristics) -> None:
        super().__init__(domain, heuristics)
        self.code = code = Code()
        # The order of the numbers is that of `cpu.numbers_of`.
        places = itertools.count()

        def take(count: int) -> list[str]:
            pointers = [code.offset("%numbers", next(places), 8) for _ in range(count)]
            return [code.value(f"load i64, ptr {pointer}, align 1") for pointer in pointers]

        self.tile, self.sizes = take(2), take(len(self.dimensions))
        self.strides = [take(len(self.dimensions)) for _ in domain.operands]
        self.pointers = [self._start(operand, *take(2)) for operand in domain.operands]
        self.scalars = [
            code.load(code.offset("%scalars", take(1)[0], 8), t, 1) for t in domain.scalars
        ]
        self.ranges = {d: ("0", self.sizes[d]) for d in self.dimensions}
        self.results: Known = {}  # of reductions along a row
        reductions = [] if self.along else [r for p in domain.passes() for r in p.reductions]
        self.columns = {r: code.variable(f"[{COLUMNS} x i64]") for r in reductions}
        self.length = "1"
        for dimension in self.reduced:
            self.length = code.math("mul", self.length, self.sizes[dimension])
        size = code.math("mul", self.length, heuristics.kept_bytes)
        self.scratch = code.value(f"alloca i8, i64 {size}, align 64") if self.slots else ""
        self.position = "0"  # within the row, of the innermost loop's start

    def _start(self, operand: Operand, buffer: str, offset: str) -> str:
        code, data = self.code, "null"
        if not operand.is_index:
            array = code.value(
                f"load ptr, ptr {code.offset(code.offset('%arrays', _ITEMS), buffer, 8)}"
            )
            data = code.value(f"load ptr, ptr {code.offset(array, _DATA)}")
        return code.offset(data, offset)

    def source(self) -> str:
        code, domain = self.code, self.domain
        with code.loop("%begin", "%end") as unit:
            middle = self._enter_unit(unit)
            for index, sweep in enumerate(domain.passes()):
                self._pass(sweep, middle, *self.kept(index))
            if outputs := domain.row_outputs():
                roots = list(map(domain.stored, outputs))
                if self.along:
                    self._store(outputs, self._evaluate(roots, {}, []), "")
                else:
                    self._innermost(roots, [], lambda known, at: self._store(outputs, known, at))
        header = f"define void @kernel({PARAMETERS})"
        body = [f"{header} nounwind {{", *code.variables, *code.lines, "  ret void", "}"]
        return "\n".join([*sorted(code.declarations), *body, ""])

    def _move(self, dimension: int, index: str) -> None:
        self.pointers = [
            self.code.offset(pointer, index, self.strides[operand][dimension])
            if self.uses(operand, dimension)
            else pointer
            for operand, pointer in enumerate(self.pointers)
        ]

    def _enter_unit(self, unit: str) -> list[int]:
        """Find a unit's place. Returns the dimensions that it loops over, but for the innermost."""
        code = self.code
        tiles = {} if self.along else {self.inner: self.tile[1]}
        if not self.reduced and self.inner:
            tiles[self.inner - 1] = self.tile[0]
        for dimension in reversed(self.rows):
            size, tile, index = self.sizes[dimension], tiles.get(dimension), unit
            if dimension != self.rows[0]:
                count = size
                if tile:
                    padded = code.math("add", code.math("sub", size, 1), tile)
                    count = code.math("udiv", padded, tile)
                index, unit = code.math("urem", unit, count), code.math("udiv", unit, count)
            if tile:
                index = code.math("mul", index, tile)
                self.ranges[dimension] = "0", code.math("min", code.math("sub", size, index), tile)
            self._move(dimension, index)
        return [d for d in self.dimensions[:-1] if d in self.reduced or d in tiles]

    @contextmanager
    def _loops(self, dimensions: list[int]) -> Iterator[None]:
        code, before = self.code, self.pointers
        with ExitStack() as stack:
            position = "0"
            for dimension in dimensions:
                index = stack.enter_context(code.loop(*self.ranges[dimension]))
                self._move(dimension, index)
                position = code.math("mul", position, self.sizes[dimension])
                position = code.math("add", position, index)
            self.position = code.math("mul", position, self.sizes[self.inner])
            yield
        self.pointers = before

    def _pass(self, sweep: Pass, middle: list[int], found: list[int], keep: list[int]) -> None:
        code, exprs, lanes = self.code, self.domain.exprs, self.chosen.lanes
        cells: dict[tuple[int, int], str] = {}
        for index in sweep.reductions:
            expr = exprs[index]
            start = [code.constant(identity(expr), expr.dtype, width) for width in (lanes, 1)]
            if self.along:
                for value in start:
                    cells[index, value.width] = code.variable(f"[{value.width} x i64]")
                    code.store(value, cells[index, value.width])
            else:
                with code.loop(0, self.ranges[self.inner][1], lanes) as at:
                    code.store(start[0], self._column(index, at))

        prefetches = self.along and self.rows and sweep in self.domain.passes()[1:][-1:]

        def body(known: Known, at: str) -> None:
            for index in sweep.reductions:
                expr = exprs[index]
                value = known[expr.args[0]]
                if not self.along:
                    terms = [value]
                elif is_ordered(expr):
                    terms = [value.lanes([lane]) for lane in range(value.width)]
                else:  # a short tree first, which keeps the chain of additions short
                    terms = [_fold(expr.detail, value, min(value.width, lanes))]
                for term in terms:
                    cell = cells[index, term.width] if self.along else self._column(index, at)
                    so_far = code.load(cell, expr.dtype, term.width)
                    code.store(apply(expr.detail, term.cast(expr.dtype), so_far), cell)
            self._store(sweep.stores, known, at)
            for index in keep:
                code.store(known[index], self._slot(index, at))
            if prefetches:
                self._prefetch_next_row(at, max(value.width for value in known.values()))

        with self._loops(middle):
            may_repeat = not (sweep.reductions or keep or self.chosen.is_in_place)
            written = sweep.stores[0] if may_repeat else None
            self._innermost([*self.domain.roots(sweep), *keep], found, body, written)
        for index in sweep.reductions if self.along else ():
            expr = exprs[index]
            total = _fold(expr.detail, code.load(cells[index, lanes], expr.dtype, lanes), 1)
            if lanes > 1:
                total = apply(expr.detail, total, code.load(cells[index, 1], expr.dtype, 1))
            self.results[index] = total

    def _column(self, index: int, at: str) -> str:
        return self.code.offset(self.columns[index], at, self.domain.exprs[index].dtype.itemsize)

    def _slot(self, index: int, at: str) -> str:
        code, size = self.code, self.domain.exprs[index].dtype.itemsize
        start = code.offset(self.scratch, self.length, self.slots[index])
        return code.offset(start, code.math("add", self.position, at), size)

    def _innermost(
        self, roots: list[int], found: list[int], body: Body, written: int | None = None
    ) -> None:
        """Unrolled, then by single vectors, then by single elements.

        With `written`, an operand, an element may be done twice. Vectors can then overlap: one at
        the row's start lets the rest be stored aligned, and one at its end leaves no element over.
        """
        code, (start, stop), lanes = self.code, self.ranges[self.inner], self.chosen.lanes
        invariant = [i for i in self.domain.needed(roots, found) if not self.varies(i)]
        outside = self._evaluate(invariant, {}, [])

        def loop(width: int, start: str, end: str, place: Callable[[str], str] = str) -> str:
            known = {index: value.splat(width) for index, value in outside.items()}
            with code.loop(start, end, width) as index:
                body(self._evaluate(roots, known, found, width, at := place(index)), at)
            return end

        def overlapping(index: str) -> str:
            return code.choose(
                "sge", index, stop, 0, code.math("min", index, code.math("sub", stop, lanes))
            )

        overlaps = written is not None and lanes > 1
        head = start = self._unaligned(written, stop) if overlaps else start
        if (unrolled := lanes * self.chosen.unroll) > lanes:
            whole = code.math("and", code.math("sub", stop, head), -unrolled)
            start = loop(unrolled, head, code.math("add", head, whole))
        if overlaps:
            end = code.math("add", stop, code.choose("eq", head, 0, 0, lanes))
            start = loop(lanes, start, code.choose("slt", stop, lanes, 0, end), overlapping)
        elif lanes > 1:
            start = loop(lanes, start, code.math("and", stop, -lanes))
        loop(1, start, stop)

    def _unaligned(self, operand: Any, length: str) -> str:
        """The elements before the first aligned vector, if the row is long enough to care."""
        if operand not in self.chosen.wide:
            return "0"
        code, lanes, size = (
            self.code,
            self.chosen.lanes,
            self.domain.operands[operand].dtype.itemsize,
        )
        address = code.value(f"ptrtoint ptr {self.pointers[operand]} to i64")
        count = code.math("and", code.math("sub", 0, code.math("udiv", address, size)), lanes - 1)
        return code.choose("slt", length, 32 * lanes, 0, count)

    def _prefetch_next_row(self, at: str, width: int) -> None:
        """The last of a row's passes finds all it reads in the cache, so memory is idle."""
        code = self.code
        for index, (loops, dtype, stored, _) in enumerate(self.domain.operands):
            if stored is None and index in self.chosen.wide and len(loops) == self.domain.loops:
                ahead = code.choose(
                    "sgt", self.length, _LONGEST_PREFETCHED, 0, self.strides[index][self.rows[-1]]
                )
                for offset in range(0, width * dtype.itemsize - 63, 64):
                    code.prefetch(code.offset(code.offset(self._address(index, at), ahead), offset))

    def _evaluate(
        self, roots: list[int], known: Known, found: list[int], width: int = 1, at: str = ""
    ) -> Known:
        code = self.code
        for index in self.domain.needed(roots, {*known, *found}):
            op, dtype, args, detail, _, _ = expr = self.domain.exprs[index]
            if index in known:
                continue
            if at and index in found:
                value = code.load(self._slot(index, at), dtype, width)
            elif op == "reduce" and at:
                value = code.load(self._column(index, at), dtype, width)
            elif op == "reduce":
                value = self.results[index]
            elif op == "load" and self.domain.operands[detail].is_index:
                stride = self.strides[detail][self.inner]
                value = code.indices(self._address(detail, at), width, stride)
            elif (
                op == "load"
                and self.along
                and detail in self.chosen.wide
                and width > self.chosen.lanes
            ):
                value = code.load_in_order(
                    self._address(detail, at), dtype, width, self.chosen.lanes
                )
            elif op == "load":
                value = code.load(self._address(detail, at), dtype, width, self._gap(detail))
            elif op == "scalar":
                value = self.scalars[detail]
            elif op == "constant":
                value = code.constant(number(expr), dtype, 1)
            elif op == "cast":
                value = known[args[0]].cast(dtype)
            else:
                value = apply(op, *(known[arg] for arg in args))
            known[index] = value
        return known

    def _address(self, operand: int, at: str) -> str:
        if not at:
            return self.pointers[operand]
        stride = self._gap(operand) or self.domain.operands[operand].dtype.itemsize
        return self.code.offset(self.pointers[operand], at, stride)

    def _gap(self, operand: int) -> str | None:
        """The stride between lanes, unless they are contiguous."""
        return None if operand in self.chosen.wide else self.strides[operand][self.inner]

    def _store(self, operands: list[int], known: Known, at: str) -> None:
        for operand in operands:
            value = known[self.domain.stored(operand)]
            self.code.store(value, self._address(operand, at), self._gap(operand))


def _fold(combine: str, value: Vector, width: int) -> Vector:
    while value.width > width:
        half = value.width // 2
        value = apply(combine, value.lanes(range(half)), value.lanes(range(half, 2 * half)))
    return value
