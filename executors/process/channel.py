"""`Channel`: one worker's socket. A frame on it is a length and a pickled list of messages."""

from __future__ import annotations

import _socket
from pickle import dumps, loads
from typing import TYPE_CHECKING, Any

from towline.executors.process.protocol import RELEASED
from towline.executors.process.system import NO_SIGPIPE, without_sigpipe

if TYPE_CHECKING:
    from towline.executors.process.shared_memory import Segments


class Channel:
    def __init__(self, fd: int, passing_fd: int, blocking: bool) -> None:
        self.socket = _socket.socket(fileno=fd)
        self.socket.setblocking(blocking)
        self._send = without_sigpipe(self.socket, self.socket.send)
        self.unsent = bytearray()
        self._segments: Segments | None = None
        self._passing = _socket.socket(fileno=passing_fd)  # for descriptors
        self._partial = bytearray()

    def segments(self) -> Segments:
        """Its code loads on first use, since most workers never see a large value."""
        if self._segments is None:
            from towline.executors.process.shared_memory import Segments

            self._segments = Segments(self._passing)
        return self._segments

    def send(self, messages: list[Any]) -> None:
        """Write a frame. What a non-blocking socket does not take is left in `unsent`."""
        if self._segments and self._segments.to_release:
            messages = [(RELEASED, self._segments.take_released()), *messages]
        body = dumps(messages, 5)
        frame = len(body).to_bytes(8) + body
        if not self.unsent:
            try:
                if not (frame := frame[self._send(frame, NO_SIGPIPE) :]):
                    return
            except BlockingIOError:
                pass
        self.unsent += frame
        self._flush()

    def flush_or_drop(self) -> None:
        try:
            self._flush()
        except ConnectionError:
            self.unsent.clear()

    def _flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self._send(self.unsent, NO_SIGPIPE)]
        except BlockingIOError:
            pass

    def receive(self) -> list[Any] | None:
        """The messages that one read completes. `None` when the other end has gone."""
        try:
            data: bytes | bytearray = self.socket.recv(65536)
        except ConnectionError:
            data = b""
        if not data:
            return None
        partial = self._partial
        if not partial and int.from_bytes(data[:8]) == len(data) - 8:
            return loads(data[8:])  # type: ignore[no-any-return]  # most reads are one frame
        if partial:
            partial += data
            data = partial
        messages: list[Any] = []
        start, size = 0, len(data)
        while size - start >= 8:
            end = start + 8 + int.from_bytes(data[start : start + 8])
            if end > size:
                break
            messages += loads(data[start + 8 : end])
            start = end
        if partial:
            del partial[:start]
        elif start < size:
            partial += data[start:]
        return messages

    def close(self) -> None:
        self.socket.close()
        self._passing.close()
        if self._segments:
            self._segments.forget()
