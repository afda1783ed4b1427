"""`Run`: one execution of a schedule.

Plain nodes are run by *lanes*: tasks on the thread pool that take ready nodes off a shared stack,
so that a node costs no task of its own. Whichever thread finishes a node readies its followers,
with single operations on lists and no lock. A node with options gets a task of its own; that, and
the starting of lanes, is done in the group's steps.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from time import monotonic, process_time
from types import CoroutineType
from typing import Any

from towline import runtimes
from towline.executors.core.call import Call
from towline.executors.cpus import usable_cpus
from towline.executors.core.current import here
from towline.executors.core.invoke import deliverable, recorded, run_coroutine
from towline.executors.core.options import Options
from towline.executors.core.pool import Pool
from towline.executors.core.task import RUNNING, Failure, Site, Task, in_user_thread
from towline.executors.core.timers import Timer, after
from towline.graph.cluster import Cluster
from towline.graph.nodes import NodeSpec
from towline.graph.schedule import Schedule
from towline.graph.streams import Streams
from towline.guards.context import carriers
from towline.guards.context.carriers import Settable
from towline.guards.context.snapshot import active_carriers, detach, run_under
from towline.guards.cuda import devices
from towline.guards.errors import note
from towline.guards.profiler import records
from towline.parallel.group import Group
from towline.parallel.progress import Progress, ProgressOption

_LANE = -1  # a lane's tag; a node's task has the node's position
_TURN = 0.01  # seconds after which a lane lets other queued work have its thread
_LOOK = 0.01  # seconds between looks at whether the lanes are blocked
_PATIENCE = 1.0


def more_lanes(lanes: int, cpu_share: float, stalled: float) -> int:
    """Lanes beyond the CPUs only cost memory, unless the nodes are waiting and not computing."""
    return 2 * lanes if cpu_share < 0.5 else lanes + (stalled >= _PATIENCE)


class Run(Group[Any]):
    _spares = False

    def __init__(
        self,
        schedule: Schedule,
        inputs: dict[str, Any],
        shape: Callable[[list[Any]], Any],
        site: Site,
        progress: ProgressOption = False,
        lanes: int | None = None,
    ) -> None:
        pool = runtimes.pool_for("thread")
        super().__init__(pool, Options(name="graph", on_cancel="wait"), site)
        self._schedule, self._shape = schedule, shape
        self._runtime = runtimes.here_and_now()
        self._lane_options = Options(name="graph", on_cancel="wait")
        self._values: list[Any] = [None] * len(schedule.nodes)
        self._waits, self._readers = schedule.countdowns()
        self._ready = schedule.roots.copy()
        self._apart: deque[int] = deque()  # ready, but not for a lane
        self._streams = Streams(self)
        self._cluster: Cluster | None = None
        self._lanes = 0
        self._most_lanes = lanes or (pool._size if pool._sized else usable_cpus())
        self._may_grow = not lanes and not pool._sized
        self._watchdog: Timer | None = None
        self._moved = True  # a node has finished since the watchdog last looked
        self._progress = Progress(progress, len(schedule.nodes) - len(schedule.inputs), "graph")
        self._counting = bool(progress)
        for index in reversed(schedule.inputs):
            self._finish(index, inputs[schedule.nodes[index].name])
        self._ready.sort(reverse=True)

    def _finish(self, index: int, value: object) -> None:
        schedule, values = self._schedule, self._values
        if schedule.kept[index]:
            values[index] = value
        for other in schedule.reads[index]:
            readers = self._readers[other]
            if readers is None or readers.pop():
                values[other] = None
        for other in schedule.followers[index]:
            waits = self._waits[other]
            if waits is None or waits.pop():
                self._ready.append(other)
        self._moved = True

    def _count(self) -> None:
        run_under(self._snapshot, self._progress.advance, 1)

    def _arguments(self, node: NodeSpec) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values, position = self._values, self._schedule.position
        return node.arguments(lambda other: values[position[other]])

    # On a lane's thread.

    def _lane(self) -> None:
        assert here.job is not None
        flag, ready, values, schedule = here.job._flag, self._ready, self._values, self._schedule
        nodes, reads, simple, finish = schedule.nodes, schedule.reads, schedule.simple, self._finish
        context = copy_context()
        fresh: Callable[[], Context] = context.copy
        if any(context.get(var) is not None for var, _ in carriers.rewritten):
            fresh = lambda: detach(context.copy())  # noqa: E731
        state = [(c.swap, c.capture()) for c in active_carriers() if isinstance(c, Settable)]
        turn_ends = monotonic() + _TURN
        while not flag[0]:
            try:
                index = ready.pop()
            except IndexError:
                return
            node = nodes[index]
            if node.placement or (devices.current and self._streams.concerns(index)):
                self._apart.append(index)
                self._step(_nothing)
                continue
            if ready and self._lanes < self._most_lanes:
                self._step(_nothing)
            elif ready and self._may_grow and not self._watchdog:
                self._step(self._start_watching)
            fn: Any = node.fn
            try:
                if simple[index] and not records.ceiling:
                    value = (inner := fresh()).run(fn, *[values[i] for i in reads[index]])
                    if type(value) is CoroutineType:
                        value = inner.run(run_coroutine, value)
                else:
                    value = fresh().run(self._call_node, node)
            except BaseException as error:
                error = deliverable(error)
                self._explain(index, error)
                raise error
            finish(index, value)
            del value
            for swap, held in state:  # what one node sets must not reach the next
                swap(held)
            if self._counting:
                self._step(self._count)
            if monotonic() > turn_ends:
                if self._pool._queue:
                    return
                turn_ends = monotonic() + _TURN

    def _call_node(self, node: NodeSpec) -> Any:
        assert node.fn is not None
        args, kwargs = self._arguments(node)
        if records.ceiling:
            value = recorded(node.name, None, node.fn, args, kwargs, "node")
        else:
            value = node.fn(*args, **kwargs)
        return run_coroutine(value) if type(value) is CoroutineType else value

    # Within steps.

    def _advance(self) -> None:
        self._sort_out()
        while self._apart and self._state == RUNNING:
            self._start_node(self._apart.popleft())
        for _ in range(min(len(self._ready), self._most_lanes - self._lanes)):
            self._spawn(_LANE, self._pool, self._lane, (), {}, self._lane_options)
            self._lanes += 1
        if not self._calls and self._state == RUNNING:
            self._end(self._shape([self._values[index] for index in self._schedule.outputs]))

    def _sort_out(self) -> None:
        """Take the nodes that have options off the top of the stack, which saves them a lane."""
        while True:
            try:
                index = self._ready.pop()
            except IndexError:
                return
            if not self._schedule.nodes[index].placement:
                self._ready.append(index)
                return
            self._apart.append(index)

    def _pool_named(self, on: str | Pool) -> Pool:
        if isinstance(on, Pool):
            return on
        return self._runtime._pools.get(on) or self._runtime._make(on)

    def _start_node(self, index: int) -> None:
        node = self._schedule.nodes[index]
        on, options = node.placement or (None, Options(name=node.name, on_cancel="wait"))
        assert node.fn is not None
        try:
            args, kwargs = self._arguments(node)
            if on is None:
                on = "cuda" if self._streams.wants_device(node, options, args, kwargs) else "thread"
            pool, ticket = self._pool_named(on), None
            if self._streams.start(index, pool, args, kwargs, options):
                return
            if pool._is_remote:
                self._cluster = self._cluster or Cluster(self)
                args, kwargs, ticket = self._cluster.prepare(index, pool)
            self._spawn(index, pool, node.fn, args, kwargs, options.copy(), ticket=ticket)
        except Exception as error:
            self._explain(index, error)
            raise

    def _reap(self, call: Call[Any]) -> None:
        self._streams.retire(call)
        super()._reap(call)

    def _collect(self, tag: int | None, call: Call[Any]) -> None:
        outcome = call._open()
        if type(outcome) is Failure:
            self._explain(tag, outcome.error)
            self._fail(outcome.look())
        elif tag == _LANE:
            self._lanes -= 1
        elif tag is not None:
            self._finish(tag, outcome)
            if self._cluster:
                self._cluster.release(tag)
            if self._counting:
                self._count()

    def _explain(self, tag: int | None, error: BaseException) -> None:
        if tag is not None and tag != _LANE:
            note(error, f"On {self._schedule.nodes[tag].describe()}")

    def _start_watching(self) -> None:
        if not self._watchdog and self._state == RUNNING:
            now = monotonic()
            self._watchdog = after(_LOOK, partial(self._watch, now, process_time(), now))

    def _watch(self, looked: float, cpu: float, moved: float) -> None:
        now, used = monotonic(), process_time()
        if self._moved or now - moved > 2 * _PATIENCE:
            self._moved, moved = False, now
        if self._ready and self._lanes >= self._most_lanes:
            wanted = more_lanes(self._lanes, (used - cpu) / (now - looked), now - moved)
            if wanted > self._most_lanes:
                self._most_lanes, moved = min(wanted, self._pool._size), now
                in_user_thread(partial(self._step, _nothing))
        if self._state == RUNNING and self._most_lanes < self._pool._size:
            self._watchdog = after(_LOOK, partial(self._watch, now, used, moved))

    def _about_to_wait(self, loop: Any) -> None:
        for on in self._schedule.places if here.blocked else ():
            self._pool_named(on)._check_blocking()
        super()._about_to_wait(loop)

    def _ended(self, started: bool) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        self._progress.close()
        self._values, self._cluster = [], None
        del self._streams.run  # a cycle would keep the result alive
        super()._ended(started)


def start_run(
    schedule: Schedule,
    inputs: dict[str, Any],
    shape: Callable[[list[Any]], Any],
    site: Site,
    progress: ProgressOption,
) -> Task[Any]:
    return Run(schedule, inputs, shape, site, progress)._launch_now()


def _nothing() -> None:
    pass
