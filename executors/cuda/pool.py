"""`DevicePool`: threads that each drive one CUDA stream.

Each device has a lane, which is a thread pool of its own. Admission and counts are the pool's.
A worker queues a task's kernels on its stream and then sleeps until the stream has run them, so
the arguments stay alive, and the slot taken, for as long as the GPU uses them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from functools import partial
from time import monotonic
from typing import Any

from towline.executors.core.call import Call
from towline.executors.core.options import count
from towline.executors.pool import Pool
from towline.executors.core.task import Failure
from towline.executors.cuda import placement
from towline.executors.threads import ThreadPool, Worker
from towline.guards.context.carriers import Carrier
from towline.guards.context.snapshot import Snapshot, active_carriers
from towline.guards.cuda import devices
from towline.guards.cuda.devices import Devices
from towline.guards.errors import DeviceError


class Booking:
    """A call's device, and what its stream must wait for."""

    __slots__ = ("after", "event", "handed_on", "index", "recorded")

    def __init__(self, after: Iterable[Any] = (), handed_on: bool = False) -> None:
        self.index = -1
        self.after = list(after)  # events
        self.recorded: int | None = None  # the device whose queued work `after` already covers
        self.handed_on = handed_on  # the launcher takes `event`, and nobody waits on the host
        self.event: Any = None


class DevicePool(Pool):
    """Runs tasks on CUDA devices. A task is done when the GPU has finished its work."""

    def __init__(
        self,
        devices: Iterable[Any] | None = None,
        *,
        streams: int = 2,
        max_queued: int | None = None,
    ) -> None:
        self._driver, self._indices = _resolve(devices)
        self._streams = count("streams", streams)
        super().__init__(len(self._indices) * self._streams, 0, max_queued)

    def _reset(self) -> None:
        super()._reset()
        self._lanes = {index: _Lane(self._driver, index, self._streams) for index in self._indices}
        self._loads = dict.fromkeys(self._indices, 0)

    def _place(self, call: Call[Any]) -> None:
        pass  # `_submit` has seen to it

    def _submit(self, call: Call[Any], admitted: bool = False) -> None:
        driver, state = self._driver, call._snapshot
        if driver is not devices.current:
            raise DeviceError("this DevicePool's devices are no longer the ones in force")
        arguments = (*call._args, *call._kwargs.values())
        index = placement.required(call._options.device, arguments, state)
        if index is not None and index not in self._lanes:
            mine = ", ".join(f"cuda:{i}" for i in self._indices)
            raise DeviceError(f"the task needs cuda:{index}, but pool {self._label!r} has {mine}")
        booking = call._ticket = call._ticket or Booking()
        here = driver.get_device()
        # Here and now, so that it does not wait for later work too. Another device is left to the
        # worker, since selecting it may block for as long as it takes to make its context.
        if here is not None and here == placement.value_in(state, driver.device):
            try:
                booking.after.extend(map(driver.record, _streams_on(driver, state, here)))
                booking.recorded = here
            except Exception:  # the device has failed, which the worker will report
                pass
        with self._lock:
            if index is None:
                index = placement.least_busy(self._loads, driver.broken)
            booking.index = index
            self._loads[index] += 1
        try:
            super()._submit(call, admitted)
        except BaseException:
            self._unbook(booking)
            raise

    def _sets_apart(self, items: Any) -> bool:
        found = map(devices.device_of, placement.leaves(items))
        return isinstance(items, list | tuple) and len(set(found) - {None}) > 1

    def _unbook(self, booking: Booking) -> None:
        with self._lock:
            self._loads[booking.index] -= 1

    def _enqueue(self, call: Call[Any]) -> None:
        if booking := call._ticket:  # or its time has already run out
            self._lanes[booking.index]._enqueue(call)

    def _retire(self, call: Call[Any], started: bool) -> None:
        self._unbook(call._ticket)
        lane = self._lanes[call._ticket.index]
        if not started and lane._queue.dropped_one():
            lane._kick()
        super()._retire(call, started)

    def _start(self) -> None:
        for lane in self._lanes.values():
            lane._start()

    def _stop_workers(self) -> None:
        for lane in self._lanes.values():
            lane._close()

    def _join(self, timeout: float | None) -> None:
        for lane in self._lanes.values():
            lane._join(timeout)

    def _worker_count(self) -> int:
        return sum(lane._worker_count() for lane in self._lanes.values())

    def _stats(self) -> dict[str, int]:
        failed = sum(index in self._driver.broken for index in self._indices)
        return {**super()._stats(), "devices": len(self._indices), "failed_devices": failed}


