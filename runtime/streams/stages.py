"""The stages of a pipeline that come after its source.

A stage is used within its pipeline's updates. The exception is `out`, which the next stage or the
consumer takes from, on any thread.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from time import monotonic
from typing import Any

from towline.executors.core.backend import Backend
from towline.executors.core.cpus import usable_cpus
from towline.executors.core.options import count, seconds
from towline.executors.core.outcome import deliverable, note_also
from towline.executors.core.state import TaskState
from towline.executors.core.timers import Timer
from towline.executors.loops.interface import Action
from towline.guards.context.snapshot import run_under, snapshot
from towline.streams.meter import BLOCKED, IDLE, Meter, Shares
from towline.streams.report import Row, holds_gil
from towline.streams.task import Passing, StreamTask

_PIECE = 64  # items that `unbatch` takes from a batch at a time


class Stage:
    name: str
    task: TaskState | None = None  # what does its work, if anything does
    has_ended = False  # nothing more will be added to `out`
    error: BaseException | None = None  # which follows its last item
    is_sealed = is_stopped = False
    total: int | None = None  # of its items, if that is known beforehand

    def __init__(self) -> None:
        self.out: deque[Any] = deque()
        self.meter = Meter()
        self.items = 0

    def start(self, wake: Action, before: Stage | None) -> None:
        """`wake` asks for an update of the pipeline. Any thread may call it."""

    def room(self) -> int:
        """How many items it can take now."""
        return 0

    def feed(self, items: list[Any]) -> None:
        raise NotImplementedError

    def seal(self, error: BaseException | None) -> None:
        """The stage before it has ended, and all its items have been fed."""
        self.is_sealed, self.error = True, error

    def advance(self) -> None:
        """Add to `out` what can be added without a worker."""

    def refill(self) -> int:
        """How many items must be taken from `out` to make an update worth while."""
        return 1

    def stop(self) -> None:
        """Its items are not wanted any more."""
        self.has_ended = self.is_stopped = True
        self.out.clear()
        if self.task:
            self.task.cancel()

    def backend(self) -> Backend | None:
        return None

    def measure(self) -> None:
        self.meter.set(BLOCKED if self.out else IDLE)

    def row(self, now: float) -> Row:
        return Row(self.name, self.items, blocked=self.meter.seconds(now).blocked)

    def advice(self, row: Row, cpus_used: float) -> str:
        """What to change if it is the bottleneck. `cpus_used` are by this process, on average."""
        return "Move its work into a `map` stage"


class MapStage(Stage):
    task: StreamTask

    def __init__(self, task: StreamTask) -> None:
        super().__init__()
        self.task, self.out, self.name = task, task.out, task.name()
        self.fed = 0
        self._slots = 1
        self._news = 0, 0, 0
        self._began = 0.0

    def start(self, wake: Action, before: Stage | None) -> None:
        self._wake = wake
        self.begin(self._wake_if_changed, before)

    def begin(self, on_advance: Action, before: Stage | None) -> None:
        task = self.task
        self._slots = min(task.plan.concurrency, task.window, task.pool.size)
        self._began, total = monotonic(), before.total if before else None
        self.total = None if task.plan.on_error else total
        task.on_advance = on_advance
        task.start(self.name, total)

    def _wake_if_changed(self) -> None:
        """Within its task's updates. Those that only send what it was fed need no answer."""
        task = self.task
        if (news := (task.finished, task.emitted, task.backing_off())) != self._news:
            self._news = news
            self._wake()

    def held(self) -> int:
        """Items that it has been fed, and that nobody has taken from it."""
        return self.fed - self.task.emitted + len(self.out)

    def has_work_in_hand(self) -> bool:
        return self.task.active_calls() + len(self.task.inbox) >= 2 * self._slots

    def room(self) -> int:
        # Items may be large, so it takes only enough to keep its workers from waiting.
        task = self.task
        free = task.window - self.held()
        if not task.wants_items() or (
            free < task.batch_size and self.out
        ):  # wait for a whole batch
            return 0
        return min(
            free, (2 * self._slots - task.active_calls()) * task.batch_size - len(task.inbox)
        )

    def feed(self, items: list[Any]) -> None:
        self.fed += len(items)
        self.task.add(items)

    def seal(self, error: BaseException | None) -> None:
        self.is_sealed = True
        self.task.seal(error)

    def refill(self) -> int:
        return self.task.batch_size

    def backend(self) -> Backend:
        return self.task.pool.backend

    def measure(self) -> None:
        working = min(self.task.active_calls() / self._slots, 1.0)
        free, task = self.task.window - self.held(), self.task
        is_full = free <= 0 or (self.out and (free < task.batch_size or task.is_done()))
        if working == 1 or not is_full:
            self.meter.set(Shares(working))
        else:
            idle = 1 - working
            self.meter.set(Shares(working, idle) if self.out else Shares(working, 0.0, idle))

    def row(self, now: float) -> Row:
        task, (working, blocked, held) = self.task, self.meter.seconds(now)
        busy = min(task.busy_seconds(now) / self._slots, working)
        parts = self.name, task.finished - task.errors, task.pool.name, self._slots, task.errors
        scale = self._slots / max(
            min(self._slots, self.fed), 1
        )  # a few items fill only a few slots
        handling = min(task.on_error_seconds, working - busy)
        times = (busy + handling) * scale, (working - busy - handling) * scale, blocked, held
        return Row(*parts, *times, cpu=task.cpu_seconds / max(now - self._began, 1e-9))

    def advice(self, row: Row, cpus_used: float) -> str:
        task, slots, cpus = self.task, self._slots, usable_cpus()
        pool, concurrency, backend = task.pool, task.plan.concurrency, task.pool.backend
        if task.on_error_seconds > row.busy / 2 > 0:
            return "Most of that time is in its `on_error`, so make that quicker"
        if backend.on_loop and row.queued > row.busy:
            return "Its items wait for the event loop: it, or other code on the loop, is blocking"
        if row.held > max(row.busy, row.queued) / 2:
            return (
                "Its results wait for slow items before them: "
                f"raise its `window` (now {task.window}), or pass `ordered=False`"
            )
        if row.queued > row.busy and not holds_gil(row, cpus_used):
            return (
                f"Its items mostly wait for pool {pool.name!r}, or are on their way. If other "
                "work has the workers, give it a pool of its own. If not, put `batch` before it"
            )
        if self.fed < slots and task.is_done():
            return "It had fewer items than slots, so give it smaller ones"
        if slots == pool.size:
            more = f"give pool {pool.name!r} more workers (now {pool.size})"
        elif slots < concurrency:
            more = f"raise its `window` (now {task.window})"
        else:
            more = f"raise its `concurrency` (now {concurrency})"
        if backend.on_cluster or backend.places_calls or (slots < cpus and not backend.in_process):
            return more[0].upper() + more[1:]
        if not backend.in_process:
            return (
                f"It has a worker for each CPU, so make it cheaper; or if it mostly waits, {more}"
            )
        if cpus_used > 0.8 * cpus:
            return "Every CPU is in use, so make it cheaper, or move it to a GPU or a cluster"
        if holds_gil(row, cpus_used):
            return (
                f'It keeps one CPU busy: if it is pure Python, pass `on="process"`, or else {more}'
            )
        return f"There are CPUs to spare, so {more}"


