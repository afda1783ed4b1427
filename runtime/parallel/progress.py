"""Showing the progress of a loop or a stream."""

from __future__ import annotations

import functools
import io
import os
import select
import sys
from collections.abc import Callable
from typing import Any

from towline.executors.core.options import check_plain
from towline.executors.core.timers import Timer
from towline.guards.context.snapshot import Snapshot, run_under
from towline.guards.locks import new_lock

ProgressOption = bool | str | Callable[[int, Any], object]
_DELAY = 0.05  # seconds for the launch to finish, before the bar competes with it for the GIL


def checked_progress(option: ProgressOption) -> ProgressOption:
    if callable(option):
        check_plain(option, "progress")
    elif not isinstance(option, bool | str):
        raise TypeError(f"progress must be True, a label or fn(done, total), not {option!r}")
    return option


class Progress:
    """A bar for `True` or a label, or calls of the user's `fn(done, total)`."""

    def __init__(
        self, option: ProgressOption, total: int | None, name: str, state: Snapshot
    ) -> None:
        self._total, self._state = total, state
        self._done = 0
        self._bar: Any = None
        self._label: str | None = None
        self._callback = option if callable(option) else None
        if option and not self._callback:
            self._label, self._opening = option if isinstance(option, str) else name, new_lock()
            # Not here: the first bar takes 50 ms of imports, and this may be an event loop.
            Timer(_DELAY, self._open)

    def _open(self) -> Any:
        with self._opening:
            if self._bar is None:
                # Plain text suits notebooks too, and needs no widgets.
                options = {"file": _Output(sys.stderr), "dynamic_ncols": True, "miniters": 1}
                self._bar = _bar_class()(total=self._total, desc=self._label, **options)
            return self._bar

    def advance(self, count: int) -> None:
        self._done += count
        if self._callback:
            run_under(self._state, self._callback, self._done, self._total)
        elif self._label is not None:
            self._open().update(count)

    def close(self) -> None:
        if self._label is not None:
            self._open().close()


@functools.cache
def _bar_class() -> Any:
    """tqdm's own lock is not freed in a forked child, and making it may start a process."""
    from tqdm import tqdm

    return type("Bar", (tqdm,), {"_lock": new_lock(), "monitor_interval": 0})


class _Output:
    """stderr, for a bar. What it cannot take at once is dropped, so that the work goes on."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None) or "ascii"

    def fileno(self) -> int:
        """For the terminal's width."""
        return int(self._stream.fileno())

    def write(self, text: str) -> None:
        stream = self._stream
        try:
            if type(stream) is io.TextIOWrapper and not isinstance(stream.buffer, io.BytesIO):
                # Past its buffer, where bytes that failed would fail again at exit.
                poller = select.poll()
                poller.register(stream, select.POLLOUT)
                if poller.poll(0):
                    os.write(stream.fileno(), text.encode(self.encoding, "replace"))
            else:
                stream.write(text)
                stream.flush()
        except Exception:  # it is closed, full, a broken pipe, or `None`
            pass

    def flush(self) -> None:
        pass
