"""`LoopTask`: handing out a sequence in chunks, and putting the results back in order."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, cast

from towline.executors.core.call import Part
from towline.executors.core.invoke import NO_KEYWORDS
from towline.executors.core.options import optional_count
from towline.executors.core.outcome import Failure
from towline.executors.core.state import RUNNING, TaskState
from towline.executors.core.task import Task
from towline.guards.context import carriers
from towline.guards.context.snapshot import Snapshot, run_under
from towline.guards.errors import WorkerCrashed, log
from towline.parallel import chunk_sizing, sources
from towline.parallel.chunk_runner import AsyncChunkRunner, ChunkRunner, note_item
from towline.parallel.group import Group
from towline.parallel.options import LoopOptions, Plan
from towline.parallel.progress import Progress
from towline.parallel.watchdog import watchdog_of

NOTHING: Any = object()


class LoopTask(Group):
    def __init__(
        self,
        plan: Plan,
        given: LoopOptions,
        fn: Callable[[Any], Any],
        *,
        keep: bool,
        combine: Callable[[Any, Any], Any] | None = None,
        initial: Any = NOTHING,
    ) -> None:
        super().__init__(plan.target, plan.whole, plan.site)
        self._plan = plan
        timeout = plan.whole.timeout
        self._deadline = None if timeout is None else monotonic() + timeout
        self._grain = optional_count("grain", given.get("grain"))
        whole = bool(given.get("chunked"))
        backend = self.pool.backend
        backend.check_function(fn)
        if (plan.is_per_item or backend.on_loop) and not whole:
            self._grain = 1
        self._keep, self._combine = keep, combine
        self._result: Any = initial if combine else [] if keep else None
        catch = plan.catch and not plan.retries_items  # else the call must fail, to be retried
        make = AsyncChunkRunner if backend.on_loop else ChunkRunner
        self._runner = make(fn, combine, keep=keep, whole=whole, catch=catch, report=False)
        self._fn: Callable[..., Any] | None = None
        self._early: dict[int, tuple[int, list[Any]]] = {}  # results that wait for earlier ones
        self._merged = 0
        self._crashed: set[int] = set()  # items that had their first attempt in a longer chunk
        self._last: tuple[int, float] | None = None  # the latest chunk's size and seconds
        if not self.pool.backend.in_process:
            self.freeze_globals()

    def fit_to_pool(self) -> None:
        plan, backend, runner = self._plan, self.pool.backend, self._runner
        if not runner.whole and plan.part.device is None and backend.must_split(self._items):
            self._grain = 1
        # Results that are reported one by one are also combined here, not in the worker.
        runner.report = (
            plan.catch and not runner.whole and self._grain != 1 and backend.takes_reports
        )
        is_local = backend.in_process and not backend.places_calls  # which looks at the items
        self._shares_items = is_local and not (runner.whole or plan.catch)
        if self._keep and not self._combine:
            runner.results = [None] * len(self._items) if self._shares_items else None
            self._result = runner.results or []
        self._seconds = chunk_sizing.target_seconds(backend.in_process, backend.on_cluster)
        self._watchdog = watchdog_of(backend)

    def launch_over(self, items: Iterable[Any]) -> Task[Any]:
        sequence, rest = sources.as_sequence(items, self._runner.whole, self.site, self._deadline)
        if rest is None:
            return self._launch_over(sequence)

        async def read_and_run() -> Any:
            await sources.read_rest(rest, sequence, self._deadline)
            return await self._launch_over(sequence)

        return cast(Task[Any], read_and_run())  # its caller does nothing but await it

    def _launch_over(self, items: Any) -> Task[Any]:
        self._items, total = items, len(items)
        self.fit_to_pool()
        self._todo = [(0, total, False)] if total else []  # a heap of ranges
        self._left = total  # items in `_todo`
        self._progress = Progress(self._plan.progress, total, self.name(), self.snapshot)
        return self.launch()

    def start_clock(self, elapsed: float = 0.0) -> None:
        """Reading the items has used some of the time, and has been cut short if it used all."""
        if self._deadline is None or self.options.timeout is None:
            return
        if (left := self._deadline - monotonic()) > 0:
            super().start_clock(self.options.timeout - left)
        else:
            self.time_out()

    def advance(self) -> None:
        if self._fn is None:
            self._fn = self.pool.backend.share(self._runner)
        while self.has_room(self._most_chunks()) and self._todo:
            start, stop, singly = heapq.heappop(self._todo)
            end = min(stop, start + (1 if singly or start in self._crashed else self._size()))
            if end < stop:
                heapq.heappush(self._todo, (end, stop, singly))
            self._left -= end - start
            options = self._plan.part
            if self._shares_items and end - start > chunk_sizing.LONG:
                args: tuple[Any, ...] = self._items, start, end
            else:
                args = self._items[start:end], start
            if start in self._crashed:
                options = options.replace(retries=options.retries - 1)
            chunk = self.spawn((start, end), self.pool, self._fn, args, NO_KEYWORDS, options)
            if end - start > 1 and not (self._grain or self._runner.whole):
                self._watchdog.watch(chunk, self.pool.backend, self._seconds)
        if not self.calls and self.phase == RUNNING:
            if self._result is NOTHING:
                raise TypeError("parallel_reduce of no items needs `initial`")
            self.end(self._result)

    def _most_chunks(self) -> int:
        most, pool = self._plan.concurrency, self.pool
        # Long chunks are slow to pickle. If the pool is the real limit, keep the next ones ready.
        long = self._last is not None and self._last[0] >= chunk_sizing.LONG
        return 3 * most if long and most >= pool.size and not pool.backend.in_process else most

    def _size(self) -> int:
        if self._grain or self._last is None:
            return self._grain or 1
        workers, in_process = self._plan.concurrency, self.pool.backend.in_process
        return chunk_sizing.chunk_size(*self._last, self._left, workers, self._seconds, in_process)

    def reaped(self, call: TaskState) -> None:
        self._watchdog.forget(call)

    def collect(self, tag: tuple[int, int], call: Part) -> None:
        start, end = tag
        outcome = call.open()
        reports = [unpack() for unpack in call.reports]
        values = [result if error is None else error for result, error in reports]
        reported = len(values)
        if type(outcome) is not Failure:
            done, seconds, rest = outcome
            self._last = max(done, 1), seconds
            values = values + rest if values else rest
        else:
            error = outcome.take()
            if not self._plan.catch or outcome.cancelled:
                self.locate(tag, error)
                self.fail_with(error)
                return
            if self._runner.report and end - start > 1 and not isinstance(error, WorkerCrashed):
                self._give_back(start, end, singly=True)  # one of them could not be sent
                return
            done = end - start
            if not self._runner.report:
                self.locate(tag, error)
                values = [error] * (1 if self._runner.whole else done)
            elif 0 < reported < done and self._plan.part.retries:
                self._crashed.add(start + reported)
                done = reported
            elif reported < done:
                note_item(error, start + reported)
                values, done = [*values, error], reported + 1
        self._give_back(start + done, end)
        if done:
            self._early[start] = start + done, values
            self._merge()
            self._progress.advance(done)

    def _give_back(self, start: int, end: int, singly: bool = False) -> None:
        if start < end:
            heapq.heappush(self._todo, (start, end, singly))
            self._left += end - start

    def _merge(self) -> None:
        while self._merged in self._early:
            self._merged, values = self._early.pop(self._merged)
            if self._combine:
                run_under(self._state_for(values), self._fold, self._combine, values)
            elif self._keep:
                self._result += values
            else:
                for error in filter(None, values):
                    log().error("an item of %r failed", self.name(), exc_info=error)

    def _state_for(self, values: list[Any]) -> Snapshot:
        # Another process's device is not worth a context here, unless its arrays have come back.
        device = self._plan.part.device if self.pool.backend.in_process else None
        if device is None and not carriers.named("cuda.device"):  # CUDA is not in use
            return self.snapshot
        from towline.executors.cuda import placement

        return placement.for_combining(self.snapshot, device, values)

    def _fold(self, combine: Callable[[Any, Any], Any], values: list[Any]) -> None:
        for value in values:
            self._result = value if self._result is NOTHING else combine(self._result, value)

    def locate(self, tag: tuple[int, int], error: BaseException) -> None:
        start, end = tag
        if not any(
            str(n).startswith(("On item", "While")) for n in getattr(error, "__notes__", ())
        ):
            note_item(error, start if end - start == 1 else f"one of items {start} to {end - 1}")

    def retire(self) -> object:
        try:
            self._progress.close()
        finally:
            references = super().retire(), self._items, self._fn, self._result, self._early
        self._items = self._fn = self._result = self._runner.results = None
        self._early = {}
        return references
