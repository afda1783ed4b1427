"""`StreamTask`: the running half of a stream. Items are fed in, and their outcomes come out.

Each item is a call, unless the pool takes *batches*. Quick items then share a call: any on
threads, and those of built-in types on processes. A batch that stalls gives up its results so far
and its unstarted items, so it holds back neither. Its last item's outcome is the call's own, and
the earlier results are `Part.earlier`.
"""

from __future__ import annotations

import heapq
import inspect
import math
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from itertools import repeat
from time import monotonic
from typing import Any

from towline.executors.core.backend import Batches
from towline.executors.core.call import Part
from towline.executors.core.current import callers_loop
from towline.executors.core.finalizers import do_nothing
from towline.executors.core.invoke import NO_KEYWORDS
from towline.executors.core.options import Options, optional_count
from towline.executors.core.outcome import Failure, deliverable
from towline.executors.core.state import RUNNING, TaskState
from towline.executors.core.timers import Timer
from towline.executors.core.waiting import Signal
from towline.executors.loops.interface import Action
from towline.executors.loops.running import running_loop
from towline.guards.context.snapshot import run_under
from towline.guards.errors import DeviceError, RuntimeClosed, WorkerCrashed, note
from towline.guards.profiler import records
from towline.parallel import chunk_sizing
from towline.parallel.chunk_runner import note_item
from towline.parallel.group import Group
from towline.parallel.options import Plan
from towline.parallel.progress import Progress
from towline.streams.listing import Listing

_WINDOW = 64
_STALL = 0.008  # seconds between looks for batches that are slow to run or to fill


class Run:
    """Consecutive items that are sent together, and how far they have come."""

    __slots__ = ("answered", "items", "looks", "options", "start")

    def __init__(self, start: int, items: list[Any], options: Options) -> None:
        self.start, self.items, self.options = start, items, options
        self.answered = 0
        self.looks = 0  # how often it has been found under way

    def __lt__(self, other: Run) -> bool:
        return self.start < other.start


class Alone:
    """An item that cannot be in a batch."""

    def __init__(self, item: object) -> None:
        self.item = item


