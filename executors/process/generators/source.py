"""In the application: the items of a generator that runs in a worker process.

The receiver only appends to `messages`, under the supervisor's lock. All the rest is the reader's.
"""

from __future__ import annotations

import os
import pickle
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from time import monotonic
from typing import Any

from towline.executors.generators.buffer import Packed, Source
from towline.executors.process import policy
from towline.executors.process.generators.ring import (
    READER_SLEEPS,
    TAKEN,
    WRITER_SLEEPS,
    Ring,
)
from towline.executors.remote import reply
from towline.executors.remote.payload import Mapped


class ProcessSource(Source):
    _tell_taken: Callable[[int], object]

    def __init__(self, window: int, polls: bool) -> None:
        self.messages: deque[reply.Packed | Ring] = deque()
        self._half = max(min(window, policy.LARGEST_WINDOW) // 2, 1)
        self._polls = polls
        self._ring: Ring | None = None
        self._entries: list[Any] = []  # from the ring: a tuple is a pickle, or if empty a mark
        self._fetched = self._told = 0
        self._looked = self._quick_until = 0.0

    # For the receiver.

    def connect(self, tell_taken: Callable[[int], object], kept: object) -> None:
        """Before the first item. `kept` is what the items' pickles may refer to."""
        self._tell_taken, self._kept = tell_taken, kept

    def add_ring(self, fd: int) -> None:
        self.messages.append(Ring(fd))

    # For the reader.

    def has_items(self) -> bool:
        if self._ring is None or self._entries:
            return bool(self.messages or (self._entries and not _is_mark(self._entries[0])))
        self._ring.fields[READER_SLEEPS] = 1
        self._ring.fence()
        return self._ring.has_entries()

    def drop_items(self) -> None:
        self.messages.clear()
        self._ring, self._entries = None, []

    def poll(self) -> None:
        # Each look takes a cache line from the worker, and so slows it. Let some items gather.
        while not self._entries and monotonic() < self._looked + policy.BETWEEN_LOOKS:
            os.sched_yield()

    def fetch(self) -> list[Any] | Packed:
        found = self._from_ring(self._ring) if self._ring else self._from_message()
        count = 1 if isinstance(found, Packed) else len(found)
        taken, self._fetched = self._fetched + bool(count), self._fetched + count
        # A message also gives back the shared memory of the large items that have been dropped.
        must_tell = isinstance(found, Packed) and found.is_large
        if ring := self._ring:
            self._looked = monotonic()
            if count > 1:
                self._quick_until = max(self._quick_until, self._looked + policy.POLL_FOR_REPLY)
            ring.fields[TAKEN] = taken
            ring.fence()
            if ring.fields[WRITER_SLEEPS] and taken > self._told:
                ring.fields[WRITER_SLEEPS], must_tell = 0, True
                self._quick_until = self._looked + policy.POLL_AFTER_WAKING
            self.is_quick = self._polls and self._looked < self._quick_until
        if must_tell or (not ring and taken - self._told >= self._half):
            self._told = taken
            self._tell_taken(taken)
        return found

    def _from_message(self) -> list[Any] | Packed:
        if not self.messages:
            return []
        message = self.messages.popleft()
        if isinstance(message, Ring):
            self._ring = message
            return self._from_ring(message)
        kind, wire = message
        if kind == reply.PLAIN:
            return [wire]
        return Packed(partial(reply.unpack, kind, wire, "item"), type(wire) is Mapped)

    def _from_ring(self, ring: Ring) -> list[Any] | Packed:
        if len(self._entries) < self._half and ring.has_entries():
            self._entries += ring.read()
        items = self._entries[: self._half]
        if tuple in map(type, items):
            if _is_mark(items[0]):
                if message := self._from_message():  # else it is still on its way
                    del self._entries[0]
                return message
            items = [*takewhile(lambda entry: not _is_mark(entry), items)]
            items = [pickle.loads(item[0]) if type(item) is tuple else item for item in items]
        del self._entries[: len(items)]
        return items


def _is_mark(entry: object) -> bool:
    return type(entry) is tuple and not entry
