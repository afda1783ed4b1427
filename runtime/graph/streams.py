"""A run's CUDA nodes: ordered by events, with their arrays copied between devices.

A CUDA node counts as finished once its kernels are queued. Until a waiter has seen its event, its
arguments are held, later CUDA nodes make their streams wait for that event, and other nodes are
parked. Everything but `concerns` and `_wait` runs within the run's steps.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any

from towline.executors.core.background import errands
from towline.executors.core.call import Call
from towline.executors.core.options import Options
from towline.executors.pool import Pool
from towline.executors.cuda import placement
from towline.executors.cuda.pool import Booking, DevicePool
from towline.graph.nodes import NodeSpec, is_operator
from towline.guards.cuda import devices
from towline.nested import map_leaves

if TYPE_CHECKING:
    from towline.graph.running import Run

_AHEAD = 16  # nodes that may be queued ahead of the GPU; each keeps its arguments' memory


class _Waiter(Call[None]):
    """Waits for one event. Cancelling it would let go of memory that kernels still use."""

    __slots__ = ()

    def cancel(self) -> bool:
        return False


class Streams:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._booked: dict[Call[Any], tuple[int, Booking, object]] = {}
        self._pending: dict[int, tuple[Booking, object]] = {}  # oldest first
        self._parked: list[int] = []
        self._waiter: tuple[Call[Any], int] | None = None

    def _before(self, index: int) -> list[int]:
        schedule = self.run._schedule
        after = [schedule.position[node] for node in schedule.nodes[index].after]
        return [*schedule.reads[index], *after]

    def concerns(self, index: int) -> bool:
        """Whether a node with no options must go through `start`."""
        if self._pending and any(other in self._pending for other in self._before(index)):
            return True
        node = self.run._schedule.nodes[index]
        return is_operator(node.fn) and _first_device(*self.run._arguments(node)) is not None

    def wants_device(self, node: NodeSpec, options: Options, args: Any, kwargs: Any) -> bool:
        if not is_operator(node.fn):
            return False
        has_arrays = devices.current is not None and _first_device(args, kwargs) is not None
        return has_arrays or options.device is not None

    def start(self, index: int, pool: Pool, args: Any, kwargs: Any, options: Options) -> bool:
        """Start or park a node. False if it needs neither a stream nor a wait."""
        events = [self._pending[i][0].event for i in self._before(index) if i in self._pending]
        if not isinstance(pool, DevicePool):
            if events:
                self._parked.append(index)
            return bool(events)
        options = options.copy()
        if options.device is None:
            options.device = _first_device(args, kwargs)
        ahead = len(self._pending) + len(self._booked)
        booking = Booking(events, handed_on=ahead < _AHEAD and options.timeout is None)
        work: Any = self.run._schedule.nodes[index].fn
        fn = partial(_with_copies, work)
        call = self.run._spawn(index, pool, fn, args, kwargs, options, ticket=booking)
        self._booked[call] = index, booking, (args, kwargs)
        return True

    def retire(self, call: Call[Any]) -> None:
        """Take note of any call of the run that is done."""
        if booked := self._booked.pop(call, None):
            index, booking, arguments = booked
            if booking.handed_on and booking.event is not None:
                self._pending[index] = booking, arguments
        elif self._waiter and self._waiter[0] is call:
            del self._pending[self._waiter[1]]
            self._waiter = None
            self.run._apart.extend(self._parked)
            self._parked.clear()
        if self._pending and not self._waiter:
            index, (booking, _) = next(iter(self._pending.items()))
            options, state = Options(name="graph", on_cancel="wait"), (Context(), ())
            arguments = booking, self.run._schedule.nodes[index]
            waiter = _Waiter(errands, _wait, arguments, {}, state, options, self.run._site)
            self._waiter = waiter, index
            self.run._adopt(None, waiter)


def _wait(booking: Booking, node: NodeSpec) -> None:
    try:
        booking.event.synchronize()
    except Exception as error:
        driver = devices.driver()
        driver.broken.setdefault(booking.index, error)
        fault = devices.fault(driver, booking.index)
        fault.add_note(f"On {node.describe()}, or one that ran beside it")
        raise fault from error


def _first_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    found = map(devices.device_of, placement.leaves([*args, *kwargs.values()]))
    return next((index for index in found if index is not None), None)


def _with_copies(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """On a device's worker: bring the arrays here. An operator also gets the host's."""
    from towline.kernels.arrays import to_device

    bring = partial(to_device, index=devices.current_device(), from_host=is_operator(fn))
    return fn(*map_leaves(args, bring), **map_leaves(kwargs, bring))
