"""The devices of a real driver, through CuPy. Imported only once the application has CuPy."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cupy
from cupy import cuda

from towline.guards.cuda.devices import Devices
from towline.guards.errors import DeviceError, describe

_NOT_INITIALIZED = 3  # CUDA_ERROR_NOT_INITIALIZED
_PER_THREAD = int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0"))
_DEFAULT = cuda.Stream.ptds if _PER_THREAD else cuda.Stream.null


class CuPyDevices(Devices):
    def __init__(self) -> None:
        super().__init__()
        self._count = 0
        self._absent = False  # there is no driver library, so asking again is futile
        # A forked child cannot use its parent's driver, and its launches must not try.
        os.register_at_fork(after_in_child=lambda: setattr(self, "_count", 0))

    def count(self) -> int:
        if not self._count:
            try:
                self._count = cuda.runtime.getDeviceCount()
            except Exception as error:
                raise DeviceError(
                    f"CuPy finds no CUDA device ({describe(error)}); check the NVIDIA driver and "
                    "CUDA_VISIBLE_DEVICES, or in a test use towline.testing.simulated_devices"
                ) from error
        return self._count

    def _context(self) -> int | None:
        """This thread's, or `None` before the driver has started. Asking does not start it."""
        if self._absent:
            return None
        try:
            return int(cuda.driver.ctxGetCurrent())
        except Exception as error:
            self._absent = getattr(error, "status", None) != _NOT_INITIALIZED
            return None

    def started(self) -> int:
        return self._count or (0 if self._context() is None else self.count())

    def get_device(self) -> int | None:
        return int(cuda.runtime.getDevice()) if self._context() else None

    def set_device(self, index: int | None) -> None:
        if index is not None:
            try:
                cuda.runtime.setDevice(index)
            except cuda.runtime.CUDARuntimeError as error:
                raise DeviceError(f"cuda:{index} cannot be selected: {error}") from error
            return
        # `cudaSetDevice(0)` would create a context of some 500 MB on a device that nobody uses.
        cuda.driver.ctxSetCurrent(0)
        if cuda.runtime.getDevice() != 0:  # the runtime has remembered its last device
            cuda.runtime.setDevice(0)

    def get_stream(self, index: int) -> Any:
        return cuda.get_current_stream(index)

    def default_stream(self, index: int) -> Any:
        return _DEFAULT

    def new_stream(self) -> Any:
        return cuda.Stream(non_blocking=True)

    def as_stream(self, stream: Any) -> tuple[int, Any] | None:
        if hasattr(stream, "cuda_stream"):  # torch's
            wrapper = getattr(cuda.Stream, "from_external", None)
            if wrapper is None:  # before CuPy 14
                return stream.device_index, cuda.ExternalStream(stream.cuda_stream)
            protocol = SimpleNamespace(__cuda_stream__=lambda: (0, stream.cuda_stream))
            return stream.device_index, wrapper(protocol)
        if isinstance(stream, cuda.Stream | cuda.ExternalStream):
            return stream.device_id if stream.device_id >= 0 else self.get_device() or 0, stream
        return None

    def record(self, stream: Any) -> Any:
        # A thread that waits for a blocking event sleeps; for any other it spins.
        return stream.record(cuda.Event(block=True, disable_timing=True))

    def device_of(self, value: object) -> int | None:
        return int(value.device.id) if isinstance(value, cupy.ndarray) else None

    def copy_here(self, array: Any) -> Any:
        if not isinstance(array, cupy.ndarray):
            return cupy.asarray(array)
        stream, packed = cuda.get_current_stream(), array
        if not array.flags.c_contiguous:
            ready = self.record(stream)  # the array is known to be ready on this stream only
            with self.on(array.device.id):
                packing = cuda.get_current_stream()
                packing.wait_event(ready)
                packed = cupy.ascontiguousarray(array)
                ready = self.record(packing)
            stream.wait_event(ready)
        # `array.copy()` would run on a stream of the source's device.
        copy = cupy.empty(array.shape, array.dtype)
        copy.data.copy_from_device_async(packed.data, array.nbytes, stream)
        if packed is not array:
            copied = self.record(stream)
            with self.on(array.device.id):
                packing.wait_event(copied)  # before its memory is used again
        return copy

    @contextmanager
    def allocating(self, before_reuse: Callable[[], object]) -> Iterator[None]:
        # CuPy's pool hands freed memory straight back to the stream that allocated it.
        allocate = cuda.get_allocator()
        outlived: list[Callable[[], object]] = []

        def allocate_watched(size: int) -> Any:
            pointer = allocate(size)
            if not size:
                return pointer
            owner = _Allocation(pointer, outlived)
            memory = cuda.UnownedMemory(pointer.ptr, size, owner, pointer.device_id)
            return cuda.MemoryPointer(memory, 0)

        try:
            with cuda.using_allocator(allocate_watched):
                yield
        finally:
            outlived.append(before_reuse)


class _Allocation:
    """Owns an allocation, which goes back to its pool only after `__del__` has run."""

    __slots__ = ("_actions", "_pointer")

    def __init__(self, pointer: object, actions: list[Callable[[], object]]) -> None:
        self._pointer, self._actions = pointer, actions

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        for action in () if exiting() else self._actions:
            action()
