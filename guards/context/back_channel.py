"""The back channel: how a task in another process has an effect in the application.

A worker posts *events*. An event is a pickled call, such as "handle this log record", that the
application makes. It is sent with the task's reply, or at once. Code that would rather send a
summary than each change adds a *collector*, which is called before each reply.

The application runs one worker's events in order, on a background thread, under the context of
their task, and before that task completes. So an event must not wait for a task of the same pool.

Having a back channel is what makes code a worker's: `current()` is the one record of that.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import Context, ContextVar
from typing import Any

from towline.guards.context import carriers
from towline.guards.errors import describe, log

Collector = Callable[[bool], object]  # its argument: whether this is the channel's last reply
OPEN_OUTLET = "outlet"  # a key of `storage`: given a window, it makes a generator's `Outlet`

# A worker process calls these after every task, and is replaced if one returns true.
unfit_checks: list[Callable[[], bool]] = []


# In a worker.


class BackChannel:
    """A worker process has one for its life. On a shared worker each task has its own."""

    def __init__(
        self, dumps: Callable[[object], bytes], flush: Callable[[], object] | None = None
    ) -> None:
        self.dumps = dumps
        # With no `flush`, the events go with the task's result or not at all.
        self.per_task = flush is None
        self.events: deque[bytes] = deque()
        self.collectors: dict[Collector, None] = {}
        self.storage: dict[Any, Any] = {}  # what other modules keep for as long as the channel
        self._flush = flush

    def post(self, fn: Callable[..., object], /, *args: Any, now: bool = False) -> None:
        """Have the application call `fn(*args)`. This raises if they cannot be pickled."""
        self.events.append(self.dumps((fn, args)))
        if now and self._flush:
            self._flush()

    def add_collector(self, collector: Collector) -> None:
        """Have `collector(last)` called before each reply. Adding it again changes nothing."""
        self.collectors[collector] = None

    def collect(self, last: bool = False) -> None:
        for collector in self.collectors.copy():
            try:
                collector(last)
            except Exception:
                log().exception("a worker could not collect what it has to send back")

    def take(self) -> list[bytes]:
        """The events posted so far. One thread at a time may take, and must send them in order."""
        return [self.events.popleft() for _ in range(len(self.events))]


_of_process: BackChannel | None = None
_of_task: ContextVar[BackChannel | None] = ContextVar("towline.back_channel", default=None)
carriers.never_exported.add(_of_task)
any_per_task = False  # until it is true, hot paths need not look for a task's own channel


def current() -> BackChannel | None:
    """The running code's back channel. `None` in the application."""
    return _of_task.get() or _of_process


def connect(channel: BackChannel | None) -> None:
    """Make this whole process a worker."""
    global _of_process
    _of_process = channel


def connect_task(context: Context, channel: BackChannel) -> None:
    """Make the code that runs in `context`, and its subtasks, a worker's."""
    global any_per_task
    any_per_task = True
    context.run(_of_task.set, channel)


# A worker's forked child must not write to the worker's socket.
os.register_at_fork(after_in_child=lambda: connect(None))


# In the application.

before_launch: dict[Callable[[], object], None] = {}  # each is called once, before the next launch


def run_before_launch() -> None:
    for action in before_launch.copy():
        before_launch.pop(action, None)
        action()


class Sender:
    """A worker, as the events that it sent see it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._on_exit: dict[Callable[[Sender], object], None] = {}

    def on_exit(self, action: Callable[[Sender], object]) -> None:
        """Have `action(sender)` called once, after the last event, however the worker ends."""
        self._on_exit[action] = None

    def tell(self, fn: Callable[..., object], /, *args: Any) -> None:
        """Have the worker call an importable `fn` between tasks, if it lives. Never blocks.

        A shared worker keeps nothing between tasks, so it is told nothing.
        """

    def run(self, events: Iterable[bytes], loads: Callable[[bytes], Any]) -> None:
        """Run events in the current context. One that fails is logged, and stops no other."""
        outer, _running.sender = _running.sender, self
        for event in events:
            try:
                fn, args = loads(event)
                fn(*args)
            except BaseException as error:
                self._log(error)
        _running.sender = outer

    def exited(self) -> None:
        """The worker has retired or died."""
        actions, self._on_exit = self._on_exit, {}
        for action in actions:
            try:
                action(self)
            except BaseException as error:
                self._log(error)

    def _log(self, error: BaseException) -> None:
        text = "something that %s sent back could not be handled: %s"
        log().error(text, self.name, describe(error), exc_info=error)


class _Running(threading.local):
    sender: Sender | None = None


_running = _Running()


def sender() -> Sender | None:
    """The worker whose event this thread is running."""
    return _running.sender
