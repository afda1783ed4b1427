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
_NUMPY_CALL, _BATCH, _ALLOWED = 0.6, 2.6, 7.5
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
    fixed, passes = -_BATCH * len(copied), -2.0 * sum(graph.elements(v.shape) for v in copied)
    # A library reads a kernel's result from the caches of several processors, which is slower.
    handover = 0.25 * any(isinstance(s, Value) and s.kind is Kind.LIBRARY for s in stages)
    for stage in stages:
        fixed -= _ADDED[stage.kind] if isinstance(stage, Value) else _BATCH
        for kernel in () if isinstance(stage, Value) else stage:
            ops = [value for value in kernel.computed if value.is_call]
            fixed += sum(_NUMPY_CALL if value.shape else _NUMPY_CALL / 4 for value in ops)
            loops = math.prod([extent.example for extent in kernel.extents])
            passes += sum(min(graph.elements(v.shape), loops) for v in ops if v.name != "copy")
            passes += loops * sum(
                cost_of(e.op) // 10 + (e.op == "reduce") for e in kernel.domain.exprs
            )
            passes -= loops * (bool(ops) + handover)
    return Gain(fixed, _PASS * passes)
