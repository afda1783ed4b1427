"""Errands: calls that a worker asks its parent to make, which is how side effects come home.

In a worker, any thread may `post` an errand. It rides with the next reply, or goes at once. Code
that would rather send a summary than each change registers a collector, which runs before each
reply and once more when the worker retires.

The parent runs one worker's errands in order, on a thread that may run users' code, under the
context of the task that they came with, and before that task completes for its waiters. So an
errand must not wait for a task of the same pool.

A kind of pool supplies the transport. In its worker it calls `connect`, then `collect` and `take`
for each reply; or, if the worker is shared, it gives each task a `Tray`. In the parent it makes a
`Sender` for each worker, and calls `run` and `leave`.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from towline.guards.context import carriers
from towline.guards.errors import describe, log

Collector = Callable[[bool], object]  # its argument: whether the worker is retiring

# Both are changed in place, so a worker tests them directly and pays nothing while they are empty.
posted: deque[bytes] = deque()
collectors: dict[Collector, None] = {}
_link: tuple[Callable[[object], bytes], Callable[[], object]] | None = None


# In a worker.


def connect(dumps: Callable[[object], bytes], flush: Callable[[], object]) -> None:
    """Make this process a worker. `flush` sends what `take` gives, without waiting for a reply."""
    global _link
    _link = dumps, flush


def is_away() -> bool:
    """Whether this process is a worker, with a parent to post to."""
    return _link is not None


class Tray:
    """The errands of one task and its subtasks. They go home together, or not at all."""

    def __init__(self, dumps: Callable[[object], bytes]) -> None:
        global has_trays
        has_trays = True
        self.dumps = dumps
        self.errands: list[bytes] = []
        self.belongings: dict[Any, Any] = {}  # each value has a `send_home`

    def close(self) -> list[bytes]:
        for belonging in list(self.belongings.values()):
            belonging.send_home()
        return self.errands.copy()


tray: ContextVar[Tray | None] = ContextVar("towline.tray", default=None)
carriers.stays_home.add(tray)
due: dict[Callable[[], object], None] = {}  # in a parent: to call once, before the next launch
has_trays = False  # saves other processes a look at the context


def catch_up() -> None:
    for action in due.copy():
        due.pop(action, None)
        action()


def can_post() -> bool:
    return _link is not None or tray.get() is not None


def dumps(value: object) -> bytes:
    """Pickle a part of an errand apart, so that the rest can do without it."""
    if own := tray.get():
        return own.dumps(value)
    if _link is None:
        raise RuntimeError("only a worker can pickle for its parent")
    return _link[0](value)


def post(fn: Callable[..., object], /, *args: Any, now: bool = False) -> None:
    """Have the parent call `fn(*args)`. They are pickled here, and this raises if that fails."""
    if own := tray.get():
        own.errands.append(own.dumps((fn, args)))
        return
    if _link is None:
        raise RuntimeError("only a worker can post an errand")
    pickled, flush = _link
    posted.append(pickled((fn, args)))
    if now:
        flush()


def add_collector(collector: Collector) -> None:
    """Have `collector(retiring)` called before each reply. Adding it again changes nothing."""
    collectors[collector] = None


def collect(retiring: bool = False) -> None:
    for collector in collectors.copy():
        try:
            collector(retiring)
        except Exception:
            log().exception("a worker could not gather what it has to send home")


def take() -> list[bytes]:
    """The errands posted so far. One thread at a time may take, and must send them in order."""
    return [posted.popleft() for _ in range(len(posted))]


def _disconnect() -> None:
    """A worker's forked child must not write to the worker's channel."""
    global _link
    _link = None
    posted.clear()
    collectors.clear()


os.register_at_fork(after_in_child=_disconnect)


# In the parent.


class Sender:
    """A worker, as its errands see it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._farewells: dict[Callable[[Sender], object], None] = {}

    def on_leave(self, farewell: Callable[[Sender], object]) -> None:
        """Have `farewell(sender)` called once, after the last errand, however the worker ends."""
        self._farewells[farewell] = None

    def tell(self, fn: Callable[..., object], /, *args: Any) -> None:
        """Have the worker call an importable `fn` between tasks, if it lives. Never blocks."""
        raise NotImplementedError

    def run(self, errands: Iterable[bytes], loads: Callable[[bytes], Any]) -> None:
        """Run errands in the current context. One that fails is logged, and stops no other."""
        outer, _running.sender = _running.sender, self
        for errand in errands:
            try:
                fn, args = loads(errand)
                fn(*args)
            except BaseException as error:
                self._complain(error)
        _running.sender = outer

    def leave(self) -> None:
        """The worker has retired or died."""
        farewells, self._farewells = self._farewells, {}
        for farewell in farewells:
            try:
                farewell(self)
            except BaseException as error:
                self._complain(error)

    def _complain(self, error: BaseException) -> None:
        text = "something that %s sent home could not be taken in: %s"
        log().error(text, self.name, describe(error), exc_info=error)


class _Running(threading.local):
    sender: Sender | None = None


_running = _Running()


def sender() -> Sender | None:
    """The worker whose errand this thread is running."""
    return _running.sender
