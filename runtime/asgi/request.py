"""`Request`: one HTTP request's messages, and the tasks that end if its client leaves.

A server tells of a disconnect only through `receive`, so someone has to be reading. Once the
request has waited for a task for a moment, a listener reads ahead, and keeps what it gets for the
application. One reader is in the server's `receive` at a time, so the order holds.

Everything belongs to the loop's thread. `waits_for` is also called on others, and passes it on.
"""

from __future__ import annotations

import sys
from collections import deque
from contextvars import Context
from functools import partial
from typing import Any

from towline.asgi.lifespan import Message, Receive, Scope, Send
from towline.executors.core.state import TaskState
from towline.executors.core.waiting import Signal, wait_observer
from towline.executors.loops.interface import EventLoop
from towline.executors.loops.running import running_loop
from towline.guards.errors import Overloaded, RuntimeClosed, TaskCancelled

_DELAY = 0.02  # seconds: most requests are over by then, and never pay for a listener
_MOST_BYTES, _MOST_MESSAGES = 256 * 1024, 256  # read ahead of the application
_FINAL_MESSAGES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")
_BUSY, _LEFT = 503, 499
_TEXTS = {_BUSY: b"The server is busy. Try again shortly.\n", _LEFT: b""}


class Request:
    # Defaults on the class, so that a request that launches nothing sets almost nothing.
    _begun = False  # the response has started
    _complete = False
    _replaced = False  # the response is ours, so the application's is dropped
    _gone = False  # the client left before the response was complete
    _asked = False  # the application has called `receive`
    _reading = False  # someone is in the server's `receive`
    _ahead: deque[Message | Exception] | None = None
    _ahead_bytes = 0
    _changed: Signal | None = None
    _tasks: set[TaskState] | None = None
    _stop_listening: Any = None

    def __init__(self, scope: Scope, receive: Receive, send: Send, loop: EventLoop) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._loop = loop

    # The response.

    def send(self, message: Message) -> Any:
        """Not a coroutine itself, which saves one for each message."""
        if self._replaced:
            return _nothing()
        kind = message["type"]
        if kind == "http.response.start":
            # A framework's last resort sends its 500 while it is still handling the error.
            if message["status"] == 500 and (status := self._status_for(sys.exception())):
                return self._answer(status)
            self._begun = True
        elif kind in _FINAL_MESSAGES and not message.get("more_body"):
            self._complete = True
        return self._send(message)

    async def settle(self, error: Exception) -> bool:
        """Answer an error that left the application. False if it is the server's to report."""
        status = self._status_for(error)
        if status and not self._begun:
            await self._answer(status)
        return status == _LEFT or (status is not None and self._replaced)

    def _status_for(self, error: BaseException | None) -> int | None:
        leaves = _leaves(error)
        busy = [isinstance(leaf, Overloaded | RuntimeClosed) for leaf in leaves]
        if sum(busy) + sum(isinstance(leaf, TaskCancelled) for leaf in leaves) < len(leaves):
            return None  # a real fault among them must not be hidden
        return _BUSY if any(busy) else _LEFT if self._gone else None

    async def _answer(self, status: int) -> None:
        self._begun = self._complete = self._replaced = True
        body = _TEXTS[status]
        headers = [(b"content-type", b"text/plain"), (b"content-length", b"%d" % len(body))]
        if status == _BUSY:
            headers.append((b"retry-after", b"1"))
        try:
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
            await self._send({"type": "http.response.body", "body": body})
        except OSError:  # how some servers say that the client has left
            pass

    # The request.

    async def receive(self) -> Message:
        self._asked = True
        if self._reading and not self._ahead:
            await self._signal().until(lambda: bool(self._ahead) or not self._reading)
        if not self._ahead:
            return await self._read()
        message = self._ahead.popleft()
        self._signal().notify()
        if isinstance(message, Exception):
            raise message
        self._ahead_bytes -= len(message.get("body", b""))
        return message

    async def _read(self) -> Message:
        self._reading = True
        try:
            message = await self._receive()
        finally:
            self._reading = False
            if self._changed:
                self._changed.notify()
        if message["type"] == "http.disconnect" and not self._complete:
            self._gone = True
            for task in tuple(self._tasks or ()):
                task.cancel()
        return message

    def _signal(self) -> Signal:
        if self._changed is None:
            self._changed = Signal()
        return self._changed

    # The tasks.

    def waits_for(self, task: TaskState) -> None:
        # A task that someone else launched may have other waiters.
        if self._complete or task.snapshot[0].get(wait_observer) is not self:
            return
        if running_loop() is self._loop:
            self._watch(task)
        else:
            self._loop.call_soon(partial(self._watch, task))

    def _watch(self, task: TaskState) -> None:
        if self._complete:
            return
        if self._gone:
            task.cancel()
            return
        if self._tasks is None:
            self._tasks = set()
            self._stop_listening = self._loop.call_later(_DELAY, self._start_listening)
        self._tasks.add(task)
        task.subscribe(partial(self._tasks.discard, task))

    def _start_listening(self) -> None:
        self._stop_listening = self._loop.spawn(self._listen, Context())

    async def _listen(self) -> None:
        ahead: deque[Message | Exception] = deque()
        self._ahead = ahead
        # To read would be to tell the client to send a body that the application may not want.
        invites = any(name == b"expect" for name, _ in self._scope.get("headers", ()))

        def may_read() -> bool:
            room = self._ahead_bytes < _MOST_BYTES and len(ahead) < _MOST_MESSAGES
            return room and not self._reading and (self._asked or not invites)

        while True:
            await self._signal().until(may_read)
            if self._gone or self._complete:
                return
            try:
                message = await self._read()
            except Exception as error:
                ahead.append(error)
                return
            ahead.append(message)
            self._ahead_bytes += len(message.get("body", b""))

    def close(self) -> None:
        """The application has returned. Tasks that live on keep this object, so it lets go."""
        self._complete = True
        if self._stop_listening:
            self._stop_listening()
            self._stop_listening = self._tasks = self._ahead = None


def _leaves(error: BaseException | None) -> list[BaseException | None]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


async def _nothing() -> None:
    pass
