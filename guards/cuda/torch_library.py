"""torch's tensors, current device and current streams. Imported only with a CUDA build of torch."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch

from towline.guards.cuda.driver import Driver
from towline.guards.cuda.library import CurrentStreams, DeferringLibrary, Stream, Streams
from towline.guards.cuda.nvidia import LEGACY

# The public functions around these cost a launch several microseconds more, or start CUDA.
_get_device = torch._C._cuda_getDevice
_exchange_device = torch._C._cuda_exchangeDevice
_maybe_exchange_device = torch._C._cuda_maybeExchangeDevice
_current_handle = torch._C._cuda_getCurrentRawStream
_current_stream = torch._C._cuda_getCurrentStream  # (stream id, device index, device type)
_default_stream = torch._C._cuda_getDefaultStream
_set_stream = torch._C._cuda_setStream
_is_started = torch.cuda.is_initialized

_SPARSE_PARTS = {
    layout: attrgetter(*methods)(torch.Tensor)
    for layout, methods in {
        torch.sparse_coo: ("_indices", "_values"),  # the public ones need a coalesced tensor
        torch.sparse_csr: ("crow_indices", "col_indices", "values"),
        torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
        torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
        torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
    }.items()
}


class Torch(DeferringLibrary):
    def __init__(self, driver: Driver) -> None:
        self.streams = _Streams(driver)

    def device(self) -> int | None:
        return _get_device() if _is_started() else None

    def follow(self, index: int) -> None:
        if _is_started():
            _exchange_device(index)

    def defer(self, index: int) -> None:
        # torch cannot drop a note of another device without creating a context on device 0.
        (_exchange_device if index else _maybe_exchange_device)(index)

    def as_stream(self, stream: Any) -> Stream | None:
        if not isinstance(stream, torch.Stream) or stream.device.type != "cuda":
            return None
        own = stream.stream_id, stream.device_index, stream.device_type
        handle = torch.cuda.Stream(stream_id=own[0], device_index=own[1], device_type=own[2])
        return Stream(stream.device_index, handle.cuda_stream or LEGACY, {self.streams: own})

    def device_of(self, value: Any) -> int | None:
        is_tensor = issubclass(type(value), torch.Tensor)
        return value.device.index if is_tensor and value.is_cuda else None

    def device_of_model(self, value: Any) -> int | None:
        is_model = issubclass(type(value), torch.nn.Module)
        return self.device_of(next(value.parameters(), None)) if is_model else None

    def copy_here(self, array: Any) -> Any:
        return torch.tensor(array.copy(), device="cuda")  # the copy has no negative strides

    def memory_owners(self, array: Any) -> Iterator[Any]:
        if hasattr(array, "__tensor_flatten__"):  # a wrapper of others, such as a jagged tensor
            for name in array.__tensor_flatten__()[0]:
                if self.device_of(inner := getattr(array, name)) is not None:
                    yield from self.memory_owners(inner)
        elif parts := _SPARSE_PARTS.get(array.layout):
            yield from (part(array.detach()).untyped_storage() for part in parts)
        else:
            try:
                yield array.untyped_storage()
            except (RuntimeError, ValueError):  # it has none: a lazy parameter, or one of `vmap`'s
                pass


class _Streams(CurrentStreams):
    name = "torch.cuda_streams"
    module = "torch"

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._indices: range | None = None

    def default(self, index: int) -> Stream:
        return Stream(index, LEGACY)

    def capture(self) -> Streams:
        if not _is_started() or not (self._indices or self._prepare()):
            return ()
        return tuple(
            [
                Stream(index, handle, {self: _current_stream(index)})
                for index in self._indices or ()
                if (handle := _current_handle(index))
            ]
        )

    def _prepare(self) -> bool:
        """torch's first look at a stream needs a context, and must not be what creates one."""
        driver = self._driver
        if total := driver.started():  # else this torch is not for NVIDIA's driver
            index = next(filter(driver.has_context, range(total)), None)
            if index is None:
                return False
            driver.call_bound(index, _current_stream, index)
        self._indices = range(torch.cuda.device_count())
        return True

    def set(self, value: Streams) -> None:
        for wanted in self.changes(value):
            before = self._driver.get_device()
            try:
                _set_stream(*self._wrap(wanted))  # which also selects its device
            finally:
                self._driver.device.swap(before)

    def _wrap(self, stream: Stream) -> Any:
        if stream.handle == LEGACY:
            return _default_stream(stream.device)
        if (own := stream.objects.get(self)) is None:
            made = torch.cuda.ExternalStream(stream.handle, stream.device)
            own = stream.objects[self] = made.stream_id, made.device_index, made.device_type
        return own
