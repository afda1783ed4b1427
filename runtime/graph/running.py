"""`Run`: one execution of a schedule.

Plain nodes are run by *runners*: calls on the thread pool that take ready nodes off a shared stack,
so that a node costs no task of its own. A node with options does get one. That, and the starting of
runners, is done in the group's updates.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from functools import partial
from time import monotonic, process_time
from types import CoroutineType
from typing import Any

from towline import pools
from towline.executors.core.admission import ShutDown
from towline.executors.core.backend import Backend
from towline.executors.core.current import current
from towline.executors.core.invoke import NO_KEYWORDS, recorded, run_coroutine, run_to_end
from towline.executors.core.options import Options
from towline.executors.core.outcome import Failure, Site, deliverable
from towline.executors.core.state import RUNNING, TaskState
from towline.executors.core.task import Task
from towline.executors.core.timers import Timer
from towline.executors.pool import Pool
from towline.graph.cluster import Cluster
from towline.graph.schedule import Schedule
from towline.graph.streams import Streams
from towline.graph.values import Values
from towline.guards.context.snapshot import context_copier, settable_values
from towline.guards.cuda import devices
from towline.guards.errors import note
from towline.guards.profiler import records
from towline.parallel.group import Group
from towline.parallel.progress import Progress, ProgressOption, checked_progress

_RUNNER, _PREPARING = -1, -2  # tags; that of a node's task is the node's position
_TURN = 0.01  # seconds after which a runner lets other queued work have its thread
_POLL = 0.01  # seconds between looks at whether the runners are blocked
_PATIENCE = 1.0
_OPTIONS = Options(name="graph", on_cancel="wait")


def more_runners(runners: int, cpu_share: float, stalled: float) -> int:
    """More than the CPUs only cost memory, unless the nodes are waiting and not computing."""
    return 2 * runners if cpu_share < 0.5 else runners + (stalled >= _PATIENCE)


class Run(Group):
    spares_workers = False

    def __init__(
        self,
        shape: Callable[[list[Any]], Any],
        site: Site,
        places: Iterable[str | Pool] = (),
        progress: ProgressOption = False,
        runners: int | None = None,
    ) -> None:
        """`places` has the pools that nodes name."""
        super().__init__(pools.Target("thread"), _OPTIONS, site)
        self._shape, self._table = shape, pools.table_here()
        self._apart: deque[int] = deque()  # ready, but not for a runner
        self._cluster: Cluster | None = None
        self._runners = 0
        self._most_runners = runners or self.pool.parallelism()
        self._may_grow = not runners and not self.pool.sized_by_user
        self._watchdog: Timer | None = None
        self._progress_option = checked_progress(progress)
        self._prepare: Callable[[], Values] | None = None
        self._backends = [self._table.find(on).backend for on in places]
        if remote := next((each for each in self._backends if not each.in_process), None):
            self.freeze_globals()
            self.process_state = remote.process_state()

    def launch_with(self, values: Values) -> Task[Any]:
        self._use(values, self._progress_option)
        return self.launch()

    def launch_after(self, prepare: Callable[[], Values]) -> Task[Any]:
        """The first call of the run is `prepare`, which would take too long on an event loop."""
        self._use(Values(Schedule([], []), {}), False)
        self._prepare = prepare
        return self.launch()

    def _use(self, values: Values, progress: ProgressOption) -> None:
        self._values, self._schedule = values, values.schedule
        self._streams = Streams(values, self._apart)
        total = len(self._schedule.nodes) - len(self._schedule.inputs)
        self._progress = Progress(progress, total, "graph", self.snapshot)
        self._count = partial(self._progress.advance, 1) if progress else None

    # On a runner's thread.

    def _run_nodes(self) -> None:
        assert current.job is not None
        flag, schedule, finish = current.job.flag, self._schedule, self._values.finish
        ready, values = self._values.ready, self._values.of
        nodes, reads, simple = schedule.nodes, schedule.reads, schedule.simple
        fresh, state = context_copier(copy_context()), settable_values()
        turn_ends = monotonic() + _TURN
        while not flag[0]:
            try:
                index = ready.pop()
            except IndexError:
                return
            node = nodes[index]
            if node.placement or (devices.current and self._streams.concerns(index)):
                self._apart.append(index)
                self.update()
                continue
            if ready and self._runners < self._most_runners:
                self.update()
            elif ready and self._may_grow and not self._watchdog:
                self.update(self._start_watching)
            fn: Any = node.fn
            self.script_globals = self.process_state = None  # it may set those for later nodes
            try:
                if simple[index] and not records.ceiling:  # `run_to_end` in line
                    value = (inner := fresh()).run(fn, *[values[i] for i in reads[index]])
                    if type(value) is CoroutineType:
                        value = inner.run(run_coroutine, value)
                elif records.ceiling:
                    value = fresh().run(
                        recorded, node.name, None, fn, *self._values.arguments(index), "node"
                    )
                else:
                    value = fresh().run(run_to_end, fn, *self._values.arguments(index))
            except BaseException as error:
                error = deliverable(error)
                self.locate(index, error)
                raise error
            finish(index, value)
            del value
            for swap, held in state:  # what one node sets must not reach the next
                swap(held)
            if self._count:
                self.update(self._count)
            if monotonic() > turn_ends:
                if self.pool.queue:
                    return
                turn_ends = monotonic() + _TURN

    # Within updates.

    def advance(self) -> None:
        if prepare := self._prepare:
            self._prepare = None
            self.spawn(_PREPARING, self.pool, prepare, (), NO_KEYWORDS, _OPTIONS)
        self._set_apart()
        while self.has_room(math.inf) and self._apart:
            self._start_node_on_its_pool(self._apart.popleft())
        for _ in range(min(len(self._values.ready), self._most_runners - self._runners)):
            self.spawn(_RUNNER, self.pool, self._run_nodes, (), NO_KEYWORDS, _OPTIONS)
            self._runners += 1
        if not self.calls and self.phase == RUNNING:
            self.end(self._shape([self._values.of[index] for index in self._schedule.outputs]))

    def _set_apart(self) -> None:
        """Take the nodes that have options off the top of the stack, which saves them a runner."""
        ready = self._values.ready
        while True:
            try:
                index = ready.pop()
            except IndexError:
                return
            if not self._schedule.nodes[index].placement:
                ready.append(index)
                return
            self._apart.append(index)

    def _start_node_on_its_pool(self, index: int) -> None:
        while True:
            named = self._table.by_name.copy()
            try:
                return self._start_node(index)
            except ShutDown:
                if named == self._table.by_name:  # else its pool may have just been replaced
                    raise

    def _start_node(self, index: int) -> None:
        node = self._schedule.nodes[index]
        on, options = node.placement or (None, Options(name=node.name, on_cancel="wait"))
        assert node.fn is not None
        try:
            args, kwargs = self._values.arguments(index)
            if on is None:
                on = "cuda" if self._streams.wants_device(node, options, args, kwargs) else "thread"
            pool, request = self._table.find(on), None
            if pool.backend.in_process:
                self.script_globals = self.process_state = None  # as for a runner's node
            if self._streams.start(self, index, pool, args, kwargs, options):
                return
            if pool.backend.on_cluster:
                self._cluster = self._cluster or Cluster(self._values, self._table)
                args, kwargs, request = self._cluster.prepare(index, pool)
            self.spawn(index, pool, node.fn, args, kwargs, options, request)
        except Exception as error:
            self.locate(index, error)
            raise

    def reaped(self, call: TaskState) -> None:
        self._streams.reaped(self, call)

    def collect(self, tag: int | None, call: TaskState) -> None:
        outcome = call.open()
        if type(outcome) is Failure:
            self.locate(tag, outcome.error)
            self.fail_with(outcome.take())
        elif tag == _RUNNER:
            self._runners -= 1
        elif tag == _PREPARING:
            self._use(outcome, self._progress_option)
        elif tag is not None:
            self._values.finish(tag, outcome)
            if self._cluster:
                self._cluster.release(tag)
            if self._count:
                self._count()

    def locate(self, tag: int | None, error: BaseException) -> None:
        if tag is not None and tag >= 0:
            note(error, f"On {self._schedule.nodes[tag].describe()}")

    def _start_watching(self) -> None:
        if not self._watchdog and self.phase == RUNNING:
            now = monotonic()
            self._watchdog = Timer(_POLL, partial(self._watch, now, process_time(), now))

    # On any thread.

    def _watch(self, looked: float, cpu: float, moved: float) -> None:
        now, used, values = monotonic(), process_time(), self._values
        if values.moved or now - moved > 2 * _PATIENCE:
            values.moved, moved = False, now
        if values.ready and self._runners >= self._most_runners:
            wanted = more_runners(self._runners, (used - cpu) / (now - looked), now - moved)
            if wanted > self._most_runners:
                self._most_runners, moved = min(wanted, self.pool.size), now
                self.update()
        if self.phase == RUNNING and self._most_runners < self.pool.size:
            self._watchdog = Timer(_POLL, partial(self._watch, now, used, moved))

    def backends(self) -> Sequence[Backend]:
        return self._backends

    def retire(self) -> object:
        if self._watchdog:
            self._watchdog.cancel()
        try:
            self._progress.close()
        finally:
            references = super().retire(), self._values.of, self._cluster, self._prepare
        self._values.of, self._cluster, self._prepare = [], None, None
        return references
