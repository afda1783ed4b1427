"""The graph of a traced function. It knows types, ranks and which axes are 1, but no sizes.

Values are in the function's order, so a value's `index` is also its time: an operation reads its
operands as the writes before it have left them. A view reads nothing until an operation uses it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from towline.fusion.frontend import orders
from towline.fusion.frontend.orders import Order

DType = np.dtype[Any]
BOOL, UINT8, INT64, UINT64, FLOAT32, FLOAT64 = map(np.dtype, ("?", "u1", "i8", "u8", "f4", "f8"))
TYPES = frozenset(map(np.dtype, "? i1 u1 i2 u2 i4 u4 i8 u8 f4 f8".split()))  # noqa: SIM905
_TESTS = frozenset({"lt", "le", "eq", "ne"})


class Mismatch(Exception):
    """A trace does not hold for this call. Its cause, if any, is an error that a stage raised."""


class Kind(Enum):
    # Python computes these.
    INPUT = auto()  # an argument, or in `detail` an array that the function captured
    HOST = auto()  # a number, a size or a range: an argument, or `detail(*operands)`
    LIBRARY = auto()  # `detail(*operands)`, a list of arrays
    RESULT = auto()  # member `detail` of such a list
    ALIAS = auto()  # `detail(*operands)`, an array that may share the first operand's memory
    # Kernels compute these.
    CONSTANT = auto()  # `detail`, which is written into the kernel's code
    SCALAR = auto()  # a kernel's argument: `detail`, or else a host number
    INDEX = auto()  # 0, 1, 2 and so on
    OP = auto()
    VIEW = auto()  # `detail` is a `View`
    REDUCE = auto()  # over the axes in `detail`, which stay with size 1
    WRITE = auto()  # stores its operand in `target`

    __hash__ = object.__hash__  # the default is written in Python


IN_PYTHON = frozenset({Kind.INPUT, Kind.HOST, Kind.LIBRARY, Kind.RESULT, Kind.ALIAS})


class Extent:
    """The size of an axis. Extents that broadcasting forces to be equal share a root."""

    __slots__ = ("_parent", "example", "size")

    def __init__(self, size: Value) -> None:
        self.size, self.example = size, int(size.example)
        self._parent: Extent | None = None

    @property
    def root(self) -> Extent:
        extent = self
        while extent._parent:
            extent = extent._parent
        return extent


Shape = tuple[Extent | None, ...]  # `None` is an axis of size 1


class View(NamedTuple):
    """Which elements of an array, its *base*, lie along which axes."""

    shape: Shape
    axes: tuple[int | None, ...]  # for each of the base's axes: the view's, unless it has size 1
    windows: tuple[Value | None, ...]  # and a host range or index, unless the axis is whole

    @property
    def broadcasts(self) -> bool:
        return len(self.shape) - self.shape.count(None) > len(self.axes) - self.axes.count(None)


class Value:
    __slots__ = (
        "detail", "dtype", "example", "has_fixed_order", "index", "is_call", "is_fusable", "kind",
        "name", "operands", "order", "shape", "target",
    )  # fmt: skip

    def __init__(
        self,
        index: int,
        kind: Kind,
        name: str,
        dtype: Any,
        shape: Shape,
        operands: tuple[Value, ...],
        detail: Any,
    ) -> None:
        self.index, self.kind, self.name, self.dtype = index, kind, name, dtype
        self.shape, self.operands, self.detail = shape, operands, detail
        self.is_fusable = kind not in IN_PYTHON
        self.is_call = False  # whether it is the result of one of the function's own operations
        self.example: Any = None  # of a host value
        self.target: Value | None = None  # what a write, or a library's call, changes
        self.order: Order = None  # as NumPy would lay it out
        self.has_fixed_order = False  # else a kernel may lay it out as suits its loops

    @property
    def base(self) -> Value:
        return self.operands[0] if self.kind is Kind.VIEW else self


def example_shape(shape: Shape) -> tuple[int, ...]:
    return tuple([extent.example if extent else 1 for extent in shape])


def whole_view(shape: Shape) -> View:
    axes = tuple([axis if extent else None for axis, extent in enumerate(shape)])
    return View(shape, axes, (None,) * len(shape))


def _expect_equal(size: int, other: int) -> None:
    if size != other:
        raise Mismatch


class Graph:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self.guards: list[Value] = []  # every call computes these, even if nothing uses them
        self.writes: list[Value] = []
        self.has_broadcast_input = False
        self._hosts: dict[object, Value] = {}
        self._extents: dict[Value, Extent] = {}
        self._views: dict[tuple[Value, View], Value] = {}
        self._broadcasts: dict[tuple[Shape, Shape], Shape] = {}
        self._elements: dict[Shape, int] = {}
        self._aliases: dict[Value, Value] = {}

    def add(
        self,
        kind: Kind,
        name: str = "",
        dtype: Any = None,
        shape: Shape = (),
        operands: tuple[Value, ...] = (),
        detail: Any = None,
    ) -> Value:
        value = Value(len(self.values), kind, name, dtype, shape, operands, detail)
        self.values.append(value)
        return value

    # Numbers and sizes.

    def host(self, key: object, fn: Callable[..., Any], operands: Any, example: Any) -> Value:
        """A guard, since it may raise. Equal keys and operands give one value."""
        if (value := self._hosts.get((key, *operands))) is None:
            value = self.add(Kind.HOST, operands=tuple(operands), detail=fn)
            self._hosts[key, *operands], value.example = value, example
            self.guards.append(value)
        return value

    def derive(self, fn: Callable[..., Any], *operands: Value) -> Value:
        """`fn` of some host values."""
        return self.host(fn, fn, operands, fn(*[operand.example for operand in operands]))

    def literal(self, number: int | None) -> Value:
        """A host value that is the same in every call."""
        return self._hosts.get((number,)) or self.host(number, lambda: number, (), number)

    def extent(self, size: Value) -> Extent | None:
        if size.example == 1:
            self.derive(_expect_equal, size, self.literal(1))
            return None
        return self._extents.get(size) or self._extents.setdefault(size, Extent(size))

    def size(self, extent: Extent | None) -> Value:
        return extent.root.size if extent else self.literal(1)

    def unify(self, one: Extent, other: Extent) -> None:
        if one.example != other.example:
            raise ValueError("the sizes differ")
        older, newer = sorted((one.root, other.root), key=lambda root: root.size.index)
        if older is not newer:
            self.derive(_expect_equal, older.size, newer.size)
            newer._parent = older

    def elements(self, shape: Shape) -> int:
        """How many an array of this shape has, in the call that is traced."""
        if (count := self._elements.get(shape)) is None:
            count = self._elements[shape] = math.prod(example_shape(shape))
        return count

    # Arrays.

    def array(self, kind: Kind, like: Any, *operands: Value, detail: Any = None) -> Value:
        """One that Python provides, and whose sizes are read from it."""
        value = self.add(kind, "", like.dtype, (), operands, detail)
        self.measure(value, like)
        return value

    def measure(self, value: Value, like: Any) -> None:
        shape: list[Extent | None] = []
        for axis, example in enumerate(like.shape):
            size = self.add(Kind.HOST, "size", None, (), (value,), lambda a, at=axis: a.shape[at])
            size.example = example
            shape.append(None if example == 1 else self.extent(size))
        value.shape, value.order = tuple(shape), orders.of_array(like)
        self.has_broadcast_input |= orders.is_broadcast(like)

    def constant(self, number: Any, dtype: DType) -> Value:
        return self.add(Kind.CONSTANT, dtype=dtype, detail=dtype.type(number))

    def broadcast(self, one: Shape, other: Shape) -> Shape:
        if (shape := self._broadcasts.get((one, other))) is None:
            lead = len(one) - len(other)
            pairs = list(zip((None,) * -lead + one, (None,) * lead + other, strict=True))
            for a, b in pairs:
                if a and b:
                    self.unify(a, b)
            shape = self._broadcasts[one, other] = tuple([a or b for a, b in pairs])
        return shape

    def op(self, name: str, *operands: Value, dtype: DType | None = None) -> Value:
        """An elementwise primitive. Only a cast needs a `dtype`."""
        shape, is_c_order = operands[0].shape, True
        for operand in operands:
            if operand.shape and operand.shape != shape:
                shape = self.broadcast(shape, operand.shape)
            if operand.order:
                is_c_order = False
        if dtype is None:
            dtype = BOOL if name in _TESTS else operands[-1].dtype
        value = self.add(Kind.OP, name, dtype, shape, operands)
        if not is_c_order:
            value.order = orders.of_result(*[(o.order, *map(bool, o.shape)) for o in operands])
        return value

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype == dtype else self.op("cast", value, dtype=dtype)

    def view(self, base: Value, view: View) -> Value:
        if (value := self._views.get((base, view))) is None:
            value = self.add(Kind.VIEW, "view", base.dtype, view.shape, (base,), view)
            self._views[base, view] = value
            value.order = orders.of_view(base.order, view.axes)
        return value

    def expand(self, value: Value, shape: Shape) -> Value:
        """A copy of `value`, broadcast to `shape`. It may have more leading axes, of size 1."""
        if value.shape != shape:
            lead = len(shape) - len(value.shape)
            whole = self.broadcast(shape, value.shape)
            if any(map(operator.ne, whole[::-1], (*shape[::-1], *(None,) * -lead))):
                raise ValueError("the value is larger than its target")
            view = value.detail if value.kind is Kind.VIEW else whole_view(value.shape)
            axes = tuple([None if axis is None else axis + lead for axis in view.axes])
            value = self.view(value.base, View(shape, axes, view.windows))
        return self.op("copy", value)

    def reduce(self, name: str, value: Value, axes: tuple[int, ...], dtype: DType) -> Value:
        """Combine with the primitive `name`, in an accumulator of `dtype`."""
        shape = tuple([None if axis in axes else e for axis, e in enumerate(value.shape)])
        made = self.add(Kind.REDUCE, name, dtype, shape, (value,), axes)
        made.order = orders.of_view(value.order, whole_view(shape).axes)
        return made

    # Memory.

    def write(self, target: Value, source: Value) -> None:
        self.mark_write(self.add(Kind.WRITE, "", target.dtype, target.shape, (source,)), target)

    def mark_write(self, value: Value, target: Value) -> None:
        value.target = target
        self.writes.append(value)
        self.guards.append(value)

    def group(self, value: Value) -> Value:
        """One value for all the arrays that may share memory with this one."""
        value = value.base
        while value in self._aliases:
            value = self._aliases[value]
        return value

    def may_alias(self, one: Value, other: Value) -> None:
        older, newer = sorted(map(self.group, (one, other)), key=lambda value: value.index)
        if older is not newer:
            self._aliases[newer] = older
