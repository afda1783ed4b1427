"""Guards of the CUDA device and stream, which belong to a task and not to its thread."""

from __future__ import annotations

from typing import Any

from towline.guards.context.carriers import Settable, Undo, undo_all
from towline.guards.cuda import devices
from towline.guards.cuda.driver import index_in
from towline.guards.tasklocal import variables
from towline.guards.tasklocal.guard import Guard
from towline.guards.tasklocal.holds import Hold, set_variable
from towline.guards.tasklocal.running import running_task


class _DeviceGuard(Guard):
    _original: int | None = None
    _current: int | None = None

    def _begin(self, undos: list[Undo], index: int, *others: Settable) -> None:
        self._device = devices.driver().device
        self._hold = Hold([self._device, *others])
        undos.append(self._hold.release)
        undos.append(set_variable(variables.device, index))
        self._original = index_in(self._hold.originals[self._device])
        self._switch(index)

    def _switch(self, index: int) -> None:
        self._device.swap(index)
        self._hold.changed()
        self._current = index
        variables.device.set(index)


class _Switchable(_DeviceGuard):
    _block: list[Undo] | None = None  # the undos of the `with` block, while it is entered

    def __init__(self, device: Any) -> None:
        self._wanted = device

    def take_effect(self, undos: list[Undo]) -> None:
        self._task, self._block = running_task(), undos
        self._original = self._current = None
        if self._wanted is not None or not isinstance(self, OptionalCUDAGuard):
            self._begin(undos, devices.index_of(self._wanted))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._task = self._block = None
        super().__exit__(kind, error, traceback)

    def _undos_of_block(self) -> list[Undo]:
        if self._block is None or self._task is not running_task():
            raise RuntimeError(
                f"a {type(self).__name__} can be changed only inside its `with` block, "
                "by the task that entered it"
            )
        return self._block

    def set_device(self, device: Any) -> None:
        """Switch to `device`. The guard's exit still restores the original device.

        Raises:
            DeviceError: If there is no such device.
            RuntimeError: Outside the `with` block, or in another task than the one that entered it.
        """
        undos, index = self._undos_of_block(), devices.index_of(device)
        if undos:
            self._switch(index)
        else:
            self._begin(undos, index)

    def reset_device(self, device: Any) -> None:
        """The same as `set_device`."""
        self.set_device(device)

    def set_index(self, index: int) -> None:
        """The same as `set_device`."""
        self.set_device(index)


class CUDAGuard(_Switchable):
    """Make a CUDA device this task's current one, as a `with` block or a decorator.

    Other tasks of the event loop keep their own device while this one awaits.

    Args:
        device: An index, `"cuda:1"`, `"cuda"` for the current one, or a CuPy or torch device.

    Raises:
        DeviceError: On entry, if there is no such device.

    Example:
        >>> from towline.testing import simulated_devices
        >>> with simulated_devices(2), towline.CUDAGuard("cuda:1") as guard:
        ...     guard.original_device, towline.launch(towline.current_device).result()
        (0, 1)
    """

    def _entered(self, index: int | None) -> int:
        if index is None:
            raise RuntimeError("a CUDAGuard has no devices until its `with` block is entered")
        return index

    @property
    def original_device(self) -> int:
        """The device that was current on entry."""
        return self._entered(self._original)

    @property
    def current_device(self) -> int:
        """The last device that this guard set."""
        return self._entered(self._current)


class OptionalCUDAGuard(_Switchable):
    """A `CUDAGuard` that touches nothing until it has a device.

    Args:
        device: As for `CUDAGuard`, or `None` for an empty guard, whose two properties are `None`.

    Raises:
        DeviceError: On entry, if there is no such device.

    Example:
        >>> from towline.testing import simulated_devices
        >>> with simulated_devices(2), towline.OptionalCUDAGuard() as guard:
        ...     guard.set_device(1)
        ...     towline.current_device()
        1
    """

    def __init__(self, device: Any = None) -> None:
        super().__init__(device)

    @property
    def original_device(self) -> int | None:
        return self._original

    @property
    def current_device(self) -> int | None:
        return self._current

    def reset(self) -> None:
        """Restore the original device, and empty the guard."""
        if self._block:
            undo_all(self._undos_of_block())
        self._original = self._current = None


class CUDAStreamGuard(_DeviceGuard):
    """Make a CUDA stream and its device this task's current ones, in both CuPy and torch.

    Args:
        stream: A CuPy or torch stream.

    Raises:
        TypeError: On entry, if `stream` is not a CUDA stream.

    Example:
        >>> from towline.testing import simulated_devices
        >>> with simulated_devices(1) as gpus, towline.CUDAStreamGuard(stream := gpus.stream()):
        ...     gpus.current_stream() is stream
        True
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def take_effect(self, undos: list[Undo]) -> None:
        driver = devices.driver()
        driver.count()
        found = [library.as_stream(self._stream) for library in driver.libraries]
        if (stream := next(filter(None, found), None)) is None:
            raise TypeError(f"CUDAStreamGuard needs a CUDA stream, not {self._stream!r}")
        carriers = [library.streams for library in driver.libraries]
        self._begin(undos, stream.device, *carriers)
        for carrier in carriers:
            carrier.swap(carrier.including(carrier.capture(), stream))
        self._hold.changed()
