"""One worker's socket: frames of messages, and the vocabulary of those messages.

A frame is a length and a pickled list of tuples that hold only built-in values, so reading one runs
no users' code. Users' values are inside, as bytes or as cargo.
"""

from __future__ import annotations

import _socket
import pickle
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from towline.executors.process.shared_memory import Dock

Message = tuple[Any, ...]

# To the worker.
RUN = 0  # (RUN, ticket, function, state, arguments, mode, what it needs to be recorded or None)
SETUP = 1  # (SETUP, settings, initializer)
KEEP = 2  # (KEEP, key, function): a loop's function, which later calls name by its key
FORGET = 3  # (FORGET, key)
TRIM = 4  # (TRIM,): give back the segments
EXIT = 5  # (EXIT,)
# From the worker.
PLAIN = 6  # (PLAIN, ticket, result, began, ended); the same for the next two
PICKLED = 7
FAILED = 8  # its result is (one line, the formatted traceback, the pickled error or None)
STARTED = 9  # (STARTED, ticket)
REPORT = 10  # (REPORT, ticket, kind, part of the result)
READY = 11  # (READY,)
UNFIT = 12  # (UNFIT, the initializer's error, as in FAILED)
LEAVING = 13  # (LEAVING,)
HOME = 14  # (HOME, ticket or 0, errands for the parent, each pickled)
# Either way.
RELEASED = 15  # (RELEASED, segments)
# To the worker, between tasks.
TOLD = 16  # (TOLD, a pickled function and its arguments)

# Bits of a RUN's mode.
ANNOUNCE = 1  # send STARTED
FLAGS = 4096  # bytes in the page of flags; a call's flag is at its ticket modulo this
TICKET = 8  # bytes

_NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)


class Channel:
    def __init__(self, fd: int, dock_fd: int, blocking: bool) -> None:
        self.socket = _socket.socket(fileno=fd)
        self.socket.setblocking(blocking)
        self.unsent = bytearray()
        self.dock: Dock | None = None
        self._dock_socket = _socket.socket(fileno=dock_fd)
        self._partial = bytearray()

    def open_dock(self) -> Dock:
        """The dock loads on first use: most workers never see a large value."""
        if self.dock is None:
            from towline.executors.process.shared_memory import Dock

            self.dock = Dock(self._dock_socket.detach())
        return self.dock

    def send(self, messages: list[Message]) -> None:
        """Write a frame. What a non-blocking socket does not take is left in `unsent`."""
        if self.dock and self.dock.to_release:
            messages.insert(0, (RELEASED, self.dock.take_released()))
        body = pickle.dumps(messages, 5)
        frame = len(body).to_bytes(8) + body
        if not self.unsent:
            try:
                frame = frame[self.socket.send(frame, _NO_SIGPIPE) :]
            except BlockingIOError:
                pass
        if frame:
            self.unsent += frame
            self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, _NO_SIGPIPE)]
        except BlockingIOError:
            pass

    def receive(self) -> list[Message] | None:
        """The messages that one read completes. `None` when the other end has gone."""
        try:
            data: bytes | bytearray = self.socket.recv(65536)
        except ConnectionError:
            data = b""
        if not data:
            return None
        partial = self._partial
        if partial:
            partial += data
            data = partial
        messages: list[Message] = []
        start, size = 0, len(data)
        while size - start >= 8:
            end = start + 8 + int.from_bytes(data[start : start + 8])
            if end > size:
                break
            messages += pickle.loads(data[start + 8 : end])
            start = end
        if partial:
            del partial[:start]
        elif start < size:
            partial += data[start:]
        return messages

    def close(self) -> None:
        self.socket.close()
        self._dock_socket.close()
        if self.dock:
            self.dock.close()
