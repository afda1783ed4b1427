"""`Team`: running a list of kernels in one native call, on several threads.

Waking a thread takes longer than a short kernel. So while kernels follow one another, *helpers*
poll for work in native code, and yield their processors between polls. After about 0.2 ms without a
call a helper sleeps, so an idle process uses no CPU, and after a second it ends. It needs no GIL to
wake, so a busy event loop does not delay it. `codegen/llvm_team.py` has the protocol.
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
    POLLING,
    RECORD_WORDS,
    SOURCE,
    seat_words,
)
from towline.fusion.execution.caches import llvm_lock
from towline.fusion.execution.segment import Launch
from towline.fusion.execution.threads import start_helper, unfinished_tasks

_SOON = 0.001  # seconds between calls that follow one another
# Work, in instructions: for which helpers stay awake between calls, and are woken for one call.
_MEDIUM, _LARGE = 2**17, 2**21
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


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
        self._free = dict.fromkeys(range(self._cpus), True)  # whoever pops a seat starts its helper
        self._last = 0.0

    def is_taken(self) -> bool:
        """Whether some caller has the helpers now. Any other would run alone."""
        return bool(self._mailbox[OWNER])

    def launcher(self, jobs: Sequence[Job], work: int) -> Launch:
        kernel, numbers, units, _, _ = jobs[0]
        wanted = min(max(job.threads for job in jobs), self._cpus) if work >= _MEDIUM else 1
        if len(jobs) == wanted == 1:
            return lambda arrays, table: kernel(numbers, table, arrays, 0, units)
        words, offset = [len(jobs)], 8 * (1 + RECORD_WORDS * len(jobs))
        for job in jobs:
            words += job.kernel.address, offset, job.units, job.threads, job.pieces
            offset += len(job.numbers)
        packed = b"".join([array("q", words).tobytes(), *(job.numbers for job in jobs)])
        kernels = {job.kernel.address: job.kernel for job in jobs}  # which must stay alive

        last_state, is_large = seat_words(wanted - 1)[0], work >= _LARGE

        def launch(arrays: Sequence[Any], table: bytes, kernels: object = kernels) -> None:
            threads, mailbox = wanted, self._mailbox
            if wanted > 1 and (is_large or mailbox[last_state] != POLLING):
                threads = self._gather(wanted, is_large)
                if threads == 1 == len(jobs):
                    kernel(numbers, table, arrays, 0, units)
                    self._last = monotonic()
                    return
            (self._native or self._compile()).run(mailbox, packed, table, arrays, threads)
            if threads < wanted:
                self._last = monotonic()

        return launch

    def _gather(self, wanted: int, is_large: bool) -> int:
        """The threads to use: one, unless more would pay and have processors. Starts the absent."""
        if not is_large and monotonic() - self._last > _SOON:
            return 1
        busy = max(unfinished_tasks() - 1, 0)  # one of them may be the caller
        wanted = min(wanted, self._cpus - busy)
        for seat in range(1, wanted):
            if self._free.pop(seat, False):
                native = self._native or self._compile()
                if not start_helper(partial(_help, native, self._mailbox, self._free, seat)):
                    self._free[seat] = True
        return max(wanted, 1)

    def _compile(self) -> Any:
        with llvm_lock:
            if self._native is None:
                self._native = _Native(self._link(SOURCE, "run", "help"))
        return self._native


def _help(native: _Native, mailbox: Any, free: dict[int, bool], seat: int) -> None:
    _, semaphore = seat_words(seat)
    if not mailbox[semaphore]:
        mailbox[semaphore] = _new_lock()
        _acquire(mailbox[semaphore], 0)
    native.help(mailbox, seat)
    free[seat] = True


class _Native:
    def __init__(self, library: Any) -> None:
        pointer, text, number = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64
        self.library = library  # the code is freed with it
        run = ctypes.CFUNCTYPE(None, pointer, text, text, ctypes.py_object, number)
        self.run = run(library["run"])
        self.help = ctypes.CFUNCTYPE(None, pointer, number)(library["help"])
