"""The first stage of a stream: an iterable, or a generator that `launch.iter` runs on a pool.

In a pipeline, an iterable that may block is read by a generator call too: on a thread of its own,
or as a task of the event loop.
"""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from operator import length_hint
from typing import Any

from towline import pools
from towline.executors.core import background
from towline.executors.core.admission import ShutDown
from towline.executors.core.backend import Backend
from towline.executors.core.current import start_in_scope
from towline.executors.core.invoke import NO_KEYWORDS, name_of
from towline.executors.core.options import Options
from towline.executors.core.outcome import Site, describe_site
from towline.executors.core.state import ABANDONED, RUNNING
from towline.executors.core.timers import Timer
from towline.executors.generators.buffer import Packed
from towline.executors.generators.call import GeneratorCall
from towline.executors.loop_pool import LoopPool
from towline.executors.loops.interface import Action
from towline.executors.loops.running import running_loop
from towline.executors.pool import pool_state
from towline.executors.threads import ThreadPool
from towline.guards.context.snapshot import snapshot
from towline.guards.errors import log
from towline.scopes import scope
from towline.streams.meter import BLOCKED, IDLE, WORKING
from towline.streams.reader import Reader
from towline.streams.report import Row
from towline.streams.stages import MapStage, Stage

_IN_MEMORY = list, tuple, range, str, bytes, dict, set, frozenset, deque
_PATIENCE = 10.0  # seconds
_GRACE = 1.0  # seconds for which the end of a pipeline waits for a source that is blocked
_NEGLECTED = (
    "generator %r, launched at %s, is not being read, and holds a worker of pool %r while other "
    "tasks are queued. If its reader is waiting for one of those, that is a deadlock: run them on "
    "another pool"
)
_LEFT_BEHIND = (
    "the source of the pipeline at %s is blocked, and keeps a thread; it will be closed when it "
    "gives its next item"
)


class Source(Stage):
    site: Site
    task: GeneratorCall | None = None
    is_used = False  # a stream that starts with it has been entered

    def stop(self) -> None:
        super().stop()
        if self.task and self.task.is_done():
            self.task.source.drop_items()

    def _measure(self, has_room: bool) -> None:
        self.meter.set(BLOCKED if self.out or not has_room else IDLE if self.has_ended else WORKING)

    def row(self, now: float) -> Row:
        busy, blocked, _ = self.meter.seconds(now)
        return Row(self.name, self.items, busy=busy, blocked=blocked)

    def advice(self, row: Row, cpus_used: float) -> str:
        return "Have it give only keys, such as paths, and fetch the items in a `map` stage"


