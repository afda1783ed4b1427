"""Lowering a value only once, although each turn of a Python loop makes another like it."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from towline.fusion.analysis.lowering import Lowering, scalar_of
from towline.fusion.frontend.ir import Kind, Value


class Repeats:
    def __init__(self, stored: Container[Value]) -> None:
        self._stored = stored
        self._known: dict[object, tuple[Lowering, list[Value]]] = {}

    def lower(self, value: Value) -> Lowering:
        form = _Form(value, self._stored)
        if (known := self._known.get(key := tuple(form.parts))) is None:
            lowering = Lowering([value], self._stored)
            self._known[key] = lowering, form.arrays
            return lowering
        renamed = {
            old: new for old, new in zip(known[1], form.arrays, strict=True) if old is not new
        }
        lowering = known[0].repeated(value, form.computed, list(form.scalars.values()), renamed)
        self._known[key] = lowering, form.arrays
        return lowering


class _Form:
    """All that a lowering depends on, in `parts`: not which arrays and scalars it is given."""

    def __init__(self, output: Value, stored: Container[Value]) -> None:
        self.parts: list[object] = []
        self.computed: set[Value] = set()
        self.arrays: list[Value] = [] if output.target else [output]
        self.scalars: dict[object, Any] = {}  # in the order in which a lowering meets them
        self._output, self._stored, self._places = output, stored, dict[object, int]()
        self._add(output)
        if output.target:
            self.parts.append(self._add(output.target))

    def _add(self, value: Value) -> object:
        """Returns what stands for the value in the parts that use it."""
        if (place := self._places.get(value)) is not None:
            return place
        part: tuple[Any, ...]
        if value in self._stored and value is not self._output:
            self.arrays.append(value)
            part = value.dtype, value.shape
        elif value.kind is Kind.SCALAR:
            key, scalar = scalar_of(value)
            self.scalars.setdefault(key, scalar)
            part = value.dtype, self._places.setdefault(key, len(self.scalars))
        else:
            detail = value.detail.tobytes() if value.kind is Kind.CONSTANT else value.detail
            operands = map(self._add, value.operands)
            part = value.kind, value.name, value.dtype, value.shape, detail, *operands
            if value.operands and value.kind is not Kind.VIEW:
                self.computed.add(value)
        self._places[value] = len(self.parts)
        self.parts.append(part)
        return self._places[value]
