"""`Pipeline`: the task that moves items from each stage to the next, and its reader.

It is a group whose calls are its stages' tasks. Each update moves what the next stage has room
for, so no thread waits between stages. The consumer takes from the last stage itself.

An error ends its stage and stops those before it. Those after it finish the items that they have,
so the error reaches the consumer in its item's place.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import pairwise, repeat
from typing import Any, TypeVar

from towline.executors.core import waiting
from towline.executors.core.backend import Backend
from towline.executors.core.options import Options
from towline.executors.core.outcome import Failure
from towline.executors.core.state import RUNNING, TaskState
from towline.executors.core.waiting import Signal
from towline.parallel.group import Group
from towline.streams.meter import IDLE
from towline.streams.reader import Reader
from towline.streams.sources import GeneratorSource, IterableSource, Source
from towline.streams.stages import MapStage, Stage, UnbatchStage
from towline.streams.task import Passing

T = TypeVar("T")
_OPTIONS = Options(name="pipeline", on_cancel="wait")
_TURN = 64  # items after which an async consumer sees whether the loop's other tasks need a turn


class Pipeline(Group):
    needs_reader = True
    spares_workers = False

    def __init__(self, source: Source, stages: Sequence[Stage]) -> None:
        maps = [stage for stage in stages if isinstance(stage, MapStage)]
        target = source.target if isinstance(source, GeneratorSource) else maps[0].task.plan.target
        super().__init__(target, _OPTIONS, source.site)
        self._set_aside: list[BaseException] = []  # errors of stages that had been stopped
        self.stages = source, *stages
        self._links = [*pairwise(self.stages)]
        self._has_started = False
        self.start_error: Exception | None = None
        self.changed = Signal(self)
        self.subscribe(self.changed.notify)
        _name_apart(maps)
        passes_errors = False
        for stage in maps:
            passes_errors = stage.task.passes_errors = passes_errors or stage.task.plan.catch
        for before, after in self._links:
            if isinstance(before, MapStage) and isinstance(after, UnbatchStage):
                before.task.list_generators()
        if isinstance(source, GeneratorSource):
            _check_for_deadlock(source, maps)

    def join_pool(self) -> None:
        """Its stages join theirs."""

    def backends(self) -> Sequence[Backend]:
        return [*filter(None, (stage.backend() for stage in self.stages))]

    def _start_stages(self) -> None:
        """The source is last, so that if a pool refuses, nothing has run."""
        self._has_started = True
        for before, stage in (*self._links, (None, self.stages[0])):
            try:
                stage.start(self.update_soon, before)
            except Exception as error:
                self.start_error = error
                self.cancel()
                return
            if task := stage.task:
                self.adopt(stage, task, object)

    def advance(self) -> None:
        if not self._has_started:
            self._start_stages()
        last = self.stages[-1]
        last.advance()
        while self.phase == RUNNING and self._move_items():
            pass
        for stage in self.stages:
            stage.measure()
        if last.has_ended and not self.calls and self.phase == RUNNING:
            if last.error is None:
                self.end(None)
            else:  # not `end`, so that the other stages' errors become notes first
                self.stop(Failure(last.error))
        elif last.out and self.changed.watchers:
            self.changed.notify()

    def _move_items(self) -> bool:
        has_moved = False
        for index, (before, stage) in enumerate(self._links):
            if stage.has_ended:
                continue
            if not before.has_ended:
                before.advance()
            has_ended = before.has_ended  # first, so that no last item is missed
            if (count := len(before.out)) and (count := min(count, stage.room())) > 0:
                stage.feed([*map(deque.popleft, repeat(before.out, count))])
                has_moved = True
            if has_ended and not (before.out or stage.is_sealed or before.task in self.calls):
                error, before.error = before.error, None
                stage.seal(error)
            stage.advance()
            if stage.has_ended:
                self._stop_before(index + 1)
        return has_moved

    def _stop_before(self, position: int) -> None:
        for stage in self.stages[:position]:
            stage.stop()

    def collect(self, tag: Stage, call: TaskState) -> None:
        outcome = call.open()
        if type(outcome) is Failure and not tag.is_stopped and tag.error is None:
            tag.error = outcome.take()
        elif type(outcome) is Failure:
            self._set_aside.append(outcome.take())
        if isinstance(tag, MapStage):  # a source may still have items
            tag.has_ended = True
            self._stop_before(self.stages.index(tag))

    def fail_with_the_rest(self) -> None:
        for stage in self.stages:
            if stage.error is not None:
                self._set_aside.append(stage.error)
            stage.error = None
        while self._set_aside:
            self.fail_with(self._set_aside.pop(0))

    def retire(self) -> object:
        for stage in self.stages:
            stage.meter.set(IDLE)
        self._stop_before(len(self.stages) - 1)
        self.changed.task = None  # a cycle would keep the results alive
        return super().retire()


def _name_apart(stages: list[MapStage]) -> None:
    for stage in stages:
        stage.name = stage.name.rpartition("<locals>.")[2]
    names = [stage.name for stage in stages]
    for index, stage in enumerate(stages):
        if names.count(stage.name) > 1:
            stage.name += f" #{names[: index + 1].count(stage.name)}"


def _check_for_deadlock(source: GeneratorSource, stages: list[MapStage]) -> None:
    pool = source.target.pool
    is_filled = pool.size == 1 and not (pool.backend.in_process or pool.backend.on_cluster)
    if is_filled and any(stage.task.pool is pool for stage in stages):
        raise ValueError(
            f"the generator would keep the only worker of pool {pool.name!r} from the stages "
            "after it; give the pool more workers, or run the generator on a thread"
        )


class PipelineReader(Reader[T]):
    task: Pipeline

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self.task, self._last = pipeline, pipeline.stages[-1]
        self._out = self._last.out
        self._taken = self._update_at = self._yield_at = 0

    def start(self, is_async: bool) -> None:
        task = self.task
        for stage in () if is_async else task.stages:
            if isinstance(stage, MapStage):
                stage.task.check_plain_block()
        task.begin()
        if error := task.start_error:
            task.start_error = None
            raise error
        self.follow()

    def consumed(self) -> int:
        return self._taken

    def _take(self) -> Any:
        result = self._out.popleft()
        self._taken += 1
        if self._taken >= self._update_at or not self._out:
            self._update_at = self._taken + self._last.refill()
            self.task.update()
        return result.error if type(result) is Passing else result

    def _is_due(self) -> bool:
        return bool(self._out) or self.task.is_done()

    def __next__(self) -> T:
        task = self.task
        while not self._out:
            if task.is_done() and not self._out:
                with self.ending(StopIteration) as error:
                    raise error
            task.check_blocking()
            task.expect_waiter(None)
            with self.waiting:
                task.changed.block_until(self._is_due)
        return self._take()  # type: ignore[no-any-return]

    async def __anext__(self) -> T:
        task = self.task
        if self._taken >= self._yield_at:  # results that are always ready must not starve others
            self._yield_at = self._taken + _TURN
            if waiting.is_loop_held_up():
                await waiting.yield_to_loop()
        while not self._out:
            if task.is_done() and not self._out:
                with self.ending(StopAsyncIteration) as error:
                    raise error
            task.expect_waiter(None)
            with self.waiting:
                await task.changed.until(self._is_due)
        return self._take()  # type: ignore[no-any-return]

    def stop(self) -> None:
        super().stop()
        self.task.update(self._last.stop)

    def _close_source(self) -> Any:
        source = self.task.stages[0]
        return source.close_if_unread() if isinstance(source, IterableSource) else None

    def block_until_stopped(self, is_interrupted: bool) -> None:
        super().block_until_stopped(is_interrupted)
        self._close_source()

    async def wait_stopped(self, is_cancelled: bool) -> None:
        await self.task.changed.until(self.task.is_done, defer_cancel=True)
        if closing := self._close_source():
            await closing
