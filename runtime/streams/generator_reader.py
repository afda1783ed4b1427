"""The reader of a `launch.iter` that has no further stage."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TypeVar

from towline.executors.core import waiting
from towline.executors.core.current import current
from towline.executors.core.outcome import Failure
from towline.executors.generators.buffer import Packed
from towline.executors.generators.call import GeneratorCall
from towline.executors.loops.running import running_loop
from towline.streams.reader import Reader
from towline.streams.report import Row
from towline.streams.sources import GeneratorSource
from towline.streams.stages import Stage

T = TypeVar("T")


class GeneratorReader(Reader[T]):
    task: GeneratorCall

    def __init__(self, source: GeneratorSource) -> None:
        super().__init__()
        self._source, self._waits = source, source.options.wait
        self._out: deque[T] = deque()
        self._is_stopped = False
        self._opening: Packed | None = None
        self._unread = 0

    def start(self, is_async: bool) -> None:
        try:
            self._source.launch()
        finally:
            self.task = self._source.task
        self.follow()

    def consumed(self) -> int:
        return self._source.items - len(self._out) - self._unread

    def rows(self, stages: Sequence[Stage], now: float) -> list[Row]:
        """The generator counts as busy while its reader waits for it."""
        generator, consumer = super().rows(stages, now)
        return [generator._replace(busy=self.waiting.seconds(now), blocked=consumer.busy), consumer]

    def _is_due(self) -> bool:
        return self.task.source.has_items() or self.task.is_done()

    def _fetch(self, end: type[Exception]) -> Packed | Failure | None:
        """Fill `_out`, or give an item that is still to be opened, or the stream's ending."""
        task = self.task
        if task.source.is_quick:
            task.source.poll()
        was_done = task.is_done()  # first, so that no last item is missed
        found = [] if self._is_stopped else task.source.fetch()
        if isinstance(found, Packed):
            return found
        self._out += found
        self._source.items += len(found)
        if found or not (was_done or self._is_stopped):
            return None
        self._is_stopped = True  # a generator that was abandoned may make one more
        return self.ending(end)

    def _add_opened(self, item: T, problem: BaseException | None) -> Failure | None:
        if problem is None:
            self._out.append(item)
            self._source.items += 1
            return None
        failure = self.task.failure(problem)
        self.stop()
        return failure

    def __next__(self) -> T:
        out, task = self._out, self.task
        while not out:
            if isinstance(found := self._fetch(StopIteration), Packed):
                found = self._add_opened(*found.open())
            if found:
                with found as error:
                    raise error
            if not (out or task.source.is_quick or self._is_due()):
                task.check_blocking()
                task.expect_waiter(None)
                with self.waiting:
                    task.changed.block_until(self._is_due)
        return out.popleft()

    async def __anext__(self) -> T:
        if out := self._out:
            return out.popleft()
        task = self.task
        if waiting.is_loop_held_up():  # items that are always ready must not starve other tasks
            await waiting.yield_to_loop()
        while not out:
            found = self._opening or self._fetch(StopAsyncIteration)
            if isinstance(found, Packed):
                self._opening = found  # for the next call, if this one is cancelled
                opened = await waiting.off_loop(found.open) if found.is_large else found.open()
                self._opening, found = None, self._add_opened(*opened)
            if found:
                with found as error:
                    raise error
            if out:
                break
            if task.source.is_quick:
                await waiting.yield_to_loop()  # the loop's other tasks go first
            else:
                task.expect_waiter(None if current.job or current.worker else running_loop())
                with self.waiting:
                    await task.changed.until(self._is_due)
        return out.popleft()

    def stop(self) -> None:
        self._is_stopped, self._opening = True, None
        super().stop()
        self._source.stop_watching()
        self._unread += len(self._out)
        self._out.clear()

    def _let_go(self) -> None:
        """Nobody will read the rest, nor an error that comes after it."""
        self.task.source.drop_items()
        if type(self.task.outcome) is Failure:
            self.task.outcome.mark_seen()

    def block_until_stopped(self, is_interrupted: bool) -> None:
        if self._waits or not is_interrupted:
            super().block_until_stopped(is_interrupted)
        self._let_go()

    async def wait_stopped(self, is_cancelled: bool) -> None:
        try:
            if self._waits or not is_cancelled:
                await self.task.changed.until(self.task.is_done, defer_cancel=self._waits)
        finally:
            self._let_go()
