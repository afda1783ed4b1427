"""`Loop`: handing out a sequence in chunks, and putting the results back in order."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from time import monotonic
from typing import Any

from towline.executors.core.call import Call
from towline.executors.core.options import optional_count
from towline.executors.core.task import RUNNING, Failure
from towline.executors.core.timers import Timer, after
from towline.guards.context.snapshot import run_under
from towline.guards.errors import WorkerCrashed, log
from towline.parallel import chunk_sizing
from towline.parallel.chunk_runner import ChunkRunner, locate
from towline.parallel.group import Group
from towline.parallel.options import LoopOptions, Plan
from towline.parallel.progress import Progress

NOTHING: Any = object()


class Loop(Group[Any]):
    def __init__(
        self,
        plan: Plan,
        given: LoopOptions,
        fn: Callable[[Any], Any],
        items: Any,
        *,
        keep: bool,
        combine: Callable[[Any, Any], Any] | None = None,
        initial: Any = NOTHING,
    ) -> None:
        super().__init__(plan.pool, plan.whole, plan.site)
        self._plan = plan
        self._grain = optional_count("grain", given.get("grain"))
        whole = bool(given.get("chunked"))
        if plan.item_timeout is not None and not whole:
            self._grain = 1  # a clock for each item means a call for each item
        self._items = chunk_sizing.as_sequence(items, whole)
        self._total = len(self._items)
        if not whole and plan.part.device is None and plan.pool._sets_apart(self._items):
            self._grain = 1
        self._keep, self._combine = keep, combine
        self._result: Any = initial if combine else [] if keep else None
        # Results that are reported one by one are also combined here, not in the worker.
        report = plan.catch and not whole and self._grain != 1 and plan.pool._takes_reports
        self._runner = ChunkRunner(
            fn, combine, keep=keep, whole=whole, catch=plan.catch, report=report
        )
        self._fn: Callable[..., Any] | None = None
        self._todo = [(0, self._total, False)] if self._total else []  # a heap of ranges
        self._left = self._total  # items in `_todo`
        self._early: dict[int, tuple[int, list[Any]]] = {}  # results that wait for earlier ones
        self._merged = 0
        self._crashed: set[int] = set()  # items that had their first attempt in a longer chunk
        self._last: tuple[int, float] | None = None  # the latest chunk's size and seconds
        self._target = (
            chunk_sizing.ON_THREADS if plan.pool._in_process else chunk_sizing.ON_PROCESSES
        )
        if plan.pool._is_remote:
            self._target = chunk_sizing.ON_CLUSTERS
        self._watchdog: Timer | None = None
        self._progress = Progress(given.get("progress", False), self._total, self._name())

    def _advance(self) -> None:
        if self._fn is None:
            self._fn = self._pool._share(self._runner)
        while self._todo and len(self._calls) < self._lanes() and self._state == RUNNING:
            start, stop, singly = heapq.heappop(self._todo)
            end = min(stop, start + (1 if singly or start in self._crashed else self._size()))
            if end < stop:
                heapq.heappush(self._todo, (end, stop, singly))
            self._left -= end - start
            args, runner = (self._items[start:end], start), self._runner
            options = self._plan.part
            if start in self._crashed:
                options = options.copy()
                options.retries -= 1
            self._spawn((start, end), self._pool, self._fn, args, {}, options, runner.report)
            if end - start > 1 and not (self._grain or runner.whole or self._watchdog):
                self._watchdog = after(self._target, self._watch)
        if not self._calls and self._state == RUNNING:
            if self._result is NOTHING:
                raise TypeError("parallel_reduce of no items needs `initial`")
            self._end(self._result)

    def _lanes(self) -> int:
        lanes = self._plan.concurrency
        # Long chunks are slow to pickle. If the pool is the real limit, keep the next ones ready.
        long = self._last is not None and self._last[0] >= chunk_sizing.LONG
        return (
            2 * lanes
            if long and lanes >= self._pool._size and not self._pool._in_process
            else lanes
        )

    def _size(self) -> int:
        if self._grain or self._last is None:
            return self._grain or 1
        return chunk_sizing.chunk_size(
            *self._last, self._left, self._plan.concurrency, self._target
        )

    def _watch(self) -> None:
        """Items may be far dearer than those measured: an overdue chunk hands back its rest."""
        self._watchdog = after(self._target, self._watch)
        overdue = monotonic() - 2 * self._target
        several = False
        for call, (start, end) in self._calls.copy().items():
            several = several or end - start > 1
            if end - start > 1 and call._born < overdue:
                call._give_way()
        if self._state != RUNNING or not (several or self._todo):
            self._watchdog.cancel()
            self._watchdog = None

    def _collect(self, tag: tuple[int, int], call: Call[Any]) -> None:
        start, end = tag
        outcome = call._open()
        values = [self._pool._open_report(report) for report in call._reports or ()]
        reported = len(values)
        if type(outcome) is not Failure:
            done, seconds, rest = outcome
            self._last = max(done, 1), seconds
            values += rest
        else:
            error = outcome.look()
            if not self._plan.catch or outcome.cancelled:
                self._explain(tag, error)
                self._fail(error)
                return
            if self._runner.report and end - start > 1 and not isinstance(error, WorkerCrashed):
                self._give_back(start, end, singly=True)  # one of them could not be sent
                return
            done = end - start
            if not self._runner.report:
                self._explain(tag, error)
                values = [error] * (1 if self._runner.whole else done)
            elif 0 < reported < done and self._plan.part.retries:
                self._crashed.add(start + reported)
                done = reported
            elif reported < done:
                locate(error, start + reported)
                values, done = [*values, error], reported + 1
        self._give_back(start + done, end)
        if done:
            self._early[start] = start + done, values
            self._merge()
            run_under(self._snapshot, self._progress.advance, done)

    def _give_back(self, start: int, end: int, singly: bool = False) -> None:
        if start < end:
            heapq.heappush(self._todo, (start, end, singly))
            self._left += end - start

    def _merge(self) -> None:
        while self._merged in self._early:
            self._merged, values = self._early.pop(self._merged)
            if self._combine:
                run_under(self._snapshot, self._fold, self._combine, values)
            elif self._keep:
                self._result += values
            else:
                for error in filter(None, values):
                    log().error("an item of %r failed", self._name(), exc_info=error)

    def _fold(self, combine: Callable[[Any, Any], Any], values: list[Any]) -> None:
        for value in values:
            self._result = value if self._result is NOTHING else combine(self._result, value)

    def _explain(self, tag: tuple[int, int], error: BaseException) -> None:
        start, end = tag
        if not any(
            str(n).startswith(("On item", "While")) for n in getattr(error, "__notes__", ())
        ):
            locate(error, start if end - start == 1 else f"one of items {start} to {end - 1}")

    def _ended(self, started: bool) -> None:
        self._progress.close()
        self._items = self._fn = self._result = None
        self._early.clear()
        super()._ended(started)
