"""`Program`: one trace's stages, run in order over a list of values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from towline.containers import leaves, map_leaves
from towline.fusion.analysis import schedulers
from towline.fusion.analysis.domain import Lowering
from towline.fusion.analysis.partition import Stage, is_fused, partition
from towline.fusion.execution.caches import CacheState
from towline.fusion.execution.segment import Backend, Segment
from towline.fusion.frontend.calls import Mismatch
from towline.fusion.frontend.ir import Kind, Value
from towline.fusion.frontend.tracing import Trace

Shortcut = Callable[[Any], Any]


class _KernelStage:
    def __init__(self, outputs: Stage, stored: set[Value], backend: Backend, cache: CacheState):
        lowering = Lowering(outputs, stored)
        self.reads = [*lowering.arrays, *lowering.scalars]
        self._arrays = [value.index for value in lowering.arrays]
        kinds = zip(lowering.scalars, lowering.domain.scalars, strict=True)
        self._scalars = [(value.index, dtype.type) for value, dtype in kinds]
        self._outputs = [value.index for value in outputs]
        scheduler = schedulers.choose(lowering.domain)
        self._segment = Segment(lambda: Lowering(outputs, stored).domain, scheduler, backend, cache)
        self._exprs = lowering.domain.exprs

    def __call__(self, values: list[Any]) -> None:
        arrays = [values[index] for index in self._arrays]
        scalars = self._scalars and [convert(values[index]) for index, convert in self._scalars]
        made = self._segment(arrays, scalars)
        for index in reversed(self._outputs):
            values[index] = made.pop()

    def shortcut(self, values: list[Any], arguments: int) -> Shortcut | None:
        indices = self._arrays
        if max(indices) >= arguments:
            return None
        launch = self._segment.launch_for([values[index] for index in indices])
        scalars = [convert(values[index]) for index, convert in self._scalars]
        if indices == list(range(arguments)):
            return lambda args: launch(args, scalars)[0]
        return lambda args: launch([args[index] for index in indices], scalars)[0]

    def explain(self, values: list[Any]) -> str:
        names = [e.detail + "-reduce" if e.op == "reduce" else e.op for e in self._exprs]
        ops = " ".join(op for op in names if op not in ("load", "constant", "scalar"))
        details = self._segment.explain([values[index] for index in self._arrays])
        return f"fused, {self._segment.scheduler.name} scheduler: {ops}\n{details}"


class _CallStage:
    """A stage that Python or the arrays' own library runs."""

    def __init__(self, value: Value, library: Any) -> None:
        self.reads, self._value, self._library = list(value.operands), value, library
        self._operands = [operand.index for operand in value.operands]
        makers = {Kind.RESULT: self._result, Kind.VIEW: self._view}
        self._fn: Callable[..., Any] = makers.get(value.kind, value.detail)

    def __call__(self, values: list[Any]) -> None:
        values[self._value.index] = self._fn(*[values[index] for index in self._operands])

    def _result(self, results: list[Any]) -> Any:
        value = self._value
        array = self._library.asarray(results[value.detail])
        ones = [size == 1 for size in array.shape]
        if array.dtype != value.dtype or ones != [extent is None for extent in value.shape]:
            raise Mismatch
        return array

    def _view(self, array: Any) -> Any:
        axes = self._value.detail
        array = array.transpose([axis for axis in axes if axis is not None])
        return array[(*(None if axis is None else slice(None) for axis in axes), ...)]

    def explain(self, values: list[Any]) -> str | None:
        if self._value.kind is not Kind.LIBRARY:
            return None
        return f"not fused: {self._value.name} runs through {self._library.__name__}"


class Program:
    def __init__(self, fn: Any, args: Sequence[Any], backend: Backend, cache: CacheState) -> None:
        trace = Trace(fn, args, backend.library)
        cache.traces += 1
        self._result = trace.result
        results = [leaf for leaf in leaves(trace.result) if type(leaf) is Value]
        groups, stored = partition([*results, *trace.guards])
        rest = trace.graph.values[len(args) :]
        self._constants: list[tuple[int, Callable[[], Any]]] = []  # those that depend on the device
        for value in rest:
            if value.kind is Kind.INPUT and backend.constant:
                self._constants.append((value.index, backend.constant(value.detail)))
                value.detail = None
        self._blank = [value.detail if value.kind is Kind.INPUT else None for value in rest]
        self._stages: list[tuple[_KernelStage | _CallStage, list[int]]] = []
        alive = set(results)
        for group in reversed(groups):
            stage: _KernelStage | _CallStage
            if is_fused(group[0]):
                stage = _KernelStage(group, stored, backend, cache)
            else:
                stage = _CallStage(group[0], backend.library)
            done = [v.index for v in stage.reads if v not in alive and v.kind is not Kind.INPUT]
            self._stages.insert(0, (stage, done))
            alive.update(stage.reads)
        # NumPy gives a scalar where the result has no dimensions; CuPy does not.
        arrays = [value for value in results if value.kind not in (Kind.HOST, Kind.INPUT)]
        self._scalars = {value for value in arrays if not (value.shape or backend.target.is_gpu)}
        simple = type(self._result) is Value and not self._scalars
        self._only = self._result.index if simple else -1

    def shortcut(self, args: Sequence[Any]) -> Shortcut | None:
        """For arrays of just these shapes and strides: the one kernel, with its numbers worked out.

        That halves the cost of a small call.
        """
        if not self._stages or self._constants:
            return None
        *before, last = [stage for stage, _ in self._stages]
        only_sizes = all(isinstance(s, _CallStage) and s._value.kind is Kind.HOST for s in before)
        if not (only_sizes and isinstance(last, _KernelStage) and last._outputs == [self._only]):
            return None
        values: list[Any] = [*args, *self._blank]
        for stage in before:
            stage(values)
        return last.shortcut(values, len(args))

    def __call__(self, args: Sequence[Any], report: list[str] | None = None) -> Any:
        values: list[Any] = [*args, *self._blank]
        for index, on_this_device in self._constants:
            values[index] = on_this_device()
        try:
            for stage, done in self._stages:
                if report is not None and (text := stage.explain(values)):
                    report.append(text)
                stage(values)
                for index in done:
                    values[index] = None
        except Mismatch:
            raise
        except Exception as error:  # the function might have caught it, or never have come here
            raise Mismatch from error
        if self._only >= 0:
            return values[self._only]

        def fill(leaf: object) -> object:
            if type(leaf) is not Value:
                return leaf
            return values[leaf.index][()] if leaf in self._scalars else values[leaf.index]

        return map_leaves(self._result, fill, fresh=True)
