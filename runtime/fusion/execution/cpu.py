"""The CPU back end: compiling with llvmlite, and sharing kernels among threads.

A call's kernels run on the `Team`. If another caller has that, large ones use the thread pool.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import os
import struct
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from llvmlite import binding as llvm

from towline.executors.core.cpus import usable_cpus
from towline.fusion.analysis.domain import Domain
from towline.fusion.analysis.schedulers import Plan, Target
from towline.fusion.codegen.llvm_emit import Emitter
from towline.fusion.codegen.llvm_team import MOST_PIECES
from towline.fusion.execution.caches import llvm_lock
from towline.fusion.execution.segment import Command, Launch
from towline.fusion.execution.team import Job, Team
from towline.fusion.execution.threads import run_with_pool
from towline.fusion.frontend.ir import DType

# Work, in instructions.
_PIECE = 2**13  # worth sharing with a thread that is awake
_SHARE = 2**20  # worth waking one of the pool's for
_LIST = 2**29  # of one native call
# A `CFUNCTYPE` call releases the GIL.
_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_char_p] * 2, ctypes.py_object, *[ctypes.c_int64] * 2)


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
        self._team = Team(self._link, self._cpus)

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
        kernel: Any = _KERNEL(library["kernel"])
        kernel.library, kernel.address = library, library["kernel"]  # the code is freed with it
        return kernel

    def table_maker(
        self, dtypes: Sequence[DType], constants: Sequence[Any]
    ) -> Callable[..., bytes]:
        formats = "".join([f"{dtype.char}{8 - dtype.itemsize}x" for dtype in dtypes])
        pack = struct.Struct(formats).pack
        rest = b"".join([constant.tobytes().ljust(8) for constant in constants])
        return (lambda *scalars: pack(*scalars) + rest) if dtypes else rest.__bytes__

    def launcher(self, commands: Sequence[Command]) -> Launch:
        """Commands run in lists of a bounded length, between which Ctrl-C is noticed."""
        launches, jobs, work = [], list[Job](), 0
        for at, command in enumerate(commands, 1):
            units, own = _units(command.plan), command.plan.work
            threads = max(min(self._cpus, units, own // _PIECE), 1)
            pieces = max(min(MOST_PIECES, units // threads, own // (threads * _SHARE)), 1)
            jobs.append(Job(command.kernel, numbers_of(command), units, threads, pieces))
            work += own
            if work > _LIST or at == len(commands):
                launches.append(self._list_launcher(jobs, work))
                jobs, work = [], 0

        def launch(arrays: Sequence[Any], table: bytes) -> None:
            for each in launches:
                each(arrays, table)

        return launches[0] if len(launches) == 1 else launch

    def _list_launcher(self, jobs: list[Job], work: int) -> Launch:
        with_team, threads = self._team.launcher(jobs, work), work // (len(jobs) * _SHARE)
        if min(threads, self._cpus) < 2:
            return with_team

        def launch(arrays: Sequence[Any], table: bytes) -> None:
            if not self._team.is_taken():
                return with_team(arrays, table)
            for job in jobs:
                _run_with_pool(job, min(job.threads, threads), arrays, table)

        return launch


def numbers_of(command: Command) -> bytes:
    places = [number for each in command.addresses for number in (each.buffer, each.offset)]
    return array("q", [*command.plan.tile, *command.numbers(), *places, *command.scalars]).tobytes()


def _units(plan: Plan) -> int:
    tiles = [1] * len(plan.sizes)
    tiles[-2:] = plan.tile[-len(tiles) :]
    loops = zip(plan.sizes, tiles, plan.heuristics.reduced, strict=True)
    return math.prod([-(-size // tile) for size, tile, reduced in loops if not reduced])


def _run_with_pool(job: Job, count: int, arrays: Sequence[Any], table: bytes) -> None:
    """Share a kernel's units between this thread and the pool's."""
    kernel, numbers, units, _, _ = job
    pieces = min(units, 8 * count)
    todo = deque(itertools.pairwise([units * i // pieces for i in range(pieces + 1)]))

    def work(take: Callable[[], tuple[int, int]]) -> None:
        while True:
            try:
                begin, end = take()
            except IndexError:
                return
            kernel(numbers, table, arrays, begin, end)

    # From both ends, so that two threads seldom fault on the same huge page.
    own, *others = [partial(work, todo.pop if i % 2 else todo.popleft) for i in range(count)]
    run_with_pool(own, others)
