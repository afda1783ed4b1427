"""Letting a waiter's event loop read the replies itself, which saves waking a thread for each.

The supervisor stands back only while the loop keeps asking, and looks in every `TICK` meanwhile.
So a loop that is blocked or closed delays a reply by one tick at most, and is never needed.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextvars import Context
from typing import Any

from towline.executors.core import waiting

TICK = 0.004


class Helm:
    """One asyncio loop's watch on a pool's channels. It acts only on that loop's thread."""

    def __init__(self, loop: Any, channels: int, read_replies: Callable[[], object]) -> None:
        self.loop = weakref.ref(loop)
        self._read_replies = read_replies
        self._mailbox = waiting.mailbox(loop)
        # A copy, since the pool may close its own while the loop still watches that number.
        self._fd = os.dup(channels)
        self.close = weakref.finalize(self, os.close, self._fd)
        Context().run(loop.add_reader, self._fd, self._readable)

    def _readable(self) -> None:
        self._mailbox.collect(self._read_replies)

    def leave(self) -> None:
        """Stop watching. Any thread may call this."""
        loop = self.loop()
        if loop is None or loop.is_closed():
            self.close()
            return
        try:
            loop.call_soon_threadsafe(self._remove, loop, context=Context())
        except RuntimeError:  # it has closed just now
            self.close()

    def _remove(self, loop: Any) -> None:
        if self.close.alive:
            loop.remove_reader(self._fd)
            self.close()