class GeneratorSource(Source):
    task: GeneratorCall

    def __init__(
        self,
        target: pools.Target,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Options,
        site: Site,
    ) -> None:
        super().__init__()
        self.target, self.options, self.site = target, options, site
        self.name = options.name or name_of(fn)
        self._parts: Any = fn, args, kwargs, snapshot(), options, site
        self._watchdog: Timer | None = None
        self._is_subscribed = self._is_opening = False

    def launch(self) -> GeneratorCall:
        while True:
            pool = self.target.pool
            call = self.task = GeneratorCall(pool, *self._parts)
            pool.backend.prepare_generator(call)
            try:
                start_in_scope(call, pool.submit)
                break
            except ShutDown:
                if not self.target.follow_name():
                    raise
        self._parts = None
        if not pool.backend.in_process:
            self._watch(None)
        return call

    def _watch(self, before: object) -> None:
        """On any thread. A generator keeps its process, so its reader can deadlock the pool."""
        task, pool = self.task, self.target.pool
        if task.phase > RUNNING:
            return
        progress = self.items, sum(pool.counts.ended.values())
        is_neglected = progress == before and task.reports and not task.changed.watchers
        if is_neglected and pool.stats()["queued"]:
            log().warning(_NEGLECTED, task.name(), describe_site(task.site), pool.name)
        else:
            self._watchdog = Timer(_PATIENCE, partial(self._watch, progress))

    def stop(self) -> None:
        super().stop()
        self.stop_watching()

    def stop_watching(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()

    def backend(self) -> Backend:
        return self.target.pool.backend

    def row(self, now: float) -> Row:
        return super().row(now)._replace(on=self.target.pool.name)

    # In a pipeline.

    def start(self, wake: Action, before: Stage | None) -> None:
        self._wake = wake
        self.launch()

    def advance(self) -> None:
        task = self.task
        while not (self.out or self._is_opening or self.has_ended):
            was_done = task.is_done()  # first, so that no last item is missed
            found = task.source.fetch()
            if isinstance(found, Packed):
                self._is_opening = True
                if found.is_large and running_loop():
                    background.submit(partial(self._open, found, self._wake))
                else:
                    self._open(found, None)
            elif found:
                self.out += found
                self.items += len(found)
            elif was_done:
                self.has_ended = True
            elif not self._subscribe(task, self._wake):
                return

    def _subscribe(self, task: GeneratorCall, wake: Action) -> bool:
        """True if items have come in the meantime."""

        def woken() -> None:  # a new key each time, since `notify` drops each after its call
            self._is_subscribed = False
            wake()

        if not self._is_subscribed:
            self._is_subscribed = True
            task.changed.watchers[woken] = None
        return task.source.has_items()

    def _open(self, packed: Packed, wake: Action | None) -> None:
        item, problem = packed.open()
        if problem is not None:
            self.error, self.has_ended = self.task.failure(problem).take(), True
            self.task.cancel()
        elif not self.has_ended:
            self.out.append(item)
            self.items += 1
        self._is_opening = False
        if wake:
            wake()

    def measure(self) -> None:
        self._measure(True)


class IterableSource(Source):
    """Its window is that of the next stage, which is a `MapStage`."""

    name = "source"
    after: MapStage

    def __init__(self, iterable: Any, site: Site) -> None:
        super().__init__()
        self.site, self._is_in_memory = site, type(iterable) in _IN_MEMORY
        self.is_async = hasattr(iterable, "__aiter__")
        self._given = self.iterable = iterable
        if not self.is_async:
            try:
                self.iterable = iter(iterable)
            except TypeError:
                raise TypeError(f"source must be iterable, not {type(iterable).__name__}") from None
        self._is_subscribed = False

    def prepare(self, in_async_block: bool, stages: Sequence[Stage]) -> None:
        maps = [stage for stage in stages if isinstance(stage, MapStage)]
        if self.is_async and not in_async_block:
            if not hasattr(self.iterable, "__iter__"):  # as another stream has
                raise TypeError("an async source needs `async with` and `async for`")
            self.iterable, self.is_async = iter(self.iterable), False
        if any(stage.task.plan.progress for stage in maps):
            self.total = length_hint(self._given) or None
        self.after, self._given = maps[0], None

    # In a pipeline.

    def start(self, wake: Action, before: Stage | None) -> None:
        self._wake = wake
        if self._is_in_memory:
            return
        own = LoopPool() if self.is_async else ThreadPool(1)
        pool = pool_state(own)
        pool.name = self.name
        read = _read_async if self.is_async else _read
        options = Options(name=self.name, window=self.after.task.window)
        options.recorded = False  # it would span the whole trace
        call = _SourceCall(
            pool, read, (self.iterable,), NO_KEYWORDS, snapshot(), options, self.site
        )
        self.task = call
        try:
            start_in_scope(call, pool.submit)
        finally:
            own.shutdown(wait=False)

    def advance(self) -> None:
        if self.out or self.has_ended:
            return
        if (task := self.task) is None:
            self._read_in_memory(self.after.room())
            return
        task.buffer.set_taken(self.after.fed - self.after.held())
        was_done = task.is_done()  # first, so that no last item is missed
        # A stage with work in hand will ask again, and until then items gather to make a batch.
        if not (self._is_subscribed or self.after.has_work_in_hand()):
            self._is_subscribed = True
            task.changed.watchers[partial(self._woken)] = None  # a new key, as for a generator
        self.out += (found := task.buffer.remove())
        self.items += len(found)
        self.has_ended = was_done

    def _woken(self) -> None:
        self._is_subscribed = False
        self._wake()

    def _read_in_memory(self, wanted: int) -> None:
        try:
            self.out += islice(self.iterable, max(wanted, 0))
        except RuntimeError as error:  # it has changed its size
            self.error = error
        self.items += len(self.out)
        self.has_ended = len(self.out) < wanted

    def close_if_unread(self) -> Any:
        """A call that was cancelled in its queue has not closed it. May return an awaitable."""
        if self.task and self.task.started:
            return None
        close = getattr(self.iterable, "aclose" if self.is_async else "close", None)
        return close() if close else None

    def measure(self) -> None:
        has_room = self.items - self.after.fed + self.after.held() < self.after.task.window
        if self._is_in_memory:
            self.meter.set(IDLE if self.has_ended else BLOCKED)
        else:
            self._measure(has_room and not (self.task and self.task.buffer.has_items()))


class _SourceCall(GeneratorCall):
    def grace(self) -> float:
        return _GRACE

    def abandon(self) -> None:
        super().abandon()
        if self.phase == ABANDONED:
            log().warning(_LEFT_BEHIND, describe_site(self.site))


def _read(items: Iterator[Any]) -> Iterator[Any]:
    """It closes `items` only if it is closed itself, before their end."""
    if isinstance(items, Reader):
        with scope():  # so that a stop ends the wait for the other stream
            yield from items
    else:
        yield from items


async def _read_async(items: Any) -> AsyncIterator[Any]:
    items = aiter(items)
    try:
        async for item in items:
            yield item
    except BaseException:
        if close := getattr(items, "aclose", None):
            await close()
        raise
