"""Working out a batch's commands for one call's sizes: the place of each array, and each launch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from towline.fusion.analysis.domain import copying
from towline.fusion.analysis.lowering import Access, Lowering
from towline.fusion.analysis.partition import is_allocation
from towline.fusion.execution import memory
from towline.fusion.execution.memory import Address, Place, Span, dense_strides
from towline.fusion.execution.segment import Command, Segment, Segments, Site
from towline.fusion.frontend import orders
from towline.fusion.frontend.ir import Graph, Kind, Value

Bound = Callable[[Sequence[Any], Any], Sequence[Any]]  # (inputs, table of scalars) -> outputs


class Kernel:
    """What a batch keeps of a lowering. `scalars` are places in the batch's table."""

    def __init__(self, lowering: Lowering, segment: Segment, scalars: list[int], graph: Graph):
        self.segment, self.scalars, self.accesses = segment, scalars, lowering.accesses
        self.sizes = [extent.size for extent in lowering.extents]
        self.is_allocation = is_allocation(lowering)
        self.loads = len(self.accesses) - len(lowering.outputs)
        self.target = lowering.outputs[0].target and lowering.outputs[0].target.base
        group = self.target and graph.group(self.target)
        arrays = [access.array for access in self.accesses[: self.loads]] if group else []
        # The loads that may read the target's memory.
        self.rivals = [at for at, array in enumerate(arrays) if graph.group(array) is group]
        self.last_uses: list[Value] = []  # of temporaries
        self.copy: Segment | None = None  # from a temporary to the target, once that is needed


class Binding:
    """`arrays` and `numbers` have what the call gives for the batch's inputs, sizes and windows."""

    def __init__(
        self,
        arrays: dict[Value, Any],
        numbers: dict[Value, Any],
        outputs: list[Value],
        segments: Segments,
        site: Site,
    ) -> None:
        self._numbers, self._outputs, self._segments, self._site = numbers, outputs, segments, site
        self._kept = set(outputs)
        self._places = {
            v: Place(at, a.shape, a.strides) for at, (v, a) in enumerate(arrays.items())
        }
        self._commands: list[Command] = []
        self._spans: dict[object, list[Span]] = {}

    def bind(self, kernels: Sequence[Kernel]) -> Bound:
        site, quiet, described = self._site, self._site._replace(notes=None), set()
        repeatable: dict[int, list[Command]] = {}  # a repeated write has the very same accesses
        for kernel in kernels:
            if id(kernel.accesses) in repeatable:
                self._commands += [
                    c._replace(scalars=kernel.scalars) for c in repeatable[id(kernel.accesses)]
                ]
            else:
                count = len(self._commands)
                self._add(kernel, quiet if kernel.segment in described else site)
                if len(self._commands) == count + 1:  # then it has no temporary of its own
                    repeatable[id(kernel.accesses)] = self._commands[count:]
            described.add(kernel.segment)
            for value in kernel.last_uses:
                site.buffers.release(self._places.pop(value).buffer)
        launch, allocate = self._segments.backend.launcher(self._commands), site.buffers.allocator()
        outputs = picker([self._places[value].buffer for value in self._outputs])

        def run(arrays: Sequence[Any], table: Any) -> Sequence[Any]:
            launch(buffers := (*arrays, *allocate()), table)
            return outputs(buffers)

        return run

    def _locate(self, access: Access, sizes: tuple[int, ...]) -> tuple[Address, list[Span]]:
        array, axes = access
        if (place := self._places.get(array)) is None:
            (extent,) = array.shape
            place = Place(memory.NO_BUFFER, [self._numbers[extent.size] if extent else 1], [1])
        if (spans := self._spans.get(key := (axes, tuple(place.shape), sizes))) is None:
            spans = self._spans[key] = [
                memory.span(size, loop, map(self._numbers.__getitem__, windows), sizes)
                for size, (loop, windows) in zip(place.shape, axes, strict=True)
            ]
        return memory.address(place, spans, len(sizes)), spans

    def _add(self, kernel: Kernel, site: Site) -> None:
        sizes, segment = tuple(map(self._numbers.__getitem__, kernel.sizes)), kernel.segment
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

    def _is_hazard(self, kernel: Kernel, located: list[Any]) -> bool:
        """Whether a kernel would read an element that it has already overwritten."""
        return any(
            kernel.accesses[at].array is not kernel.target
            or memory.may_interfere(located[at][1], located[-1][1])
            for at in kernel.rivals
        )

    def _add_by_way_of_temporary(
        self, kernel: Kernel, sizes: Sequence[int], addresses: list[Any], site: Site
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
        kernel.copy = kernel.copy or self._segments.get(lower(), lower)
        ends = [each._replace(strides=each.strides[: len(loops)]) for each in (temporary, target)]
        self._commands += kernel.copy.given_commands(
            sizes[: len(loops)], ends, (), site._replace(notes=None)
        )
        site.buffers.release(buffer)


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Like `itemgetter`, but it gives a sequence however many places there are."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
