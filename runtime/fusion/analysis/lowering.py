"""From a graph's values to a domain.

Each axis of each value is mapped to a loop, from the outputs backwards. A view only changes that
mapping, so it costs a kernel nothing. A value that is reached with two mappings, as in `x + x.T`,
becomes two expressions.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from towline.fusion.analysis.domain import Domain, Loops
from towline.fusion.frontend.ir import Extent, Kind, Value, View

# An axis's loop, unless only one of its elements is used, and the windows between the two.
Axis = tuple[int | None, tuple[Value, ...]]
Axes = tuple[Axis, ...]
_ONE: Axis = None, ()


class Access(NamedTuple):
    """The elements that one of a domain's operands stands for."""

    array: Value
    axes: Axes


class Conflict(Exception):
    """`value` needs other loops than the segment has, so it must be stored by an earlier one."""

    def __init__(self, value: Value, loops: frozenset[int]) -> None:
        self.value, self.loops = value, loops


def _loops(axes: Axes) -> frozenset[int]:
    return frozenset([loop for loop, _ in axes if loop is not None])


def _through(view: View, axes: Axes) -> Axes:
    found = []
    for axis, window in zip(view.axes, view.windows, strict=True):
        outer = _ONE if axis is None else axes[axis]
        found.append((outer[0], (window, *outer[1])) if window else outer)
    return tuple(found)


def scalar_of(value: Value) -> tuple[object, Any]:
    """A key that equal scalars share, and the host value or the number."""
    if value.operands:
        return (value.operands[0], value.dtype), value.operands[0]
    return (value.detail.tobytes(), value.dtype), value.detail


class Lowering:
    """Maps some outputs, which are computed from values that are `stored`, to a domain."""

    def __init__(self, outputs: Sequence[Value], stored: Container[Value]) -> None:
        self.outputs, self._stored = outputs, stored
        self.accesses: list[Access] = []  # one for each of the domain's operands
        self.scalars: list[Any] = []  # each is a host value, or a number
        self.computed: set[Value] = set()
        self._done: dict[tuple[Value, Axes], int] = {}
        self._scalar_exprs: dict[object, int] = {}
        self._reducing = 0
        largest = max(outputs, key=lambda value: sum(map(bool, value.shape)))
        self.extents = [extent for extent in largest.shape if extent]  # one for each loop
        self.domain = domain = Domain(len(self.extents))
        whole = frozenset(range(domain.loops))
        mapped = list(map(self._match, outputs))
        exprs = list(map(self._lower, outputs, mapped))
        self.reads = {access.array for access in self.accesses if access.array in stored}
        for output, axes, expr in zip(outputs, mapped, exprs, strict=True):
            if _loops(axes) not in (whole, domain.rows):
                raise Conflict(output, whole)
            domain.store(_loops(axes), expr)
            array = output.target or output
            self.accesses.append(
                Access(
                    array.base, _through(array.detail, axes) if array.kind is Kind.VIEW else axes
                )
            )

    def repeated(
        self, output: Value, computed: set[Value], scalars: list[Any], renamed: dict[Value, Value]
    ) -> Lowering:
        """The same loops at another time, with some other arrays."""
        made = object.__new__(Lowering)
        vars(made).update(vars(self), outputs=[output], computed=computed, scalars=scalars)
        if renamed:
            made.accesses = [
                Access(renamed.get(array, array), axes) for array, axes in self.accesses
            ]
            made.reads = {renamed.get(array, array) for array in self.reads}
        return made

    def _match(self, output: Value) -> Axes:
        loops: list[int | None] = []
        for extent in output.shape:
            fits = [i for i, e in enumerate(self.extents) if extent and e.root is extent.root]
            free = [loop for loop in fits if loop not in loops]
            if extent and not free:
                raise Conflict(output, frozenset())
            loops.append(free[0] if extent else None)
        return tuple([(loop, ()) for loop in loops])

    def _lower(self, value: Value, axes: Axes) -> int:
        is_view = value.kind is Kind.VIEW
        if is_view:
            value, axes = value.operands[0], _through(value.detail, axes)
        if (expr := self._done.get((value, axes))) is None:
            try:
                expr = self._done[value, axes] = self._expression(value, axes)
            except Conflict as conflict:
                # Cut as late as it costs no more memory, so that `sum / n` is not done repeatedly.
                is_whole = not any(windows for _, windows in axes)
                if _loops(axes) == conflict.loops and is_whole and value not in self.outputs:
                    conflict.value = value
                else:
                    conflict.loops = frozenset([-1])
                raise
        return expr

    def _expression(self, value: Value, axes: Axes) -> int:
        domain, kind = self.domain, value.kind
        is_given = value in self._stored and value not in self.outputs
        if is_given or kind is Kind.INDEX:
            self.accesses.append(Access(value, axes))
            return domain.load(_loops(axes), value.dtype, is_index=not is_given)
        if kind is Kind.CONSTANT:
            return domain.add("constant", value.dtype, (), value.detail.tobytes())
        if kind is Kind.SCALAR:
            return self._scalar(value)
        self.computed.add(value)
        if kind is Kind.REDUCE:
            return self._reduction(value, axes)
        args = []
        for operand in value.operands:
            shape, own = operand.shape, axes
            if len(shape) < len(axes) or None in shape:  # it is broadcast
                pairs = zip(shape, axes[len(axes) - len(shape) :], strict=True)
                own = tuple([axis if extent else _ONE for extent, axis in pairs])
            args.append(self._lower(operand, own))
        if kind is Kind.WRITE or value.name == "copy":
            return args[0]
        return domain.add(value.name, value.dtype, args)

    def _scalar(self, value: Value) -> int:
        key, given = scalar_of(value)
        if key not in self._scalar_exprs:
            self._scalar_exprs[key] = self.domain.add("scalar", value.dtype, (), len(self.scalars))
            self.scalars.append(given)
            self.domain.scalars.append(value.dtype)
        return self._scalar_exprs[key]

    def _reduction(self, value: Value, axes: Axes) -> int:
        domain, (operand,) = self.domain, value.operands
        long = {axis: extent for axis in value.detail if (extent := operand.shape[axis])}
        if not long:
            only = domain.add("cast", value.dtype, [self._lower(operand, axes)])
            zero = domain.add("constant", value.dtype, (), value.dtype.type(0).tobytes())
            return domain.add("add", value.dtype, [zero, only]) if value.name == "add" else only
        reduced = self._reduced_loops(axes, list(long.values()), len(value.detail) == len(axes))
        if reduced is None:
            raise Conflict(value, _loops(axes))
        inner = list(axes)
        for axis, loop in zip(long, reduced, strict=True):
            inner[axis] = loop, ()
        self._reducing += 1
        expr = self._lower(operand, tuple(inner))
        self._reducing -= 1
        return domain.add("reduce", value.dtype, [expr], value.name)

    def _reduced_loops(self, axes: Axes, extents: list[Extent], whole: bool) -> Loops | None:
        domain, used = self.domain, _loops(axes)
        others = tuple(loop for loop in range(domain.loops) if loop not in used)
        if not domain.reduced and not others:
            others = tuple(range(domain.loops, domain.loops + len(extents)))
            self.extents += extents
            domain.loops += len(extents)
        elif whole and (self._reducing or any(any(o.shape) for o in self.outputs)):
            return None  # several passes over a whole array, as one row, would use one processor
        if [self.extents[loop].root for loop in others] != [extent.root for extent in extents]:
            return None
        domain.reduced = domain.reduced or others
        return others if others == domain.reduced else None
