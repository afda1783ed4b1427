"""The CUDA back end: NVRTC through CuPy, launching on the current stream."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from towline.fusion.analysis.domain import Domain
from towline.fusion.analysis.schedulers import Plan, Target
from towline.fusion.codegen.cuda_emit import Emitter
from towline.fusion.execution.memory import NO_BUFFER
from towline.fusion.execution.segment import Command, Launch
from towline.fusion.frontend.ir import DType

# So that arithmetic rounds as NumPy's does, and keeps subnormal numbers.
OPTIONS = "--fmad=false", "--ftz=false"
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


class Kernel:
    """Like CuPy's `RawKernel`, which cannot be used, since it always adds `-ftz=true`."""

    def __init__(self, source: str) -> None:
        from cupy import cuda

        self._source, self._cuda = source, cuda
        self._compiled: dict[str, bytes] = {}  # by compute capability
        self._functions: dict[int, Any] = {}  # by device

    def __call__(self, grid: Dimensions, block: Dimensions, args: Any, shared_mem: int) -> None:
        index = self._cuda.runtime.getDevice()
        if (function := self._functions.get(index)) is None:
            function = self._functions[index] = self._load()
        function(grid, block, args, shared_mem, self._cuda.get_current_stream(index))

    def _load(self) -> Any:
        from cupy.cuda.compiler import compile_using_nvrtc

        capability, module = self._cuda.Device().compute_capability, self._cuda.Module()
        if capability not in self._compiled:
            self._compiled[capability] = compile_using_nvrtc(self._source, OPTIONS)[0]
        module.load(self._compiled[capability])
        return module.get_function("kernel")


class _Constant:
    """An array that a function captured. Each device gets its copy when it first needs one."""

    def __init__(self, array: Any) -> None:
        self._on_host = array.get(order="A")
        self._copies: dict[int, Any] = {}

    def __call__(self) -> Any:
        import cupy

        index = cupy.cuda.runtime.getDevice()
        if (copy := self._copies.get(index)) is None:
            # Any stream may read it. So it is complete before it is shared, and it is not from the
            # pool, which would give its memory out again without waiting for those streams.
            with cupy.cuda.using_allocator(None):
                copy = cupy.array(self._on_host)
            cupy.cuda.get_current_stream().synchronize()
            self._copies[index] = copy
        return copy


class CUDABackend:
    name, emitter = "CUDA", Emitter
    constant: Any = _Constant
    # Every device has 48 KiB of shared memory for a block. The reductions use 256 bytes.
    target = Target(True, vector=16, on_chip=44 * 1024, workers=2048)

    @property
    def library(self) -> Any:
        import cupy

        return cupy

    def alignment(self, array: Any) -> int:
        return math.gcd(array.data.ptr, 32)

    def compile(self, source: str, domain: Domain) -> Any:
        return Kernel(source)

    def table_maker(self, dtypes: Sequence[DType], constants: Sequence[Any]) -> Callable[..., Any]:
        return lambda *scalars: (*scalars, *constants)

    def launcher(self, commands: Sequence[Command]) -> Launch:
        prepared = []
        for command in commands:
            kernel, domain, plan, addresses, scalars = command
            numbers = [*command.numbers(), *(each.offset for each in addresses)]
            buffers = [each.buffer for each in addresses if each.buffer != NO_BUFFER]
            shape = configure(domain, plan, self.target.on_chip)
            prepared.append((kernel, shape, tuple(map(np.int64, numbers)), scalars, buffers))

        def launch(arrays: Sequence[Any], table: Any) -> None:
            for kernel, (grid, block, shared), numbers, scalars, buffers in prepared:
                given = *[table[at] for at in scalars], *[arrays[at] for at in buffers]
                kernel(grid, block, (*numbers, *given), shared_mem=shared)

        return launch