def _resolve(given: Any) -> tuple[Devices, list[int]]:
    driver = devices.driver()
    if given is None:
        given = range(driver.count())
    elif isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"devices must be a list, such as [{given!r}], or None for all")
    indices = list(dict.fromkeys(map(devices.index_of, given)))
    if not indices:
        raise ValueError("a DevicePool needs at least one device; pass None for all")
    return driver, indices


def _streams_on(driver: Devices, state: Snapshot, index: int) -> list[Any]:
    """The caller's current streams on a device: CuPy's, and torch's if that is another."""
    own = dict(placement.value_in(state, driver.streams, ())).get(index)
    streams = [own or driver.default_stream(index)]
    if carrier := devices.torch_streams_of(driver):
        theirs = carrier.stream_on(placement.value_in(state, carrier, ()), index)
        found = theirs and driver.as_stream(theirs)
        if found and found[1] != streams[0]:
            streams.append(found[1])
    return streams


class _Lane(ThreadPool):
    def __init__(self, driver: Devices, index: int, size: int) -> None:
        super().__init__(size)
        self._label = f"cuda:{index}"
        self.driver, self.index = driver, index
        # Streams outlive their workers, because CuPy's pool keeps memory for each stream.
        self.spare: deque[Any] = deque()

    def _new_worker(self) -> Worker:
        return _StreamWorker(self)


class _StreamWorker(Worker):
    def __init__(self, lane: _Lane) -> None:
        super().__init__(lane)
        self.lane, self.driver, self.index = lane, lane.driver, lane.index
        self.stream: Any = None

    def _main(self) -> None:
        try:
            super()._main()
        finally:
            if self.stream:
                self.lane.spare.append(self.stream)

    def prepare(self) -> None:
        if self.index not in self.driver.broken:
            self.driver.set_device(self.index)
            try:
                self.stream = self.lane.spare.pop()
            except IndexError:
                self.stream = self.driver.new_stream()

    def execute(self, call: Call[Any]) -> None:
        call._started = monotonic()
        outcome: object = None
        if self.index not in self.driver.broken:
            try:
                outcome = self._queue_work(call)
            except Exception as error:
                outcome = call._failure(error)
            try:
                booking = call._ticket
                booking.event = self.driver.record(self.stream)
                if not booking.handed_on or type(outcome) is Failure:
                    booking.event.synchronize()
            except Exception as error:  # only a fault of the device fails these
                self.driver.broken.setdefault(self.index, error)
        if self.index in self.driver.broken:
            if type(outcome) is Failure:
                outcome.look()
            outcome = call._failure(devices.fault(self.driver, self.index))
        call._end(outcome)
        del call, outcome  # as in `Call._run`

    def _queue_work(self, call: Call[Any]) -> object:
        driver, index, stream = self.driver, self.index, self.stream
        booking, caller = call._ticket, call._snapshot
        theirs = placement.value_in(caller, driver.device)
        for device in {index, theirs} - {booking.recorded, None}:
            if device not in driver.broken:
                with driver.on(device):
                    booking.after += map(driver.record, _streams_on(driver, caller, device))
        for event in booking.after:
            stream.wait_event(event)
        streams = placement.value_in(caller, driver.streams, ())
        values: dict[Carrier, Any] = {
            driver.device: index,
            driver.streams: devices.with_stream(streams, index, stream),
        }
        if torch_streams := devices.torch_streams_of(driver):
            handles = placement.value_in(caller, torch_streams, ())
            values[torch_streams] = torch_streams.including(handles, index, stream)
        call._snapshot = placement.replaced(caller, index, values)
        consumers = _streams_on(driver, caller, index)
        with driver.allocating(partial(_order_reuse, driver, index, stream, consumers)):
            outcome = call._run()
        if torch_streams:
            torch_streams.lend(placement.leaves([outcome]), handles)
        elif active_carriers() and devices.torch_streams_of(driver):
            # The task has just imported torch, which therefore used the default stream.
            stream.wait_event(driver.record(driver.default_stream(index)))
        return outcome


def _order_reuse(driver: Devices, index: int, owner: Any, consumers: list[Any]) -> None:
    """A result is being freed: its stream must not write there until its readers have finished."""
    if index not in driver.broken:
        with driver.on(index):
            for stream in {*consumers, driver.get_stream(index)} - {owner}:
                owner.wait_event(driver.record(stream))
