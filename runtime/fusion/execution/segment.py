"""`Segment`: one domain's kernels, which all the equal segments of a function share.

sizes and strides -> a plan        made for each new size, from a summary
stride order      -> a summary     the analysis
heuristics        -> a kernel      the compilation
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from towline.fusion.analysis import schedulers
from towline.fusion.analysis.domain import Domain, Loops
from towline.fusion.analysis.facts import Facts, Layout
from towline.fusion.analysis.schedulers import Geometry, Heuristics, Plan, Target
from towline.fusion.analysis.split_reduction import SplitReduction
from towline.fusion.analysis.summary import HeuristicSummary
from towline.fusion.execution.caches import SIZES, VARIANTS, CacheState, remember
from towline.fusion.execution.memory import Address, Buffers, dense_strides
from towline.fusion.frontend.ir import DType

Lower = Callable[[], Domain]
Launch = Callable[[Sequence[Any], Any], None]  # takes the buffers, and the table of scalars


class Command(NamedTuple):
    """One launch of a kernel."""

    kernel: Any
    domain: Domain
    plan: Plan
    addresses: Sequence[Address]
    scalars: Sequence[int]  # their places in the table

    def numbers(self) -> list[int]:
        """The sizes of the plan's loops, and then each operand's strides along them."""
        inner = [loops[-1] for loops in self.plan.heuristics.nest if loops]
        strides = [each.strides[loop] for each in self.addresses for loop in inner]
        return [*self.plan.sizes, *(strides or [0] * len(self.addresses))]


class Backend(Protocol):
    name: str
    target: Target
    emitter: Any  # `emitter(domain, heuristics).source()` is a kernel's source
    # If there are several devices: `constant(array)()` is a captured array on the current one.
    constant: Callable[[Any], Callable[[], Any]] | None

    @property
    def library(self) -> Any: ...
    def compile(self, source: str, domain: Domain) -> Any: ...
    def alignment(self, array: Any) -> int: ...
    def table_maker(self, dtypes: Sequence[DType], constants: Sequence[Any]) -> Callable[..., Any]:
        """A function of scalars of these types. It makes a table of them and then the constants."""

    def launcher(self, commands: Sequence[Command]) -> Launch: ...


class _Analysis(NamedTuple):
    facts: Facts
    plans: dict[Geometry, Plan]
    kernels: dict[Heuristics, Any]


class Site(NamedTuple):
    """What the commands of one batch share."""

    buffers: Buffers
    alignments: Sequence[int]  # of the buffers that are given, where the target cares
    notes: list[str] | None  # for `explain`


class Segment:
    """The caller holds the function's lock."""

    def __init__(self, domain: Domain, lower: Lower, backend: Backend, cache: CacheState) -> None:
        self.domain, self._lower, self._backend, self._state = domain, lower, backend, cache
        self.scheduler = schedulers.choose(domain)
        self._analysed: dict[Layout, _Analysis] = {}
        self._splits: dict[int, tuple[SplitReduction, Segment, Segment]] = {}
        self._may_split = True

    def analysis(self, addresses: Sequence[Address | None]) -> _Analysis:
        """`None` stands for an output that is to be laid out in the order of the loops."""
        layout = tuple(map(_stride_order, self.domain.operands, addresses))
        if (known := self._analysed.get(layout)) is None:
            facts = Facts(self._lower, layout, HeuristicSummary(self.scheduler.entries))
            known = _Analysis(facts, {}, {})
            self._state.analyses += 1
            remember(self._analysed, layout, known, VARIANTS)
        return known

    def commands(
        self,
        analysis: _Analysis,
        sizes: Sequence[int],
        addresses: Sequence[Address],
        scalars: Sequence[int],
        site: Site,
    ) -> list[Command]:
        (facts, plans, kernels), domain, backend = analysis, self.domain, self._backend
        given = site.alignments if backend.target.is_gpu else None
        geometry = Geometry(
            tuple(sizes),
            tuple([each.strides for each in addresses]),
            () if given is None else tuple([_alignment(each, given) for each in addresses]),
            is_in_place=addresses[-1][:2] in [each[:2] for each in addresses[:-1]],
        )
        if (plan := plans.get(geometry)) is None:
            plan = self.scheduler.heuristics(facts, geometry, backend.target)
            if facts.summary:
                facts.summary.validate()
            remember(plans, geometry, plan, SIZES)
        if site.notes is not None and self._may_split:
            site.notes.append(self._describe(plan))
        if plan.parts > 1 and self._may_split:
            return self._split(plan.parts, facts.reference_order(), sizes, addresses, scalars, site)
        if (kernel := kernels.get(plan.heuristics)) is None:
            kernel = backend.compile(backend.emitter(domain, plan.heuristics).source(), domain)
            self._state.compilations += 1
            remember(kernels, plan.heuristics, kernel, VARIANTS)
        return [Command(kernel, domain, plan, addresses, scalars)]

    def given_commands(
        self, sizes: Sequence[int], addresses: Sequence[Address], scalars: Sequence[int], site: Site
    ) -> list[Command]:
        return self.commands(self.analysis(addresses), sizes, addresses, scalars, site)

    def _split(
        self,
        parts: int,
        order: Loops,
        sizes: Sequence[int],
        addresses: Sequence[Address],
        scalars: Sequence[int],
        site: Site,
    ) -> list[Command]:
        cut = max(self.domain.reduced, key=sizes.__getitem__)
        if cut not in self._splits:
            split = SplitReduction(self.domain, cut)
            self._splits[cut] = split, self._unsplit(split.first), self._unsplit(split.second)
        split, first, second = self._splits[cut]
        length = sizes[cut] // parts
        parts, rest = divmod(sizes[cut], length)
        rows, last = [sizes[loop] for loop in split.rows], len(sizes)
        partials = []
        for dtype in split.partials:
            strides = dense_strides(
                [*sizes, 1], [last, *(o for o in order if o in split.rows)], dtype.itemsize
            )
            partials.append(
                Address(site.buffers.temporary(strides[last] * (parts + 1)), 0, strides)
            )
        early = [addresses[operand] for operand in split.early.values()]
        early = [
            each._replace(strides=(*each.strides, each.strides[cut] * length)) for each in early
        ]
        commands = []
        for start, count, size in [(0, parts, length), (parts, 1, rest)][: 1 + bool(rest)]:
            moved = [
                a._replace(offset=a.offset + start * a.strides[last]) for a in early + partials
            ]
            commands += first.given_commands(
                [*sizes[:cut], size, *sizes[cut + 1 :], count], moved, scalars, site
            )
        late = [addresses[operand] for operand in (*split.late.values(), *self.domain.outputs)]
        late = [each._replace(strides=(*each.strides, 0)) for each in late]
        kept = [
            a._replace(strides=tuple([a.strides[o] for o in (*split.rows, last)]))
            for a in partials + late
        ]
        commands += second.given_commands([*rows, parts + bool(rest)], kept, scalars, site)
        for each in partials:
            site.buffers.release(each.buffer)
        return commands

    def _unsplit(self, lower: Lower) -> Segment:
        segment = Segment(lower(), lower, self._backend, self._state)
        segment._may_split = False
        return segment

    def summary(self) -> str:
        names = [e.detail + "-reduce" if e.op == "reduce" else e.op for e in self.domain.exprs]
        ops = " ".join(op for op in names if op not in ("load", "constant", "scalar")) or "copy"
        return f"fused, {self.scheduler.name} scheduler: {ops}"

    def _describe(self, plan: Plan) -> str:
        domain, chosen = self.domain, plan.heuristics
        loops = [f"{n}{' (reduced)' * r}" for n, r in zip(plan.sizes, chosen.reduced, strict=True)]
        lines = [
            self.summary(),
            f"  loops: {' x '.join(loops)}; passes: {len(domain.passes())}",
            f"  heuristics: {chosen.lanes} lanes, unrolled {chosen.unroll} times; "
            f"{len(chosen.wide)} of {len(domain.operands)} tensors wide; tile {plan.tile}; "
            f"{len(chosen.kept)} values kept, in {chosen.kept_bytes} bytes an element",
        ]
        if plan.parts > 1:
            lines += [f"  runs as two kernels like this one: on {plan.parts} parts, then on those"]
        source = self._backend.emitter(domain, chosen).source()
        return "\n".join([*lines, "", *(f"    {line}" for line in source.splitlines())])


class Segments:
    """One function's segments for one back end. Each lives as long as a program uses it."""

    def __init__(self, backend: Backend, cache: CacheState) -> None:
        self.backend, self.state = backend, cache
        self._by_domain: weakref.WeakValueDictionary[object, Segment] = (
            weakref.WeakValueDictionary()
        )

    def get(self, domain: Domain, lower: Lower) -> Segment:
        if (segment := self._by_domain.get(key := domain.key())) is None:
            segment = self._by_domain[key] = Segment(domain, lower, self.backend, self.state)
        return segment


def _alignment(address: Address, given: Sequence[int]) -> int:
    return math.gcd(
        address.offset, given[address.buffer] if 0 <= address.buffer < len(given) else 32
    )


def _stride_order(operand: Any, address: Address | None) -> Loops | None:
    if address is None or operand.is_index:
        return address and ()
    # A stride of zero is a broadcast, which says nothing about the order: put it outermost.
    strides = address.strides
    return tuple(sorted(sorted(operand.loops), key=lambda loop: -abs(strides[loop]) or -(2**63)))
