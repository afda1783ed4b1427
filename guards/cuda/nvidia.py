"""NVIDIA's driver, called through ctypes, so that CuPy and torch are served alike.

Both libraries use each device's primary context, and take the thread's device from the context
that is bound. Calls that can take long release the GIL. The others keep it, since a busy process
may take milliseconds to give it back.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from ctypes import byref, c_int, c_void_p
from typing import Any, TypeVar

from towline.guards.cuda.driver import Driver, Event
from towline.guards.cuda.library import Stream
from towline.guards.errors import DeviceError

T = TypeVar("T")

# The handles of the default streams. The second means the calling thread's own.
LEGACY, PER_THREAD = 1, 2

_LIBRARY = "libcuda.so.1"
_NON_BLOCKING = 1  # a stream's flag
_BLOCKING_SYNC, _DISABLE_TIMING = 1, 2  # an event's; without the first, a waiting thread spins
_RELAXED = 2  # the capture mode of a thread that neither minds nor spoils other threads' captures
# The errors of which cuda.h says that the process must be restarted, and the uncorrectable ones.
_STICKY = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})


class _Event(Event):
    """Its handle is used again, which affects no stream that has been told to wait for it."""

    __slots__ = ("_spares",)

    def __init__(self, device: int, handle: c_void_p, spares: list[c_void_p]) -> None:
        self.device, self.handle, self._spares = device, handle, spares

    def __del__(self) -> None:
        self._spares.append(self.handle)


class NvidiaDriver(Driver):
    def __init__(self) -> None:
        super().__init__()
        self._quick: Any = None  # while it is `None`, `_missing` says why
        try:
            self._slow, self._quick = ctypes.CDLL(_LIBRARY), ctypes.PyDLL(_LIBRARY)
        except OSError as error:
            self._missing = str(error)
        self._forget()
        # A forked child cannot use its parent's driver, and its launches must not try.
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._count = 0
        self._contexts: dict[int, c_void_p] = {}  # the primary ones, which are never released
        self._devices: dict[int | None, int] = {}  # by the address of each of those
        self._spare_events: dict[int, list[c_void_p]] = {}

    def _name(self, status: int) -> str:
        name = ctypes.c_char_p()
        self._quick.cuGetErrorName(status, byref(name))
        return f"{(name.value or b'error').decode()}, {status}"

    def _check(self, status: int, index: int, action: str) -> None:
        if status:
            error = DeviceError(f"cuda:{index} could not {action} ({self._name(status)})")
            if status not in _STICKY:
                raise error
            self.broken.setdefault(index, error)
            self.check(index)

    # Devices.

    def count(self) -> int:
        if not self._count:
            if not self._quick:
                raise _no_device(self._missing)
            total = c_int()
            status = self._slow.cuInit(0) or self._slow.cuDeviceGetCount(byref(total))
            if not total:
                raise _no_device(self._name(status))
            self._count = total.value
        return self._count

    def started(self) -> int:
        if self._count or not self._quick or self._quick.cuCtxGetCurrent(byref(c_void_p())):
            return self._count
        return self.count()

    def _device(self, index: int) -> c_int:
        device = c_int()
        if not 0 <= index < self.count():
            raise DeviceError(
                f"there is no cuda:{index} in this process, which sees {self._count} device(s); "
                "check CUDA_VISIBLE_DEVICES, and if workers have their own, call "
                "towline.keep_local('cuda.device')"
            )
        self._check(self._quick.cuDeviceGet(byref(device), index), index, "be found")
        return device

    def has_context(self, index: int) -> bool:
        if index in self._contexts or index >= self.started():
            return index in self._contexts
        flags, active = c_int(), c_int()
        self._slow.cuDevicePrimaryCtxGetState(self._device(index), byref(flags), byref(active))
        return bool(active.value and self._context(index))

    def is_quick_to_bind(self, index: int) -> bool:
        return index in self._contexts or index == self.bound_device()

    def _context(self, index: int) -> c_void_p:
        if (context := self._contexts.get(index)) is None:
            device, context = self._device(index), c_void_p()
            status = self._slow.cuDevicePrimaryCtxRetain(byref(context), device)
            self._check(status, index, "create its context")
            self._devices[context.value], self._contexts[index] = index, context
        return context

    def bound_device(self) -> int | None:
        if not self._quick:
            return None
        context = c_void_p()  # it stays null until the driver has started
        self._quick.cuCtxGetCurrent(byref(context))
        if not context:
            return None
        if (index := self._devices.get(context.value)) is not None:
            return index
        self._quick.cuCtxGetDevice(byref(device := c_int()))
        return device.value

    def bind(self, index: int | None) -> None:
        if index is not None:
            context = self._context(index)
            self._check(self._quick.cuCtxSetCurrent(context), index, "be selected")
        elif self._quick:
            self._quick.cuCtxSetCurrent(None)

    def call_bound(self, index: int, fn: Callable[..., T], /, *args: Any) -> T:
        context, before = self._context(index), c_void_p()
        self._quick.cuCtxGetCurrent(byref(before))
        if before.value == context.value:
            return fn(*args)
        try:
            self._quick.cuCtxSetCurrent(context)
            return fn(*args)
        finally:
            self._quick.cuCtxSetCurrent(before)

    # Streams and events.

    def create_stream(self, index: int) -> Stream:
        handle = c_void_p()
        status = self.call_bound(index, self._slow.cuStreamCreate, byref(handle), _NON_BLOCKING)
        self._check(status, index, "create a stream")
        return Stream(index, handle.value)

    def record(self, stream: Stream) -> Event:
        return self.call_bound(stream.device, self._record, stream.device, c_void_p(stream.handle))

    def _record(self, index: int, stream: c_void_p) -> Event:
        # Whatever waited for an event from inside a capture would become a part of that graph.
        capturing = c_int()
        status = self._quick.cuStreamIsCapturing(stream, byref(capturing))
        self._check(status, index, "record an event")
        if capturing:
            raise DeviceError(
                f"a stream of cuda:{index} is capturing a CUDA graph, so no other can wait for it; "
                "begin and end a capture within one task, and launch nothing in between"
            )
        spares = self._spare_events.setdefault(index, [])
        try:
            handle = spares.pop()
        except IndexError:
            handle = c_void_p()
            status = self._quick.cuEventCreate(byref(handle), _BLOCKING_SYNC | _DISABLE_TIMING)
            self._check(status, index, "create an event")
        event = _Event(index, handle, spares)
        self._check(self._quick.cuEventRecord(handle, stream), index, "record an event")
        return event

    def wait_event(self, stream: Stream, event: Event) -> None:
        arguments = c_void_p(stream.handle), event.handle, 0
        status = self.call_bound(stream.device, self._slow.cuStreamWaitEvent, *arguments)
        self._check(status, stream.device, "make a stream wait")

    def block_until(self, event: Event) -> None:
        status = self.call_bound(event.device, self._block_until, event.handle)
        self._check(status, event.device, "finish its work")

    def _block_until(self, event: c_void_p) -> int:
        mode = c_int(_RELAXED)
        self._quick.cuThreadExchangeStreamCaptureMode(byref(mode))
        try:
            return int(self._slow.cuEventSynchronize(event))
        finally:
            self._quick.cuThreadExchangeStreamCaptureMode(byref(mode))

    def probe(self, index: int) -> None:
        arguments = c_void_p(PER_THREAD), byref(c_int())
        status = self.call_bound(index, self._quick.cuStreamIsCapturing, *arguments)
        self._check(status, index, "be used")

    def for_any_thread(self, stream: Stream) -> Stream:
        # The legacy stream waits for every thread's own, and they wait for it.
        return Stream(stream.device, LEGACY) if stream.handle == PER_THREAD else stream


def _no_device(cause: str) -> DeviceError:
    return DeviceError(
        f"towline finds no CUDA device ({cause}); check the NVIDIA driver and "
        "CUDA_VISIBLE_DEVICES, or in a test use towline.testing.simulated_devices"
    )
