"""`profile`: gathering the records of a block, and of the tasks that it launches anywhere.

A profile is a local callback that names it by a key. Where the key is unknown, the callback is in
a worker, and its events are buffered and sent back with the next reply.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from functools import partial
from typing import Any, Self

from towline.guards.context import back_channel
from towline.guards.profiler import records, traces
from towline.guards.profiler.traces import Event
from towline.guards.tasklocal.guard import Uncopyable

Fields = tuple[Any, ...]  # those of an `Event`, as built-in values, which pickle faster

# Weak, so that a task which outlives its block stops gathering once nobody could read the result.
_events: weakref.WeakValueDictionary[str, deque[Fields]] = weakref.WeakValueDictionary()


class profile(Uncopyable):
    """Gather the records of a `with` block and of the tasks that it starts, on any pool.

    Tasks that end after the block are included. Other tasks of the same event loop are not.

    Raises:
        RuntimeError: If the profile is entered while it is already running.

    Example:
        >>> with towline.profile() as p:
        ...     towline.launch(abs, -1).result()
        1
        >>> p.table().splitlines()[1].split()[:3]
        ['abs', 'task', '1']
    """

    def __init__(self) -> None:
        self._key = os.urandom(8).hex()
        self._gathered = _events[self._key] = deque()
        self._handle: records.CallbackHandle | None = None

    def __enter__(self) -> Self:
        if self._handle:
            raise RuntimeError("this profile is already running; make a new one for an inner block")
        self._handle = records.add_callback(None, partial(_on_end, self._key), local=True)
        return self

    def __exit__(self, *exc_info: object) -> None:
        handle, self._handle = self._handle, None
        if handle:
            handle.remove()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the records that have ended so far, as JSON that ui.perfetto.dev opens.

        Args:
            path: The file to write. An existing one is replaced.

        Raises:
            OSError: If the file cannot be written.

        Example:
            >>> import os
            >>> with towline.profile() as p, towline.record_function("decode"):
            ...     pass
            >>> p.save(os.devnull)
        """
        import json

        text = json.dumps(traces.trace(self._so_far(), os.getpid()))
        with open(path, "w", encoding="ascii") as file:
            file.write(text)

    def table(self) -> str:
        """Summarize the records that have ended so far.

        Returns:
            A table of calls and wall times by name, the largest total first.

        Example:
            >>> print(towline.profile().table())
            name  kind  calls  total ms  mean ms  max ms
        """
        return traces.table(self._so_far())

    def _so_far(self) -> list[Event]:
        return [Event(*fields) for fields in self._gathered.copy()]


def _on_end(key: str, record: records.Record) -> None:
    thread = records.current_place()[:3]
    error = None if record.error is None else type(record.error).__name__
    launch = record.launch and tuple(record.launch)
    # `str.__str__`, so that a name of the user's own type, such as an enum's, travels as text.
    name = str.__str__(record.name)
    _gather([(key, (name, record.kind, *thread, record.began, record.ended, error, launch))])


def _gather(events: list[tuple[str, Fields]]) -> None:
    """Give events to their profiles. A worker passes on those of its application's profiles."""
    for key, fields in events:
        if (gathered := _events.get(key)) is not None:
            gathered.append(fields)
        elif channel := back_channel.current():
            buffer = channel.storage.get(_Buffer)
            buffer = buffer or channel.storage.setdefault(_Buffer, _Buffer(channel))
            buffer.events.append((key, fields))
            channel.add_collector(buffer.send)


class _Buffer:
    """The events that a worker has yet to send. Any thread adds, and one at a time sends."""

    def __init__(self, channel: back_channel.BackChannel) -> None:
        self._channel = channel
        self.events: deque[tuple[str, Fields]] = deque()

    def send(self, last: bool) -> None:
        if self.events:
            self._channel.post(_gather, [self.events.popleft() for _ in range(len(self.events))])
