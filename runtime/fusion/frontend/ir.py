"""The graph of a traced function. It knows types, ranks and which axes are 1, but no sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

DType = np.dtype[Any]
BOOL, UINT8, INT32, INT64, UINT64, FLOAT32, FLOAT64 = TYPES = tuple(
    np.dtype(code) for code in ("?", "u1", "i4", "i8", "u8", "f4", "f8")
)
_DEEPEST = 100  # operations in a row before a value is stored, so that no pass recurses far


class Kind(Enum):
    INPUT = auto()  # an argument, or in `detail` an array that the function captured
    HOST = auto()  # a Python or NumPy number: an argument, or `detail(*operands)`
    LIBRARY = auto()  # `detail(*operands)`, a list of arrays
    RESULT = auto()  # member `detail` of such a list
    CONSTANT = auto()
    SCALAR = auto()  # a host number, as a kernel's argument
    OP = auto()
    VIEW = auto()  # `detail` has the operand's axis, or `None`, for each axis
    REDUCE = auto()  # over the axes in `detail`, which stay with size 1


class Extent:
    """The size of an axis. Extents that broadcasting forces to be equal share a root."""

    def __init__(self, source: Value, axis: int, example: int) -> None:
        self.source, self.axis, self.example = source, axis, example
        self._parent = self

    @property
    def root(self) -> Extent:
        extent = self
        while extent._parent is not extent:
            extent = extent._parent
        return extent


Shape = tuple[Extent | None, ...]  # `None` is an axis of size 1


@dataclass(eq=False, repr=False)
class Value:
    index: int
    kind: Kind
    name: str = ""
    dtype: Any = None
    shape: Shape = ()
    operands: tuple[Value, ...] = ()
    detail: Any = None

    def __post_init__(self) -> None:
        self.is_fusable = self.kind.value >= Kind.CONSTANT.value
        depth = 1 + max((o.depth for o in self.operands), default=0) if self.is_fusable else 0
        self.is_too_deep = depth > _DEEPEST
        self.depth: int = 0 if self.is_too_deep else depth


def example_shape(shape: Shape) -> tuple[int, ...]:
    return tuple(extent.example if extent else 1 for extent in shape)


class Graph:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self._hosts: dict[object, Value] = {}

    def add(self, kind: Kind, *fields: Any, **named: Any) -> Value:
        self.values.append(Value(len(self.values), kind, *fields, **named))
        return self.values[-1]

    def array(self, kind: Kind, like: Any, *operands: Value, detail: Any = None) -> Value:
        value = self.add(kind, "", like.dtype, (), operands, detail)
        value.shape = tuple(
            None if size == 1 else Extent(value, axis, size) for axis, size in enumerate(like.shape)
        )
        return value

    def host(self, key: object, fn: Callable[..., Any], *operands: Value) -> Value:
        """Equal keys and operands give one value, so that kernels can share what follows."""
        if (key, operands) not in self._hosts:
            self._hosts[key, operands] = self.add(Kind.HOST, operands=operands, detail=fn)
        return self._hosts[key, operands]

    def constant(self, number: Any, dtype: DType) -> Value:
        return self.add(Kind.CONSTANT, dtype=dtype, detail=dtype.type(number))

    def op(self, name: str, *operands: Value, dtype: DType | None = None) -> Value:
        """An elementwise primitive. Only a cast needs a `dtype`."""
        rank = max(len(operand.shape) for operand in operands)
        shape: list[Extent | None] = [None] * rank
        for operand in operands:
            for axis, extent in enumerate(operand.shape, rank - len(operand.shape)):
                first = shape[axis] = shape[axis] or extent
                if first and extent and first.example != extent.example:
                    shapes = " ".join(str(example_shape(each.shape)) for each in operands)
                    raise ValueError(f"operands could not be broadcast together: shapes {shapes}")
                if first and extent:
                    extent.root._parent = first.root
        if dtype is None:
            dtype = BOOL if name in ("lt", "le", "eq", "ne") else operands[-1].dtype
        return self.add(Kind.OP, name, dtype, tuple(shape), operands)

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype == dtype else self.op("cast", value, dtype=dtype)

    def view(self, value: Value, axes: Sequence[int | None]) -> Value:
        shape = tuple(None if axis is None else value.shape[axis] for axis in axes)
        return self.add(Kind.VIEW, "view", value.dtype, shape, (value,), tuple(axes))

    def reduce(self, name: str, value: Value, axes: tuple[int, ...], dtype: DType) -> Value:
        """Combine with the primitive `name`, in an accumulator of `dtype`."""
        shape = tuple(None if axis in axes else e for axis, e in enumerate(value.shape))
        return self.add(Kind.REDUCE, name, dtype, shape, (value,), axes)
