"""Which CUDA driver is in force, and the devices that names and arrays stand for."""

from __future__ import annotations

import operator
from collections.abc import Callable
from importlib import import_module
from typing import Any

from towline.guards.context import back_channel, carriers, libraries
from towline.guards.context.carriers import Undo
from towline.guards.context.snapshot import active_carriers
from towline.guards.cuda.driver import Driver, index_in
from towline.guards.cuda.library import DeferringLibrary, Library
from towline.guards.errors import DeviceError, describe
from towline.guards.locks import new_lock

_NEEDS = "CUDA devices need CuPy or a CUDA build of torch"

_real: Driver | None = None
_simulations: list[Driver] = []
_lock = new_lock()
current: Driver | None = None


def _refresh() -> None:
    global current
    real = _real if _real and _real.libraries else None
    before, current = current, _simulations[-1] if _simulations else real
    if before and before is not current:
        carriers.undo_all(before.when_gone)
    wanted = [current.device, *(each.streams for each in current.libraries)] if current else []
    for carrier in wanted:
        carriers.activate(carrier)
    for carrier in [before.device, *(each.streams for each in before.libraries)] if before else []:
        if carriers.named(carrier.name) is carrier and carrier not in wanted:
            carriers.deactivate(carrier.name)


def _nvidia() -> Driver:
    global _real
    from towline.guards.cuda.nvidia import NvidiaDriver

    with _lock:
        if not _real:
            _real = NvidiaDriver()
            back_channel.unfit_checks.append(_real.has_failed_device)
        return _real


def add_library(make: Callable[[Driver], Library]) -> None:
    """The application has imported a library that uses the real devices."""
    real = _nvidia()
    with _lock:
        library = make(real)
        others = [each for each in real.libraries if type(each) is not type(library)]
        if isinstance(library, DeferringLibrary):
            real.libraries, real.deferring = (*others, library), library
        else:
            real.libraries = library, *others
        _refresh()


def simulate(simulation: Driver) -> Undo:
    def undo() -> None:
        with _lock:
            _simulations.remove(simulation)
            _refresh()

    with _lock:
        _simulations.append(simulation)
        _refresh()
    return undo


def is_real() -> bool:
    return not _simulations


def load(library: str) -> str:
    """Import a library if it is there, and say how that went."""
    try:
        import_module(library)
    except ImportError as error:
        return describe(error)
    libraries.wake()
    return f"this {library} was not built for NVIDIA's GPUs"


def in_force() -> Driver | None:
    """`current`, counting a library that has been imported since the last launch."""
    active_carriers()
    return current


def driver() -> Driver:
    """The driver in force. If the application has no CUDA library yet, CuPy or torch is loaded."""
    if found := in_force():
        return found
    try:
        _nvidia().count()  # first, since importing either library takes seconds
    except DeviceError as error:
        raise DeviceError(f"{error}. {_NEEDS} too.") from None
    problems = [load(library) for library in ("cupy", "torch") if not current]
    if not current:
        raise DeviceError(f"{_NEEDS} ({'; '.join(problems)}): install either")
    return current


def current_device() -> int:
    """Ask the driver for this thread's CUDA device.

    Returns:
        The device's index. It is 0 on a thread that has never selected one.

    Raises:
        DeviceError: If there is no device, or neither CuPy nor a CUDA build of torch is installed.

    Example:
        >>> from towline.testing import simulated_devices
        >>> with simulated_devices(2), towline.CUDAGuard(1):
        ...     towline.current_device()
        1
    """
    devices = driver()
    devices.count()
    return index_in(devices.get_device())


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
            index = index_in(devices.get_device()) if here is None else here
        elif kind == "cuda" and number.isdecimal():
            index = int(number)
    try:
        checked = -1 if isinstance(index, bool) else operator.index(index)
    except TypeError:
        checked = -1
    if not 0 <= checked < total:
        known = ", ".join(f"cuda:{i}" for i in range(total))
        raise DeviceError(f"{device!r} is not a CUDA device here; the devices are {known}")
    return checked


def device_of(value: Any) -> int | None:
    """The device of a CUDA array or tensor; `None` for anything else."""
    found = in_force()
    for library in found.libraries if found else ():
        if (index := library.device_of(value)) is not None:
            return index
    return None


def copy_here(array: Any) -> Any:
    """Queue a copy of an array, of the host or of another device, to the current device."""
    devices = driver()
    return (devices.library_of(array) or devices.libraries[0]).copy_here(array)
