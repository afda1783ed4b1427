"""`Buffer`: a window of items between two threads of one process.

The generator's thread changes `_made` and the reader's changes `taken`, so there is no lock.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from towline.executors.core.waiting import Signal


class Packed:
    """An item that the reader has yet to unpickle. A large one is not for an event loop."""

    def __init__(self, open: Callable[[], tuple[Any, BaseException | None]], is_large: bool):
        self.open, self.is_large = open, is_large


class Source(Protocol):
    """Where a reader gets a generator's items. Only the reader calls it."""

    is_quick: bool = False  # items come so fast that `poll` is better than sleeping

    def fetch(self) -> list[Any] | Packed:
        """The next items, if any have come. The first, and all earlier ones, count as taken."""

    def has_items(self) -> bool:
        """If this is false, the call's `changed` is notified when some come."""

    def drop_items(self) -> None:
        """The reader has left."""

    def poll(self) -> None:
        """Before `fetch`: let items gather for some microseconds, without sleeping."""
        return None


class Buffer(Source):
    """It is also an `Outlet`."""

    def __init__(self, window: int, changed: Signal, is_stopped: Callable[[], bool]) -> None:
        self._window, self._changed, self._is_stopped = window, changed, is_stopped
        self._items: deque[Any] = deque()
        self._made = self._fetched = self.taken = 0
        self.room = Signal()  # whoever stops the task notifies it too

    # For the generator.

    def put(self, item: Any) -> bool:
        self._items.append(item)
        self._made += 1
        if self._changed.watchers:
            self._changed.notify()
        return self._made - self.taken < self._window and not self._is_stopped()

    def may_go_on(self) -> bool:
        return self._made - self.taken < self._window or self._is_stopped()

    def wait(self) -> bool:
        self.room.block_until(self.may_go_on)
        return not self._is_stopped()

    async def wait_async(self) -> bool:
        await self.room.until(self.may_go_on)
        return not self._is_stopped()

    # For the reader.

    def has_items(self) -> bool:
        return bool(self._items)

    def fetch(self) -> list[Any] | Packed:
        items = self._items
        if items and type(items[0]) is Packed:
            found, count = items.popleft(), 1
        else:  # at most half the window, so that the generator can work on the other half
            found = self.remove(max(self._window // 2, 1))
            count = len(found)
        self.set_taken(self._fetched + bool(count))
        self._fetched += count
        return found  # type: ignore[no-any-return]

    def remove(self, most: int = sys.maxsize) -> list[Any]:
        return [self._items.popleft() for _ in range(min(most, len(self._items)))]

    def drop_items(self) -> None:
        self._items.clear()

    def set_taken(self, count: int) -> None:
        self.taken = count
        if self.room.watchers:
            self.room.notify()
