"""Showing a loop's progress."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from towline.executors.core import background
from towline.executors.core.options import check_plain
from towline.executors.core.timers import after

ProgressOption = bool | str | Callable[[int, int], object]
_DELAY = 0.05  # seconds for the launch to finish, before the bar competes with it for the GIL


class Progress:
    """A bar for `True` or a label, or calls of the user's `fn(done, total)`."""

    def __init__(self, option: ProgressOption, total: int, name: str) -> None:
        self._total = total
        self._done = 0
        self._bar: Any = None
        self._label: str | None = None
        self._opening = threading.RLock()
        self._callback = option if callable(option) else None
        if not isinstance(option, bool | str) and self._callback is None:
            raise TypeError(f"progress must be True, a label or fn(done, total), not {option!r}")
        if self._callback:
            check_plain(option, "progress")
        if option and self._callback is None:
            self._label = option if isinstance(option, str) else name
            # Not here: the first bar takes 50 ms of imports, and this may be an event loop.
            after(_DELAY, partial(background.errands.do, self._open))

    def _open(self) -> Any:
        with self._opening:
            if self._bar is None:
                from tqdm import tqdm

                # Plain text suits notebooks too, and needs no widgets.
                self._bar = tqdm(total=self._total, desc=self._label)
            return self._bar

    def advance(self, count: int) -> None:
        self._done += count
        if self._callback:
            self._callback(self._done, self._total)
        elif self._label is not None:
            self._open().update(count)

    def close(self) -> None:
        if self._label is not None:
            self._open().close()
