"""An estimate of whether a trace's stages are quicker than the plain function.

Fusing saves NumPy's passes over memory, and its calls. It adds a little to each stage that Python
runs, and sometimes a copy of an argument. The figures are in microseconds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from towline.fusion.analysis.costs import cost_of
from towline.fusion.analysis.lowering import Lowering
from towline.fusion.frontend.ir import Graph, Kind, Value

_PASS = 0.0003  # over one element
_NUMPY_CALL, _BATCH = 0.6, 2.6
_ALLOWED = 7.5  # that a fused call may lose
_COLD = 3.5  # after a library has filled the caches with its own code
_FEW_STAGES = 10.0
_ADDED = {Kind.LIBRARY: 0.9, Kind.RESULT: 0.5, Kind.ALIAS: 0.2, Kind.HOST: 0.4}


class Gain(NamedTuple):
    fixed: float
    per_size: float  # for arrays of the size that was traced

    def is_enough(self, growth: float) -> bool:
        return self.fixed + self.per_size * growth > -_ALLOWED


def estimate(
    graph: Graph, stages: Sequence[Value | list[Lowering]], copied: Sequence[Value]
) -> Gain:
    """`stages` are the values and batches of every call, and `copied` the arguments it saves."""
    added, saved = _BATCH * len(copied), 0.0
    passes = -2.0 * sum(graph.elements(value.shape) for value in copied)
    has_calls = any(isinstance(stage, Value) and stage.kind is Kind.LIBRARY for stage in stages)
    # A library reads a kernel's result from the caches of several processors, which is slower.
    handover = 0.25 * has_calls
    counted: set[Value] = set()
    for stage in stages:
        added += _ADDED[stage.kind] if isinstance(stage, Value) else _BATCH
        for kernel in () if isinstance(stage, Value) else stage:
            calls = [value for value in kernel.computed - counted if value.is_call]
            counted.update(calls)
            saved += sum(_NUMPY_CALL if value.shape else _NUMPY_CALL / 4 for value in calls)
            passes += _passes_saved(graph, kernel, calls, handover)
    # Many stages no longer fit the processor's caches, and take longer each.
    added += max(added - _FEW_STAGES, 0) + _COLD * has_calls
    return Gain(saved - added, _PASS * passes)


def _passes_saved(graph: Graph, kernel: Lowering, calls: list[Value], handover: float) -> float:
    size = math.prod([extent.example for extent in kernel.extents])
    in_numpy = sum(min(graph.elements(value.shape), size) for value in calls)
    slow = sum(cost_of(expr.op) // 10 + (expr.op == "reduce") for expr in kernel.domain.exprs)
    return in_numpy + size * (slow - bool(calls) - handover)
