"""Shared values: those that are packed once, and that a worker fetches the first time it needs one.

A pickle names one by its key. There are two kinds: the value of a `Broadcast`, and a large global
of the script. The application keeps each alive for the tasks that name it, and tells the workers
that have fetched it when it goes. Any thread may call this module.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

from towline.executors.remote.memory_files import parts_of
from towline.guards.context import back_channel
from towline.guards.errors import TowlineError

Fetch = Callable[[bytes], list[memoryview]]  # in a back channel's storage, under this very name


# In the application.


class SharedValue:
    globals: dict[str, None]  # those of the script that its code uses, once it is packed

    def __init__(self) -> None:
        self.key = os.urandom(12)
        self.kept: list[Any] = []  # as in `Payload`
        self.holders: dict[object, Callable[[bytes], object]] = {}  # each is told when it goes
        _live[self.key] = self
        weakref.finalize(self, _release, self.key, self.holders).atexit = False

    def is_packed(self) -> bool:
        return True

    def pack(self, script_globals: dict[str, Any] | None = None) -> None:
        """Unless that has been done. This may block, and run users' code."""

    def open(self) -> int:
        """A new descriptor of its `file_of`. This may block."""
        raise NotImplementedError


_live: weakref.WeakValueDictionary[bytes, SharedValue] = weakref.WeakValueDictionary()


def live() -> list[SharedValue]:
    return [value for reference in _live.valuerefs() if (value := reference())]


def find(key: bytes) -> SharedValue:
    if (value := _live.get(key)) is None:
        raise TowlineError(
            "this broadcast has been freed, since the application has dropped its last handle; "
            "keep one for as long as tasks use it"
        )
    return value


def _release(key: bytes, holders: dict[object, Callable[[bytes], object]]) -> None:
    forget(key)  # tasks may have run in this very process
    for tell in holders.copy().values():
        tell(key)


# In a worker.


def fetch(key: bytes) -> list[memoryview]:
    """The pickle and the buffers. Writing to them changes nothing in any other process."""
    channel = back_channel.current()
    own: Fetch = channel.storage.get(Fetch, fetch_here) if channel else fetch_here
    return own(key)


def fetch_here(key: bytes) -> list[memoryview]:
    import mmap

    with open(find(key).open(), "rb", 0) as file:
        return parts_of(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)))


on_forget: list[Callable[[bytes], object]] = []


def forget(key: bytes) -> None:
    """The application has let go of this value."""
    for action in on_forget:
        action(key)