class Passing:
    """In a pipeline: an error that takes its item's place, and that no later stage is given."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class StreamTask(Group):
    needs_reader = True
    passes_errors = False  # its items or its results may be `Passing`
    on_advance: Action = do_nothing
    _progress: Progress | None = None

    def __init__(
        self, plan: Plan, fn: Callable[[Any], Any], ordered: bool, window: int | None
    ) -> None:
        super().__init__(plan.target, plan.whole, plan.site)
        self.plan, self._ordered = plan, ordered
        self.window = optional_count("window", window) or max(_WINDOW, plan.given_concurrency or 0)
        self._originals: dict[int, Any] = {}  # for `on_error`, of items that may be sent as copies
        self._packed = 0
        self._share(fn)
        self.batch_size = 1
        self.inbox: deque[Any] = deque()  # items that have no call yet
        self._is_watched = False
        self._expected_until = 0.0
        self.has_updates_left = False  # to the consumer
        self._returned: list[Run] = []  # a heap of those that are to be sent again
        self._next = 0  # the index of the first in `inbox`
        self._failed_at = math.inf  # no later item need start
        self._early: dict[int, list[Any] | Failure] = {}
        self.emitted = 0  # items that have been added to `out`, or skipped in their turn
        self.skipped = 0
        self.finished = self.errors = 0  # in any order
        self._busy = self.cpu_seconds = self.on_error_seconds = 0.0
        self._sealed = False
        self._last: BaseException | None = None
        self.out: deque[Any] = deque()  # results, in the order they are due
        self.changed = Signal(self)
        self.subscribe(self.changed.notify)

    def _share(self, fn: Callable[[Any], Any]) -> None:
        plan, pool = self.plan, self.pool
        pool.backend.check_function(fn)
        self._fn: Any = pool.backend.share(fn)
        self._is_shared = self._fn is not fn
        # When the pool is the tighter limit, it gets every item at once and can send them ahead.
        self._limit = plan.concurrency if plan.concurrency < pool.size else math.inf
        self._use_batches(None if plan.is_per_item or records.ceiling else pool.backend.batches())
        self._largest = max(self.window // min(plan.concurrency, pool.size), 1)

    def _use_batches(self, batches: Batches | None) -> None:
        self.batches = batches
        self._batch_fn: Any = batches and batches.runner(self._fn)
        self.has_local_batches = batches is not None and batches.is_local
        self._keeps_originals = callable(self.plan.on_error) and not self.has_local_batches
        self.sent_as_is = (
            batches.sent_as_is if batches and not self._keeps_originals else frozenset()
        )

    def start(self, name: str, total: int | None) -> None:
        plan = self.plan
        if name != self.name():
            self.options, plan.part = self.options.replace(name=name), plan.part.replace(name=name)
        self._in_batch = plan.part.replace(is_batch=True, retries=0)
        if (
            records.ceiling
        ):  # each item is a record, in a profile that began after `stream(...)` too
            records.join_callbacks(self.snapshot[0], [self.snapshot[0], copy_context()])
            self._use_batches(None)
        if plan.progress:
            self._progress = Progress(plan.progress, total, name, self.snapshot)
        self.begin()

    def check_plain_block(self) -> None:
        """Before a `with` block, which cannot let an event loop run."""
        if self.pool.backend.on_loop and callers_loop(self.loop) in (None, running_loop()):
            raise TypeError("a stage with on='loop' needs `async with` and `async for`")

    def fit_to_pool(self) -> None:
        self._share(self._fn.func if self._is_shared else self._fn)

    def list_generators(self) -> None:
        """If its function is a generator function, make each result a list of what that yields."""
        fn = self._fn.func if self._is_shared else self._fn
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            self._share(Listing(fn))

    # Taking items in.

    def packed(self, item: object) -> object:
        """What to add to `inbox` for `item`. The next `update` sends it."""
        if self._keeps_originals:
            self._originals[self._packed] = item
            self._packed += 1
        packed = type(item) is not Passing and self.batches and self.batches.pack(item)
        return packed[0] if packed else Alone(item)

    def add(self, items: list[Any]) -> None:
        if self.has_local_batches and not self.passes_errors:
            self.inbox += items
        else:
            self.inbox += [it if type(it) in self.sent_as_is else self.packed(it) for it in items]
        self.update()

    def wants_items(self) -> bool:
        return self.phase == RUNNING and self._failed_at == math.inf

    def expect_items(self, until: float) -> None:
        """Send the items that are added by then soon, even if their source blocks meanwhile."""
        self._expected_until = until
        if not self._is_watched:
            self._watch()

    def seal(self, error: BaseException | None = None) -> None:
        """The source has ended. Its error, if any, follows the results of what it gave."""
        self.update(partial(self._seal, error))

    def _seal(self, error: BaseException | None) -> None:
        self._sealed, self._last = True, error

    # Sending them.

    def advance(self) -> None:
        while self.has_room(self._limit) and (run := self._next_run()):
            if type(run.items[0]) is Passing:
                self._originals.pop(run.start, None)
                self._emit(run.start, run.items)
            elif run.start < self._failed_at:
                fn = self._batch_fn if run.options.is_batch else self._fn
                self.spawn(run, self.pool, fn, (*run.items,), NO_KEYWORDS, run.options)
                if len(run.items) > 1 and not self._is_watched:
                    self._watch()
        if self._sealed and not (self.calls or self.inbox or self._returned):
            self.end(None if self._last is None else Failure(self._last))
        self.on_advance()

    def _next_run(self) -> Run | None:
        if self._returned:
            run = heapq.heappop(self._returned)
            self._give_back(run, self.batch_size)
            return run
        inbox, start = self.inbox, self._next
        if not inbox:
            return None
        if type(inbox[0]) is Alone:
            self._next += 1
            return Run(start, [inbox.popleft().item], self.plan.part)
        items = [*map(deque.popleft, repeat(inbox, min(len(inbox), self.batch_size)))]
        if Alone in (kinds := [*map(type, items)]):
            inbox.extendleft(reversed(items[kinds.index(Alone) :]))
            del items[kinds.index(Alone) :]
        self._next += len(items)
        return Run(start, items, self._in_batch)

    def _give_back(self, run: Run, keep: int) -> None:
        """Take all but the first `keep` items from `run`, to send them again."""
        if rest := run.items[keep:]:
            heapq.heappush(self._returned, Run(run.start + keep, rest, self._in_batch))
            del run.items[keep:]

    # Batches that stall.

    def _watch(self) -> None:
        self._is_watched = True
        Timer(_STALL, partial(self.update, self._look))

    def _look(self) -> None:
        self._is_watched = False  # first, so that whoever feeds an item after this sees it
        batches = [(call, run) for call, run in self.calls.items() if len(run.items) > 1]
        for call, run in batches:
            run.looks += 1
            if run.looks > 1 and self.batches and len(run.items) > run.answered + 1:
                self.batch_size = 1
                self.batches.split(call, partial(self._split, call))
        has_more = any(len(run.items) > run.answered + 1 for _, run in batches)
        if (has_more or monotonic() < self._expected_until) and self.phase == RUNNING:
            self._watch()

    def _split(self, call: TaskState, earlier: list[Any]) -> None:
        """The batch has these results, and runs at most one more item."""

        def take() -> None:
            if (run := self.calls.get(call)) and self.phase == RUNNING:
                self._answer(run, earlier)
                self._give_back(run, run.answered + 1)

        self.update_soon(take)

    # Taking outcomes in.

    def reap_soon(self, call: TaskState) -> None:
        """A consumer that is waiting does this itself, which saves waking a second thread."""
        if self.changed.watchers and self.phase == RUNNING and self.batch_size > 1:
            self.update_later(partial(self.reap, call))
            self.has_updates_left = True
            self.changed.notify()
            if not self._is_watched:  # in case that consumer never comes back
                self._watch()
        else:
            super().reap_soon(call)

    def run_updates_left(self) -> None:
        if self.has_updates_left:
            self.has_updates_left = False
            self.update()

    def collect(self, tag: Run, call: Part) -> None:
        last, outcome = 0, call.open()
        if tag.options.is_batch:
            earlier, seconds = call.earlier
            last = len(earlier)
            self._answer(tag, earlier)
            self._busy += seconds
            self.cpu_seconds += call.cpu_seconds
            if seconds:
                self.batch_size = chunk_sizing.batch_size(last + 1, seconds, self._largest)
            self._give_back(tag, max(last + 1, tag.answered))
            if last < tag.answered:  # `_split` has seen it
                return
        elif call.started:
            self._busy += call.seconds or monotonic() - call.started
        index, item = tag.start + last, tag.items[last]
        if type(outcome) is not Failure:
            self._emit_results(index, [outcome])
        elif tag.options is self._in_batch and self._is_retried(outcome):
            outcome.mark_seen()
            options = self._in_batch.replace(retries=self.plan.part.retries - 1)
            heapq.heappush(self._returned, Run(index, [item], options))
        else:
            self.locate(tag, outcome.error, last)
            self._emit_failure(index, outcome, item, self._is_fault_of_pool(call, outcome.error))

    def _is_fault_of_pool(self, call: Part, error: BaseException) -> bool:
        """`on_error` must not drop every item because no worker can run any."""
        is_ours = isinstance(error, WorkerCrashed | RuntimeClosed | DeviceError)
        return is_ours and (not call.started or self.pool.backend.is_disconnected())

    def _is_retried(self, failure: Failure) -> bool:
        return self.plan.part.retries > 0 and type(failure.error) is WorkerCrashed

    def _answer(self, run: Run, earlier: list[Any]) -> None:
        fresh, start = earlier[run.answered :], run.start + run.answered
        run.answered += len(fresh)
        if self.has_local_batches or tuple not in map(type, fresh):
            if fresh:
                self._emit_results(start, fresh)
            return
        assert self.batches
        for index, packed in enumerate(fresh, start):
            result, error = self.batches.open(packed)
            if error is None:
                self._emit_results(index, [result])
            else:
                self.locate(run, error, index - run.start)
                self._emit_failure(index, self.failure(error), run.items[index - run.start])

    def _emit_results(self, index: int, results: list[Any]) -> None:
        if self._originals:
            for each in range(index, index + len(results)):
                self._originals.pop(each, None)
        self._count(len(results))
        self._emit(index, results)

    def _emit_failure(
        self, index: int, failure: Failure, item: object, is_fatal: bool = False
    ) -> None:
        self.errors += 1
        self._count(1)
        item, on_error = self._originals.pop(index, item), self.plan.on_error
        if self.plan.catch and not failure.cancelled:
            error = failure.take()
            return self._emit(index, [Passing(error) if self.passes_errors else error])
        if on_error and not (failure.cancelled or is_fatal):
            began = monotonic()
            try:
                failure.mark_seen()
                if callable(on_error):
                    run_under(self.snapshot, _handle, on_error, item, failure)
                return self._emit(index, [])
            except Exception as error:
                note(error, f"Raised by `on_error`, for item {index}")
                failure = Failure(deliverable(error))
            finally:
                self.on_error_seconds += monotonic() - began
        self._failed_at = min(self._failed_at, index)
        self._emit(index, failure)

    def _count(self, finished: int) -> None:
        self.finished += finished
        if self._progress:
            self._progress.advance(finished)

    def _emit(self, index: int, outcomes: list[Any] | Failure) -> None:
        """An empty list stands for one item that is skipped."""
        self._early[index if self._ordered else self.emitted] = outcomes
        while self.emitted in self._early and self.phase == RUNNING:
            due = self._early.pop(self.emitted)
            if isinstance(due, Failure):
                self.fail_with(due.take())
            else:
                self.out += due
                self.emitted += len(due) or 1  # second, so that the window never looks too empty
                self.skipped += not due
                if self.changed.watchers:
                    self.changed.notify()

    def busy_seconds(self, now: float) -> float:
        """Of all its calls, on any thread."""
        calls = self.calls.copy()
        running = self.pool.backend.activities() if calls else {}
        begun = [each.began for call, each in running.items() if call in calls and each.began]
        return self._busy + sum(max(now - began, 0.0) for began in begun)

    def locate(self, tag: Run, error: BaseException, offset: int | None = None) -> None:
        offset = min(tag.answered, len(tag.items) - 1) if offset is None else offset
        item = tag.items[offset]
        if tag.options.is_batch and self.batches:
            item = self.batches.unpack(item)
        note_item(error, tag.start + offset, item)

    def fail_with_the_rest(self) -> None:
        for outcome in self._early.values():
            if isinstance(outcome, Failure):
                self.fail_with(outcome.take())
        if self._last is not None:
            self.fail_with(self._last)

    def retire(self) -> object:
        early, self._early = self._early, {}
        if self._progress:
            self._progress.close()
        references: tuple[object, ...] = super().retire(), early, self.inbox, self._returned
        references += self._fn, self._batch_fn, self._originals, self._last
        self.inbox, self._returned, self._originals = deque(), [], {}
        self._fn = self._batch_fn = self._last = None
        self.on_advance = do_nothing
        self.changed.task = None  # a cycle would keep the results alive
        return references


def _handle(
    on_error: Callable[[Any, BaseException], object], item: object, failure: Failure
) -> None:
    """As in an `except` block, so that `logging.exception` works, and a new error has a context."""
    try:
        raise failure.take()
    except BaseException:
        on_error(item, failure.take())
    finally:
        del failure  # the traceback leads here
