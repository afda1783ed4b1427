"""In a worker process: sending a generator's items, and waiting for its reader.

An item is a message on the worker's channel. Once small items follow each other quickly they go in
a `Ring`, and any other is then a message with a mark in the ring, which keeps the order.
"""

from __future__ import annotations

import os
import select
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from marshal import dumps
from selectors import EVENT_READ, DefaultSelector
from time import monotonic
from typing import Any, Protocol

from towline.executors.core.current import STOP, Flag
from towline.executors.generators.producer import Outlet
from towline.executors.process import policy, protocol
from towline.executors.process.channel import Channel
from towline.executors.process.generators import ring
from towline.executors.process.generators.ring import (
    COUNT_BITS,
    HEAD,
    KEEPS_ORDER,
    LONGEST_ENTRY,
    ONE_ENTRY,
    READER_SLEEPS,
    TAKEN,
    VERSION,
    WRITER_SLEEPS,
    Ring,
)
from towline.executors.remote import reply
from towline.executors.remote.small_values import SCALARS

_MARK = dumps((), VERSION)
_QUICK, _QUICK_ITEMS = 0.0001, 4  # after that many items, each within those seconds, use a ring


class Link(Protocol):
    """What this needs of the worker."""

    channel: Channel
    polls: bool
    taken: tuple[int, int]  # the latest ticket whose reader has taken items, and how many

    def send(self, *messages: Any) -> None: ...
    def read(self, poll_for: float) -> None: ...


class ProcessOutlet(Outlet):
    def __init__(self, link: Link, ticket: int, flag: Flag, window: int) -> None:
        self._link, self._ticket, self._stop_flag = link, ticket, flag
        self._window = min(window, policy.LARGEST_WINDOW)
        self._made = self._count = self._offset = self._quick = 0
        self._limit = self._window  # the count of items at which it must look for room
        self._last = self._woke_reader = 0.0
        self._large: deque[int] = deque()  # the numbers of the items that are in shared memory
        self._ring: Ring | None = None
        self._share: Callable[..., object] = lambda payload: link.channel.segments().write(payload)

    def put(self, item: Any) -> bool:
        if self._ring:
            return self._fill(self._ring, (item,))
        self._made += 1
        self._put_without_ring(item)
        return self._made < self._limit and not self._stop_flag[0]

    def put_all(self, items: Iterator[Any]) -> None:
        for item in items:
            has_room = self.put(item)
            while self._ring and (has_room or self.wait()):
                if has_room := self._fill(self._ring, items):
                    return
            if not (has_room or self.wait()):
                return

    def _fill(self, shared: Ring, items: Iterable[Any]) -> bool:
        """Put items in the ring. False if it has stopped early, for `wait`.

        It is one loop over local variables, to spare each item a call.
        """
        memory, size, fields, stop_flag = shared.memory, shared.size, shared.fields, self._stop_flag
        release, acquire = shared.release, shared.acquire
        end, made, limit, count = self._offset, self._made, self._limit, self._count
        try:
            for item in items:
                made += 1
                kind, start = type(item), end
                is_short = len(item) < LONGEST_ENTRY if kind is str else kind in SCALARS
                if not is_short or len(entry := dumps(item, VERSION)) > LONGEST_ENTRY:
                    self._made = made
                    entry, limit = self._entry_for(item), self._limit
                if (end := start + len(entry)) < size:
                    memory[start:end] = entry
                else:
                    end -= size
                    memory[start:size], memory[:end] = entry[: size - start], entry[size - start :]
                if not KEEPS_ORDER:
                    shared.fence()
                count = (count + ONE_ENTRY) & COUNT_BITS
                fields[HEAD] = count + end
                release()  # `fence` in line
                acquire()
                if fields[READER_SLEEPS]:
                    fields[READER_SLEEPS] = 0
                    self._link.send((protocol.WAKE_READER, self._ticket))
                    self._woke_reader = monotonic()
                if made >= limit or stop_flag[0]:
                    return False
            return True
        finally:
            self._offset, self._made, self._count = end, made, count

    def _put_without_ring(self, item: object) -> None:
        packed = reply.pack(item, self._share, what="item")
        is_quick = packed[0] != reply.PICKLED and monotonic() - self._last < _QUICK
        self._send(packed)
        self._quick, self._last = self._quick + 1 if is_quick else 0, monotonic()
        if self._quick == _QUICK_ITEMS:
            try:
                self._ring = Ring(os.dup(fd := ring.create(self._window)))
            except OSError:  # the messages are only slower
                return
            try:
                self._link.channel.segments().send_descriptors([fd])
            finally:
                os.close(fd)
            self._link.send((protocol.RING, self._ticket))

    def _entry_for(self, item: object) -> bytes:
        kind, wire = packed = reply.pack(item, self._share, what="item")
        if kind != reply.PICKLED and not (type(wire) in (str, bytes) and len(wire) > LONGEST_ENTRY):
            entry = dumps(wire if kind == reply.PLAIN else (wire,), VERSION)
            if len(entry) <= LONGEST_ENTRY:
                return entry
        self._send(packed)
        return _MARK

    def _send(self, packed: reply.Packed) -> None:
        self._link.send((protocol.ITEM, self._ticket, *packed))
        if type(packed[1]) is tuple:
            self._large.append(self._made)
            self._may_go_on()

    # Waiting for room.

    def _may_go_on(self) -> bool:
        ticket, taken = self._link.taken
        taken = max(taken * (ticket == self._ticket), self._ring.fields[TAKEN] if self._ring else 0)
        while self._large and self._large[0] <= taken:
            self._large.popleft()
        self._limit = 0 if len(self._large) >= policy.MOST_LARGE_AHEAD else taken + self._window
        return self._made < self._limit or self._stop_flag[0] == STOP

    def _must_sleep(self) -> bool:
        """If so, the application will send a message when there is room."""
        if self._ring:
            deadline = monotonic() + policy.POLL_AFTER_REPLY
            deadline = max(deadline, self._woke_reader + policy.POLL_AFTER_WAKING)
            while self._link.polls and not self._large and monotonic() < deadline:
                if self._may_go_on():
                    return False
                os.sched_yield()
            self._ring.fields[WRITER_SLEEPS] = 1
            self._ring.fence()
        return not self._may_go_on()

    def wait(self) -> bool:
        while self._must_sleep():
            readable = select.poll()  # unlike a read, it lets the handler for a dump run
            readable.register(self._link.channel.socket, select.POLLIN)
            readable.poll()
            self._link.read(0)
        return self._stop_flag[0] != STOP

    async def wait_async(self) -> bool:
        import asyncio

        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        while self._must_sleep():
            with DefaultSelector() as selector:  # uvloop would make the socket itself non-blocking
                selector.register(self._link.channel.socket, EVENT_READ)
                loop.add_reader(selector.fileno(), readable.set)
                try:
                    await readable.wait()
                finally:
                    loop.remove_reader(selector.fileno())
            readable.clear()
            self._link.read(0)
        return self._stop_flag[0] != STOP
