"""Simulated CUDA devices, with the habits that matter of the driver, of CuPy and of torch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeVar

from towline.guards.context.carriers import Carrier, Setter, Undo
from towline.guards.cuda import devices, library
from towline.guards.cuda.driver import CurrentDevice, Driver, Event, Selection, index_in
from towline.guards.cuda.entered_streams import EnteredStreams
from towline.guards.cuda.simulated_streams import WorkQueue
from towline.guards.errors import DeviceError, describe

T = TypeVar("T")


class Stream:
    """Like CuPy's: `with stream:` makes it the current one of its device, on this thread."""

    def __init__(self, driver: _Driver, queue: WorkQueue, owns: bool = False) -> None:
        self._driver, self._queue, self._owns = driver, queue, owns
        self.device_id = queue.device

    def enqueue(self, fn: Callable[..., object], /, *args: object) -> None:
        """Have `fn(*args)` run after this stream's earlier work, as a kernel would."""
        self._driver.use_context()
        self._driver.raise_fault(self.device_id)
        self._queue.launch(partial(fn, *args))

    def record(self) -> _Event:
        return _Event(self)

    def wait_event(self, event: _Event) -> None:
        self._queue.wait_event(event._reached)

    def synchronize(self) -> None:
        self.record().synchronize()

    def __enter__(self) -> Self:
        thread = self._driver.thread
        if (thread.bound or 0) != self.device_id:
            raise DeviceError(f"the stream is of cuda:{self.device_id}, not of the current device")
        thread.entered += (self,)
        return self

    def __exit__(self, *exc_info: object) -> None:
        thread = self._driver.thread
        thread.entered = thread.entered[:-1]

    def __del__(self) -> None:
        if self._owns:
            self._queue.is_destroyed = True

    def __repr__(self) -> str:
        return f"<simulated stream {id(self):#x} of cuda:{self.device_id}>"


class _Event:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._reached = stream, stream._queue.record()

    def synchronize(self) -> None:
        self._reached.wait()
        self._stream._driver.raise_fault(self._stream.device_id)


class Array:
    """A value on a device. Only work on a stream should touch `data`."""

    def __init__(self, driver: _Driver | None, device: int, data: Any) -> None:
        self._driver, self.device_id, self.data = driver, device, data

    def get(self) -> Any:
        """The value, after the work of the current stream."""
        if isinstance(driver := self._driver or devices.current, _Driver):
            driver.current_stream(self.device_id).synchronize()
        return self.data

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (None, self.device_id, self.get())


class _Thread(threading.local):
    bound: int | None = None
    deferred: int | None = None  # as torch keeps it
    trusted: frozenset[int] = frozenset()  # the devices whose context it has bound once, as CuPy's
    entered: tuple[Stream, ...] = ()


class _Device(CurrentDevice):
    def setters(self, value: Selection) -> list[Setter]:
        index = None if value is None else index_in(value)
        return [("towline", _restore, (self.driver.count(), index))]


class _Driver(Driver):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.device, self.library = _Device(self), _Library(self)
        self.libraries = (self.library,)
        self._count = count
        self.thread = _Thread()
        self.contexts: set[int] = set()
        self.faults: dict[int, BaseException] = {}
        self.failing_waits: list[None] = []
        self.defaults = [Stream(self, WorkQueue(index, self.faults)) for index in range(count)]

    def count(self) -> int:
        return self._count

    started = count

    def has_context(self, index: int) -> bool:
        return index in self.contexts

    is_quick_to_bind = has_context

    def bound_device(self) -> int | None:
        return self.thread.bound

    def bind(self, index: int | None) -> None:
        if index is not None and index not in self.contexts:
            if not 0 <= index < self._count:
                raise DeviceError(f"there is no cuda:{index} among {self._count} devices")
            self.contexts.add(index)
        self.thread.bound = index

    def call_bound(self, index: int, fn: Callable[..., T], /, *args: Any) -> T:
        before = self.thread.bound
        try:
            self.bind(index)
            return fn(*args)
        finally:
            self.thread.bound = before

    def create_stream(self, index: int) -> library.Stream:
        return library.Stream(index, self.call_bound(index, WorkQueue, index, self.faults))

    def record(self, stream: library.Stream) -> Event:
        return Event(stream.device, self.call_bound(stream.device, stream.handle.record))

    def wait_event(self, stream: library.Stream, event: Event) -> None:
        stream.handle.wait_event(event.handle)

    def block_until(self, event: Event) -> None:
        try:
            self.failing_waits.pop()
        except IndexError:
            event.handle.wait()
        else:
            raise DeviceError(f"cuda:{event.device} could not finish its work (a passing error)")
        try:
            self.raise_fault(event.device)
        except RuntimeError as error:
            self.broken.setdefault(event.device, error)
            self.check(event.device)

    # What a library would do.

    def raise_fault(self, index: int) -> None:
        if fault := self.faults.get(index):
            raise RuntimeError(f"an illegal access on cuda:{index}: {describe(fault)}") from fault

    def use_context(self) -> int:
        """Get this thread's device ready for a kernel."""
        thread = self.thread
        if thread.deferred is not None:
            self.set_device(thread.deferred)
        if (index := thread.bound or 0) not in thread.trusted:
            self.bind(index)
            thread.trusted |= {index}
        if thread.bound is None:
            raise RuntimeError("CUDA_ERROR_INVALID_CONTEXT: this thread's context has been unbound")
        return index

    def current_stream(self, index: int) -> Stream:
        entered = (s for s in reversed(self.thread.entered) if s.device_id == index)
        return next(entered, self.defaults[index])


