"""Guards of the CUDA device and stream, which belong to a task and not to its thread."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from towline.guards.context.carriers import Settable, undo_all
from towline.guards.cuda import devices
from towline.guards.tasklocal.guard import Scope
from towline.guards.tasklocal.running import running_task

if TYPE_CHECKING:
    from towline.guards.tasklocal.stepping import Hold


class _DeviceScope(Scope):
    _original: int | None = None
    _current: int | None = None
    _held: Hold

    def _engage(self, index: int, *others: Settable) -> None:
        self._device = devices.driver().device
        self._held = self._hold(self._device, *others)
        self._original = self._held.originals[self._device] or 0
        self._switch(index, first=True)

    def _switch(self, index: int, first: bool = False) -> None:
        from towline.guards.tasklocal import variables

        self._device.swap(index)
        self._held.changed()
        self._current = index
        if first:
            self._set(variables.device, index)
        else:
            variables.device.set(index)


class _Switchable(_DeviceScope):
    def __init__(self, device: Any) -> None:
        self._wanted = device

    def _act(self) -> None:
        self._owner = running_task()
        self._original = self._current = None
        if self._wanted is not None or not isinstance(self, OptionalCUDAGuard):
            self._engage(devices.index_of(self._wanted))

    def _check_inside(self) -> None:
        if self._undos is None or self._owner is not running_task():
            raise RuntimeError(
                f"a {type(self).__name__} can be changed only inside its `with` block, "
                "by the task that entered it"
            )

    def set_device(self, device: Any) -> None:
        """Switch to `device`, whatever the driver's is now. Exit still restores the original."""
        self._check_inside()
        index = devices.index_of(device)
        if self._undos:
            self._switch(index)
        else:
            self._engage(index)

    def reset_device(self, device: Any) -> None:
        """The same as `set_device`."""
        self.set_device(device)

    def set_index(self, index: int) -> None:
        self.set_device(index)


class CUDAGuard(_Switchable):
    """Makes a device this task's current one: an index, "cuda:1", "cuda", CuPy's or torch's."""

    def _entered(self, index: int | None) -> int:
        if index is None:
            raise RuntimeError("a CUDAGuard has no devices until its `with` block is entered")
        return index

    @property
    def original_device(self) -> int:
        return self._entered(self._original)

    @property
    def current_device(self) -> int:
        """The last device that this guard set."""
        return self._entered(self._current)


class OptionalCUDAGuard(_Switchable):
    """A `CUDAGuard` that touches nothing until it has a device."""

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
        if self._undos:
            self._check_inside()
            undo_all(self._undos)
        self._original = self._current = None


class CUDAStreamGuard(_DeviceScope):
    """Makes a stream, CuPy's or torch's, and its device this task's current ones in both."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def _act(self) -> None:
        driver = devices.driver()
        driver.count()
        found = driver.as_stream(self._stream)
        if found is None:
            raise TypeError(f"CUDAStreamGuard needs a CUDA stream, not {self._stream!r}")
        index, stream = found
        torch_streams = devices.torch_streams_of(driver)
        self._engage(index, driver.streams, *([torch_streams] if torch_streams else []))
        driver.streams.swap(devices.with_stream(driver.streams.capture(), index, stream))
        if torch_streams:
            torch_streams.swap(
                torch_streams.including(torch_streams.capture(), index, self._stream)
            )
        self._held.changed()
