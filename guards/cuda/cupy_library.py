"""CuPy's arrays and current streams. Imported only once the application has CuPy."""

from __future__ import annotations

import os
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import cupy
from cupy import cuda

from towline.guards.context.carriers import Undo, undo_all
from towline.guards.cuda.driver import Driver
from towline.guards.cuda.entered_streams import EnteredStreams
from towline.guards.cuda.library import Library, StopTracking, Stream, Streams
from towline.guards.cuda.nvidia import LEGACY, PER_THREAD
from towline.guards.errors import DeviceError

_DEFAULT = PER_THREAD if int(os.getenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")) else LEGACY
_STREAM_TYPES = cuda.Stream, getattr(cuda, "ExternalStream", ())  # deprecated since CuPy 14
_start = itemgetter(0)
Allocation = tuple[int, int, Callable[[], object]]  # its start and end, and what precedes its reuse


class CuPy(Library):
    def __init__(self, driver: Driver) -> None:
        self._driver, self.streams = driver, _Streams(driver)
        self._outlived: dict[Stream, list[Allocation]] = {}

    def device(self) -> int | None:
        return int(cuda.runtime.getDevice()) if self._driver.started() else None

    def as_stream(self, stream: Any) -> Stream | None:
        if not isinstance(stream, _STREAM_TYPES):
            return None
        index = stream.device_id if stream.device_id >= 0 else self.device() or 0
        return Stream(index, stream.ptr or _DEFAULT, {self.streams: stream})

    def device_of(self, value: Any) -> int | None:
        return int(value.data.device_id) if issubclass(type(value), cupy.ndarray) else None

    def copy_here(self, array: Any) -> Any:
        if not isinstance(array, cupy.ndarray):
            return cupy.asarray(array)
        driver, current = self._driver, partial(self.streams.on, self.streams.capture())
        here, there = current(cuda.runtime.getDevice()), current(array.data.device_id)
        packed = array
        if not array.flags.c_contiguous:
            driver.wait_event(there, driver.record(here))  # it is known to be ready here only
            with driver.on(there.device):
                packed = cupy.ascontiguousarray(array)
            driver.wait_event(here, driver.record(there))
        # `array.copy()` would run on a stream of the source's device.
        copy = cupy.empty(array.shape, array.dtype)
        copy.data.copy_from_device_async(packed.data, array.nbytes)
        if packed is not array:
            driver.wait_event(there, driver.record(here))  # before its memory is used again
        return copy

    def memory_owners(self, array: Any) -> Iterable[Any]:
        return [array if array.base is None else array.base]

    def track_reuse(self, stream: Stream, before_reuse: Callable[[], object]) -> StopTracking:
        tracker = _Tracker(self._outlived.setdefault(stream, []), before_reuse)
        tracker.__enter__()
        return tracker.stop


class _Streams(EnteredStreams):
    def default(self, index: int) -> Stream:
        return Stream(index, _DEFAULT)

    def current(self, index: int) -> Stream | None:
        own = cuda.get_current_stream(index)
        return None if own.ptr in (0, _DEFAULT) else Stream(index, own.ptr, {self: own})

    def wrap(self, stream: Stream) -> Any:
        if stream.handle == _DEFAULT:
            return cuda.Stream.ptds if _DEFAULT == PER_THREAD else cuda.Stream.null
        if not hasattr(cuda.Stream, "from_external"):  # before CuPy 14
            return cuda.ExternalStream(stream.handle, stream.device)
        protocol = 0, stream.handle
        own = cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: protocol))
        own.device_id = stream.device
        return own

    def apply(self, value: Streams) -> Undo:
        """A per-thread default stream cannot travel, so a task is ordered with its caller's."""
        undo = super().apply(value)
        if _DEFAULT != PER_THREAD and PER_THREAD not in [stream.handle for stream in value]:
            return undo
        self._order_threads(value)
        return partial(undo_all, [undo, partial(self._order_threads, value)])

    def _order_threads(self, value: Streams) -> None:
        driver = self.driver
        for index in range(driver.started()):
            if self.on(value, index).handle == PER_THREAD and driver.has_context(index):
                try:
                    driver.record(Stream(index, LEGACY))
                except DeviceError:  # the task may have no use for that device
                    pass


class _Tracker(cuda.MemoryHook):  # type: ignore[misc]
    """Sees this thread's use of CuPy's pool. An allocator of ours would forbid `set_allocator`."""

    def __init__(self, outlived: list[Allocation], before_reuse: Callable[[], object]) -> None:
        self.name = f"towline-{id(self)}"  # a subtask may run inside its parent
        self._outlived, self._before_reuse = outlived, before_reuse
        self._sizes: dict[int, int] = {}  # of this tracking's allocations, by address

    def malloc_postprocess(self, *, mem_ptr: int, mem_size: int, **_: object) -> None:
        if not mem_ptr:
            return
        self._sizes[mem_ptr] = mem_size
        # The pool splits and merges what has been freed, so any overlap is a reuse.
        outlived = self._outlived
        at = bisect_left(outlived, mem_ptr + mem_size, key=_start)
        while at and outlived[at - 1][1] > mem_ptr:
            at -= 1
            outlived.pop(at)[2]()

    def free_preprocess(self, *, mem_ptr: int, **_: object) -> None:
        self._sizes.pop(mem_ptr, None)

    def stop(self, watched: Iterable[Any]) -> None:
        self.__exit__(None, None, None)
        for owner in watched:
            if isinstance(owner, cupy.ndarray):
                self._sizes.pop(owner.data.mem.ptr, None)
        for start, size in self._sizes.items():
            insort(self._outlived, (start, start + size, self._before_reuse), key=_start)
