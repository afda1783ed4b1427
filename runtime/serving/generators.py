"""The reader's half of `launch.iter`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from towline.executors.core import waiting
from towline.executors.core.admission import ShutDown
from towline.executors.core.current import current, start_in_scope
from towline.executors.core.options import Options
from towline.executors.core.outcome import Failure, Site, describe_site
from towline.executors.core.state import RUNNING
from towline.executors.core.timers import Timer
from towline.executors.generators.buffer import Packed
from towline.executors.generators.call import GeneratorCall
from towline.executors.loops.running import running_loop
from towline.guards.context.snapshot import snapshot
from towline.guards.errors import log
from towline.parallel.stream_handle import Reader
from towline.pools import Target

T = TypeVar("T")
_PATIENCE = 10.0  # seconds
_NEGLECTED = (
    "generator %r, launched at %s, is not being read, and holds a worker of pool %r while other "
    "tasks are queued. If its reader is waiting for one of those, that is a deadlock: run them on "
    "another pool"
)


class GeneratorReader(Reader[T]):
    task: GeneratorCall

    def __init__(
        self,
        target: Target,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Options,
        site: Site,
    ) -> None:
        self._target, self._waits = target, options.wait
        self._parts: Any = fn, args, kwargs, snapshot(), options, site
        self._out: deque[T] = deque()
        self._is_stopped = False
        self._opening: Packed | None = None
        self._fetches = 0
        self._watchdog: Timer | None = None

    def start(self, is_async: bool) -> None:
        while True:
            pool = self._target.pool
            call = GeneratorCall(pool, *self._parts)
            pool.backend.prepare_generator(call)
            try:
                self.task = call
                start_in_scope(call, pool.submit)
                break
            except ShutDown:
                if not self._target.follow_name():
                    raise
        self._parts = None
        self.follow()
        if not pool.backend.in_process:
            self._watch(None)

    def _watch(self, before: object) -> None:
        """On any thread. A generator keeps its process, so its reader can deadlock the pool."""
        task, pool = self.task, self._target.pool
        if task.phase > RUNNING:
            return
        progress = self._fetches, sum(pool.counts.ended.values())
        is_neglected = progress == before and task.reports and not task.changed.watchers
        if is_neglected and pool.stats()["queued"]:
            log().warning(_NEGLECTED, task.name(), describe_site(task.site), pool.name)
        else:
            self._watchdog = Timer(_PATIENCE, partial(self._watch, progress))

    def _is_due(self) -> bool:
        return self.task.source.has_items() or self.task.is_done()

    def _fetch(self, end: type[Exception]) -> Packed | Failure | None:
        """Fill `_out`, or give an item that is still to be opened, or the stream's ending."""
        task = self.task
        self._fetches += 1
        if task.source.is_quick:
            task.source.poll()
        was_done = task.is_done()  # first, so that no last item is missed
        found = [] if self._is_stopped else task.source.fetch()
        if isinstance(found, Packed):
            return found
        self._out += found
        if found or not (was_done or self._is_stopped):
            return None
        self._is_stopped = True  # a generator that was abandoned may make one more
        return self.ending(end)

    def _add_opened(self, item: T, problem: BaseException | None) -> Failure | None:
        if problem is None:
            self._out.append(item)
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
                await task.changed.until(self._is_due)
        return out.popleft()

    def stop(self) -> None:
        self._is_stopped, self._opening = True, None
        super().stop()
        if self._watchdog:
            self._watchdog.cancel()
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
