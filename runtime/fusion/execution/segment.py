"""`Segment`: one fused kernel, with its caches.

shapes and strides -> a launch      made for each new size, from a summary
stride order       -> a summary     the analysis
heuristics         -> a kernel      the compilation
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from towline.fusion.analysis.domain import Domain, Loops, Operand
from towline.fusion.analysis.facts import Facts, Layout
from towline.fusion.analysis.schedulers import Geometry, Heuristics, Launch, Plan, Target
from towline.fusion.analysis.split_reduction import SplitReduction
from towline.fusion.analysis.summary import HeuristicSummary
from towline.fusion.execution.caches import SIZES, VARIANTS, CacheState, remember

Lower = Callable[[], Domain]


class Buffers(NamedTuple):
    """How one size's arrays lie in memory."""

    numbers: list[int]  # the sizes of the plan's loops, then each operand's strides along them
    makers: list[Callable[[], Any]]  # each allocates an output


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
    def launcher(self, kernel: Any, domain: Domain, plan: Plan, buffers: Buffers) -> Launch: ...


class _Analysis(NamedTuple):
    facts: Facts
    kernels: dict[Heuristics, Any]


class Segment:
    def __init__(self, lower: Lower, scheduler: Any, backend: Backend, cache: CacheState) -> None:
        self._lower, self.scheduler, self._backend, self._state = lower, scheduler, backend, cache
        self._is_gpu = backend.target.is_gpu
        self._launches: dict[object, Launch] = {}
        self._analysed: dict[Layout, _Analysis] = {}
        self._splits: dict[int, tuple[SplitReduction, Segment, Segment]] = {}
        self._may_split = True

    def __call__(self, arrays: list[Any], scalars: list[Any]) -> list[Any]:
        return self.launch_for(arrays)(arrays, scalars)

    def launch_for(self, arrays: list[Any]) -> Launch:
        key: Any = tuple([(array.shape, array.strides) for array in arrays])
        if self._is_gpu:
            key = key, tuple(map(self._backend.alignment, arrays))
        launch = self._launches.get(key)
        if launch is None:
            with self._state.lock:
                launch = self._launches.get(key) or self._bind(arrays)
                remember(self._launches, key, launch, SIZES)
        return launch

    def _plan(self, arrays: list[Any]) -> tuple[_Analysis, Geometry, Plan]:
        layout = tuple(map(_stride_order, arrays))
        analysed = known = self._analysed.get(layout)
        if analysed is None:
            summary = HeuristicSummary(self.scheduler.entries)
            analysed = _Analysis(Facts(self._lower, layout, summary), {})
        geometry = self._measure(analysed.facts, arrays)
        plan = self.scheduler.heuristics(analysed.facts, geometry, self._backend.target)
        if known is None:
            summary.validate()
            self._state.analyses += 1
            remember(self._analysed, layout, analysed, VARIANTS)
        return analysed, geometry, plan if self._may_split else plan._replace(parts=1)

    def _measure(self, facts: Facts, arrays: list[Any]) -> Geometry:
        domain, order = facts.domain_map(), facts.reference_order()
        sizes = [-1] * domain.loops
        strides = []
        for operand in domain.operands:
            along = [0] * domain.loops
            array = arrays[operand.array] if operand.stored is None else None
            given = ((), ()) if array is None else (array.shape, array.strides)
            for loop, size, stride in zip(operand.axes, *given, strict=False):
                if loop is not None:
                    if sizes[loop] not in (-1, size):
                        shapes = " ".join(str(array.shape) for array in arrays)
                        raise ValueError(f"operands could not be broadcast together: {shapes}")
                    sizes[loop], along[loop] = size, stride
            if array is None or not array.size:  # an empty array's strides mean nothing
                stride = operand.dtype.itemsize
                for loop in reversed(order):
                    if loop in operand.axes:
                        along[loop], stride = stride, stride * max(sizes[loop], 1)
            strides.append(along)
        fresh = [256] * (len(domain.operands) - domain.inputs)
        return Geometry(sizes, strides, [*map(self._backend.alignment, arrays), *fresh])

    def _bind(self, arrays: list[Any]) -> Launch:
        (facts, kernels), geometry, plan = self._plan(arrays)
        domain, backend = facts.domain_map(), self._backend
        if plan.parts > 1:
            cut = max(domain.reduced, key=geometry.sizes.__getitem__)
            if cut not in self._splits:
                split = SplitReduction(domain, cut)
                self._splits[cut] = split, self._unsplit(split.first), self._unsplit(split.second)
            split, first, second = self._splits[cut]
            return split.launcher(first, second, geometry.sizes[cut], plan.parts, backend.library)
        kernel = kernels.get(plan.heuristics)
        if kernel is None:
            kernel = backend.compile(backend.emitter(domain, plan.heuristics).source(), domain)
            self._state.compilations += 1
            remember(kernels, plan.heuristics, kernel, VARIANTS)
        nest, order = plan.heuristics.nest, facts.reference_order()
        along = [each[loops[-1]] if loops else 0 for each in geometry.strides for loops in nest]
        outputs = [operand for operand in domain.operands if operand.stored is not None]
        makers = [_maker(backend.library, output, geometry.sizes, order) for output in outputs]
        return backend.launcher(kernel, domain, plan, Buffers([*plan.sizes, *along], makers))

    def _unsplit(self, lower: Lower) -> Segment:
        segment = Segment(lower, self.scheduler, self._backend, self._state)
        segment._may_split = False
        return segment

    def explain(self, arrays: list[Any]) -> str:
        with self._state.lock:
            (facts, _), _, plan = self._plan(arrays)
        domain, chosen = facts.domain_map(), plan.heuristics
        loops = [f"{n}{' (reduced)' * r}" for n, r in zip(plan.sizes, chosen.reduced, strict=True)]
        lines = [
            f"  loops: {' x '.join(loops)}; passes: {len(domain.passes())}",
            f"  heuristics: {chosen.lanes} lanes, unrolled {chosen.unroll} times; "
            f"{len(chosen.wide)} of {len(domain.operands)} tensors wide; tile {plan.tile}; "
            f"{len(chosen.kept)} values kept, in {chosen.kept_bytes} bytes an element",
        ]
        if plan.parts > 1:
            lines += [f"  runs as two kernels like this one: on {plan.parts} parts, then on those"]
        source = self._backend.emitter(domain, chosen).source()
        return "\n".join([*lines, *(f"    {line}" for line in source.splitlines())])


def _stride_order(array: Any) -> tuple[int, ...]:
    # A stride of zero is a broadcast, which says nothing about the order: put it outermost.
    keys = [-abs(stride) or -(2**63) for stride in array.strides]
    return tuple(sorted(range(len(keys)), key=keys.__getitem__))


def _maker(library: Any, output: Operand, sizes: list[int], order: Loops) -> Callable[[], Any]:
    """Makes an output that is contiguous in the order of the loops, as NumPy's would be."""
    axes, dtype = output.axes, output.dtype
    shape = tuple([1 if loop is None else sizes[loop] for loop in axes])
    ranks = [order.index(loop) for loop in axes if loop is not None]
    if ranks == sorted(ranks):
        return partial(library.empty, shape, dtype)
    places = [-1 if loop is None else order.index(loop) for loop in axes]
    stored = sorted(range(len(axes)), key=places.__getitem__)
    back = [stored.index(axis) for axis in range(len(axes))]
    return lambda: library.empty([shape[axis] for axis in stored], dtype).transpose(back)
