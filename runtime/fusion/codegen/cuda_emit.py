"""A segment as CUDA C.

Pointwise: the grid's y covers the loops before the split, and its x the rest. Along rows: the
threads of x share a row, and combine by warp shuffles. Down columns: a thread has a row to itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from towline.fusion.analysis.domain import Domain, Pass
from towline.fusion.analysis.schedulers import Heuristics
from towline.fusion.codegen.loop_nest import Nest, by_way_of, identity, number
from towline.fusion.frontend.ir import BOOL, DType

_TYPES = {"b1": "bool", "i1": "signed char", "i2": "short", "i4": "int", "i8": "long long"}
_TYPES |= {"u1": "unsigned char", "u2": "unsigned short", "u4": "unsigned int"}
_TYPES |= {"u8": "unsigned long long", "f4": "float", "f8": "double"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quot": "/", "rem": "%", "and": "&"}
_INFIX |= {
    "or": "|",
    "xor": "^",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "shl": "<<",
    "shr": ">>",
}

_PRELUDE = """\
typedef long long Index;
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
template <class T> __device__ T min_of(T a, T b) { return a < b || a != a ? a : b; }
template <class T> __device__ T max_of(T a, T b) { return a > b || a != a ? a : b; }
__shared__ double between_warps[32];  // one for all reductions, however many there are
template <class T, class F> __device__ T across_row(T value, F combine) {
  T* const warps = (T*)between_warps;
  for (int gap = 16; gap; gap /= 2) value = combine(value, (T)__shfl_xor_sync(~0u, value, gap));
  if (blockDim.x == 32) return value;
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = warps[0];
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, warps[warp]);
  return value;
}
extern __shared__ Pack<double, 4> on_chip[];
"""


def c_type(dtype: DType) -> str:
    return _TYPES[f"{dtype.kind}{dtype.itemsize}"]


def _literal(value: float, dtype: DType) -> str:
    if dtype.kind != "f":
        return f"({c_type(dtype)}){int(value) % 2**64}ULL"
    if math.isfinite(value):
        return f"({c_type(dtype)})({float(value)!r})"
    bits = 0x7FC00000 if math.isnan(value) else 0x7F800000 | (value < 0) << 31
    return f"({c_type(dtype)})__uint_as_float({bits:#x}u)"


def _primitive(op: str, dtype: DType, args: list[str], from_float: bool = False) -> str:
    kind = c_type(dtype)
    if dtype.kind in "iu" and op in (
        "add",
        "sub",
        "mul",
        "neg",
        "abs",
        "shl",
    ):  # overflow must wrap round
        unsigned = [f"({_TYPES[f'u{max(dtype.itemsize, 4)}']}){arg}" for arg in args]
        if op in ("neg", "abs"):
            negated = f"({kind})(0 - {unsigned[0]})"
            return negated if op == "neg" else f"({args[0]} < 0 ? {negated} : {args[0]})"
        args = unsigned
    if op in _INFIX:
        return f"({kind})({args[0]} {_INFIX[op]} {args[1]})"
    if op == "cast":
        wider = from_float and by_way_of(dtype)
        return f"({kind}){f'({c_type(wider)})' if wider else ''}{args[0]}"
    if op in ("neg", "not"):
        return f"({kind})({'-' if op == 'neg' else '!' if dtype == BOOL else '~'}{args[0]})"
    if op == "where":
        return "({} ? {} : {})".format(*args)
    name = op.replace("abs", "fabs") + "f" * (dtype.itemsize == 4)
    return f"{f'{op}_of' if op in ('min', 'max') else name}({', '.join(args)})"


class Emitter(Nest):
    def __init__(self, domain: Domain, heuristics: Heuristics) -> None:
        super().__init__(domain, heuristics)
        self.lines: list[str] = []
        self._depth = 1

    def _type(self, expr: int) -> str:
        return c_type(self.domain.exprs[expr].dtype)

    def _line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def _block(self, head: str = "", unroll: int = 0) -> Iterator[None]:
        if unroll:
            self._line(f"#pragma unroll {unroll}")
        self._line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")

    def source(self) -> str:
        domain, operands = self.domain, range(len(self.domain.operands))
        outer = self.rows if self.reduced else self.rows[: self.chosen.split]
        inner = self.reduced or self.rows[self.chosen.split :]
        for name, dimensions in (("rows", outer), ("length", inner)):
            self._line(f"const Index {name} = {' * '.join([f'n{d}' for d in dimensions]) or 1};")
        if self.slots:
            size = f"(length * {self.chosen.kept_bytes} + 31) / 32"
            self._line(f"char* const kept = (char*)(on_chip + threadIdx.y * ({size}));")
        grid, block = ("x", "y") if self.along else ("x", "x") if self.reduced else ("y", "y")
        first = f"(Index)blockIdx.{grid} * blockDim.{block} + threadIdx.{block}"
        stride = f"(Index)gridDim.{grid} * blockDim.{block}"
        with self._block(f"for (Index row = {first}; row < rows; row += {stride})"):
            bases = [f"f{o}" if domain.operands[o].is_index else f"a{o} + f{o}" for o in operands]
            self._locate("row", outer, "p", bases)
            for index, sweep in enumerate(domain.passes()):
                self._pass(sweep, inner, *self.kept(index))
            if outputs := domain.row_outputs():
                with self._block("if (threadIdx.x == 0)" if self.along else ""):
                    self._evaluate(domain.needed(map(domain.stored, outputs)), "p", [])
                    for o in outputs:
                        self._line(f"*({self._type(domain.stored(o))}*)p{o} = v{domain.stored(o)};")
        restrict = "" if self.chosen.is_in_place else " __restrict__"
        parameters = [
            *(f"Index n{d}" for d in self.dimensions),
            *(f"Index s{o}_{d}" for o in operands for d in self.dimensions),
            *(f"Index f{o}" for o in operands),
            *(f"{c_type(dtype)} k{index}" for index, dtype in enumerate(domain.scalars)),
            *(
                f"{self._pointer(o)}{restrict} a{o}"
                for o in operands
                if not domain.operands[o].is_index
            ),
        ]
        head = f'extern "C" __global__ void kernel({", ".join(parameters)}) {{'
        return "\n".join([_PRELUDE + head, *self.lines, "}", ""])

    def _pointer(self, operand: int) -> str:
        _, _, stored, is_index = self.domain.operands[operand]
        return "const Index" if is_index else "const char*" if stored is None else "char*"

    def _locate(self, flat: str, dimensions: list[int], name: str, bases: list[str]) -> None:
        """Name each operand's address at a flat index into some dimensions."""
        for at, dimension in enumerate(dimensions):
            below = "".join(f" / n{d}" for d in reversed(dimensions[at + 1 :]))
            self._line(f"const Index i{dimension} = {flat}{below}{f' % n{dimension}' * (at > 0)};")
        for index, base in enumerate(bases):
            moves = "".join(f" + i{d} * s{index}_{d}" for d in dimensions if self.uses(index, d))
            self._line(f"{self._pointer(index)} {name}{index} = {base}{moves};")

    def _pass(self, sweep: Pass, dimensions: list[int], found: list[int], keep: list[int]) -> None:
        domain, exprs, lanes = self.domain, self.domain.exprs, self.chosen.lanes
        for r in sweep.reductions:
            self._line(f"{self._type(r)} v{r} = {_literal(identity(exprs[r]), exprs[r].dtype)};")
        needed = domain.needed([*domain.roots(sweep), *keep], found)
        moving = {loop for d in dimensions for loop in self.chosen.nest[d]}
        invariant = [index for index in needed if moving.isdisjoint(exprs[index].loops)]
        first = "(Index)blockIdx.x * blockDim.x + threadIdx.x"
        stride = "(Index)gridDim.x * blockDim.x"
        if self.reduced:
            first, stride = ("threadIdx.x", "blockDim.x") if self.along else ("0", "1")
        head = f"for (Index i = ({first}) * {lanes}; i < length; i += {stride} * {lanes})"
        with self._block():
            self._evaluate(invariant, "p", [])
            with self._block(head, self.chosen.unroll):
                self._locate("i", dimensions, "q", [f"p{o}" for o in range(len(domain.operands))])
                self._body(sweep, [i for i in needed if i not in invariant], found, keep)
        for r in sweep.reductions if self.along else ():
            kind, combine = self._type(r), _primitive(exprs[r].detail, exprs[r].dtype, ["a", "b"])
            self._line(f"v{r} = across_row(v{r}, []({kind} a, {kind} b) {{ return {combine}; }});")

    def _body(self, sweep: Pass, todo: list[int], found: list[int], keep: list[int]) -> None:
        domain, exprs, lanes = self.domain, self.domain.exprs, self.chosen.lanes

        def pack(index: int) -> str:
            return f"Pack<{self._type(index)}, {lanes}>"

        def slot(index: int) -> str:
            return f"kept + length * {self.slots[index]} + i * {exprs[index].dtype.itemsize}"

        places = {i: f"q{exprs[i].detail}" for i in todo if exprs[i].op == "load"}
        packed = {i: place for i, place in places.items() if exprs[i].detail in self.chosen.wide}
        packed |= {index: slot(index) for index in found if index in todo}
        for index, place in packed.items():
            self._line(f"const {pack(index)} in{index} = *(const {pack(index)}*)({place});")
        scattered = [o for o in sweep.stores if o not in self.chosen.wide]
        writes = [(domain.stored(o), f"q{o}") for o in sweep.stores if o not in scattered]
        writes += [(index, slot(index)) for index in keep]
        for at, (index, _) in enumerate(writes):
            self._line(f"{pack(index)} out{at};")
        for r in sweep.reductions:  # lanes are combined in their own type, which may be quicker
            self._line(f"{self._type(exprs[r].args[0])} part{r};")
        with self._block(f"for (int lane = 0; lane < {lanes}; ++lane)", lanes):
            self._evaluate(todo, "q", list(packed))
            for at, (index, _) in enumerate(writes):
                self._line(f"out{at}.at[lane] = v{index};")
            for o in scattered:
                place = f"({self._type(domain.stored(o))}*)(q{o} + lane * s{o}_{self.inner})"
                self._line(f"*{place} = v{domain.stored(o)};")
            for r in sweep.reductions:
                value, dtype = f"v{exprs[r].args[0]}", exprs[exprs[r].args[0]].dtype
                both = _primitive(exprs[r].detail, dtype, [f"part{r}", value])
                self._line(f"part{r} = lane ? {both} : {value};")
        for r in sweep.reductions:
            args = [f"v{r}", f"({self._type(r)})part{r}"]
            self._line(f"v{r} = {_primitive(exprs[r].detail, exprs[r].dtype, args)};")
        for at, (index, place) in enumerate(writes):
            self._line(f"*({pack(index)}*)({place}) = out{at};")

    def _evaluate(self, todo: list[int], pointer: str, packed: list[int]) -> None:
        exprs = self.domain.exprs
        for index in todo:
            op, dtype, args, detail, _, _ = exprs[index]
            if index in packed:
                text = f"in{index}.at[lane]"
            elif op == "load":
                strided = pointer == "q" and self.chosen.lanes > 1 and self.varies(index)
                lane = f" + lane * s{detail}_{self.inner}" * strided
                text = f"({pointer}{detail}{lane})"
                if not self.domain.operands[detail].is_index:
                    text = f"*(const {c_type(dtype)}*){text}"
            elif op in ("scalar", "constant"):
                text = f"k{detail}" if op == "scalar" else _literal(number(exprs[index]), dtype)
            elif op == "reduce":
                continue
            else:
                from_float = exprs[args[0]].dtype.kind == "f"
                text = _primitive(op, dtype, [f"v{arg}" for arg in args], from_float)
            self._line(f"const {c_type(dtype)} v{index} = {text};")
