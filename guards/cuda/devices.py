"""CUDA devices behind one narrow interface, and the carriers of the current device and streams.

Streams and events follow CuPy's interface: `with stream`, `stream.wait_event(event)`,
`stream.device_id` and `event.synchronize()`.
"""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from towline.guards.context import carriers, libraries
from towline.guards.context.carriers import Settable, Setter, Undo
from towline.guards.errors import DeviceError, describe
from towline.guards.locks import new_lock

Streams = tuple[tuple[int, Any], ...]  # the devices whose current stream is not the default one


class Devices:
    """What towline needs of a CUDA driver."""

    def __init__(self) -> None:
        self.device = CurrentDevice(self)
        self.streams = CurrentStreams(self)
        self.broken: dict[int, BaseException] = {}  # a fault lasts as long as the process
        self.when_gone: list[Undo] = []  # for when other devices take these ones' place

    def count(self) -> int:
        """The number of devices. This starts the driver; raises `DeviceError` if it cannot."""
        raise NotImplementedError

    def started(self) -> int:
        """The number of devices if anything has started the driver, else 0."""
        raise NotImplementedError

    def get_device(self) -> int | None:
        """This thread's device, or `None` if it has no context, which acts as device 0."""
        raise NotImplementedError

    def set_device(self, index: int | None) -> None:
        raise NotImplementedError

    def get_stream(self, index: int) -> Any:
        """This thread's current stream on a device."""
        raise NotImplementedError

    def default_stream(self, index: int) -> Any:
        raise NotImplementedError

    def new_stream(self) -> Any:
        """On the current device, and not ordered with its default stream."""
        raise NotImplementedError

    def as_stream(self, stream: object) -> tuple[int, Any] | None:
        """The device of a stream that a user gave, and the stream as one of this driver's."""
        raise NotImplementedError

    def record(self, stream: Any) -> Any:
        """An event after the work queued so far, on a stream of the current device."""
        raise NotImplementedError

    def device_of(self, value: object) -> int | None:
        """The device of one of this driver's arrays."""
        raise NotImplementedError

    def copy_here(self, array: Any) -> Any:
        """Queue a copy of an array, of the host or of another device, on the current stream."""
        raise NotImplementedError

    def allocating(self, before_reuse: Callable[[], object]) -> AbstractContextManager[object]:
        """Memory allocated in this block that outlives it calls `before_reuse` when freed."""
        raise NotImplementedError

    @contextmanager
    def on(self, index: int) -> Iterator[None]:
        before = self.device.swap(index)
        try:
            yield
        finally:
            self.device.swap(before)


class CurrentDevice(Settable):
    name = "cuda.device"
    module = "cupy"
    blank = None

    def __init__(self, driver: Any) -> None:
        self._get, self._set = driver.get_device, driver.set_device

    def capture(self) -> int | None:
        return self._get()  # type: ignore[no-any-return]

    def set(self, value: int | None) -> None:
        self._set(value)

    def swap(self, value: int | None) -> Any:
        before = self._get()  # the plain one, less two calls at each end of every step
        if before != value:
            self._set(value)
        return before

    def apply(self, value: int | None) -> Undo:
        # A caller that has never used CUDA has no opinion, so a worker keeps its initializer's.
        return partial(self.swap, self._get() if value is None else self.swap(value))

    def setters(self, value: int | None) -> list[Setter]:
        return [] if value is None else [(m, _restore, (value,)) for m in ("cupy", "torch")]


class _Entered(threading.local):
    streams: Streams = ()


class CurrentStreams(Settable):
    """Streams are entered by `with`, since the end of a user's `with` block would undo `use()`."""

    name = "cuda.streams"
    module = "cupy"
    blank = ()

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._entered = _Entered()

    def capture(self) -> Streams:
        devices = self._devices
        current = [(index, devices.get_stream(index)) for index in range(devices.started())]
        return tuple([pair for pair in current if pair[1] != devices.default_stream(pair[0])])

    def set(self, value: Streams) -> None:
        devices, entered = self._devices, self._entered
        while entered.streams:
            (index, stream), entered.streams = entered.streams[-1], entered.streams[:-1]
            with devices.on(index):
                stream.__exit__(None, None, None)
        wanted = dict(value)
        for index in range(devices.started()):
            stream = wanted.get(index) or devices.default_stream(index)
            if devices.get_stream(index) != stream:
                with devices.on(index):
                    stream.__enter__()
                entered.streams += ((index, stream),)

    def setters(self, value: Streams) -> list[Setter]:
        return []  # a stream means nothing in another process


