"""What a task prints while its caller has replaced `sys.stdout` or `sys.stderr`.

The worker sends it line by line, and the application writes it to the stream that the caller had
at the launch. Otherwise a worker writes to the descriptors that it has inherited. Any thread may
print; `_lock` guards the unfinished line.
"""

from __future__ import annotations

import functools
import io
import sys
from contextvars import Context, ContextVar
from typing import Any

from towline.executors.remote.forwarding import config
from towline.guards.context import back_channel, carriers
from towline.guards.context.back_channel import BackChannel
from towline.guards.locks import new_lock

_NAMES = "stdout", "stderr"
_LONGEST_LINE = 65536
Streams = tuple[Any, Any]

# In the application.

_streams: ContextVar[Streams] = ContextVar("towline.output_streams")
carriers.never_exported.add(_streams)


def replaced_streams() -> Streams | None:
    """`sys.stdout` and `sys.stderr`, unless both are the originals."""
    stdout, stderr = sys.stdout, sys.stderr
    return None if stdout is sys.__stdout__ and stderr is sys.__stderr__ else (stdout, stderr)


def which(streams: Streams) -> tuple[bool, bool]:
    return streams[0] is not sys.__stdout__, streams[1] is not sys.__stderr__


def direct_to(context: Context, streams: Streams) -> None:
    """Have the output of the task with this context written to `streams`."""
    context.run(_streams.set, streams)


def _write(index: int, data: str | bytes, flush: bool) -> None:
    now = getattr(sys, _NAMES[index])
    stream = _streams.get((now, now))[index]
    if getattr(stream, "closed", False):  # the task has outlived the block that captured it
        stream = now
    if stream is None:
        return
    if isinstance(data, str):
        try:
            stream.write(data)
        except UnicodeEncodeError:  # too late to raise in the task
            stream.write(data.encode("ascii", "backslashreplace").decode())
    elif hasattr(stream, "buffer"):
        stream.flush()
        stream.buffer.write(data)
    else:
        stream.write(data.decode(errors="replace"))
    if flush:
        stream.flush()


# In a worker.

_lock = new_lock()


@functools.cache
def install() -> None:
    for index, name in enumerate(_NAMES):
        setattr(sys, name, _Text(index, getattr(sys, name)))


class _Line:
    """The text that has not been sent yet. It is all for one stream, so the order is kept."""

    def __init__(self, channel: BackChannel) -> None:
        self._channel, self._index, self._text = channel, 0, ""
        channel.add_collector(lambda _: self.send(self._index))

    def add(self, index: int, text: str) -> None:
        with _lock:
            if index != self._index:
                self.send(self._index)
            self._index = index
            self._text += text
            if "\n" in text or "\r" in text or len(self._text) > _LONGEST_LINE:
                self.send(index)

    def send(self, index: int, flush: bool = False) -> None:
        with _lock:
            text, self._text = self._text, ""
            if text or flush:
                self._channel.post(_write, self._index if text else index, text, flush, now=True)


def _line(index: int) -> _Line | None:
    """`None` if the running code's caller has not replaced this stream."""
    caller, channel = config.current(), back_channel.current()
    if not (caller and channel and caller.replaced[index]):
        return None
    line: _Line = channel.storage.get(_Line) or channel.storage.setdefault(_Line, _Line(channel))
    return line


class _Stream:
    """Stands in for one of the worker's streams, which it uses unless the caller has its own."""

    def __init__(self, index: int, own: Any) -> None:
        self._index, self._own = index, own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __enter__(self) -> _Stream:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.flush()

    def write(self, data: Any) -> int:
        raise NotImplementedError

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        if line := _line(self._index):
            line.send(self._index, flush=True)
        else:
            self._own.flush()

    def flush_own(self) -> None:
        """After each task. It sends nothing, so a task that has not printed costs no message."""
        self._own.flush()

    def isatty(self) -> bool:
        return not _line(self._index) and self._own.isatty()


class _Text(_Stream):
    def write(self, data: str) -> int:
        line = _line(self._index)
        if line is None or not isinstance(data, str):
            return self._own.write(data)  # type: ignore[no-any-return]
        line.add(self._index, data)
        return len(data)

    @functools.cached_property
    def buffer(self) -> _Binary:
        return _Binary(self._index, self._own.buffer)

    def __reduce__(self) -> tuple[Any, ...]:
        return _standard_stream, (self._index,)


class _Binary(_Stream):
    def write(self, data: Any) -> int:
        line = _line(self._index)
        if line is None:
            return self._own.write(data)  # type: ignore[no-any-return]
        line.send(self._index)
        config.post(_write, self._index, data := bytes(memoryview(data)), False)
        return len(data)


def _standard_stream(index: int) -> Any:
    return getattr(sys, _NAMES[index])


io.TextIOBase.register(_Text)
io.BufferedIOBase.register(_Binary)
