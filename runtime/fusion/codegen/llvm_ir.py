"""Writing LLVM's IR as text: vectors with Python's operators, variables, and loops."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from towline.fusion.codegen.loop_nest import by_way_of
from towline.fusion.frontend.ir import BOOL, INT64, UINT8, DType

_NAMES = {"b1": "i1", "f4": "float", "f8": "double"}
_NAMES |= {f"{kind}{size}": f"i{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)}
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "fmod": "frem"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}


def scalar_type(dtype: DType) -> str:
    return _NAMES[f"{dtype.kind}{dtype.itemsize}"]


def _operator(name: str, flipped: bool = False) -> Callable[[Vector, Any], Vector]:
    if flipped:
        return lambda self, other: self.like(other).binary(name, self)
    return lambda self, other: self.binary(name, other)


class Vector:
    """An SSA value of `width` lanes. A scalar is a vector of one."""

    def __init__(self, code: Code, text: str, dtype: DType, width: int) -> None:
        self.code, self.text, self.dtype, self.width = code, text, dtype, width
        self.type = f"<{width} x {scalar_type(dtype)}>"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def like(self, other: Any) -> Vector:
        if isinstance(other, Vector):
            return other
        return self.code.constant(other, self.dtype, self.width)

    def _made(self, instruction: str, dtype: DType | None = None, width: int = 0) -> Vector:
        dtype = self.dtype if dtype is None else dtype
        return Vector(self.code, self.code.value(instruction), dtype, width or self.width)

    def binary(self, name: str, other: Any) -> Vector:
        kind, right = self.dtype.kind, self.like(other).text
        sign = "s" if kind == "i" else "u"
        if name in _FLOAT_TESTS:
            test = f"icmp {name if name in ('eq', 'ne') else sign + name}"
            test = f"fcmp {_FLOAT_TESTS[name]}" if kind == "f" else test
            return self._made(f"{test} {self}, {right}", BOOL)
        ops = {"quot": f"{sign}div", "rem": f"{sign}rem", "shr": "ashr" if kind == "i" else "lshr"}
        return self._made(f"{(_FLOAT_OPS if kind == 'f' else ops).get(name, name)} {self}, {right}")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> Vector:
        return self._made(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Vector:
        return self.binary("xor", ~self.dtype.type(0))

    def select(self, yes: Any, no: Any) -> Vector:
        model = yes if isinstance(yes, Vector) else no
        return self._made(f"select {self}, {model.like(yes)}, {model.like(no)}", model.dtype)

    def intrinsic(self, name: str, *others: Any) -> Vector:
        function = f"{self.type} @llvm.{name}.v{self.width}f{8 * self.dtype.itemsize}"
        args = [self.like(each) for each in (self, *others)]
        self.code.declarations.add(f"declare {function}({', '.join(arg.type for arg in args)})")
        return self._made(f"call {function}({', '.join(map(str, args))})")

    def bits(self, dtype: Any) -> Vector:
        to = Vector(self.code, "", np.dtype(dtype), self.width)
        return self._made(f"bitcast {self} to {to.type}", to.dtype)

    def cast(self, dtype: Any) -> Vector:
        old, to = self.dtype, Vector(self.code, self.text, np.dtype(dtype), self.width)
        new = to.dtype
        if to.type == self.type:
            return to
        if new == BOOL:
            return self.differs(0)
        if old.kind == "f" and (wider := by_way_of(new)):
            return self.cast(wider).cast(new)
        if old.kind == "f" and new.kind != "f":  # out of range, it is arbitrary but must be defined
            name = "fptosi" if new.kind == "i" else "fptoui"
            return to._made(f"freeze {to._made(f'{name} {self} to {to.type}')}")
        if new.kind == "f":
            grow = "fpext" if new.itemsize > old.itemsize else "fptrunc"
            name = {"f": grow, "i": "sitofp"}.get(old.kind, "uitofp")
        else:
            name = "trunc" if new.itemsize < old.itemsize else "sext" if old.kind == "i" else "zext"
        return self._made(f"{name} {self} to {to.type}", new)

    def lanes(self, indices: range | list[int], following: Vector | None = None) -> Vector:
        other = following or f"{self.type} poison"
        mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {i}' for i in indices)}>"
        return self._made(f"shufflevector {self}, {other}, {mask}", width=len(indices))

    def splat(self, width: int) -> Vector:
        if self.text.startswith("splat"):  # it stays a constant, which the compiler can use
            return Vector(self.code, self.text, self.dtype, width)
        return self if width == self.width else self.lanes([0] * width)

    def unless(self, rare: Vector, careful: Callable[[], Vector]) -> Vector:
        """This value, but in the lanes of `rare` that of `careful`, which runs only if needed."""
        code, cell = self.code, self.code.variable(self.type)
        code.line(f"store {self}, ptr {cell}")
        packed = code.value(f"bitcast {rare} to i{self.width}")
        with code.when(code.value(f"icmp ne i{self.width} {packed}, 0")):
            code.line(f"store {rare.select(careful(), self)}, ptr {cell}")
        return self._made(f"load {self.type}, ptr {cell}")


class Code:
    """One function's body. Integers and pointers for addressing are plain text."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.variables: list[str] = []
        self.declarations: set[str] = set()
        self._count = 0

    def _name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def value(self, instruction: str) -> str:
        name = self._name("%v")
        self.line(f"{name} = {instruction}")
        return name

    def variable(self, kind: str) -> str:
        name = self._name("%cell")
        self.variables.append(f"  {name} = alloca {kind}, align 64")
        return name

    def constant(self, number: Any, dtype: DType, width: int) -> Vector:
        if dtype.kind == "f":
            text = f"0x{struct.pack('>d', float(dtype.type(number))).hex()}"
        else:
            text = str(bool(number)).lower() if dtype == BOOL else str(int(number))
        return Vector(self, f"splat ({scalar_type(dtype)} {text})", dtype, width)

    def math(self, op: str, a: str | int, b: str | int) -> str:
        """On 64-bit indices."""
        if op != "min":
            return self.value(f"{op} i64 {a}, {b}")
        return self.choose("slt", a, b, a, b)

    def choose(self, test: str, a: str | int, b: str | int, yes: str | int, no: str | int) -> str:
        return self.value(f"select i1 {self.math(f'icmp {test}', a, b)}, i64 {yes}, i64 {no}")

    def prefetch(self, pointer: str) -> None:
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.line(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 3, i32 1)")

    def offset(self, pointer: str, index: str | int, stride: str | int = 1) -> str:
        return self.value(f"getelementptr i8, ptr {pointer}, i64 {self.math('mul', index, stride)}")

    def load(self, pointer: str, dtype: DType, width: int, stride: str | None = None) -> Vector:
        """Contiguous lanes, or lanes that are `stride` bytes apart."""
        made = Vector(self, "poison", UINT8 if dtype == BOOL else dtype, width)
        if stride is None or width == 1:
            made = made._made(f"load {made.type}, ptr {pointer}, align 1")
        else:
            kind = scalar_type(made.dtype)
            for lane in range(width):
                one = self.value(f"load {kind}, ptr {self.offset(pointer, lane, stride)}, align 1")
                made = made._made(f"insertelement {made}, {kind} {one}, i32 {lane}")
        return made.cast(dtype)

    def load_in_order(self, pointer: str, dtype: DType, width: int, lanes: int) -> Vector:
        """Contiguous vectors by rising address, which the processor's prefetcher follows best."""
        if width == lanes:
            made = Vector(self, "", UINT8 if dtype == BOOL else dtype, width)
            return made._made(f"load volatile {made.type}, ptr {pointer}, align 1").cast(dtype)
        places = pointer, self.offset(pointer, width // 2, dtype.itemsize)
        low, high = [self.load_in_order(place, dtype, width // 2, lanes) for place in places]
        return low.lanes(range(width), high)

    def store(self, value: Vector, pointer: str, stride: str | None = None) -> None:
        stored = value.cast(UINT8) if value.dtype == BOOL else value
        if stride is None or value.width == 1:
            self.line(f"store {stored}, ptr {pointer}, align 1")
            return
        for lane in range(value.width):
            self.store(stored.lanes([lane]), self.offset(pointer, lane, stride))

    def indices(self, pointer: str, width: int, stride: str) -> Vector:
        """The addresses themselves, as numbers."""
        first, step = [
            Vector(self, self.value(f"bitcast i64 {each} to <1 x i64>"), INT64, 1).splat(width)
            for each in (self.value(f"ptrtoint ptr {pointer} to i64"), stride)
        ]
        lanes = f"<{', '.join(f'i64 {lane}' for lane in range(width))}>"
        return first + step * Vector(self, lanes, INT64, width)

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        label = self._name("rare")
        self.line(f"br i1 {condition}, label %{label}, label %{label}.end")
        self.lines.append(f"{label}:")
        yield
        self.line(f"br label %{label}.end")
        self.lines.append(f"{label}.end:")

    @contextmanager
    def loop(self, start: str | int, stop: str, stride: int = 1) -> Iterator[str]:
        label, cell = self._name("loop"), self.variable("i64")
        self.line(f"store i64 {start}, ptr {cell}")
        self.line(f"br i1 {self.math('icmp slt', start, stop)}, label %{label}, label %{label}.end")
        self.lines.append(f"{label}:")
        index = self.value(f"load i64, ptr {cell}")
        yield index
        following = self.math("add nsw", index, stride)
        self.line(f"store i64 {following}, ptr {cell}")
        again = self.math("icmp slt", following, stop)
        self.line(f"br i1 {again}, label %{label}, label %{label}.end")
        self.lines.append(f"{label}.end:")
