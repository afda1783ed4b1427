"""The carrier of current streams that are made current by a `with` block, as CuPy's are."""

from __future__ import annotations

import threading
from typing import Any

from towline.guards.cuda.driver import Driver
from towline.guards.cuda.library import CurrentStreams, Stream, Streams


class _Entered(threading.local):
    objects: tuple[tuple[int, Any], ...] = ()


class EnteredStreams(CurrentStreams):
    """It enters them too, since the end of a user's `with` block would undo CuPy's `use()`."""

    name = "cuda.streams"
    module = "cupy"

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._entered = _Entered()

    def current(self, index: int) -> Stream | None:
        """`None` for the default one."""
        raise NotImplementedError

    def wrap(self, stream: Stream) -> Any:
        """The library's object for a stream."""
        raise NotImplementedError

    def capture(self) -> Streams:
        return tuple(filter(None, map(self.current, range(self.driver.started()))))

    def set(self, value: Streams) -> None:
        driver, entered = self.driver, self._entered
        while entered.objects:
            (index, own), entered.objects = entered.objects[-1], entered.objects[:-1]
            driver.call_bound(index, own.__exit__, None, None, None)
        for wanted in self.changes(value):
            if (own := wanted.objects.get(self)) is None:
                own = wanted.objects[self] = self.wrap(wanted)
            driver.call_bound(wanted.device, own.__enter__)
            entered.objects += ((wanted.device, own),)
