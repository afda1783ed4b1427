"""`EventQueue`: runs one worker's events in the application, and holds back its replies meanwhile.

Actions are added under the supervisor's lock, and run in order on a background thread.
"""

from __future__ import annotations

import _socket
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from towline.executors.core.serial import Serial
from towline.executors.remote import pickling
from towline.guards.context.back_channel import Sender
from towline.guards.context.snapshot import Snapshot, fresh_copy
from towline.guards.locks import new_lock


class EventQueue(Sender):
    def __init__(self, pid: int, write: Callable[[bytes], object], answers: int) -> None:
        super().__init__(f"process {pid}")
        self.serial = Serial()
        self.used = False
        self.write: Callable[[bytes], object] | None = write  # until the worker has gone
        self._answers, self._lock = _socket.socket(fileno=answers), new_lock()
        self._answers.setblocking(False)

    def run_under(self, state: Snapshot, events: list[bytes]) -> None:
        fresh_copy(state)[0].run(self.run, events, pickling.unpack)

    def tell(self, fn: Callable[..., object], /, *args: Any) -> None:
        if write := self.write:
            write(pickle.dumps((fn, args)))

    def answer(self, send: Callable[[Any], object]) -> None:
        """Call `send` with the socket on which the worker waits for answers to its events."""
        with self._lock, suppress(OSError):  # it has died
            send(self._answers)

    def close(self) -> None:
        self.write = None
        with self._lock:
            self._answers.close()
