"""`DevicePool`: threads that each drive one CUDA stream.

Each device has a queue and threads of its own. Admission and counts are the pool's. A worker queues
a task's kernels on its stream and then sleeps until the stream has run them, so the arguments stay
alive, and the slot taken, for as long as the GPU uses them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

from towline.executors.core.admission import PoolState
from towline.executors.core.backend import Backend
from towline.executors.core.call import Call
from towline.executors.core.options import count
from towline.executors.core.outcome import Failure
from towline.executors.core.queue import CallQueue
from towline.executors.cuda import placement
from towline.executors.pool import Pool, WorkerSettings
from towline.executors.threads import ThreadBackend, ThreadWorker
from towline.guards.context.carriers import Carrier
from towline.guards.context.snapshot import Snapshot, active_carriers
from towline.guards.cuda import devices
from towline.guards.cuda.devices import Devices
from towline.guards.cuda.snapshots import value_in, with_values
from towline.guards.errors import DeviceError


class DevicePool(Pool):
    """Runs tasks on CUDA devices. A task is done when the GPU has finished its work.

    A task gets the device of its `device` option, else that of its arrays, else that of the
    enclosing guard, else the least busy one.

    Args:
        devices: Indices, names such as "cuda:1", or CuPy's or torch's devices. The default is all.
        streams: The tasks that run at once on each device, each on a stream of its own.
        max_queued: With this many more tasks unfinished, a launch raises `Overloaded`.

    Raises:
        DeviceError: If CUDA or one of the devices is missing.

    Example:
        >>> from towline.testing import simulated_devices
        >>> with simulated_devices(2), towline.DevicePool([1]) as pool:
        ...     towline.launch.options(on=pool)(towline.current_device).result()
        1
    """

    def __init__(
        self,
        devices: Iterable[Any] | None = None,
        *,
        streams: int = 2,
        max_queued: int | None = None,
    ) -> None:
        driver, indices = _resolve(devices)
        streams = count("streams", streams)
        backend = partial(DeviceBackend, driver=driver, indices=indices, streams=streams)
        size = len(indices) * streams
        super().__init__(PoolState(type(self).__name__, backend, size, max_queued=max_queued))


class DeviceRequest:
    """A call's device, and what its stream must wait for."""

    __slots__ = ("after", "event", "index", "recorded", "synchronize")

    def __init__(self, after: Iterable[Any] = (), synchronize: bool = True) -> None:
        self.index: int | None = None
        self.after = list(after)  # events
        self.recorded: int | None = None  # the device whose queued work `after` already covers
        self.synchronize = synchronize  # else the launcher takes `event`, and waits for it itself
        self.event: Any = None


