"""`stream`: results of a function over a source that may never end."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextvars import copy_context
from time import monotonic
from typing import Any, Generic, Self, TypeVar, Unpack

from towline.executors.core import waiting
from towline.executors.core.call import name_of
from towline.executors.core.options import check_callable, count
from towline.executors.core.task import RUNNING, Failure
from towline.executors.loops import running
from towline.parallel.options import Plan, StreamOptions
from towline.parallel.stream_task import Flow

T = TypeVar("T")
_SLOW = 0.001  # seconds to read one item


def stream(
    fn: Callable[[Any], T],
    source: Iterable[Any] | AsyncIterable[Any],
    *,
    ordered: bool = True,
    window: int = 64,
    **options: Unpack[StreamOptions],
) -> Stream[T]:
    """`fn(item)` for each item, reading at most `window` items ahead of the consumer.

    Use it in a `with` or `async with` block, whose end stops the work.
    """
    check_callable(fn)
    if not hasattr(source, "__aiter__"):
        try:
            source = iter(source)
        except TypeError:
            raise TypeError(f"source must be iterable, not {type(source).__name__}") from None
    plan = Plan(options, StreamOptions, name_of(fn))
    return Stream(Flow(plan, fn, ordered), source, count("window", window))


class Stream(Generic[T]):
    """The consumer's half. A plain source is read on its thread, an async one by a side task."""

    def __init__(self, flow: Flow, source: Any, window: int) -> None:
        self._flow = flow
        self._source = source
        self._reading: Iterator[Any] | None = None if hasattr(source, "__aiter__") else source
        self._window = window
        self._taken = 0
        self._slow = False
        self._entered = False
        self._raised = False
        self._room = waiting.Signal()
        self._reader: _SideTask | None = None

    def _open(self) -> None:
        if self._entered:
            raise RuntimeError("a stream can be entered only once; call towline.stream again")
        self._flow._begin()
        self._entered = True

    def _has_room(self) -> bool:
        return self._flow.fed - self._taken < self._window

    def _read(self) -> None:
        if not self._entered:
            raise RuntimeError("use `with stream(...) as results:`, so that its work is stopped")
        flow = self._flow
        while self._reading and self._has_room() and flow._state == RUNNING:
            if self._slow and flow.out:  # results that are due must not wait for a slow source
                return
            began = monotonic()
            try:
                item = next(self._reading)
            except Exception as error:
                self._reading = None
                flow.seal(None if isinstance(error, StopIteration) else error)
            else:
                self._slow = monotonic() - began > _SLOW
                flow.feed(item)

    async def _read_async(self) -> None:
        flow = self._flow
        try:
            async for item in self._source:
                flow.feed(item)
                if not self._has_room():
                    await self._room.until(self._has_room)
        except Exception as error:
            flow.seal(error)
        else:
            flow.seal()

    def _is_due(self) -> bool:
        return bool(self._flow.out) or self._flow.done()

    def _take(self, end: type[Exception]) -> T:
        flow = self._flow
        if flow.out:
            self._taken += 1
            self._room.notify()
            result: T = flow.out.popleft()
            return result
        if self._raised or type(flow._outcome) is not Failure:
            raise end
        self._raised = True
        error = flow._outcome.look()
        if isinstance(error, StopAsyncIteration):  # it would pass for the end of the stream
            raise RuntimeError("the task raised StopAsyncIteration") from error
        raise error

    def _close(self) -> None:
        self._raised, self._reading = True, None
        self._flow.cancel()
        self._flow.out.clear()

    def __enter__(self) -> Self:
        if self._reading is None:
            raise TypeError("an async source needs `async with` and `async for`")
        self._open()
        self._read()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._close()
        if not self._flow.done():
            self._flow._block(None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        self._read()
        if not self._is_due():
            self._sleep()
        return self._take(StopIteration)

    @running.stalls
    def _sleep(self) -> None:
        waiting.announce_block(self._flow)
        self._flow.changed.block_until(self._is_due)

    async def __aenter__(self) -> Self:
        self._open()
        if self._reading is None:
            self._reader = _SideTask(self._read_async)
        self._read()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._close()
        try:
            if self._reader:
                self._reader.cancel()
                await self._reader.ended.until(self._reader.is_done, patient=True)
        finally:
            await self._flow.changed.until(self._flow.done, patient=True)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._read()
        if not self._is_due():
            await self._flow.changed.until(self._is_due)
        elif self._taken % self._window == 0:
            await waiting.yield_to_loop()  # results that are always ready must not starve others
        return self._take(StopAsyncIteration)


class _SideTask:
    """A task beside the consumer's. A task group would wrap the consumer's errors in its own."""

    def __init__(self, fn: Callable[[], Any]) -> None:
        self.ended = waiting.Signal()
        self._done = False
        self.cancel: Callable[[], object]
        if loop := waiting.asyncio_loop():
            task = loop.create_task(fn())
            task.add_done_callback(self._end)
            self.cancel = task.cancel
            return
        trio = sys.modules["trio"]
        scope = trio.CancelScope()
        self.cancel = scope.cancel

        async def main() -> None:
            try:
                with scope:
                    await fn()
            finally:
                self._end()

        trio.lowlevel.spawn_system_task(main, context=copy_context())

    def _end(self, _: object = None) -> None:
        self._done = True
        self.ended.notify()

    def is_done(self) -> bool:
        return self._done
