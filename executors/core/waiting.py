"""Sleeping until another thread wakes us: on asyncio, uvloop, trio or a plain thread."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from contextvars import Context
from functools import partial
from time import monotonic
from types import MethodType, coroutine
from typing import Any

from towline.executors.core.current import here
from towline.guards.tasklocal.running import asyncio_loop as asyncio_loop
from towline.guards.tasklocal.running import in_trio as in_trio
from towline.guards.tasklocal.running import running_task as running_task

Wake = Callable[[], object]
_modules = sys.modules


class Mailbox:
    """Resolves one asyncio loop's futures, with one wake-up of the loop for a batch of them."""

    def __init__(self, loop: Any) -> None:
        self.loop = weakref.ref(loop)
        self._futures: deque[Any] = deque()
        self._due = False

    def post(self, future: Any) -> None:
        self._futures.append(future)
        if not self._due:
            self._due = True
            try:
                future.get_loop().call_soon_threadsafe(self._deliver, context=Context())
            except RuntimeError:  # the loop has closed, so nobody is waiting
                self._due = False
                self._futures.clear()

    def collect(self, action: Callable[[], object]) -> None:
        """On the loop's thread: run `action`, and resolve what it posts without a wake-up."""
        self._due = True
        try:
            action()
        finally:
            self._deliver()

    def _deliver(self) -> None:
        self._due = False  # first, so that a later post is never missed
        futures = self._futures
        while futures:
            future = futures.popleft()
            if not future.done():
                future.set_result(None)


def mailbox(loop: Any) -> Mailbox:
    box: Mailbox | None = here.mailbox
    if box is None or box.loop() is not loop:
        box = here.mailbox = Mailbox(loop)
    return box


def suspend(
    subscribe: Callable[[Wake], object], unsubscribe: Callable[[Wake], object], shield: bool = False
) -> Generator[Any, Any, None]:
    """Suspend until the function given to `subscribe` is called, from any thread.

    With `shield`, cancellation waits too. asyncio's is then dropped, so a caller must use it only
    while it already has a cancellation to raise.
    """
    loop = asyncio_loop()
    if loop is None and not in_trio():
        raise RuntimeError("towline's tasks can be awaited on asyncio or trio; else use .result()")
    worker = here.worker
    if worker:
        worker.lend()
    woken = False
    try:
        if loop is None:
            yield from _on_trio(subscribe, unsubscribe, shield).__await__()
        elif shield:
            yield from _shielded_on_asyncio(loop, subscribe, unsubscribe)
        else:
            yield from _on_asyncio(loop, subscribe, unsubscribe)
        woken = True
    finally:
        if worker:
            worker.resume(woken)


def promise(loop: Any, subscribe: Callable[[Wake], object]) -> Any:
    """A future of `loop`, ready to be yielded, that the function given to `subscribe` resolves."""
    future = loop.create_future()
    subscribe(MethodType(mailbox(loop).post, future))
    future._asyncio_future_blocking = True
    return future


def _on_asyncio(
    loop: Any, subscribe: Callable[[Wake], object], unsubscribe: Callable[[Wake], object]
) -> Generator[Any, Any, None]:
    future = loop.create_future()
    wake = MethodType(mailbox(loop).post, future)
    subscribe(wake)
    try:
        yield from future
    except BaseException:
        unsubscribe(wake)
        raise


def _shielded_on_asyncio(
    loop: Any, subscribe: Callable[[Wake], object], unsubscribe: Callable[[Wake], object]
) -> Generator[Any, Any, None]:
    import asyncio

    import anyio

    # Without the scope, anyio would cancel this task again on every turn of the loop.
    with anyio.CancelScope(shield=True):
        while True:
            try:
                return (yield from _on_asyncio(loop, subscribe, unsubscribe))
            except asyncio.CancelledError:
                continue


async def _on_trio(
    subscribe: Callable[[Wake], object], unsubscribe: Callable[[Wake], object], shield: bool
) -> None:
    trio = _modules["trio"]
    event = trio.Event()
    token = trio.lowlevel.current_trio_token()

    def wake() -> None:
        try:
            token.run_sync_soon(event.set)
        except trio.RunFinishedError:
            pass

    subscribe(wake)
    try:
        with trio.CancelScope(shield=shield):
            await event.wait()
    except BaseException:
        unsubscribe(wake)
        raise


def block(
    subscribe: Callable[[Wake], object],
    unsubscribe: Callable[[Wake], object],
    timeout: float | None,
) -> bool:
    """The same for a thread. False if `timeout` ran out first."""
    gate = threading.Lock()
    gate.acquire()
    wake = gate.release
    subscribe(wake)
    worker = here.worker
    if worker:
        worker.lend()
    woken = False
    try:
        woken = gate.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))
    finally:
        if not woken:
            unsubscribe(wake)
        if worker:
            worker.resume(woken)
    return woken


def announce_block(task: Any) -> None:
    """Before this thread sleeps on `task` by other means than its `result`. Its pool may refuse."""
    here.blocked += 1
    try:
        task._about_to_wait(None)
    finally:
        here.blocked -= 1


@coroutine
def yield_to_loop() -> Generator[Any, Any, None]:
    if asyncio_loop():
        yield
    else:
        yield from _modules["trio"].lowlevel.checkpoint().__await__()


class Signal:
    """Lets threads and coroutines wait for a condition that another thread brings about."""

    def __init__(self) -> None:
        self.watchers: list[Wake] = []

    def notify(self) -> None:
        for _ in range(len(self.watchers)):
            try:
                wake = self.watchers.pop(0)
            except IndexError:
                return
            wake()

    def watch(self, condition: Callable[[], bool], wake: Wake) -> None:
        """Have `wake` called at the next `notify`, or now if the condition already holds."""
        self.watchers.append(wake)
        if condition():
            self.notify()

    def _unwatch(self, wake: Wake) -> None:
        try:
            self.watchers.remove(wake)
        except ValueError:
            pass

    @coroutine
    def until(
        self, condition: Callable[[], bool], patient: bool = False
    ) -> Generator[Any, Any, None]:
        """With `patient`, a cancellation is raised only once the condition holds."""
        watch = partial(self.watch, condition)
        try:
            while not condition():
                yield from suspend(watch, self._unwatch)
        except BaseException as error:
            while patient and not isinstance(error, GeneratorExit) and not condition():
                yield from suspend(watch, self._unwatch, shield=True)
            raise

    def block_until(self, condition: Callable[[], bool], deadline: float | None = None) -> bool:
        while not condition():
            left = None if deadline is None else max(deadline - monotonic(), 0)
            if not block(partial(self.watch, condition), self._unwatch, left):
                return condition()
        return True
