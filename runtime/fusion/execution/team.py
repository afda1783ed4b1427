"""`Team`: running a list of kernels in one native call, on several threads.

Waking a thread takes longer than a short kernel. So while kernels follow one another, *helpers*
poll for work in native code, and yield their processors between polls. A helper leaves after about
0.2 ms without a call, so an idle process uses no CPU. `codegen/llvm_team.py` has the protocol.
"""

from __future__ import annotations

import ctypes
import os
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from towline.fusion.codegen.llvm_team import (
    MAILBOX_WORDS,
    MOST_THREADS,
    OWNER,
    RECORD_WORDS,
    SOURCE,
)
from towline.fusion.execution.caches import llvm_lock
from towline.fusion.execution.segment import Launch
from towline.fusion.execution.threads import in_background, unfinished_tasks

_SOON = 0.001  # seconds between calls that follow one another
# Work, in instructions: for which helpers stay awake between calls, and are woken for one call.
_MEDIUM, _LARGE = 2**17, 2**21


class Job(NamedTuple):
    kernel: Any
    numbers: bytes
    units: int
    threads: int  # the most that it can use well
    pieces: int  # for each thread: several, if that is worth it to even out their loads


class Team:
    """`link(source, *symbols)` compiles, which is put off until some list needs it."""

    def __init__(self, link: Callable[..., Any], cpus: int) -> None:
        self._link, self._cpus = link, min(cpus, MOST_THREADS)
        self._native: Any = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._mailbox = (ctypes.c_int64 * MAILBOX_WORDS)()
        self._seats = list(range(1, self._cpus))  # whoever pops one starts a helper for it
        self._last = 0.0

    def is_taken(self) -> bool:
        """Whether some caller has the helpers now. Any other would run alone."""
        return bool(self._mailbox[OWNER])

    def launcher(self, jobs: Sequence[Job], work: int) -> Launch:
        kernel, numbers, units, _, _ = jobs[0]
        wanted = max(job.threads for job in jobs) if work >= _MEDIUM else 1
        if len(jobs) == wanted == 1:
            return lambda arrays, table: kernel(numbers, table, arrays, 0, units)
        words, offset = [len(jobs)], 8 * (1 + RECORD_WORDS * len(jobs))
        for job in jobs:
            words += job.kernel.address, offset, job.units, job.threads, job.pieces
            offset += len(job.numbers)
        packed = b"".join([array("q", words).tobytes(), *(job.numbers for job in jobs)])
        kernels = {job.kernel.address: job.kernel for job in jobs}  # which must stay alive

        def launch(arrays: Sequence[Any], table: bytes, kernels: object = kernels) -> None:
            threads = self._cpus - len(self._seats)
            if threads < wanted or work >= _LARGE:
                threads = self._gather(wanted, at_once=work >= _LARGE)
            if threads == 1 == len(jobs):
                kernel(numbers, table, arrays, 0, units)
            else:
                (self._native or self._compile()).run(
                    self._mailbox, packed, table, arrays, min(threads, wanted)
                )
            self._last = monotonic()

        return launch

    def _gather(self, wanted: int, at_once: bool) -> int:
        """Start helpers, if that pays and processors are free. Returns the threads to use."""
        if at_once or monotonic() - self._last < _SOON:
            # This thread may be one of the pool's.
            wanted = min(wanted, self._cpus + 1 - max(unfinished_tasks(), 1))
            while self._cpus - len(self._seats) < wanted:
                try:
                    seat = self._seats.pop(0)
                except IndexError:
                    break
                in_background(partial(self._help, self._mailbox, self._seats, seat))
        return max(min(wanted, self._cpus - len(self._seats)), 1)

    def _help(self, mailbox: Any, seats: list[int], seat: int) -> None:
        try:
            (self._native or self._compile()).help(mailbox, seat)
        finally:
            seats.append(seat)

    def _compile(self) -> Any:
        with llvm_lock:
            if self._native is None:
                self._native = _Native(self._link(SOURCE, "run", "help"))
        return self._native


class _Native:
    def __init__(self, library: Any) -> None:
        pointer, text, number = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64
        self.library = library  # the code is freed with it
        self.run = ctypes.CFUNCTYPE(None, pointer, text, text, ctypes.py_object, number)(
            library["run"]
        )
        self.help = ctypes.CFUNCTYPE(None, pointer, number)(library["help"])
