"""`stream`: results of a function over a source that may never end."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any, Generic, Self, TypeVar, Unpack

from towline.executors.core import waiting
from towline.executors.core.finalizers import Finalized, do_nothing
from towline.executors.core.invoke import name_of
from towline.executors.core.options import check_callable, count
from towline.executors.core.outcome import Failure
from towline.executors.core.state import RUNNING
from towline.executors.core.task import block_on, follow_parent
from towline.executors.loops.interface import Action
from towline.parallel.options import Plan, StreamOptions
from towline.parallel.stream_task import StreamTask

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
    return Stream(StreamTask(plan, fn, ordered), source, count("window", window))


class Stream(Finalized, Generic[T]):
    """The consumer's half. A plain source is read on its thread, an async one by another task."""

    def __init__(self, task: StreamTask, source: Any, window: int) -> None:
        self._task = task
        self._source = source
        self._reading: Iterator[Any] | None = None if hasattr(source, "__aiter__") else source
        self._window = window
        self._taken = 0
        self._slow = False
        self._entered = False
        self._raised = False
        self._room = waiting.Signal()
        self._unfollow: Action | None = None
        self._stop_reading: Action | None = None
        self._is_reading = self._reading is None  # of an async source
        self._stopped_reading = waiting.Signal()

    def _open(self) -> None:
        if self._entered:
            raise RuntimeError("a stream can be entered only once; call towline.stream again")
        self.on_drop = partial(_cancel_if_running, self._task)  # Ctrl-C can prevent `__exit__`
        self._task.begin()
        # The consumer waits for it from the start.
        waiting.tell_observer(self._task)
        self._unfollow = follow_parent(self._task)
        self._entered = True

    def _has_room(self) -> bool:
        return self._task.fed - self._taken < self._window

    def _read(self) -> None:
        if not self._entered:
            raise RuntimeError("use `with stream(...) as results:`, so that its work is stopped")
        task = self._task
        while self._reading and self._has_room() and task.phase == RUNNING:
            if self._slow and task.out:  # results that are due must not wait for a slow source
                return
            began = monotonic()
            try:
                item = next(self._reading)
            except Exception as error:
                self._reading = None
                task.seal(None if isinstance(error, StopIteration) else error)
            else:
                self._slow = monotonic() - began > _SLOW
                task.feed(item)

    async def _read_async(self) -> None:
        task = self._task
        try:
            async for item in self._source:
                task.feed(item)
                if not self._has_room():
                    await self._room.until(self._has_room)
        except Exception as error:
            task.seal(error)
        else:
            task.seal()
        finally:
            self._is_reading = False
            self._stopped_reading.notify()

    def _is_due(self) -> bool:
        return bool(self._task.out) or self._task.is_done()

    def _take(self) -> T:
        self._taken += 1
        self._room.notify()
        result: T = self._task.out.popleft()
        return result

    def _ending(self, end: type[Exception]) -> Failure:
        """What to raise after the last result: the work's error once, or else `end`."""
        outcome, raised, self._raised = self._task.outcome, self._raised, True
        if raised or type(outcome) is not Failure:
            raise end
        if isinstance(outcome.error, StopAsyncIteration):  # it would pass for the end
            raise RuntimeError("the task raised StopAsyncIteration") from outcome.take()
        return outcome

    def _close(self) -> None:
        self._raised, self._reading = True, None
        self._task.cancel()
        self.on_drop = do_nothing
        self._task.out.clear()
        if self._unfollow:
            self._unfollow()

    def __enter__(self) -> Self:
        if self._reading is None:
            raise TypeError("an async source needs `async with` and `async for`")
        self._open()
        self._read()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._close()
        if not self._task.is_done():
            block_on(self._task, None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        self._read()
        if not self._is_due():
            self._task.check_blocking()
            self._task.expect_waiter(None)
            self._task.changed.block_until(self._is_due)
        if not self._task.out:
            with self._ending(StopIteration) as error:
                raise error
        return self._take()

    async def __aenter__(self) -> Self:
        self._open()
        if self._reading is None:
            # Not in a task group, which would wrap the consumer's errors in its own.
            self._stop_reading = waiting.require_loop().spawn(self._read_async, copy_context())
        self._read()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._close()
        try:
            if self._stop_reading:
                self._stop_reading()
                await self._stopped_reading.until(lambda: not self._is_reading, defer_cancel=True)
        finally:
            await self._task.changed.until(self._task.is_done, defer_cancel=True)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._read()
        if not self._is_due():
            await self._task.changed.until(self._is_due)
        elif self._taken % self._window == 0:
            await waiting.yield_to_loop()  # results that are always ready must not starve others
        if not self._task.out:
            with self._ending(StopAsyncIteration) as error:
                raise error
        return self._take()


def _cancel_if_running(task: StreamTask) -> None:
    if task.phase == RUNNING:
        task.cancel()
