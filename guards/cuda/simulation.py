"""Simulated CUDA devices, with the driver's habits that matter.

The device belongs to the thread. Selecting one creates its context. Each stream has a thread that
runs its work in order, later than the call. Work that raises poisons its device for good.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

from towline.guards.context.carriers import Carrier, Setter, Undo
from towline.guards.cuda import devices
from towline.guards.cuda.devices import CurrentDevice, Devices
from towline.guards.errors import DeviceError, describe
from towline.guards.locks import new_event, new_lock

_LATENCY = 0.001  # seconds before an idle stream starts, so that a missing wait shows


class Event:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._reached = new_event()

    def synchronize(self) -> None:
        self._reached.wait()
        self._stream._driver.check(self._stream.device_id)


class Stream:
    """Like CuPy's: `with stream:` makes it the current one of its device, on this thread."""

    def __init__(self, driver: _Driver, device: int) -> None:
        self._driver = driver
        self.device_id = device
        self._work: deque[Callable[[], object]] = deque()
        self._lock = new_lock()
        self._busy = False

    def enqueue(self, fn: Callable[..., object], /, *args: object) -> None:
        """Have `fn(*args)` run after this stream's earlier work, as a kernel would."""
        self._driver.check(self.device_id)
        self._put(partial(self._kernel, fn, args))

    def _kernel(self, fn: Callable[..., object], args: tuple[object, ...]) -> None:
        try:
            if self.device_id not in self._driver.faults:
                fn(*args)
        except BaseException as error:
            self._driver.faults[self.device_id] = error

    def _put(self, action: Callable[[], object]) -> None:
        with self._lock:
            self._work.append(action)
            idle, self._busy = not self._busy, True
        if idle:
            threading.Thread(target=self._run, name="simulated-stream", daemon=True).start()

    def _run(self) -> None:
        time.sleep(_LATENCY)
        while True:
            with self._lock:
                if not self._work:
                    self._busy = False
                    return
                action = self._work.popleft()
            action()
            del action

    def record(self) -> Event:
        event = Event(self)
        with self._lock:
            if self._busy:
                self._put(event._reached.set)
            else:
                event._reached.set()
        return event

    def wait_event(self, event: Event) -> None:
        if not event._reached.is_set():
            self._put(event._reached.wait)

    def synchronize(self) -> None:
        self.record().synchronize()

    def __enter__(self) -> Self:
        thread = self._driver.thread
        if (thread.device or 0) != self.device_id:
            raise DeviceError(f"the stream is of cuda:{self.device_id}, not of the current device")
        thread.entered += (self,)
        return self

    def __exit__(self, *exc_info: object) -> None:
        thread = self._driver.thread
        thread.entered = thread.entered[:-1]

    def __repr__(self) -> str:
        return f"<simulated stream {id(self):#x} of cuda:{self.device_id}>"


class Array:
    """A value on a device. Only work on a stream should touch `data`."""

    def __init__(self, driver: _Driver, data: Any) -> None:
        self._driver = driver
        self.device_id = driver.get_device() or 0
        self.data = data

    def get(self) -> Any:
        """The value, after the work of the current stream."""
        self._driver.get_stream(self.device_id).synchronize()
        return self.data


class _Thread(threading.local):
    device: int | None = None
    entered: tuple[Stream, ...] = ()


class _Device(CurrentDevice):
    count: int

    def setters(self, value: int | None) -> list[Setter]:
        return [("towline", _restore, (self.count, value))]


class _Driver(Devices):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.device = device = _Device(self)
        self._count = device.count = count
        self.thread = _Thread()
        self.contexts: set[int] = set()
        self.faults: dict[int, BaseException] = {}
        self._defaults = [Stream(self, index) for index in range(count)]

    def check(self, index: int) -> None:
        if fault := self.faults.get(index):
            raise RuntimeError(f"an illegal access on cuda:{index}: {describe(fault)}") from fault

    def count(self) -> int:
        return self._count

    started = count

    def get_device(self) -> int | None:
        return self.thread.device

    def set_device(self, index: int | None) -> None:
        if index is not None and index not in self.contexts:
            if not 0 <= index < self._count:
                raise DeviceError(f"there is no cuda:{index} among {self._count} devices")
            self.contexts.add(index)
        self.thread.device = index

    def get_stream(self, index: int) -> Stream:
        entered = (s for s in reversed(self.thread.entered) if s.device_id == index)
        return next(entered, self._defaults[index])

    def default_stream(self, index: int) -> Stream:
        return self._defaults[index]

    def new_stream(self) -> Stream:
        return Stream(self, self.get_device() or 0)

    def as_stream(self, stream: object) -> tuple[int, Any] | None:
        mine = isinstance(stream, Stream) and stream._driver is self
        return (stream.device_id, stream) if mine and isinstance(stream, Stream) else None

    def record(self, stream: Stream) -> Event:
        assert stream.device_id == (self.get_device() or 0), "an event is of the current device"
        return stream.record()

    def device_of(self, value: object) -> int | None:
        return value.device_id if isinstance(value, Array) else None

    def copy_here(self, array: Any) -> Array:
        copy = Array(self, None if isinstance(array, Array) else array)
        if isinstance(array, Array):
            self.get_stream(copy.device_id).enqueue(lambda: setattr(copy, "data", array.data))
        return copy

    def allocating(self, before_reuse: Callable[[], object]) -> AbstractContextManager[object]:
        return nullcontext()  # simulated memory is never used again


class Simulation:
    """A test's handle on the devices. Like other libraries, it does not tell towline."""

    def __init__(self, driver: _Driver) -> None:
        self._driver = driver

    def current(self) -> int:
        """This thread's device, as from `cudaGetDevice`."""
        return self._driver.get_device() or 0

    def set(self, index: int) -> None:
        """Select a device for this thread, as `cudaSetDevice` does."""
        self._driver.set_device(index)

    def contexts(self) -> frozenset[int]:
        """The devices that any thread has selected, each of which would cost a context."""
        return frozenset(self._driver.contexts)

    def stream(self) -> Stream:
        """A new stream on the current device."""
        return self._driver.new_stream()

    def current_stream(self) -> Stream:
        """This thread's current stream on the current device."""
        return self._driver.get_stream(self.current())

    def array(self, data: Any = None) -> Array:
        """A value on the current device."""
        return Array(self._driver, data)


@contextmanager
def simulated_devices(n: int) -> Iterator[Simulation]:
    """Replace CUDA with simulated devices, on every thread and in tasks sent to processes.

    Args:
        n: The number of devices.

    Returns:
        A context manager. Its value is a `Simulation`, with which a test reads and changes the
        devices as another library would.

    Raises:
        ValueError: If `n` is not a positive integer.

    Example:
        >>> from towline.testing import simulated_devices
        >>> with simulated_devices(2) as gpus, towline.CUDAGuard(1):
        ...     gpus.current(), gpus.contexts()
        (1, frozenset({1}))
    """
    if not isinstance(n, int) or n < 1:
        raise ValueError(f"simulated_devices needs a number of devices, 1 or more, not {n!r}")
    driver = _Driver(n)
    undo = devices.simulate(driver)
    try:
        yield Simulation(driver)
    finally:
        undo()


class _InWorker(Carrier):
    """The caller's simulation, set up again for one task of a worker process."""

    name = module = __name__

    def apply(self, value: tuple[int, int | None]) -> Undo:
        driver = _Driver(value[0])
        driver.set_device(value[1])
        return devices.simulate(driver)


def _restore(count: int, index: int | None) -> tuple[Carrier, tuple[int, int | None]]:
    return _InWorker(), (count, index)
