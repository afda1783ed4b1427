"""The interface of a CUDA driver, and the rules for selecting a device and ordering streams on it.

Any thread may use a driver. A thread's device is that of the context which is *bound* to it. A
thread with no context acts as if on device 0, and towline keeps it so for as long as device 0 is
unused, since a context takes about 500 MB.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from towline.guards.context import carriers
from towline.guards.context.carriers import Carrier, Settable, Setter, Undo
from towline.guards.cuda.library import DeferringLibrary, Library, Stream
from towline.guards.errors import DeviceError, describe

T = TypeVar("T")


class Deferred(NamedTuple):
    """The device of a thread on which a `DeferringLibrary` and the driver disagree."""

    deferred: int
    bound: int | None


Selection = int | Deferred | None  # `None` for a thread with no context


def index_in(selection: Selection) -> int:
    return selection.deferred if isinstance(selection, Deferred) else selection or 0


def indices_in(selection: Selection) -> set[int]:
    """The devices on which the thread may have queued work."""
    indices = selection if isinstance(selection, Deferred) else [selection]
    return {index for index in indices if index is not None}


class Event:
    """The work that a stream had queued at some moment."""

    __slots__ = ("device", "handle")

    def __init__(self, device: int, handle: Any) -> None:
        self.device, self.handle = device, handle


class Driver:
    def __init__(self) -> None:
        self.device = CurrentDevice(self)
        self.libraries: tuple[Library, ...] = ()  # the first makes the arrays for NumPy's
        self.deferring: DeferringLibrary | None = None
        self.broken: dict[int, BaseException] = {}  # the devices that have had a sticky error
        self.when_gone: list[Undo] = []  # for when another driver takes this one's place
        self._spare_streams: dict[int, list[Stream]] = {}

    # What each driver implements. A failure raises `DeviceError`, and if it is sticky, which means
    # that the device is lost to this process, also enters the device in `broken`.

    def count(self) -> int:
        """The number of devices. This starts the driver."""
        raise NotImplementedError

    def started(self) -> int:
        """The number of devices if anything has started the driver, else 0."""
        raise NotImplementedError

    def has_context(self, index: int) -> bool:
        raise NotImplementedError

    def is_quick_to_bind(self, index: int) -> bool:
        """Whether the device is known to have a context. Unlike asking, this never blocks."""
        raise NotImplementedError

    def bound_device(self) -> int | None:
        raise NotImplementedError

    def bind(self, index: int | None) -> None:
        """Bind a device's context, which is created if need be, or unbind this thread's."""
        raise NotImplementedError

    def call_bound(self, index: int, fn: Callable[..., T], /, *args: Any) -> T:
        """Call `fn` with a device's context bound. It must not make a library use the device."""
        raise NotImplementedError

    def create_stream(self, index: int) -> Stream:
        """One that is not ordered with the default stream, and is never destroyed."""
        raise NotImplementedError

    def record(self, stream: Stream) -> Event:
        """This fails while the stream is capturing a graph."""
        raise NotImplementedError

    def wait_event(self, stream: Stream, event: Event) -> None:
        """Have the later work of `stream` wait."""
        raise NotImplementedError

    def block_until(self, event: Event) -> None:
        raise NotImplementedError

    def probe(self, index: int) -> None:
        """Fail if the device has had a sticky error. This neither waits nor queues anything."""

    def for_any_thread(self, stream: Stream) -> Stream:
        """A stream that is ordered with `stream`, even if that is another thread's own."""
        return stream

    # The thread's device.

    def get_device(self) -> Selection:
        bound = self.bound_device()
        if self.deferring and (seen := self.deferring.device()) not in (None, bound or 0):
            return Deferred(seen or 0, bound)
        return bound

    def set_device(self, selection: Selection) -> None:
        """This runs at both ends of every step of a guarded task, so it makes few calls."""
        deferring = self.deferring
        if isinstance(selection, Deferred):
            self.bind(selection.bound)
            if deferring:
                deferring.defer(selection.deferred)
        elif selection is not None:
            self.bind(selection)
            if deferring:
                deferring.follow(selection)
        elif self.has_context(0):  # CuPy binds it once for each thread, and trusts that it stays
            self.set_device(0)
        else:
            self.bind(None)
            if deferring and deferring.device():
                deferring.defer(0)
            for library in self.libraries:
                if library.device():  # it has gone back to the last one that it selected itself
                    self.set_device(0)

    @contextmanager
    def on(self, index: int) -> Iterator[None]:
        before = self.device.swap(index)
        try:
            yield
        finally:
            self.device.swap(before)

    def check(self, index: int) -> None:
        if (cause := self.broken.get(index)) is not None:
            raise DeviceError(
                f"cuda:{index} has failed ({describe(cause)}), "
                "and cannot be used again until the process restarts"
            ) from cause

    def has_failed_device(self) -> bool:
        """Unlike `broken`, this also finds an error that only a library has seen."""
        for index in range(self.started()):
            try:
                if self.has_context(index):
                    self.probe(index)
            except DeviceError:
                pass
        return bool(self.broken)

    # Streams.

    def take_stream(self, index: int) -> Stream:
        """Streams are used again, because libraries keep freed memory for each stream apart."""
        try:
            return self._spare_streams.setdefault(index, []).pop()
        except IndexError:
            return self.create_stream(index)

    def return_stream(self, stream: Stream) -> None:
        self._spare_streams[stream.device].append(stream)

    def streams_on(
        self, state: Mapping[Carrier, Any], index: int, here: bool = False
    ) -> set[Stream]:
        """The libraries' current streams of a device. With `here`, `state` is this thread's."""
        found = {each.streams.on(state.get(each.streams, ()), index) for each in self.libraries}
        return found if here else set(map(self.for_any_thread, found))

    def current_streams(self, index: int) -> set[Stream]:
        return {each.streams.on(each.streams.capture(), index) for each in self.libraries}

    def synchronize(self, event: Event) -> None:
        """Sleep until the event's work has finished."""
        try:
            self.block_until(event)
        except DeviceError:  # unless it is sticky, it may well pass
            self.check(event.device)
            self.block_until(event)

    # Arrays.

    def library_of(self, value: object) -> Library | None:
        """The library of an array that is on a device."""
        for library in self.libraries:
            if library.device_of(value) is not None:
                return library
        return None


class CurrentDevice(Settable):
    name = "cuda.device"
    module = "cupy"
    blank = None

    def __init__(self, driver: Driver) -> None:
        self.driver = driver

    def capture(self) -> Selection:
        return self.driver.get_device()

    def set(self, value: Selection) -> None:
        self.driver.set_device(value)

    def swap(self, value: Selection) -> Selection:
        before = self.driver.get_device()  # the plain one, less two calls at each end of every step
        if before != value:
            self.driver.set_device(value)
        return before

    def apply(self, value: Selection) -> Undo:
        # A caller that has never used CUDA has no opinion, so a worker keeps its initializer's.
        return partial(self.swap, self.driver.get_device() if value is None else self.swap(value))

    def setters(self, value: Selection) -> list[Setter]:
        return [] if value is None else [(m, _restore, (value,)) for m in ("cupy", "torch")]


def _restore(value: Selection) -> tuple[Carrier, Selection] | None:
    """A task that may never use CUDA must not cost its worker process a context."""
    carrier = carriers.named(CurrentDevice.name)
    if not isinstance(carrier, CurrentDevice):
        return None
    driver = carrier.driver
    if driver.libraries == (driver.deferring,):
        value = index_in(value)
    return None if value == 0 and driver.get_device() is None else (carrier, value)
