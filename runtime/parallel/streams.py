"""`stream`: results of a function over a source that may never end."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextvars import copy_context
from time import monotonic
from typing import Any, TypeVar, Unpack

from towline.executors.core import waiting
from towline.executors.core.current import current
from towline.executors.core.invoke import name_of
from towline.executors.core.options import check_callable, count
from towline.executors.core.state import RUNNING
from towline.executors.loops.interface import Action
from towline.executors.loops.running import running_loop
from towline.parallel.options import Plan, StreamOptions
from towline.parallel.stream_handle import Reader, Stream
from towline.parallel.stream_task import Alone, StreamTask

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

    Use it in a `with` or `async with` block, whose end stops the work, and iterate over it there.

    Args:
        fn: A function or an `async def`.
        source: An iterable or an async iterable, which may never end.
        ordered: If false, results come as they are ready.
        window: The most items that have been read and not yet consumed.
        **options: As for `parallel_map`, except `grain`, `chunked` and `progress`.

    Raises:
        TypeError, ValueError: If an option is unknown or out of range. An item's error is raised
            by the iteration, in that item's place.

    Example:
        >>> import itertools
        >>> with towline.stream(abs, itertools.count(-2)) as results:
        ...     list(itertools.islice(results, 4))
        [2, 1, 0, 1]
    """
    check_callable(fn)
    if not hasattr(source, "__aiter__"):
        try:
            source = iter(source)
        except TypeError:
            raise TypeError(f"source must be iterable, not {type(source).__name__}") from None
    plan = Plan(options, StreamOptions, name_of(fn))
    window = count("window", window)
    return Stream(MapReader(StreamTask(plan, fn, ordered, window), source, window))


class MapReader(Reader[T]):
    """The consumer's half. A plain source is read on its thread, an async one by another task."""

    def __init__(self, task: StreamTask, source: Any, window: int) -> None:
        self.task: StreamTask = task
        self._source = source
        self._reading: Iterator[Any] | None = None if hasattr(source, "__aiter__") else source
        self._window = window
        self._fed = self._taken = 0
        self._quiet_until = 0  # until this many are taken, taking one leads to nothing else
        self._yield_at = 0
        self._slow = False
        self._room = waiting.Signal()
        self._stop_reading: Action | None = None
        self._is_reading = self._reading is None  # of an async source
        self._stopped_reading = waiting.Signal()

    def start(self, is_async: bool) -> None:
        if self._reading is None and not is_async:
            raise TypeError("an async source needs `async with` and `async for`")
        self.task.begin()
        self.follow()
        if self._reading is None:
            # Not in a task group, which would wrap the consumer's errors in its own.
            self._stop_reading = waiting.require_loop().spawn(self._read_async, copy_context())
        self._read()

    def _has_room(self) -> bool:
        return self._fed - self._taken < self._window

    def _wants_items(self) -> bool:
        """While results are due, it waits until there is room for a whole batch."""
        room = self._window - self._fed + self._taken
        return room >= self.task.batch_size or (room > 0 and not self.task.out)

    def _read(self) -> None:
        task = self.task
        if task.has_updates_left:
            task.run_updates_left()
        while self._reading and self._wants_items() and task.phase == RUNNING:
            if self._slow and task.out:  # results that are due must not wait for a slow source
                return
            wanted = min(self._window - self._fed + self._taken, task.batch_size)
            try:
                self._slow = self._read_batch(self._reading, wanted)
            except Exception as error:
                self._reading = None
                task.seal(None if isinstance(error, StopIteration) else error)
            else:
                task.update()

    def _read_batch(self, source: Iterator[Any], wanted: int) -> bool:
        """True if it has stopped early, since the source is slow."""
        task, deadline = self.task, monotonic() + _SLOW
        if wanted > 1:
            task.expect_items(deadline)
        add, as_is = task.inbox.append, task.sent_as_is
        for _ in range(wanted):
            item = next(source)
            self._fed += 1
            if type(item) in as_is:
                add(item)
            else:
                is_slow = monotonic() > deadline
                add(item := task.packed(item))
                if type(item) is Alone:  # it must be pickled before its source can change it
                    return is_slow
            if monotonic() > deadline:
                return True
        return False

    async def _read_async(self) -> None:
        task, loop = self.task, waiting.require_loop()
        try:
            async for item in self._source:
                self._fed += 1
                task.inbox.append(packed := task.packed(item))
                if len(task.inbox) >= task.batch_size or type(packed) is Alone:
                    task.update()
                elif len(task.inbox) == 1:  # it goes with those that follow before the source waits
                    loop.call_soon(task.update)
                    task.expect_items(0)  # in case the source blocks the loop
                if not self._has_room():
                    await self._room.until(self._wants_items)
        except Exception as error:
            task.seal(error)
        else:
            task.seal()
        finally:
            self._is_reading = False
            self._stopped_reading.notify()

    def _is_due(self) -> bool:
        """Or else it is the consumer's turn to take in a call."""
        task = self.task
        return bool(task.out) or task.is_done() or task.has_updates_left

    def _take(self) -> T:
        result: T = self.task.out.popleft()
        self._taken += 1
        if self._room.watchers and self._wants_items():
            self._room.notify()
        return result

    def stop(self) -> None:
        self._reading = None
        super().stop()
        self.task.out.clear()

    async def wait_stopped(self, is_cancelled: bool) -> None:
        try:
            if self._stop_reading:
                self._stop_reading()
                await self._stopped_reading.until(lambda: not self._is_reading, defer_cancel=True)
        finally:
            await self.task.changed.until(self.task.is_done, defer_cancel=True)

    def __next__(self) -> T:
        task = self.task
        self._read()
        while not task.out:
            if task.is_done() and not task.out:
                with self.ending(StopIteration) as error:
                    raise error
            task.check_blocking()
            task.expect_waiter(None)
            task.changed.block_until(self._is_due)
            task.run_updates_left()
        return self._take()

    async def __anext__(self) -> T:
        task = self.task
        # Fast path, which saves three calls: the next result of a batch.
        if task.out and self._taken < self._quiet_until:
            self._taken += 1
            return task.out.popleft()  # type: ignore[no-any-return]
        self._read()
        if task.out and self._taken >= self._yield_at:
            await waiting.yield_to_loop()  # results that are always ready must not starve others
            self._yield_at = self._taken + self._window
        while not task.out:
            if task.is_done() and not task.out:
                with self.ending(StopAsyncIteration) as error:
                    raise error
            if self._room.watchers:
                self._room.notify()
            if not (current.job or current.worker):
                task.pool.backend.expect_waiter(running_loop() if task.batch_size > 1 else None)
            await task.changed.until(self._is_due)
            self._yield_at = self._taken + self._window
            task.run_updates_left()
        self._quiet_until = min(self._fed - self._window + task.batch_size - 1, self._yield_at)
        return self._take()
