"""The CPU back end: compiling with llvmlite, and running on this thread and the pool's."""

from __future__ import annotations

import ctypes
import itertools
import math
import os
import struct
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import binding as llvm

from towline.executors.core.cpus import usable_cpus
from towline.fusion.analysis.domain import Domain
from towline.fusion.analysis.schedulers import Launch, Plan, Target
from towline.fusion.codegen.llvm_emit import Emitter
from towline.fusion.execution.caches import llvm_lock
from towline.fusion.execution.segment import Buffers
from towline.fusion.execution.spin_worker import MOST_ARRAYS, SpinWorker
from towline.fusion.execution.threads import run_with_pool

_SHARE = 2**20  # instructions that are worth waking a thread for
_SHORT = 2**17  # and that are worth sharing with one that is awake
_FORMATS = {"b1": "?7x", "u1": "B7x", "i4": "i4x", "i8": "q", "u8": "Q", "f4": "f4x", "f8": "d"}


class CPUBackend:
    name, emitter = "CPU", Emitter
    constant: Any = None
    library = np

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features()
        vector = 64 if features.get("avx512bw") else 32 if features.get("avx2") else 16
        # A process worker's share of the cores is in this variable.
        limit = os.environ.get("OMP_NUM_THREADS", "")
        self._cpus = min(usable_cpus(), int(limit) if limit.isdecimal() and int(limit) else 2**31)
        self.target = Target(False, vector, on_chip=128 * 1024, workers=8 * usable_cpus())
        self._machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            llvm.get_host_cpu_name(), features.flatten(), opt=2, reloc="pic", codemodel="small"
        )
        self._jit = llvm.create_lljit_compiler()
        self._names = itertools.count()
        self._spin_worker = SpinWorker(self._link, self._cpus)

    def alignment(self, array: Any) -> int:
        return 1  # no access relies on any

    def _link(self, source: str, *symbols: str) -> Any:
        with llvm_lock:  # around the call, so that LLVM's temporary objects are freed under it too
            return self._compile_and_link(source, symbols)

    def _compile_and_link(self, source: str, symbols: tuple[str, ...]) -> Any:
        with llvm.parse_assembly(source, llvm.create_context()) as module:
            module.triple = self._machine.triple
            # The code is already vectorised and hoisted, and LLVM's full pipeline triples the time.
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_dead_code_elimination_pass()
            options = llvm.create_pipeline_tuning_options(0)
            passes.run(module, llvm.create_pass_builder(self._machine, options))
            builder = llvm.JITLibraryBuilder().add_object_img(self._machine.emit_object(module))
            for symbol in symbols:
                builder.export_symbol(symbol)
            return builder.add_current_process().link(self._jit, f"kernel{next(self._names)}")

    def compile(self, source: str, domain: Domain) -> Any:
        library = self._link(source, "kernel")
        arrays = [ctypes.py_object] * (domain.inputs + len(domain.outputs))
        text, index = ctypes.c_char_p, ctypes.c_int64
        # A `CFUNCTYPE` call releases the GIL.
        kernel: Any = ctypes.CFUNCTYPE(None, text, text, index, index, *arrays)(library["kernel"])
        kernel.library = library  # the code is freed with it
        return kernel

    def launcher(self, kernel: Any, domain: Domain, plan: Plan, buffers: Buffers) -> Launch:
        numbers, makers = buffers
        tiles = [1] * len(plan.sizes)
        tiles[-2:] = plan.tile[-len(tiles) :]
        loops = zip(plan.sizes, tiles, plan.heuristics.reduced, strict=True)
        units = math.prod([-(-size // tile) for size, tile, reduced in loops if not reduced])
        packed = struct.pack(f"={len(numbers) + 2}q", *plan.tile, *numbers)
        formats = "".join([_FORMATS[f"{d.kind}{d.itemsize}"] for d in domain.scalars])
        pack = struct.Struct("=" + formats).pack
        threads = min(self._cpus, plan.work // _SHARE, units)
        run = partial(_run_in_parallel, kernel, threads) if threads > 1 else kernel
        count = domain.inputs + len(makers)
        if threads < 2 <= min(self._cpus, units) and plan.work >= _SHORT and count <= MOST_ARRAYS:
            run = self._spin_worker.wrap(kernel, count)

        def launch_one(arrays: list[Any], scalars: list[Any]) -> list[Any]:
            run(packed, pack(*scalars), 0, units, *arrays, output := make())
            return [output]

        def launch(arrays: list[Any], scalars: list[Any]) -> list[Any]:
            outputs = [make() for make in makers]
            run(packed, pack(*scalars), 0, units, *arrays, *outputs)
            return outputs

        make = makers[0]
        return launch if len(makers) > 1 else launch_one


def _run_in_parallel(
    kernel: Any, count: int, numbers: bytes, scalars: bytes, _: int, units: int, *arrays: Any
) -> None:
    """Share a kernel's units among up to `count` threads, this one included."""
    pieces = min(units, 8 * count)
    todo = deque(itertools.pairwise([units * i // pieces for i in range(pieces + 1)]))

    def work(take: Callable[[], tuple[int, int]]) -> None:
        while True:
            try:
                begin, end = take()
            except IndexError:
                return
            kernel(numbers, scalars, begin, end, *arrays)

    # From both ends, so that two threads seldom fault on the same huge page.
    own, *others = [partial(work, todo.pop if i % 2 else todo.popleft) for i in range(count)]
    run_with_pool(own, others)
