"""`Batch`: kernels that follow one another, with no Python between them.

For each size, a batch is bound once to a list of commands, which the back end runs as one call. So
a time step costs no more than its kernels do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from towline.fusion.analysis.domain import copying
from towline.fusion.analysis.lowering import Access, Lowering
from towline.fusion.analysis.partition import is_allocation
from towline.fusion.execution import memory
from towline.fusion.execution.caches import SIZES, remember
from towline.fusion.execution.memory import Address, Buffers, Place, Span, dense_strides
from towline.fusion.execution.segment import Command, Segment, Segments, Site
from towline.fusion.frontend import orders
from towline.fusion.frontend.ir import Graph, Kind, Mismatch, Value

Bound = Callable[[Sequence[Any], Any], Sequence[Any]]  # (inputs, table of scalars) -> outputs


class _Kernel:
    """What a batch keeps of a lowering."""

    def __init__(
        self, lowering: Lowering, segment: Segment, scalars: list[int], graph: Graph
    ) -> None:
        self.segment, self.scalars, self.accesses = segment, scalars, lowering.accesses
        self.sizes = [extent.size for extent in lowering.extents]
        self.outputs, self.is_allocation = lowering.outputs, is_allocation(lowering)
        self.loads = len(self.accesses) - len(self.outputs)
        self.target = self.outputs[0].target and self.outputs[0].target.base
        group = self.target and graph.group(self.target)
        arrays = [access.array for access in self.accesses[: self.loads]] if group else []
        self.rivals = [at for at, array in enumerate(arrays) if graph.group(array) is group]
        self.last_uses: list[Value] = []  # of temporaries
        self.copy: Segment | None = None  # from a temporary to the target, once that is needed


class Batch:
    """`slots` gives the place of each value in the list that a call works on."""

    def __init__(
        self,
        kernels: Sequence[Lowering],
        needed_later: set[Value],
        graph: Graph,
        stored: set[Value],
        slots: Mapping[Value, int],
        segments: Segments,
    ) -> None:
        self.segments, self.slots = segments, slots
        given = {
            s: dtype
            for k in kernels
            for s, dtype in zip(k.scalars, k.domain.scalars, strict=True)
            if type(s) is Value
        }
        table: dict[object, int] = {scalar: at for at, scalar in enumerate(given)}
        constants: list[Any] = []

        def place(scalar: Any) -> int:
            key = scalar if type(scalar) is Value else (scalar.dtype, scalar.tobytes())
            if table.setdefault(key, len(table)) == len(given) + len(constants):
                constants.append(scalar)
            return table[key]

        self.kernels = []
        for each in kernels:
            segment = segments.get(each.domain, partial(_domain, each.outputs, stored))
            self.kernels.append(_Kernel(each, segment, list(map(place, each.scalars)), graph))
        made = dict.fromkeys(v for k in kernels for v in k.outputs if not v.target)
        last = {
            a.array: k
            for k in self.kernels
            for a in k.accesses
            if a.array.kind is not Kind.INDEX or a.array in stored
        }
        self.inputs = [array for array in last if array not in made]
        self.outputs = [array for array in made if array in needed_later]
        for array in made.keys() - needed_later:
            last[array].last_uses.append(array)
        windows = [w for k in self.kernels for a in k.accesses for _, ws in a.axes for w in ws]
        numbers = dict.fromkeys([*windows, *(size for k in self.kernels for size in k.sizes)])
        self.hosts = [*numbers, *given]
        targets = {k.target for k in self.kernels}
        self._targets = [at for at, array in enumerate(self.inputs) if array in targets]
        self.input_slots, self.output_slots = (
            [slots[v] for v in self.inputs],
            [slots[v] for v in self.outputs],
        )
        self._numbers, self._scalars = [slots[v] for v in numbers], [slots[v] for v in given]
        self._make_table = segments.backend.table_maker(list(given.values()), constants)
        self._bound: dict[object, Bound] = {}

    def __call__(self, values: list[Any], notes: list[str] | None = None) -> None:
        arrays = [values[slot] for slot in self.input_slots]
        for at in self._targets:
            check_writable(arrays[at])
        bound, table = self.prepare(values, arrays, notes)
        for slot, array in zip(self.output_slots, bound(arrays, table), strict=True):
            values[slot] = array

    def prepare(
        self, values: list[Any], arrays: list[Any], notes: list[str] | None = None
    ) -> tuple[Bound, Any]:
        backend = self.segments.backend
        alignments = tuple(map(backend.alignment, arrays)) if backend.target.is_gpu else ()
        numbers = [values[slot] for slot in self._numbers]
        key = *[(array.shape, array.strides) for array in arrays], *numbers, alignments
        bound = self._bound.get(key)
        if bound is None or notes is not None:
            if any(memory.overlaps_itself(arrays[at]) for at in self._targets):
                raise Mismatch
            with self.segments.state.lock:
                site = Site(Buffers(backend.library, len(arrays)), alignments, notes)
                bound = _Binding(self, values, arrays, site).finish()
                remember(self._bound, key, bound, SIZES if len(self.kernels) < 64 else 8)
        return bound, self._make_table(*[values[slot] for slot in self._scalars])


def check_writable(array: Any) -> None:
    if not getattr(array.flags, "writeable", True):
        raise Mismatch


def _domain(outputs: Sequence[Value], stored: set[Value]) -> Any:
    return Lowering(outputs, stored).domain


class _Binding:
    """Works out a batch's commands for one call's sizes."""

    def __init__(self, batch: Batch, values: list[Any], arrays: list[Any], site: Site) -> None:
        self._batch, self._values, self._site = batch, values, site
        self._kept = set(batch.outputs)
        self._places = {
            value: Place(at, array.shape, array.strides)
            for at, (value, array) in enumerate(zip(batch.inputs, arrays, strict=True))
        }
        self._commands: list[Command] = []
        self._spans: dict[object, list[Span]] = {}

    def finish(self) -> Bound:
        described = set()
        for kernel in self._batch.kernels:
            site = (
                self._site if kernel.segment not in described else self._site._replace(notes=None)
            )
            described.add(kernel.segment)
            self._add(kernel, site)
            for value in kernel.last_uses:
                site.buffers.release(self._places.pop(value).buffer)
        launch, makers = (
            self._batch.segments.backend.launcher(self._commands),
            self._site.buffers.makers(),
        )
        outputs = [self._places[value].buffer for value in self._batch.outputs]

        def run_one(arrays: Sequence[Any], table: Any) -> Sequence[Any]:
            launch((*arrays, output := make()), table)
            return (output,)

        def run(arrays: Sequence[Any], table: Any) -> Sequence[Any]:
            launch(buffers := (*arrays, *[make() for make in makers]), table)
            return [buffers[at] for at in outputs]

        make: Any = makers[0] if makers else None
        return run_one if len(makers) == len(outputs) == 1 else run

    def _number(self, value: Value) -> Any:
        return self._values[self._batch.slots[value]]

    def _locate(self, access: Access, sizes: tuple[int, ...]) -> tuple[Address, list[Span]]:
        array, axes = access
        if (place := self._places.get(array)) is None:
            (extent,) = array.shape
            place = Place(memory.NO_BUFFER, [self._number(extent.size) if extent else 1], [1])
        if (spans := self._spans.get(key := (axes, tuple(place.shape), sizes))) is None:
            spans = self._spans[key] = [
                memory.span(size, loop, map(self._number, windows), sizes)
                for size, (loop, windows) in zip(place.shape, axes, strict=True)
            ]
        return memory.address(place, spans, len(sizes)), spans

    def _add(self, kernel: _Kernel, site: Site) -> None:
        sizes, segment = tuple(map(self._number, kernel.sizes)), kernel.segment
        is_empty = 0 in sizes and not all(sizes[loop] for loop in segment.domain.rows)
        is_made = False
        for access in kernel.accesses[kernel.loads :] if not kernel.target else ():
            if access.array.has_fixed_order or kernel.is_allocation or is_empty:
                is_made = self._allocate(access, sizes, access.array.order)
        if is_empty or is_made:
            return
        placed = [
            a.array in self._places or at < kernel.loads for at, a in enumerate(kernel.accesses)
        ]
        located = [
            self._locate(a, sizes) if p else None
            for a, p in zip(kernel.accesses, placed, strict=True)
        ]
        addresses: list[Any] = [each and each[0] for each in located]
        if self._is_hazard(kernel, located):
            self._add_by_way_of_temporary(kernel, sizes, addresses, site)
            return
        analysis = segment.analysis(addresses)
        for at, access in enumerate(kernel.accesses):
            if not placed[at]:
                loops = [loop for loop, _ in access.axes]
                order = [
                    loops.index(loop) for loop in analysis.facts.reference_order() if loop in loops
                ]
                self._allocate(access, sizes, orders.of_axes(order))
                addresses[at] = self._locate(access, sizes)[0]
        self._commands += segment.commands(analysis, sizes, addresses, kernel.scalars, site)

    def _allocate(self, access: Access, sizes: Sequence[int], order: orders.Order) -> bool:
        """Returns whether the array then already has its value."""
        value, buffers = access.array, self._site.buffers
        shape, itemsize = (
            [1 if loop is None else sizes[loop] for loop, _ in access.axes],
            value.dtype.itemsize,
        )
        how = value.detail if value.kind is Kind.OP else None
        if value in self._kept:
            buffer = buffers.array(shape, value.dtype, order, how or "empty")
        else:
            buffer = buffers.temporary(math.prod(shape) * itemsize)
        self._places[value] = Place(
            buffer, shape, dense_strides(shape, orders.all_axes(order, len(shape)), itemsize)
        )
        return bool(how == "empty" or (how and value in self._kept))

    def _is_hazard(self, kernel: _Kernel, located: list[Any]) -> bool:
        """Whether a kernel would read an element that it has already overwritten."""
        return any(
            kernel.accesses[at].array is not kernel.target
            or memory.may_interfere(located[at][1], located[-1][1])
            for at in kernel.rivals
        )

    def _add_by_way_of_temporary(
        self, kernel: _Kernel, sizes: Sequence[int], addresses: list[Any], site: Site
    ) -> None:
        target, (loops, dtype, _, _) = addresses[-1], kernel.segment.domain.operands[-1]
        order = sorted(sorted(loops), key=lambda loop: -abs(target.strides[loop]))
        buffer = site.buffers.temporary(math.prod(sizes[loop] for loop in loops) * dtype.itemsize)
        temporary = Address(buffer, 0, dense_strides(sizes, order, dtype.itemsize))
        self._commands += kernel.segment.given_commands(
            sizes, [*addresses[:-1], temporary], kernel.scalars, site
        )
        if site.notes is not None:
            site.notes[-1] = site.notes[-1].replace(
                "\n", "\n  writes by way of a temporary, since it reads its target\n", 1
            )
        lower = partial(copying, len(loops), dtype)
        kernel.copy = kernel.copy or self._batch.segments.get(lower(), lower)
        ends = [each._replace(strides=each.strides[: len(loops)]) for each in (temporary, target)]
        self._commands += kernel.copy.given_commands(
            sizes[: len(loops)], ends, (), site._replace(notes=None)
        )
        site.buffers.release(buffer)
