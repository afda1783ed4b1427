"""`Reader`: what the consumer of a stream iterates over."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from time import monotonic, process_time
from typing import Any, TypeVar

from towline.executors.core import waiting
from towline.executors.core.outcome import Failure
from towline.executors.core.task import block_on, follow_parent
from towline.executors.loops.interface import Action
from towline.streams.report import Row, consumer_row, render
from towline.streams.stages import Stage

T = TypeVar("T")


class Reader(Iterator[T], AsyncIterator[T]):
    """The consumer's half of a stream. Only the consumer's thread uses it."""

    task: Any = None  # the `TaskState` that makes the items, from `start` at the latest
    _has_ended = False
    _unfollow: Action | None = None

    def __init__(self) -> None:
        self.waiting = Stopwatch()  # for the next item
        self.began, self._ended_at = monotonic(), math.inf
        self._cpu_at_start, self._cpu_at_end = process_time(), math.inf

    def start(self, is_async: bool) -> None:
        """Start the task, and then call `follow`."""
        raise NotImplementedError

    def follow(self) -> None:
        """The consumer waits for the task from the start."""
        waiting.tell_observer(self.task)
        self._unfollow = follow_parent(self.task)

    def ending(self, end: type[Exception]) -> Failure:
        """What to raise after the last item: the work's error once, or else `end`."""
        had_ended = self._has_ended
        self._note_end()
        if had_ended or type(outcome := self.task.open()) is not Failure:
            raise end
        if isinstance(outcome.error, StopAsyncIteration):  # it would pass for the end
            raise RuntimeError("the task raised StopAsyncIteration") from outcome.take()
        return outcome

    def stop(self) -> None:
        self._note_end()
        self.task.cancel()
        if self._unfollow:
            self._unfollow()

    def block_until_stopped(self, is_interrupted: bool) -> None:
        if not self.task.is_done():
            block_on(self.task, None)

    async def wait_stopped(self, is_cancelled: bool) -> None:
        raise NotImplementedError

    # For the report, on any thread.

    def consumed(self) -> int:
        raise NotImplementedError

    def rows(self, stages: Sequence[Stage], now: float) -> list[Row]:
        busy = now - self.began - self.waiting.seconds(now)
        return [*(stage.row(now) for stage in stages), consumer_row(self.consumed(), busy)]

    def report(self, stages: Sequence[Stage]) -> str:
        now = min(monotonic(), self._ended_at)
        seconds, rows = now - self.began, self.rows(stages, now)
        cpus_used = (min(process_time(), self._cpu_at_end) - self._cpu_at_start) / (seconds or 1)
        for index, stage in enumerate(stages):
            rows[index] = rows[index]._replace(advice=stage.advice(rows[index], cpus_used))
        return render(rows, seconds, cpus_used)

    def _note_end(self) -> None:
        if not self._has_ended:
            self._has_ended, self._ended_at, self._cpu_at_end = True, monotonic(), process_time()


class Stopwatch:
    """Adds up the time inside its `with` blocks. Any thread may read it."""

    _total, _since = 0.0, math.inf

    def __enter__(self) -> None:
        self._since = monotonic()

    def __exit__(self, *exc_info: object) -> None:
        self._total, self._since = self._total + monotonic() - self._since, math.inf

    def seconds(self, now: float) -> float:
        return self._total + max(now - self._since, 0.0)
