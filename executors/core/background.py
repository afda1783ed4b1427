"""Threads for the slow or foreign work that towline's own serving threads must not do."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import Context

from towline.executors.core.call import Call
from towline.executors.core.current import here
from towline.executors.core.options import DEFAULT
from towline.executors.threads import ThreadPool


class Helpers(ThreadPool):
    def __init__(self, label: str, threads: int) -> None:
        super().__init__(threads, idle_timeout=2.0)
        self._label = label

    def do(self, action: Callable[[], object]) -> None:
        site = sys._getframe().f_code, 0
        self._submit(Call(self, _as_no_task, (action,), {}, (Context(), ()), DEFAULT, site))


def _as_no_task(action: Callable[[], object]) -> None:
    here.job = None  # what a callback launches is not a subtask, and must be admitted
    action()


errands = Helpers("errands", 32)  # callbacks, large copies, and the next step of a loop
