"""The reader of a `stream` that has no further stage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextvars import copy_context
from time import monotonic
from typing import Any, TypeVar

from towline.executors.core import waiting
from towline.executors.core.current import current
from towline.executors.core.state import RUNNING
from towline.executors.loops.interface import Action
from towline.executors.loops.running import running_loop
from towline.streams.meter import BLOCKED, IDLE, WORKING
from towline.streams.reader import Reader
from towline.streams.report import Row
from towline.streams.sources import IterableSource
from towline.streams.stages import MapStage, Stage
from towline.streams.task import Alone, StreamTask

T = TypeVar("T")
_SLOW = 0.001  # seconds to read one item


class MapReader(Reader[T]):
    """A plain source is read on the consumer's thread, and an async one by another task."""

    def __init__(self, source: IterableSource, stage: MapStage) -> None:
        super().__init__()
        self.task: StreamTask = stage.task
        self._source, self._stage = source, stage
        self._reading: Iterator[Any] | None = None if source.is_async else source.iterable
        self._window = stage.task.window
        self._fed = self._taken = 0  # an item that was skipped counts as taken
        self._skipped = 0
        self._quiet_until = 0  # until this many are taken, taking one leads to nothing else
        self._yield_at = 0
        self._slow = False
        self._source_seconds = 0.0
        self._room = waiting.Signal()
        self._stop_reading: Action | None = None
        self._is_reading = source.is_async
        self._stopped_reading = waiting.Signal()

    def start(self, is_async: bool) -> None:
        if not is_async:
            self.task.check_plain_block()
        self._stage.begin(self._measure, self._source)
        self.follow()
        if self._reading is None:
            # Not in a task group, which would wrap the consumer's errors in its own.
            self._stop_reading = waiting.require_loop().spawn(self._read_async, copy_context())
        self._read()

    def _measure(self) -> None:
        """Within the task's updates."""
        self._stage.fed = self._fed
        self._stage.measure()
        if self._source.is_async:
            has_room = self._wants_items()
            self._source.meter.set(
                IDLE if not self._is_reading else WORKING if has_room else BLOCKED
            )

    def consumed(self) -> int:
        return self._taken - self._skipped

    def rows(self, stages: Sequence[Stage], now: float) -> list[Row]:
        source, stage, consumer = super().rows(stages, now)
        source = source._replace(items=self._fed)
        if not self._source.is_async:
            consumer = consumer._replace(busy=consumer.busy - self._source_seconds)
            # Nothing is read while the consumer is busy, so the stage then waits for it.
            idle = consumer.busy - stage.busy - stage.queued - stage.held
            stage = stage._replace(blocked=max(stage.blocked, idle))
            source = source._replace(
                busy=self._source_seconds, blocked=now - self.began - self._source_seconds
            )
        return [source, stage, consumer]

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
        if skipped := task.skipped - self._skipped:
            self._skipped += skipped
            self._taken += skipped
        while self._reading and self._wants_items() and task.phase == RUNNING:
            if self._slow and task.out:  # results that are due must not wait for a slow source
                return
            wanted = min(self._window - self._fed + self._taken, task.batch_size)
            began = monotonic()
            try:
                self._slow = self._read_batch(self._reading, wanted, began + _SLOW)
                self._source_seconds += monotonic() - began
            except Exception as error:
                self._reading = None
                task.seal(None if isinstance(error, StopIteration) else error)
            else:
                task.update()

    def _read_batch(self, source: Iterator[Any], wanted: int, deadline: float) -> bool:
        """True if it has stopped early, since the source is slow."""
        task = self.task
        if wanted > 1:
            task.expect_items(deadline)
        add, as_is, is_local = task.inbox.append, task.sent_as_is, task.has_local_batches
        for _ in range(wanted):
            item = next(source)
            self._fed += 1
            if is_local or type(item) in as_is:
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
            async for item in self._source.iterable:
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
        """Or else it is the consumer's turn to take in a call, or to replace a skipped item."""
        task = self.task
        if task.out or task.has_updates_left or task.skipped != self._skipped:
            return True
        return task.is_done()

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
            with self.waiting:
                task.changed.block_until(self._is_due)
            task.run_updates_left()
            if not task.out and task.skipped != self._skipped:
                self._read()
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
            with self.waiting:
                await task.changed.until(self._is_due)
            self._yield_at = self._taken + self._window
            task.run_updates_left()
            if not task.out and task.skipped != self._skipped:
                self._read()
                if waiting.is_loop_held_up():
                    await waiting.yield_to_loop()
        self._quiet_until = min(self._fed - self._window + task.batch_size - 1, self._yield_at)
        return self._take()
