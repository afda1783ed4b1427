"""`profile`: gathering the records of a block, and of the tasks that it launches anywhere."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from functools import partial
from typing import Any, Self

from towline.guards.context import back_channel
from towline.guards.context.snapshot import Guard
from towline.guards.profiler import records, traces
from towline.guards.profiler.traces import Event

# By key. A task that outlives its block stops gathering once nobody could read the result.
_profiles: dict[str, weakref.ref[profile]] = {}


class profile(Guard):
    """Gathers the records of this `with` block and of its tasks, in process workers too."""

    def __init__(self) -> None:
        self._events: deque[tuple[Any, ...]] = deque()
        self._handle: records.CallbackHandle | None = None
        self._key = key = os.urandom(8).hex()
        _profiles[key] = weakref.ref(self, partial(_profiles.pop, key))

    def __enter__(self) -> Self:
        if self._handle:
            raise RuntimeError("this profile is already running; make a new one for an inner block")
        self._handle = records.add_callback(None, partial(_hear, self._key), local=True)
        return self

    def __exit__(self, *exc_info: object) -> None:
        handle, self._handle = self._handle, None
        if handle:
            handle.remove()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the records that have ended so far, as JSON that Perfetto opens."""
        import json

        text = json.dumps(traces.trace(self._so_far(), os.getpid()))
        with open(path, "w", encoding="ascii") as file:
            file.write(text)

    def table(self) -> str:
        """Calls and times by name, the largest total first."""
        return traces.table(self._so_far())

    def _so_far(self) -> list[Event]:
        return [Event(*fields) for fields in self._events.copy()]


def _hear(key: str, ended: records.Record) -> None:
    thread = os.getpid(), threading.get_native_id(), threading.current_thread().name
    error = None if ended.error is None else type(ended.error).__name__
    launch = ended.launch and tuple(ended.launch)
    # `str.__str__`, so that a name of the user's own type, such as an enum's, travels as text.
    name = str.__str__(ended.name)
    _keep([(key, (name, ended.kind, *thread, ended.began, ended.ended, error, launch))])


def _keep(events: list[tuple[str, tuple[Any, ...]]]) -> None:
    for key, fields in events:
        reference = _profiles.get(key)
        if found := reference and reference():
            found._events.append(fields)
        elif channel := back_channel.current():
            channel.storage.setdefault(_send, deque()).append((key, fields))
            channel.add_collector(_send)


def _send(last: bool) -> None:
    channel = back_channel.current()
    if channel and (unsent := channel.storage[_send]):
        channel.post(_keep, [unsent.popleft() for _ in range(len(unsent))])