def with_stream(streams: Streams, index: int, stream: Any) -> Streams:
    return tuple(sorted({**dict(streams), index: stream}.items(), key=operator.itemgetter(0)))


_real: Devices | None = None
_simulations: list[Devices] = []
_lock = new_lock()
current: Devices | None = None
_torch_streams: Any = None
_torch_device: CurrentDevice | None = None


def _refresh() -> None:
    global current
    before, current = current, _simulations[-1] if _simulations else _real
    if before and before is not current:
        carriers.undo_all(before.when_gone)
    if current:
        carriers.activate(current.device)
        carriers.activate(current.streams)
        return
    carriers.deactivate(CurrentStreams.name)
    if _torch_device:
        carriers.activate(_torch_device)
    else:
        carriers.deactivate(CurrentDevice.name)


def install_real(devices: Devices) -> None:
    global _real
    with _lock:
        _real = devices
        _refresh()


def install_torch(device: CurrentDevice, streams: Settable) -> None:
    """torch's own view of the device serves applications that do not have CuPy."""
    global _torch_device, _torch_streams
    with _lock:
        _torch_device, _torch_streams = device, streams
        carriers.activate(streams)
        _refresh()


def simulate(devices: Devices) -> Undo:
    def undo() -> None:
        with _lock:
            _simulations.remove(devices)
            _refresh()

    with _lock:
        _simulations.append(devices)
        _refresh()
    return undo


def _restore(index: int) -> tuple[carriers.Carrier, int] | None:
    carrier = carriers.named(CurrentDevice.name)
    return None if carrier is None else (carrier, index)


def driver() -> Devices:
    """The devices in force. CuPy is loaded if need be."""
    if current is None:
        try:
            import cupy  # noqa: F401
        except ImportError as error:
            raise DeviceError(
                "CUDA devices need CuPy, which cannot be imported: install towline[cuda12] or "
                "towline[cuda13], or in a test use towline.testing.simulated_devices"
            ) from error
        libraries.wake()
    assert current is not None
    return current


def current_device() -> int:
    """Ask the driver for this thread's CUDA device.

    Returns:
        The device's index. It is 0 on a thread that has never selected one.

    Raises:
        DeviceError: If CuPy is not installed, or finds no device.

    Example:
        >>> from towline.testing import simulated_devices
        >>> with simulated_devices(2), towline.CUDAGuard(1):
        ...     towline.current_device()
        1
    """
    devices = driver()
    devices.count()
    return devices.get_device() or 0


def index_of(device: Any, here: int | None = None) -> int:
    """The index that `device` names. "cuda" is `here`, or else this thread's device."""
    devices = driver()
    total = devices.count()
    index: Any = device
    if hasattr(device, "type") and hasattr(device, "index"):  # torch's
        index = str(device)
    elif hasattr(device, "id"):  # CuPy's
        index = device.id
    if isinstance(index, str):
        kind, colon, number = index.partition(":")
        if kind == "cuda" and not colon:
            index = (devices.get_device() or 0) if here is None else here
        elif kind == "cuda" and number.isdecimal():
            index = int(number)
    if isinstance(index, bool) or not hasattr(index, "__index__") or not 0 <= index < total:
        known = ", ".join(f"cuda:{i}" for i in range(total))
        raise DeviceError(f"{device!r} is not a CUDA device here; the devices are {known}")
    return operator.index(index)


def device_of(value: Any) -> int | None:
    """The device of a CUDA array or tensor; `None` for anything else."""
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(value, tensor):
        return value.device.index if value.is_cuda else None
    return current.device_of(value) if current else None


def fault(devices: Devices, index: int) -> DeviceError:
    error = DeviceError(
        f"cuda:{index} has failed ({describe(devices.broken[index])}), "
        "and cannot be used again until the process restarts"
    )
    error.__cause__ = devices.broken[index]
    return error


def carried_device() -> CurrentDevice:
    """The real device's carrier: CuPy's if it is loaded, which can restore "no context"."""
    carrier = _real.device if _real else _torch_device
    assert carrier is not None
    return carrier


def selector() -> CurrentDevice:
    """The device's carrier, for code that has seen an array on one."""
    return current.device if current else carried_device()


def torch_streams_of(devices: Devices) -> Any:
    """The carrier of torch's streams, if torch uses these devices."""
    return _torch_streams if devices is _real else None
