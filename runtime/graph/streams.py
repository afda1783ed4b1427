"""A run's CUDA nodes: ordered by events, with their arrays copied between devices.

A CUDA node counts as finished once its kernels are queued. Until an `_EventWait` has seen its
event, its arguments are held, later CUDA nodes make their streams wait for that event, and other
nodes are parked. Everything in `Streams` but `concerns` runs within the run's updates.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from towline.containers import map_leaves
from towline.executors.core import background
from towline.executors.core.admission import PoolState
from towline.executors.core.options import Options
from towline.executors.core.state import NO_SNAPSHOT, TaskState
from towline.executors.cuda import placement
from towline.executors.cuda.pool import DeviceBackend, DeviceRequest
from towline.graph.nodes import NodeSpec, is_operator
from towline.graph.values import Values
from towline.guards.cuda import devices
from towline.guards.cuda.driver import Driver, Event
from towline.guards.errors import DeviceError
from towline.parallel.group import Group

_AHEAD = 16  # nodes that may be queued ahead of the GPU; each keeps its arguments' memory


class _EventWait(TaskState):
    def cancel(self) -> bool:
        return False  # that would let go of memory which kernels still use

    def run(self, driver: Driver, event: Event, node: NodeSpec) -> None:
        try:
            driver.synchronize(event)
        except DeviceError as error:
            error.add_note(f"On {node.describe()}, or one that ran beside it")
            self.fail(error)
        finally:
            self.end(None)


class Streams:
    _driver: Driver  # once a node has started

    def __init__(self, values: Values, unparked: deque[int]) -> None:
        self._values, self._schedule, self._unparked = values, values.schedule, unparked
        self._started: dict[TaskState, tuple[int, DeviceRequest, object]] = {}
        self._pending: dict[int, tuple[Event, object]] = {}  # oldest first
        self._parked: list[int] = []
        self._wait: tuple[TaskState, int] | None = None

    def _before(self, index: int) -> list[int]:
        schedule = self._schedule
        after = [schedule.position[node] for node in schedule.nodes[index].after]
        return [*schedule.reads[index], *after]

    def concerns(self, index: int) -> bool:
        """Whether a node with no options must go through `start`."""
        if self._pending and any(other in self._pending for other in self._before(index)):
            return True
        fn = self._schedule.nodes[index].fn
        return is_operator(fn) and _first_device(*self._values.arguments(index)) is not None

    def wants_device(self, node: NodeSpec, options: Options, args: Any, kwargs: Any) -> bool:
        if not is_operator(node.fn):
            return False
        return options.device is not None or _first_device(args, kwargs) is not None

    def start(
        self, run: Group, index: int, pool: PoolState, args: Any, kwargs: Any, options: Options
    ) -> bool:
        """Start or park a node. False if it needs neither a stream nor a wait."""
        events = [self._pending[i][0] for i in self._before(index) if i in self._pending]
        if not isinstance(pool.backend, DeviceBackend):
            if events:
                self._parked.append(index)
            return bool(events)
        self._driver = pool.backend.driver
        if options.device is None:
            options = options.replace(device=_first_device(args, kwargs))
        ahead = len(self._pending) + len(self._started)
        request = DeviceRequest(events, synchronize=ahead >= _AHEAD or options.timeout is not None)
        work: Any = self._schedule.nodes[index].fn
        call = run.spawn(index, pool, partial(_with_copies, work), args, kwargs, options, request)
        self._started[call] = index, request, (args, kwargs)
        return True

    def reaped(self, run: Group, call: TaskState) -> None:
        """Take note of any call of the run that is done."""
        if started := self._started.pop(call, None):
            index, request, arguments = started
            if not request.synchronize and request.event is not None:
                self._pending[index] = request.event, arguments
        elif self._wait and self._wait[0] is call:
            del self._pending[self._wait[1]]
            self._wait = None
            self._unparked.extend(self._parked)
            self._parked.clear()
        if self._pending and not self._wait:
            index, (event, _) = next(iter(self._pending.items()))
            wait, node = _EventWait(NO_SNAPSHOT, run.options, run.site), self._schedule.nodes[index]
            self._wait = wait, index
            wait.claim()
            watch = partial(wait.run, self._driver, event, node)
            run.adopt(None, wait, partial(background.submit, watch))


def _first_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    return next(placement.devices_of_arrays([*args, *kwargs.values()]), None)


def _with_copies(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """On a device's worker: bring the arrays here. An operator also gets the host's."""
    from towline.kernels.arrays import to_device

    bring = partial(to_device, index=devices.current_device(), from_host=is_operator(fn))
    return fn(*map_leaves(args, bring), **map_leaves(kwargs, bring))
