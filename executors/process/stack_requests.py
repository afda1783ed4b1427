"""Asking a worker process for its stack, by signal. It writes the answer to a file in memory.

The first signal has a handler in Python, which is safe at any moment. Only a worker that cannot run
that, since it is deep in C, gets the second. `faulthandler` answers that one without the GIL, and
could crash a worker that is between two frames. Both signals are ignored by default.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would slow each worker's start
import faulthandler
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from time import monotonic, sleep
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from towline.executors.core.stacks import Stack

_FIRST_WAIT, _PAUSE = 0.2, 0.005  # seconds
_NO_ANSWER = "its worker has not answered: it is stopped, or has replaced the signal handlers"


# In a worker.


def answer_on(fd: int) -> None:
    _signal.signal(_signal.SIGURG, partial(_answer, fd))
    _signal.siginterrupt(_signal.SIGURG, False)
    faulthandler.register(_signal.SIGWINCH, fd, all_threads=False)


def _answer(fd: int, number: int, frame: FrameType | None) -> None:
    with suppress(Exception):  # it would be raised in the task
        from towline.executors.core.stacks import stack_at

        lines = [f'  File "{at[0]}", line {at[1]} in {at[2]}\n' for at in reversed(stack_at(frame))]
        os.write(fd, "".join(lines).encode(errors="replace"))  # as `faulthandler` writes them


# In the application.


def request(files: Mapping[int, int], deadline: float) -> dict[int, Stack]:
    """`files` has each worker's descriptor by its id, and so has the answer."""
    answers: dict[int, bytes] = {}
    for fd in files.values():
        os.ftruncate(fd, 0)
    for number, end in (_signal.SIGURG, monotonic() + _FIRST_WAIT), (_signal.SIGWINCH, deadline):
        for pid in files.keys() - answers.keys():
            with suppress(OSError):  # it has just died
                os.kill(pid, number)
        seen: dict[int, bytes] = {}
        while len(answers) < len(files) and monotonic() < min(end, deadline):
            sleep(_PAUSE)
            for pid in files.keys() - answers.keys():
                data = os.pread(files[pid], 2**20, 0)
                if data.endswith(b"\n") and data == seen.get(pid):  # so it has finished writing
                    answers[pid] = data
                seen[pid] = data
    return {pid: _parse(answers[pid]) if pid in answers else _NO_ANSWER for pid in files}


def _parse(data: bytes) -> Stack:
    import re

    text = data.decode(errors="replace").split("Stack (most recent call first):")[-1]
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', text)
    return [(file, int(line), function) for file, line, function in reversed(found)]
