"""torch: pickling CPU tensors as plain buffers, which can then go through shared memory.

torch's own pickling copies a tensor's whole storage, three times. Here a tensor takes only the
memory that it spans. Tensors whose spans overlap share one buffer, and so still share on arrival.
That is known only once all have been seen, so the value is then pickled a second time.
"""

from __future__ import annotations

import bisect
import ctypes
import pickle
from typing import Any

import torch

from towline.guards.context import libraries
from towline.guards.context.compatibility import require

Span = tuple[int, int]  # addresses
_WIDEST = 16  # bytes of an element; a shared buffer starts at a multiple of this


def activate() -> None:
    require(torch.TypedStorage(_internal=True), "_untyped_storage")
    require(torch.empty(0), "_backward_hooks")
    libraries.import_first[__name__] = "torch"
    for kind in torch.Tensor, torch.nn.Parameter, torch.TypedStorage, torch.UntypedStorage:
        libraries.memory_reducers[kind] = _Tensors


class _Tensors(libraries.MemoryReducer):
    def __init__(self) -> None:
        self._spans: list[Span] = []  # of all that have been seen
        self._shared: list[Span] = []  # sorted: those that several make up
        self._buffers: dict[Span, _Buffer] = {}
        self._storages: list[tuple[Any, int, int]] = []  # each with its address and size

    def must_repeat(self) -> bool:
        groups: list[list[int]] = []
        for start, end in sorted(self._spans):
            if groups and start < groups[-1][1]:
                groups[-1][1:] = max(end, groups[-1][1]), True
            else:
                groups.append([start, end, False])
        self._shared = [(start - start % _WIDEST, end) for start, end, many in groups if many]
        self._buffers = {}
        return bool(self._shared)

    def check(self) -> None:
        for storage, address, size in self._storages:
            if storage.data_ptr() != address or storage.nbytes() < size:
                raise RuntimeError("a tensor was resized or moved before its task had read it")

    def reduce(self, obj: Any) -> tuple[Any, ...] | None:
        return self._tensor(obj) if isinstance(obj, torch.Tensor) else self._whole_storage(obj)

    def _whole_storage(self, obj: Any) -> tuple[Any, ...] | None:
        """Of a tensor that is left to torch, such as a quantized one or one of a subclass."""
        is_typed = type(obj) is torch.TypedStorage
        storage = obj._untyped_storage if is_typed else obj
        if storage.device.type != "cpu" or not storage.nbytes():
            return None
        self._spans.append(span := (storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        buffer, offset = self._buffer(storage, self._shared_around(span) or span, span[0])
        return _rebuild_storage, (buffer, offset, storage.nbytes(), obj.dtype if is_typed else None)

    def _tensor(self, tensor: Any) -> tuple[Any, ...] | None:
        is_usual = tensor.is_cpu and tensor.layout is torch.strided and tensor.numel()
        if not is_usual or tensor.is_quantized or tensor.is_nested or tensor._backward_hooks:
            return None
        if tensor.is_conj() or tensor.is_neg() or any(getattr(tensor, "names", ())):
            return None
        data, width = tensor, tensor.element_size()
        self._spans.append(span := _span(data))
        shared = self._shared_around(span) if span[0] % width == 0 else None
        if not shared and span[1] - span[0] > 2 * width * tensor.numel():  # such as a column
            span = _span(data := tensor.detach().clone())
        buffer, offset = self._buffer(data.untyped_storage(), shared or span, span[0])
        layout = tensor.dtype, offset // width, tuple(data.shape), data.stride()
        arguments = buffer, *layout, tensor.requires_grad, type(tensor) is torch.nn.Parameter
        grad = tensor.grad if tensor.is_leaf else None
        if grad is None and not vars(tensor):
            return _rebuild_tensor, arguments
        return _rebuild_tensor, arguments, (vars(tensor), grad), None, None, _fill

    def _shared_around(self, span: Span) -> Span | None:
        index = bisect.bisect_right(self._shared, span[0], key=lambda each: each[0])
        # Aligning a span may have moved its start into the one before.
        for shared in self._shared[max(index - 2, 0) : index]:
            if span[1] <= shared[1]:
                return shared
        return None

    def _buffer(self, storage: Any, span: Span, address: int) -> tuple[_Buffer, int]:
        self._storages.append((storage, storage.data_ptr(), storage.nbytes()))
        if span not in self._buffers:
            self._buffers[span] = _Buffer(span, self._storages)
        return self._buffers[span], address - span[0]


def _span(tensor: Any) -> Span:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in steps)
    return tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size()


class _Buffer:
    """It arrives as a storage."""

    def __init__(self, span: Span, owners: object) -> None:
        self._span, self._owners = span, owners

    def __reduce__(self) -> tuple[Any, ...]:
        start, end = self._span
        memory: Any = (ctypes.c_char * (end - start)).from_address(start)
        memory.owners = self._owners
        return _from_buffer, (pickle.PickleBuffer(memory),)


def _from_buffer(memory: Any) -> Any:
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    # One that came inside the pickle gets torch's own memory, which is aligned and can be resized.
    return storage.clone() if type(memory) is bytearray else storage


def _rebuild_storage(whole: Any, offset: int, size: int, dtype: Any) -> Any:
    part = whole if size == whole.nbytes() else whole[offset : offset + size]
    if dtype is None:
        return part
    return torch.TypedStorage(wrap_storage=part, dtype=dtype, _internal=True)


def _rebuild_tensor(
    storage: Any,
    dtype: Any,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    is_parameter: bool,
) -> Any:
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _fill(tensor: Any, state: tuple[dict[str, Any], Any]) -> None:
    vars(tensor).update(state[0])
    tensor.grad = state[1]