class _Library(library.DeferringLibrary):
    def __init__(self, driver: _Driver) -> None:
        self._driver, self.streams = driver, _Streams(driver)

    def device(self) -> int:
        thread = self._driver.thread
        return thread.bound or 0 if thread.deferred is None else thread.deferred

    def follow(self, index: int) -> None:
        self._driver.thread.deferred = None

    def defer(self, index: int) -> None:
        driver = self._driver
        if index != (driver.thread.bound or 0):
            if driver.has_context(index):
                driver.bind(index)
            else:
                driver.thread.deferred = index

    def as_stream(self, stream: object) -> library.Stream | None:
        if not (isinstance(stream, Stream) and stream._driver is self._driver):
            return None
        return library.Stream(stream.device_id, stream._queue, {self.streams: stream})

    def device_of(self, value: Any) -> int | None:
        return value.device_id if type(value) is Array else None

    def copy_here(self, array: Any) -> Array:
        driver = self._driver
        copy = Array(driver, driver.use_context(), None if isinstance(array, Array) else array)
        if isinstance(array, Array):
            driver.current_stream(copy.device_id).enqueue(lambda: setattr(copy, "data", array.data))
        return copy

    def memory_owners(self, array: Any) -> Iterable[Any]:
        return [array]


class _Streams(EnteredStreams):
    driver: _Driver

    def default(self, index: int) -> library.Stream:
        return library.Stream(index, self.driver.defaults[index]._queue)

    def current(self, index: int) -> library.Stream | None:
        own = self.driver.current_stream(index)
        return None if own is self.driver.defaults[index] else self.driver.library.as_stream(own)

    def wrap(self, stream: library.Stream) -> Stream:
        default = self.driver.defaults[stream.device]
        return default if default._queue is stream.handle else Stream(self.driver, stream.handle)


class Simulation:
    """A test's handle on the devices. Like other libraries, it does not tell towline."""

    def __init__(self, driver: _Driver) -> None:
        self._driver = driver

    def current(self) -> int:
        """This thread's device, as from `cudaGetDevice`."""
        return self._driver.library.device()

    def set(self, index: int) -> None:
        """Select a device for this thread, as `cudaSetDevice` does."""
        self._driver.bind(index)
        self._driver.library.follow(index)

    @contextmanager
    def device(self, index: int) -> Iterator[None]:
        """Select a device for a block, as `torch.cuda.device` does.

        If the device from before has no context, the end of the block only notes its index.
        """
        self._driver.deferring, before = self._driver.library, self.current()
        self.set(index)
        try:
            yield
        finally:
            self._driver.library.defer(before)

    def contexts(self) -> frozenset[int]:
        """The devices that any thread has selected or used, each of which would cost a context."""
        return frozenset(self._driver.contexts)

    def stream(self) -> Stream:
        """A new stream on the current device."""
        driver = self._driver
        return Stream(driver, WorkQueue(driver.use_context(), driver.faults), owns=True)

    def current_stream(self) -> Stream:
        """This thread's current stream on the current device."""
        return self._driver.current_stream(self.current())

    def array(self, data: Any = None) -> Array:
        """A value on the current device."""
        return Array(self._driver, self._driver.use_context(), data)

    def fail_waits(self, count: int) -> None:
        """Make towline's next `count` waits for a device fail, with an error that is not sticky."""
        self._driver.failing_waits += [None] * count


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
