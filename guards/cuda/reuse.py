"""Keeping a worker's stream from writing over memory that its caller's streams may still read.

CuPy and torch hand freed memory straight back to the stream that allocated it. That is safe for a
direct call, whose result is read on the same stream, but a task's result is read on its caller's.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from towline.guards.cuda.driver import Driver
from towline.guards.cuda.library import Stream
from towline.guards.errors import DeviceError

# By the id of an object that owns memory. Being held here, the readers' streams are never a part of
# the garbage that a result dies with, whose finalizers would destroy them.
_watches: dict[int, weakref.ref[Any]] = {}


class Allocations:
    """What one task allocates on `stream`, from now until `hand_over`."""

    def __init__(self, driver: Driver, stream: Stream, readers: set[Stream]) -> None:
        self._driver, self._stream, self._readers = driver, stream, readers
        before_reuse = partial(_wait_for, driver, stream, readers)
        self._trackings = [each.track_reuse(stream, before_reuse) for each in driver.libraries]

    def hand_over(self, results: Iterable[Any]) -> None:
        owners: list[Any] = []
        try:
            owners = self.watch(results)
        finally:
            for stop in filter(None, self._trackings):
                stop(owners)

    def watch(self, results: Iterable[Any]) -> list[Any]:
        """Have the stream wait for the readers when these are freed. Returns their memory."""
        driver, owners = self._driver, list[Any]()
        for result in results:
            for library in driver.libraries:
                if library.device_of(result) == self._stream.device:
                    owners += library.memory_owners(result)
        for owner in owners:
            if (key := id(owner)) not in _watches:
                freed = partial(_freed, key, driver, self._stream, self._readers)
                _watches[key] = weakref.ref(owner, freed)
        return owners


def _freed(key: int, driver: Driver, stream: Stream, readers: set[Stream], _: object) -> None:
    """This runs on whichever thread lets go of the result, before its memory is freed."""
    if not sys.is_finalizing():
        del _watches[key]
        _wait_for(driver, stream, readers | driver.current_streams(stream.device))


def _wait_for(driver: Driver, stream: Stream, readers: set[Stream]) -> None:
    for reader in readers - {stream}:
        try:
            driver.wait_event(stream, driver.record(reader))
        except DeviceError:  # the device has failed, or the reader only captures and runs nothing
            pass
