"""The courier: it runs one worker's errands in the parent, and holds back the replies behind them.

Steps are added under the supervisor's lock, and run in order on one helper thread at a time. A step
stays in `steps` until it has run, so an empty `steps` means that nothing is outstanding. `_lock` is
innermost, and only decides who starts the helper.
"""

from __future__ import annotations

import pickle
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from towline.executors.core import background
from towline.executors.core.call import Call
from towline.executors.core.current import here
from towline.executors.process.channel import TOLD, Message
from towline.executors.remote import pickling
from towline.guards.context.back_channel import Sender
from towline.guards.context.snapshot import fresh_copy
from towline.guards.errors import log


class Courier(Sender):
    def __init__(self, pid: int, write: Callable[[Message], object]) -> None:
        super().__init__(f"process {pid}")
        self.steps: deque[Callable[[], object]] = deque()
        self._write: Callable[[Message], object] | None = write
        self._lock = threading.Lock()
        self._used = False

    def carry(self, errands: list[bytes], call: Call[Any] | None) -> None:
        """Run `errands`, under the context of the call that they came with."""
        state = call._snapshot if call else (Context(), ())
        self._used = True
        self._add(lambda: fresh_copy(state)[0].run(self.run, errands, pickling.unpack))

    def after(self, action: Callable[[], object]) -> None:
        """Call `action`, which runs no users' code, once the errands so far have run."""
        if self.steps:
            self._add(partial(_serving, action))
        else:
            action()

    def dismiss(self, then: Callable[[], object]) -> None:
        """The worker has gone, and all that it wrote has been read."""
        self._write = None
        if self._used:
            self._add(self.exited)
        self.after(then)

    def tell(self, fn: Callable[..., object], /, *args: Any) -> None:
        if write := self._write:
            write((TOLD, pickle.dumps((fn, args))))

    def _add(self, step: Callable[[], object]) -> None:
        with self._lock:
            idle = not self.steps
            self.steps.append(step)
        if idle:
            background.errands.do(self._run)

    def _run(self) -> None:
        while True:
            try:
                self.steps[0]()
            except Exception:
                log().exception("the courier of %s failed", self.name)
            with self._lock:
                done = self.steps.popleft()
                idle = not self.steps
            del done  # outside the lock, since it may hold the last reference to a user's object
            if idle:
                return


def _serving(action: Callable[[], object]) -> None:
    # A done callback goes to another thread. Here it could wait for a reply that is behind it.
    here.serving = True
    try:
        action()
    finally:
        here.serving = False
