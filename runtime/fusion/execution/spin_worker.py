"""A second thread for kernels that are shorter than waking one takes.

While such kernels follow one another, a worker thread polls a shared mailbox in native code, and
yields its processor between polls. The caller offers it half of each kernel, and does that half
itself if the worker has not taken it. The worker stops after about 0.2 ms without an offer, so an
idle process uses no CPU. There is no lock: the mailbox's first word is an atomic state.

    ABSENT <-> POLLING -> CLAIMED <-> OFFERED -> TAKEN -> DONE

The worker sets ABSENT, TAKEN, DONE and the first POLLING. A caller owns the mailbox from CLAIMED
until it sets POLLING again.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from towline.fusion.execution.threads import in_background, unfinished_tasks

MOST_ARRAYS = 5
_ABSENT, _POLLING, _CLAIMED, _OFFERED, _TAKEN, _DONE = range(6)
_POLLS, _JOBS = 400, 500  # before it stops: polls without a job, and jobs in all
_SOON = 0.001  # seconds between kernels that follow one another

_ARRAYS = ", ".join(f"ptr %a{index}" for index in range(MOST_ARRAYS))
_FIELDS = ["ptr %kernel", "ptr %numbers", "ptr %scalars", "i64 %units", *_ARRAYS.split(", ")]


def _change(name: str, before: int, after: int) -> str:
    return (
        f"%{name}.pair = cmpxchg ptr %mailbox, i64 {before}, i64 {after} acq_rel acquire\n"
        f"  %{name} = extractvalue {{i64, i1}} %{name}.pair, 1"
    )


def _call(begin: str, end: str) -> str:
    # A kernel with fewer arrays ignores the rest, as C's calling conventions allow.
    return f"call void %kernel(ptr %numbers, ptr %scalars, i64 {begin}, i64 {end}, {_ARRAYS})"


def _each_field(instruction: str) -> str:
    lines = []
    for index, field in enumerate(_FIELDS, 1):
        kind, name = field.split()
        lines.append(f"{name}.at = getelementptr i64, ptr %mailbox, i64 {index}")
        lines.append(instruction.format(kind=kind, name=name))
    return "\n  ".join(lines)


SOURCE = f"""
declare i32 @sched_yield()

define i32 @share(ptr %mailbox, {", ".join(_FIELDS)}) nounwind {{
  {_change("claimed", _POLLING, _CLAIMED)}
  br i1 %claimed, label %offer, label %alone
alone:
  {_call("0", "%units")}
  ret i32 0
offer:
  {_each_field("store {kind} {name}, ptr {name}.at")}
  store atomic i64 {_OFFERED}, ptr %mailbox release, align 8
  %half = lshr i64 %units, 1
  {_call("0", "%half")}
  {_change("withdrawn", _OFFERED, _CLAIMED)}
  br i1 %withdrawn, label %rest, label %wait
rest:
  {_call("%half", "%units")}
  br label %end
yield:
  call i32 @sched_yield()
  br label %wait
wait:
  %state = load atomic i64, ptr %mailbox acquire, align 8
  %done = icmp eq i64 %state, {_DONE}
  br i1 %done, label %end, label %yield
end:
  store atomic i64 {_POLLING}, ptr %mailbox release, align 8
  ret i32 1
}}

define void @spin(ptr %mailbox) nounwind {{
entry:
  store atomic i64 {_POLLING}, ptr %mailbox release, align 8
  br label %poll
poll:
  %polls = phi i64 [0, %entry], [0, %work], [%polls.next, %yield]
  %jobs = phi i64 [0, %entry], [%jobs.next, %work], [%jobs, %yield]
  {_change("taken", _OFFERED, _TAKEN)}
  br i1 %taken, label %work, label %idle
work:
  {_each_field("{name} = load {kind}, ptr {name}.at")}
  %half = lshr i64 %units, 1
  {_call("%half", "%units")}
  store atomic i64 {_DONE}, ptr %mailbox release, align 8
  %jobs.next = add i64 %jobs, 1
  br label %poll
idle:
  %no_jobs = icmp uge i64 %polls, {_POLLS}
  %enough_jobs = icmp uge i64 %jobs, {_JOBS}
  %leaving = or i1 %no_jobs, %enough_jobs
  br i1 %leaving, label %leave, label %yield
leave:
  {_change("left", _POLLING, _ABSENT)}
  br i1 %left, label %end, label %yield
yield:
  call i32 @sched_yield()
  %polls.next = add i64 %polls, 1
  br label %poll
end:
  ret void
}}
"""


class SpinWorker:
    """`link(source, *symbols)` compiles, which is put off until kernels do follow one another."""

    def __init__(self, link: Callable[..., Any], cpus: int) -> None:
        self._link, self._cpus = link, cpus
        self._library: Any = None
        self._share: Any = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._mailbox = (ctypes.c_int64 * (1 + len(_FIELDS)))()
        self._tokens = [None]  # whoever pops it starts the one worker
        self._last = 0.0

    def wrap(self, kernel: Any, arrays: int) -> Callable[..., None]:
        address, padding = kernel.library["kernel"], (None,) * (MOST_ARRAYS - arrays)

        def run(numbers: bytes, scalars: bytes, begin: int, units: int, *given: Any) -> None:
            if not self._mailbox[0]:
                began = monotonic()
                kernel(numbers, scalars, begin, units, *given)
                if began - self._last < _SOON:
                    self._start()
                self._last = monotonic()
            else:
                self._share(self._mailbox, address, numbers, scalars, units, *given, *padding)

        return run

    def _start(self) -> None:
        if unfinished_tasks() >= self._cpus:  # there is no processor to spare
            return
        try:
            self._tokens.pop()
        except IndexError:
            return
        in_background(partial(self._work, self._mailbox, self._tokens))

    def _work(self, mailbox: Any, tokens: list[None]) -> None:
        if self._library is None:
            library = self._link(SOURCE, "share", "spin")
            pointer, text = ctypes.c_void_p, ctypes.c_char_p
            kinds = pointer, pointer, text, text, ctypes.c_int64, *[ctypes.py_object] * MOST_ARRAYS
            self._share = ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(library["share"])
            self._library = library
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library["spin"])(mailbox)
        tokens.append(None)
