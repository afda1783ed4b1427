"""Showing a loop's progress."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from towline.executors.options import check_plain

ProgressOption = bool | str | Callable[[int, int], object]


class Progress:
    """A bar for `True` or a label, or calls of the user's `fn(done, total)`."""

    def __init__(self, option: ProgressOption, total: int, name: str) -> None:
        self._total = total
        self._done = 0
        self._bar: Any = None
        self._callback = option if callable(option) else None
        if not isinstance(option, bool | str) and self._callback is None:
            raise TypeError(f"progress must be True, a label or fn(done, total), not {option!r}")
        if self._callback:
            check_plain(option, "progress")
        if option and self._callback is None:
            from tqdm import tqdm

            # Plain text suits notebooks too, and needs no widgets.
            self._bar = tqdm(total=total, desc=option if isinstance(option, str) else name)

    def advance(self, count: int) -> None:
        self._done += count
        if self._callback:
            self._callback(self._done, self._total)
        elif self._bar is not None:
            self._bar.update(count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
