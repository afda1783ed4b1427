"""Lowering a write only once, although each turn of a Python loop makes it again."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from towline.fusion.analysis.lowering import Lowering, scalar_of
from towline.fusion.frontend.ir import Kind, Value


class Repeats:
    def __init__(self, stored: Container[Value]) -> None:
        self._stored = stored
        self._known: dict[object, Lowering] = {}

    def lower(self, value: Value) -> Lowering:
        if value.kind is not Kind.WRITE:
            return Lowering([value], self._stored)
        form = _Form(value, self._stored)
        key = value.target, *form.parts
        if (first := self._known.get(key)) is None:
            return self._known.setdefault(key, Lowering([value], self._stored))
        return first.repeated(value, form.computed, list(form.scalars.values()))


class _Form:
    """All that a write's lowering depends on: its operations and arrays, but not its scalars."""

    def __init__(self, write: Value, stored: Container[Value]) -> None:
        self.parts: list[object] = []
        self.computed = {write}
        self.scalars: dict[object, Any] = {}  # in the order in which a lowering meets them
        self._stored, self._places = stored, dict[object, int]()
        self.parts.append(self._add(write.operands[0]))

    def _add(self, value: Value) -> object:
        """Returns what stands for the value in the parts that use it."""
        if value.base in self._stored:
            return value
        if value.kind is Kind.SCALAR:
            key, scalar = scalar_of(value)
            self.scalars.setdefault(key, scalar)
            return value.dtype, self._places.setdefault(key, -len(self.scalars))
        if value not in self._places:
            operands = tuple(map(self._add, value.operands))
            detail = value.detail.tobytes() if value.kind is Kind.CONSTANT else value.detail
            self._places[value] = len(self.parts)
            self.parts.append((value.kind, value.name, value.dtype, value.shape, detail, operands))
            if value.kind is Kind.OP or value.kind is Kind.REDUCE:
                self.computed.add(value)
        return self._places[value]
