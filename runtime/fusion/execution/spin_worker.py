"""A second thread for kernels that are shorter than waking one takes.

While such kernels come one after another, a helper thread listens for them in native code, yielding
its processor between looks. The caller offers it half of each, and takes that back if it has not
been taken up. The helper leaves after a pause of some 0.2 ms, so an idle process uses no CPU.

    ABSENT <-> LISTENING -> CLAIMED <-> OFFERED -> TAKEN -> DONE      (a caller ends with LISTENING)
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from towline import runtimes
from towline.executors.core.background import errands

MOST_ARRAYS = 5
_ABSENT, _LISTENING, _CLAIMED, _OFFERED, _TAKEN, _DONE = range(6)
_LOOKS, _JOBS = 400, 500  # before it leaves: without a job, and in all
_SOON = 0.001  # seconds between kernels that follow one another

_ARRAYS = ", ".join(f"ptr %a{index}" for index in range(MOST_ARRAYS))
_FIELDS = ["ptr %kernel", "ptr %numbers", "ptr %scalars", "i64 %units", *_ARRAYS.split(", ")]


def _change(name: str, before: int, after: int) -> str:
    return (
        f"%{name}.pair = cmpxchg ptr %box, i64 {before}, i64 {after} acq_rel acquire\n"
        f"  %{name} = extractvalue {{i64, i1}} %{name}.pair, 1"
    )


def _call(begin: str, end: str) -> str:
    # A kernel with fewer arrays ignores the rest, as C's calling conventions allow.
    return f"call void %kernel(ptr %numbers, ptr %scalars, i64 {begin}, i64 {end}, {_ARRAYS})"


def _each_field(instruction: str) -> str:
    lines = []
    for index, field in enumerate(_FIELDS, 1):
        kind, name = field.split()
        lines.append(f"{name}.at = getelementptr i64, ptr %box, i64 {index}")
        lines.append(instruction.format(kind=kind, name=name))
    return "\n  ".join(lines)


SOURCE = f"""
declare i32 @sched_yield()

define i32 @share(ptr %box, {", ".join(_FIELDS)}) nounwind {{
  {_change("claimed", _LISTENING, _CLAIMED)}
  br i1 %claimed, label %offer, label %alone
alone:
  {_call("0", "%units")}
  ret i32 0
offer:
  {_each_field("store {kind} {name}, ptr {name}.at")}
  store atomic i64 {_OFFERED}, ptr %box release, align 8
  %half = lshr i64 %units, 1
  {_call("0", "%half")}
  {_change("unheard", _OFFERED, _CLAIMED)}
  br i1 %unheard, label %rest, label %wait
rest:
  {_call("%half", "%units")}
  br label %end
yield:
  call i32 @sched_yield()
  br label %wait
wait:
  %state = load atomic i64, ptr %box acquire, align 8
  %done = icmp eq i64 %state, {_DONE}
  br i1 %done, label %end, label %yield
end:
  store atomic i64 {_LISTENING}, ptr %box release, align 8
  ret i32 1
}}

define void @listen(ptr %box) nounwind {{
entry:
  store atomic i64 {_LISTENING}, ptr %box release, align 8
  br label %look
look:
  %looks = phi i64 [0, %entry], [0, %work], [%looks.next, %yield]
  %jobs = phi i64 [0, %entry], [%jobs.next, %work], [%jobs, %yield]
  {_change("taken", _OFFERED, _TAKEN)}
  br i1 %taken, label %work, label %idle
work:
  {_each_field("{name} = load {kind}, ptr {name}.at")}
  %half = lshr i64 %units, 1
  {_call("%half", "%units")}
  store atomic i64 {_DONE}, ptr %box release, align 8
  %jobs.next = add i64 %jobs, 1
  br label %look
idle:
  %bored = icmp uge i64 %looks, {_LOOKS}
  %tired = icmp uge i64 %jobs, {_JOBS}
  %leaving = or i1 %bored, %tired
  br i1 %leaving, label %leave, label %yield
leave:
  {_change("left", _LISTENING, _ABSENT)}
  br i1 %left, label %end, label %yield
yield:
  call i32 @sched_yield()
  %looks.next = add i64 %looks, 1
  br label %look
end:
  ret void
}}
"""


class Partner:
    """`link(source, *symbols)` compiles, which is put off until kernels do follow one another."""

    def __init__(self, link: Callable[..., Any], cpus: int) -> None:
        self._link, self._cpus = link, cpus
        self._library: Any = None
        self._share: Any = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._box = (ctypes.c_int64 * (1 + len(_FIELDS)))()
        self._invitations = [None]  # whoever pops it sends for the one helper
        self._last = 0.0

    def wrap(self, kernel: Any, arrays: int) -> Callable[..., None]:
        address, padding = kernel.library["kernel"], (None,) * (MOST_ARRAYS - arrays)

        def run(numbers: bytes, scalars: bytes, begin: int, units: int, *given: Any) -> None:
            if not self._box[0]:
                began = monotonic()
                kernel(numbers, scalars, begin, units, *given)
                if began - self._last < _SOON:
                    self._invite()
                self._last = monotonic()
            else:
                self._share(self._box, address, numbers, scalars, units, *given, *padding)

        return run

    def _invite(self) -> None:
        if len(runtimes.pool_for("thread")._calls) >= self._cpus:  # there is no processor to spare
            return
        try:
            self._invitations.pop()
        except IndexError:
            return
        errands.do(partial(self._help, self._box, self._invitations))

    def _help(self, box: Any, invitations: list[None]) -> None:
        if self._library is None:
            library = self._link(SOURCE, "share", "listen")
            pointer, text, arrays = (
                ctypes.c_void_p,
                ctypes.c_char_p,
                [ctypes.py_object] * MOST_ARRAYS,
            )
            kinds = pointer, pointer, text, text, ctypes.c_int64, *arrays
            self._share = ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(library["share"])
            self._library = library
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library["listen"])(box)
        invitations.append(None)
