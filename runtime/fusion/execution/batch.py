"""`Batch`: kernels that follow one another, with no Python between them.

For each size, a batch is bound once to a list of commands, which the back end runs as one call. So
a time step costs no more than its kernels do.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from towline.fusion.analysis.domain import Domain
from towline.fusion.analysis.lowering import Lowering
from towline.fusion.execution.binding import Binding, Bound, Kernel, picker
from towline.fusion.execution.caches import SIZES, remember
from towline.fusion.execution.memory import Buffers, check_no_overlap, check_writable
from towline.fusion.execution.segment import Segment, Segments, Site
from towline.fusion.frontend.ir import Graph, Kind, Value

_layout = attrgetter("shape", "strides")
_LONG, _SIZES_IF_LONG = 64, 8  # kernels, beyond which a batch keeps the commands of few sizes


class _Scalars:
    """A batch's table of scalars: the host values, and then the constants."""

    def __init__(self, kernels: Sequence[Lowering]) -> None:
        pairs = [pair for k in kernels for pair in zip(k.scalars, k.domain.scalars, strict=True)]
        self.given = {scalar: dtype for scalar, dtype in pairs if type(scalar) is Value}
        self.constants = {_key(scalar): scalar for scalar, _ in pairs if type(scalar) is not Value}
        self._places = {key: at for at, key in enumerate([*self.given, *self.constants])}

    def places(self, kernel: Lowering) -> list[int]:
        return [self._places[_key(scalar)] for scalar in kernel.scalars]


def _key(scalar: Any) -> object:
    return scalar if type(scalar) is Value else (scalar.dtype, scalar.tobytes())


def _domain(outputs: Sequence[Value], stored: set[Value]) -> Domain:
    return Lowering(outputs, stored).domain


class Batch:
    """`slots` gives the place of each value in the list that a call works on."""

    def __init__(
        self,
        lowerings: Sequence[Lowering],
        needed_later: set[Value],
        graph: Graph,
        stored: set[Value],
        slots: Mapping[Value, int],
        segments: Segments,
    ) -> None:
        self._segments, self._is_gpu = segments, segments.backend.target.is_gpu
        scalars, self._kernels = _Scalars(lowerings), list[Kernel]()
        found: dict[Domain, Segment] = {}  # a repeated lowering has the very same domain
        for each in lowerings:
            if each.domain not in found:
                found[each.domain] = segments.get(
                    each.domain, partial(_domain, each.outputs, stored)
                )
            self._kernels.append(Kernel(each, found[each.domain], scalars.places(each), graph))
        accesses = [(access, kernel) for kernel in self._kernels for access in kernel.accesses]
        last = {a.array: kernel for a, kernel in accesses if a.array in stored}
        made = [value for each in lowerings for value in each.outputs if not value.target]
        self._inputs = sorted(last.keys() - made, key=attrgetter("index"))
        self._outputs = [value for value in made if value in needed_later]
        for value in made:
            last[value].last_uses += [] if value in needed_later else [value]
        numbers = [w for access, _ in accesses for _, windows in access.axes for w in windows]
        numbers += [size for kernel in self._kernels for size in kernel.sizes]
        numbers += [
            e.size for a, _ in accesses if a.array.kind is Kind.INDEX for e in a.array.shape if e
        ]
        self._numbers = list(dict.fromkeys(numbers))
        self.reads = [*self._inputs, *self._numbers, *scalars.given]
        targets = {kernel.target for kernel in self._kernels}
        self._targets = [at for at, value in enumerate(self._inputs) if value in targets]
        self.input_slots = [slots[value] for value in self._inputs]
        self.output_slots = [slots[value] for value in self._outputs]
        self._get_arrays = picker(self.input_slots)
        self._get_numbers = picker([slots[value] for value in self._numbers])
        self._get_scalars = picker([slots[value] for value in scalars.given])
        dtypes, constants = list(scalars.given.values()), list(scalars.constants.values())
        self._make_table = segments.backend.table_maker(dtypes, constants)
        self._bound: dict[object, Bound] = {}

    def __call__(self, values: list[Any], notes: list[str] | None = None) -> None:
        arrays = self._get_arrays(values)
        for at in self._targets:
            check_writable(arrays[at])
        bound, table = self.prepare(values, arrays, notes)
        for slot, array in zip(self.output_slots, bound(arrays, table), strict=False):
            values[slot] = array

    def summaries(self) -> list[str]:
        return [each.summary() for each in dict.fromkeys(k.segment for k in self._kernels)]

    def bound_once(self) -> Callable[[list[Any]], None]:
        """For calls with the same sizes and scalars, this saves finding them at each."""
        get_arrays, slots, prepared = self._get_arrays, self.output_slots, list[Any]()

        def run(values: list[Any]) -> None:
            arrays = get_arrays(values)
            if not prepared:
                prepared.append(self.prepare(values, arrays))
            bound, table = prepared[0]
            for at, array in enumerate(bound(arrays, table)):
                values[slots[at]] = array

        return run

    def prepare(
        self, values: list[Any], arrays: Sequence[Any], notes: Any = None
    ) -> tuple[Bound, Any]:
        segments, numbers = self._segments, self._get_numbers(values)
        alignments = tuple(map(segments.backend.alignment, arrays)) if self._is_gpu else ()
        key = *map(_layout, arrays), *numbers, alignments
        if (bound := self._bound.get(key)) is None or notes is not None:
            for at in self._targets:
                check_no_overlap(arrays[at])
            site = Site(Buffers(segments.backend.library, len(arrays)), alignments, notes)
            given = dict(zip(self._inputs, arrays, strict=True))
            sizes = dict(zip(self._numbers, numbers, strict=True))
            with segments.state.lock:
                bound = Binding(given, sizes, self._outputs, segments, site).bind(self._kernels)
                most = SIZES if len(self._kernels) < _LONG else _SIZES_IF_LONG
                remember(self._bound, key, bound, most)
        return bound, self._make_table(*self._get_scalars(values))