class BatchStage(Stage):
    name = "batch"

    def __init__(self, size: int, max_wait: float | None) -> None:
        super().__init__()
        self._size, self._max_wait = count("size", size), seconds("max_wait", max_wait)
        self._gathered: list[Any] = []
        self._errors = 0  # among those
        self._due = math.inf
        self._timer: Timer | None = None

    def start(self, wake: Action, before: Stage | None) -> None:
        self._wake = wake

    def room(self) -> int:
        return self._size - len(self._gathered)

    def feed(self, items: list[Any]) -> None:
        if not self._gathered:
            self._start_clock()
        self._gathered += items
        self._errors += [*map(type, items)].count(Passing)

    def _start_clock(self) -> None:
        if self._max_wait is not None:
            self._due = monotonic() + self._max_wait
            if self._max_wait:
                self._timer = Timer(self._max_wait, self._wake)

    def advance(self) -> None:
        # While the next stage has not taken the last batch, this one may as well go on growing.
        gathered = self._gathered
        if gathered and not self.out:
            if self._errors:  # each keeps its place
                self._emit(next(at for at, item in enumerate(gathered) if type(item) is Passing))
            elif len(gathered) == self._size or self.is_sealed or monotonic() >= self._due:
                self._emit(len(gathered))
        if self.is_sealed and not self._gathered:
            self.has_ended = True

    def _emit(self, length: int) -> None:
        """A batch of that length, or with 0 the error that is first."""
        gathered, self._gathered = self._gathered, self._gathered[length or 1 :]
        self.out.append(gathered[:length] if length else gathered[0])
        self.items += bool(length)
        self._errors -= not length
        if self._timer and not self._gathered:
            self._timer.cancel()

    def stop(self) -> None:
        super().stop()
        self._gathered = []
        if self._timer:
            self._timer.cancel()


class UnbatchStage(Stage):
    name = "unbatch"

    def __init__(self) -> None:
        super().__init__()
        self._state = snapshot()
        self._rest: Iterator[Any] | None = None

    def start(self, wake: Action, before: Stage | None) -> None:
        self._before = before.name if before else ""

    def room(self) -> int:
        return int(self._rest is None and len(self.out) < _PIECE)

    def feed(self, items: list[Any]) -> None:
        [batch] = items
        if type(batch) is Passing:
            self.out.append(batch)
        elif type(batch) in (list, tuple):
            self.out += batch
            self.items += len(batch)
        else:
            self._rest = self._items_of(batch)

    def _items_of(self, batch: Any) -> Iterator[Any]:
        """An iterator is refused since it may block, and this may be an event loop's thread."""
        is_table = isinstance(batch, Mapping) or hasattr(batch, "columns")  # it would give its keys
        is_sized = isinstance(batch, Sized) and getattr(batch, "ndim", 1) != 0
        if isinstance(batch, str | bytes) or is_table or not is_sized:
            raise TypeError(
                f"unbatch needs lists or arrays, but stage {self._before!r} gave an item of type "
                f"{type(batch).__name__}; have it return a list, or make it a generator function"
            )
        yield from batch

    def advance(self) -> None:
        while self._rest and len(self.out) < _PIECE and not self.has_ended:
            piece: list[Any] = []
            try:  # a tensor's rows depend on the grad mode
                run_under(self._state, piece.extend, islice(self._rest, _PIECE))
            except Exception as error:
                if self.error is not None:
                    note_also(error, self.error)
                self.error, self.has_ended = deliverable(error), True
            self.out += piece
            self.items += len(piece)
            if len(piece) < _PIECE:
                self._rest = None
        if self.is_sealed and self._rest is None:
            self.has_ended = True

    def refill(self) -> int:
        return _PIECE // 2

    def stop(self) -> None:
        super().stop()
        self._rest = None
