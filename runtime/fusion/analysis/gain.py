"""An estimate of whether a trace's stages are quicker than the plain function.

Fusing saves NumPy's passes over memory, and its calls. It adds a little to each stage that Python
runs, and sometimes a copy of an argument. The figures are in microseconds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from towline.fusion.analysis.lowering import Lowering
from towline.fusion.analysis.partition import Stage
from towline.fusion.frontend.ir import Graph, Kind, Value

_PASS = 0.0003  # over one element
_NUMPY_CALL, _BATCH, _ALLOWED = 0.6, 4.0, 8.0
_ADDED = {Kind.LIBRARY: 1.0, Kind.RESULT: 1.0, Kind.ALIAS: 0.3, Kind.HOST: 0.5}


class Gain(NamedTuple):
    fixed: float
    per_size: float  # for arrays of the size that was traced

    def is_enough(self, growth: float) -> bool:
        return self.fixed + self.per_size * growth > -_ALLOWED


def estimate(graph: Graph, stages: Sequence[Stage], batches: int, copied: Sequence[Value]) -> Gain:
    """`stages` are those that every call runs, and `copied` the arguments that it saves."""
    calls, passes = 0, -2 * sum(graph.elements(value.shape) for value in copied)
    fixed = -_BATCH * batches
    for stage in stages:
        if isinstance(stage, Lowering):
            sizes = [graph.elements(v.shape) for v in stage.computed if v.name not in ("", "copy")]
            calls, passes = calls + max(len(sizes), 1), passes + sum(sizes) - max(sizes, default=0)
        else:
            fixed -= _ADDED.get(stage.kind, 0)
    return Gain(fixed + _NUMPY_CALL * calls, _PASS * passes)