class DeviceBackend(Backend):
    places_calls = True

    def __init__(self, pool: PoolState, driver: Devices, indices: list[int], streams: int) -> None:
        self.driver, self._pool = driver, pool
        pool.observers += (self._retire,)
        self._calls: dict[int, set[Call]] = {index: set() for index in indices}  # unfinished
        self._threads = {
            index: ThreadBackend(
                pool,
                CallQueue(),
                streams,
                WorkerSettings(),
                # Streams outlive their workers, because CuPy's pool keeps memory for each stream.
                partial(_StreamWorker, driver=driver, index=index, spare_streams=deque()),
            )
            for index in indices
        }

    def place(self, call: Call) -> None:
        driver, state = self.driver, call.snapshot
        if driver is not devices.current:
            raise DeviceError("this DevicePool's devices are no longer the ones in force")
        index = placement.required(call.options.device, (*call.args, *call.kwargs.values()), state)
        if index is not None and index not in self._threads:
            mine = ", ".join(f"cuda:{i}" for i in self._threads)
            raise DeviceError(
                f"the task needs cuda:{index}, but pool {self._pool.name!r} has {mine}"
            )
        request = call.request = call.request or DeviceRequest()
        request.index, selected = index, driver.get_device()
        # Now, so that it does not wait for later work too. Another device is left to the worker,
        # since selecting it may block for as long as it takes to make its context.
        if selected is not None and selected == value_in(state, driver.device):
            try:
                request.after.extend(map(driver.record, _streams_on(driver, state, selected)))
                request.recorded = selected
            except Exception:  # the device has failed, which the worker will report
                pass

    def submit(self, call: Call) -> None:
        if request := call.request:  # or a shutdown has cancelled it already
            if request.index is None:
                loads = {index: len(calls) for index, calls in self._calls.items()}
                request.index = placement.least_busy(loads, self.driver.broken)
            self._calls[request.index].add(call)
            self._threads[request.index].submit(call)

    def _retire(self, call: Call) -> None:
        if (request := call.request) and call in self._calls.get(request.index, ()):
            self._calls[request.index].discard(call)
            if not call.started:
                self._threads[request.index].queue.note_stale(self.wake)

    def promote(self, call: Call) -> None:
        if request := call.request:
            self._threads[request.index].promote(call)

    def must_split(self, items: Any) -> bool:
        found = map(devices.device_of, placement.leaves(items))
        return isinstance(items, list | tuple) and len(set(found) - {None}) > 1

    def wake(self) -> None:
        for threads in self._threads.values():
            threads.wake()

    def running(self) -> list[Call]:
        return [call for threads in self._threads.values() for call in threads.running()]

    def worker_count(self) -> int:
        return sum(threads.worker_count() for threads in self._threads.values())

    def start(self) -> None:
        for threads in self._threads.values():
            threads.start()

    def stop(self) -> None:
        for threads in self._threads.values():
            threads.stop()

    def join(self, timeout: float | None) -> None:
        for threads in self._threads.values():
            threads.join(timeout)

    def stats(self) -> dict[str, int]:
        failed = sum(index in self.driver.broken for index in self._threads)
        return {"devices": len(self._threads), "failed_devices": failed}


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
    own = dict(value_in(state, driver.streams, ())).get(index)
    streams = [own or driver.default_stream(index)]
    if carrier := devices.torch_streams_of(driver):
        theirs = carrier.stream_on(value_in(state, carrier, ()), index)
        found = theirs and driver.as_stream(theirs)
        if found and found[1] != streams[0]:
            streams.append(found[1])
    return streams


class _StreamWorker(ThreadWorker):
    def __init__(
        self, backend: ThreadBackend, driver: Devices, index: int, spare_streams: deque[Any]
    ) -> None:
        super().__init__(backend)
        self.driver, self.index, self.spare_streams = driver, index, spare_streams
        self.stream: Any = None

    def close(self) -> None:
        super().close()
        if self.stream:
            self.spare_streams.append(self.stream)

    def prepare(self) -> None:
        if self.index not in self.driver.broken:
            self.driver.set_device(self.index)
            try:
                self.stream = self.spare_streams.pop()
            except IndexError:
                self.stream = self.driver.new_stream()

    def execute(self, call: Call) -> object:
        outcome: object = None
        if self.index not in self.driver.broken:
            try:
                outcome = self._queue_work(call)
            except Exception as error:
                outcome = call.failure(error)
            try:
                request = call.request
                request.event = self.driver.record(self.stream)
                if request.synchronize or type(outcome) is Failure:
                    request.event.synchronize()
            except Exception as error:  # only a fault of the device fails these
                self.driver.broken.setdefault(self.index, error)
        if self.index in self.driver.broken:
            if type(outcome) is Failure:
                outcome.take()
            outcome = call.failure(devices.fault(self.driver, self.index))
        try:
            return outcome
        finally:
            del call, outcome  # as in `Call.run`

    def _queue_work(self, call: Call) -> object:
        driver, index, stream = self.driver, self.index, self.stream
        request, caller = call.request, call.snapshot
        theirs = value_in(caller, driver.device)
        for device in {index, theirs} - {request.recorded, None}:
            if device not in driver.broken:
                with driver.on(device):
                    request.after += map(driver.record, _streams_on(driver, caller, device))
        for event in request.after:
            stream.wait_event(event)
        streams = value_in(caller, driver.streams, ())
        values: dict[Carrier, Any] = {
            driver.device: index,
            driver.streams: devices.with_stream(streams, index, stream),
        }
        if torch_streams := devices.torch_streams_of(driver):
            handles = value_in(caller, torch_streams, ())
            values[torch_streams] = torch_streams.including(handles, index, stream)
        call.snapshot = with_values(caller, index, values)
        consumers = _streams_on(driver, caller, index)
        with driver.allocating(partial(_order_reuse, driver, index, stream, consumers)):
            outcome = call.run()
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
