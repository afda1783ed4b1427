"""torch's current CUDA device and streams. Imported only with a torch that was built for CUDA."""

from __future__ import annotations

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch

from towline.guards.context.carriers import Settable, Setter
from towline.guards.cuda import devices

Handle = tuple[int, int, int]  # torch's (stream id, device index, device type)


def activate() -> None:
    driver = SimpleNamespace(get_device=_get_device, set_device=_set_device)
    devices.install_torch(devices.CurrentDevice(driver), TorchStreams())


def _get_device() -> int | None:
    return int(torch._C._cuda_getDevice()) if torch.cuda.is_initialized() else None


def _set_device(index: int | None) -> None:
    torch.cuda.init()
    torch.cuda._maybe_exchange_device(index or 0)  # unlike `set_device`, it creates no context


class TorchStreams(Settable):
    """The streams that are not their devices' default ones."""

    name = "torch.cuda_streams"
    module = "torch"
    blank = ()

    def capture(self) -> tuple[Handle, ...]:
        if not torch.cuda.is_initialized():
            return ()
        current = map(torch._C._cuda_getCurrentStream, range(torch.cuda.device_count()))
        return tuple([handle for handle in current if handle[0]])

    def set(self, value: tuple[Handle, ...]) -> None:
        wanted = {handle[1]: handle for handle in value}
        for _, index, _ in self.capture():
            wanted.setdefault(index, torch._C._cuda_getDefaultStream(index))
        # Setting a stream also selects its device.
        restore = devices.carried_device().apply(None)
        try:
            for handle in wanted.values():
                torch._C._cuda_setStream(*handle)
        finally:
            restore()

    def setters(self, value: object) -> list[Setter]:
        return []

    def including(self, value: tuple[Handle, ...], index: int, stream: Any) -> tuple[Handle, ...]:
        """`value`, with a stream of CuPy's or torch's in its device's place."""
        others = [handle for handle in value if handle[1] != index]
        if not hasattr(stream, "cuda_stream"):
            if not stream.ptr:
                return tuple(others)
            torch.cuda.init()
            stream = torch.cuda.ExternalStream(stream.ptr, index)
        if stream.stream_id:
            others.append((stream.stream_id, stream.device_index, stream.device_type))
        return tuple(sorted(others, key=lambda handle: handle[1]))

    def stream_on(self, value: tuple[Handle, ...], index: int) -> Any:
        """The current stream of a device, or `None` if torch has not used CUDA."""
        if not torch.cuda.is_initialized():
            return None
        for stream_id, device, kind in value:
            if device == index:
                return torch.cuda.Stream(stream_id=stream_id, device_index=index, device_type=kind)
        return torch.cuda.default_stream(index)

    def lend(self, results: Iterable[object], value: tuple[Handle, ...]) -> None:
        """Keep tensors' memory from reuse while the streams of `value` may still read it."""
        for result in results:
            if isinstance(result, torch.Tensor) and result.is_cuda:
                result.record_stream(self.stream_on(value, result.device.index))
