"""`DevicePool`: threads that each drive one CUDA stream.

Each device has a queue and threads of its own. Admission and counts are the pool's. A worker queues
a task's kernels on its stream and then sleeps until the stream has run them, so the arguments stay
alive, and the slot taken, for as long as the GPU uses them.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

from towline.executors.core.admission import PoolState
from towline.executors.core.backend import Activity, Backend
from towline.executors.core.call import Call, Part
from towline.executors.core.current import current
from towline.executors.core.options import count
from towline.executors.core.outcome import Failure
from towline.executors.core.queue import CallQueue
from towline.executors.core.stacks import Stack
from towline.executors.cuda import placement
from towline.executors.cuda.results import arrays_in
from towline.executors.pool import Pool, WorkerSettings
from towline.executors.threads import ThreadBackend, ThreadWorker
from towline.guards.context.carriers import Carrier
from towline.guards.context.snapshot import active_carriers
from towline.guards.cuda import devices
from towline.guards.cuda.driver import Driver, Event, indices_in
from towline.guards.cuda.library import Stream
from towline.guards.cuda.reuse import Allocations
from towline.guards.cuda.snapshots import with_values
from towline.guards.errors import DeviceError


class DevicePool(Pool):
    """Runs tasks on CUDA devices. A task is done when the GPU has finished its work.

    A task gets the device of its `device` option, else that of its arrays, else that of the
    enclosing guard, else that of its torch model, else the caller's current one unless that is 0,
    else the least busy one.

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

    def __init__(self, after: Iterable[Event] = (), synchronize: bool = True) -> None:
        self.index: int | None = None
        self.after = list(after)
        self.recorded: list[int] = []  # the devices whose queued work `after` already covers
        self.synchronize = synchronize  # else the launcher takes `event`, and waits for it itself
        self.event: Event | None = None


class DeviceBackend(Backend):
    places_calls = True

    def __init__(self, pool: PoolState, driver: Driver, indices: list[int], streams: int) -> None:
        self.driver, self._pool = driver, pool
        pool.observers += (self._retire,)
        self._calls: dict[int, set[Call]] = {index: set() for index in indices}  # unfinished
        self._threads = {
            index: ThreadBackend(
                pool,
                CallQueue(),
                streams,
                WorkerSettings(),
                partial(_StreamWorker, driver=driver, index=index),
            )
            for index in indices
        }

    def place(self, call: Call) -> None:
        driver, state = self.driver, call.snapshot
        if driver is not devices.current:
            raise DeviceError("this DevicePool's devices are no longer the ones in force")
        arguments = *call.args, *call.kwargs.values()
        index = placement.required(call.options.device, arguments, state)
        if index is not None and index not in self._threads:
            mine = ", ".join(f"cuda:{i}" for i in self._threads)
            raise DeviceError(
                f"the task needs cuda:{index}, but pool {self._pool.name!r} has {mine}"
            )
        request = call.request = call.request or DeviceRequest()
        values = dict(state[1])
        if index is None and len(self._threads) > 1:
            wanted = placement.preferred(driver, call.fn, arguments, values.get(driver.device))
            index = wanted if wanted in self._threads and wanted not in driver.broken else None
        request.index = index
        # Now, so that it does not wait for later work too. A device that may have no context yet
        # is left to the worker. A group may start its parts on any thread.
        for device in indices_in(values.get(driver.device)) | indices_in(index):
            if driver.is_quick_to_bind(device):
                streams = driver.streams_on(values, device, here=not isinstance(call, Part))
                request.after += _record(driver, streams)
                request.recorded.append(device)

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

    def item_preparer(self, call: Call) -> Callable[[Any], Any] | None:
        return cast(_StreamWorker, current.worker).finish_item

    def device_for(self, item: object) -> int | None:
        return next(placement.devices_of_arrays([item]), None)

    def must_split(self, items: Any) -> bool:
        if not isinstance(items, list | tuple):
            return False
        found = set(placement.devices_of_arrays(items))
        return len(found or set(placement.devices_of_models(self.driver, items))) > 1

    def wake(self) -> None:
        for threads in self._threads.values():
            threads.wake()

    def running(self) -> list[Call]:
        return [call for threads in self._threads.values() for call in threads.running()]

    def activities(self) -> dict[Call, Activity]:
        return {
            call: activity._replace(worker=f"{activity.worker} for cuda:{index}")
            for index, threads in self._threads.items()
            for call, activity in threads.activities().items()
        }

    def stacks(self, deadline: float) -> dict[Call, tuple[str | None, Stack]]:
        return dict(ChainMap(*(threads.stacks(deadline) for threads in self._threads.values())))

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


