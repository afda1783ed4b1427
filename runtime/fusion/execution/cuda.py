"""The CUDA back end: NVRTC through CuPy, launching on the current stream."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from towline.fusion.analysis.domain import Domain
from towline.fusion.analysis.schedulers import Launch, Plan, Target
from towline.fusion.codegen.cuda_emit import Emitter
from towline.fusion.execution.segment import Buffers

OPTIONS = ("--fmad=false",)  # so that arithmetic rounds as NumPy's does
_THREADS, _WARP, _MOST_BLOCKS = 256, 32, 65535
Dimensions = tuple[int, int]


def _power_of_two(least: int, most: int, wanted: int) -> int:
    return min(max(1 << max(wanted - 1, 0).bit_length(), least), most)


def configure(domain: Domain, plan: Plan, on_chip: int) -> tuple[Dimensions, Dimensions, int]:
    """The grid, the block, and the bytes of shared memory."""
    chosen = plan.heuristics
    pointwise = [at >= chosen.split for at in range(len(chosen.nest))]
    inside = chosen.reduced if domain.reduced else pointwise
    rows = math.prod(n for n, within in zip(plan.sizes, inside, strict=True) if not within)
    length = math.prod(n for n, within in zip(plan.sizes, inside, strict=True) if within)
    turns = -(-length // (chosen.lanes * chosen.unroll))

    def blocks(count: int, each: int) -> int:
        return min(max(-(-count // each), 1), _MOST_BLOCKS)

    if not domain.reduced:
        x = _power_of_two(_WARP, min(plan.tile[1], _THREADS) if chosen.split else _THREADS, turns)
        x = _power_of_two(_WARP, _THREADS, x)
        y = _THREADS // x if chosen.split else 1
        return (blocks(turns, x), blocks(rows, y)), (x, y), 0
    if not inside[-1]:
        return (blocks(rows, _THREADS), 1), (_THREADS, 1), 0
    x = _power_of_two(_WARP, _THREADS, turns)
    each = -(-length * chosen.kept_bytes // 32) * 32
    # Rows share a block only if each has a single warp, and so needs no barrier.
    y = max(min(_THREADS // x, on_chip // max(each, 1)), 1) if x == _WARP else 1
    return (blocks(rows, y), 1), (x, y), each * y


class CUDABackend:
    name, emitter = "CUDA", Emitter
    # Every device has 48 KiB of shared memory for a block, some of which the reductions use.
    target = Target(True, vector=16, on_chip=44 * 1024, workers=2048)

    @property
    def library(self) -> Any:
        import cupy

        return cupy

    def alignment(self, array: Any) -> int:
        return math.gcd(array.data.ptr, 32)

    def compile(self, source: str, domain: Domain) -> Any:
        return self.library.RawKernel(source, "kernel", OPTIONS)

    def launcher(self, kernel: Any, domain: Domain, plan: Plan, buffers: Buffers) -> Launch:
        numbers, makers = buffers
        grid, block, shared = configure(domain, plan, self.target.on_chip)
        fixed = tuple(map(np.int64, numbers))

        def launch(arrays: list[Any], scalars: list[Any]) -> list[Any]:
            outputs = [make() for make in makers]
            kernel(grid, block, (*fixed, *scalars, *arrays, *outputs), shared_mem=shared)
            return outputs

        return launch