def _resolve(given: Any) -> tuple[Driver, list[int]]:
    driver = devices.driver()
    if devices.is_real():
        devices.load("cupy")  # so that it has the worker's stream in a task that imports it
    if given is None:
        given = range(driver.count())
    elif isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"devices must be a list, such as [{given!r}], or None for all")
    indices = list(dict.fromkeys(map(devices.index_of, given)))
    if not indices:
        raise ValueError("a DevicePool needs at least one device; pass None for all")
    return driver, indices


def _record(driver: Driver, streams: set[Stream]) -> list[Event]:
    """A device that has failed has no work to wait for."""
    try:
        return [*map(driver.record, streams)]
    except DeviceError:
        if any(stream.device in driver.broken for stream in streams):
            return []
        raise


class _StreamWorker(ThreadWorker):
    def __init__(self, backend: ThreadBackend, driver: Driver, index: int) -> None:
        super().__init__(backend)
        self.driver, self.index = driver, index
        self._stream: Stream | None = None
        self._allocations: list[Allocations] = []  # of the running calls
        self._in_use: list[object] = []  # the arguments of tasks whose end could not be waited for

    def prepare(self) -> None:
        try:
            self._own_stream()
        except DeviceError:  # each task will say so
            pass

    def _own_stream(self) -> Stream:
        if self.index in self.driver.broken:
            self._in_use.clear()
            self.driver.check(self.index)
        if self._stream is None:
            self.driver.set_device(self.index)
            self._stream = self.driver.take_stream(self.index)
        return self._stream

    def close(self) -> None:
        super().close()
        if self._stream:
            self.driver.return_stream(self._stream)

    def execute(self, call: Call) -> object:
        try:
            stream = self._own_stream()
        except DeviceError as error:
            return call.failure(error)
        try:
            outcome = self._queue_work(call, stream)
        except Exception as error:
            outcome = call.failure(error)
        try:
            self._finish(call, stream, wait=call.request.synchronize or type(outcome) is Failure)
        except DeviceError as error:
            if type(outcome) is Failure:
                error.__context__ = outcome.take()
            outcome = call.failure(error)
        try:
            return outcome
        finally:
            del call, outcome  # as in `Call.run`

    def _queue_work(self, call: Call, stream: Stream) -> object:
        driver, index, libraries = self.driver, self.index, self.driver.libraries
        request, caller = call.request, dict(call.snapshot[1])
        for device in indices_in(caller.get(driver.device)) | {index}:
            if device not in request.recorded and driver.has_context(device):
                request.after += _record(driver, driver.streams_on(caller, device))
        for event in request.after:
            driver.wait_event(stream, event)
        values: dict[Carrier, Any] = {driver.device: index}
        for carrier in [library.streams for library in libraries]:
            values[carrier] = carrier.including(caller.get(carrier, ()), stream)
        call.snapshot = with_values(call.snapshot, index, values)
        allocations, outcome = Allocations(driver, stream, driver.streams_on(caller, index)), None
        self._allocations.append(allocations)
        try:
            outcome = call.run()
        finally:
            self._allocations.pop()
            allocations.hand_over(arrays_in(outcome, driver.libraries))
        if active_carriers() and driver.libraries is not libraries:
            # The task has just imported a library, which therefore used its default stream.
            for event in _record(driver, driver.current_streams(index)):
                driver.wait_event(stream, event)
        return outcome

    def finish_item(self, item: object) -> object:
        """A generator's item is like a result: the reader gets it once the GPU has made it."""
        self._allocations[-1].watch(arrays_in(item, self.driver.libraries))
        self.driver.synchronize(self.driver.record(self._own_stream()))
        return item

    def _finish(self, call: Call, stream: Stream, wait: bool) -> None:
        self._in_use.append((call.args, call.kwargs))
        try:
            event = self.driver.record(stream)
        except DeviceError:  # the task has left it capturing a graph, say
            self._stream = None
            raise
        if wait:
            self.driver.synchronize(event)
            self._in_use.clear()
        else:
            self._in_use.pop()
        call.request.event = event
