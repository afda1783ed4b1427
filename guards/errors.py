"""The errors that towline raises itself, and its log."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging


class TowlineError(Exception):
    """The base of towline's own errors.

    It is raised itself when no subclass fits, as for an argument that cannot be pickled. An error
    that a task's function raises reaches the caller as it is, and is not wrapped in this.

    Example:
        >>> issubclass(towline.WorkerCrashed, towline.TowlineError)
        True
    """


class TaskCancelled(TowlineError):
    """The task was cancelled.

    Waiting for a cancelled task raises it, and so does `checkpoint()` inside a task that has been
    asked to stop.

    Example:
        >>> import threading
        >>> go = threading.Event()
        >>> with towline.ThreadPool(1) as pool:
        ...     launch = towline.launch.options(on=pool)
        ...     first, second = launch(go.wait), launch(print, "never")
        ...     _ = second.cancel()
        ...     go.set()
        >>> try:
        ...     second.result()
        ... except towline.TaskCancelled:
        ...     print("cancelled")
        cancelled
    """


class WorkerCrashed(TowlineError):
    """The task's worker died before it sent a result, or could not start.

    The message says how the worker ended. A process pool replaces a worker that has died, and the
    `retries` option runs its task again.

    Example:
        >>> import os
        >>> with towline.ProcessPool(1) as pool:
        ...     error = towline.launch.options(on=pool)(os._exit, 1).exception()
        >>> isinstance(error, towline.WorkerCrashed)
        True
    """


class Overloaded(TowlineError):
    """The pool already holds as many waiting tasks as `max_queued` allows.

    The task was not accepted. Try again later, or refuse the request that needed it.

    Example:
        >>> import threading
        >>> go = threading.Event()
        >>> with towline.ThreadPool(1, max_queued=1) as pool:
        ...     try:
        ...         tasks = [pool.submit(go.wait) for _ in range(3)]
        ...     except towline.Overloaded:
        ...         print("busy")
        ...     go.set()
        busy
    """


class RuntimeClosed(TowlineError):
    """The pool or runtime has been shut down, so it takes no more work.

    Example:
        >>> pool = towline.ThreadPool(1)
        >>> pool.shutdown()
        >>> try:
        ...     towline.launch.options(on=pool)(print, "never").result()
        ... except towline.RuntimeClosed:
        ...     print("closed")
        closed
    """


class DeviceError(TowlineError):
    """A CUDA device is missing or has failed, or a task's arguments are on different devices.

    Example:
        >>> from towline.testing import simulated_devices
        >>> try:
        ...     with simulated_devices(1), towline.CUDAGuard(5):
        ...         pass
        ... except towline.DeviceError as error:
        ...     print(error)
        5 is not a CUDA device here; the devices are cuda:0
    """


def log() -> logging.Logger:
    """towline's logger. `logging` loads on first use, since it slows a worker's start."""
    import logging

    return logging.getLogger("towline")


def describe(error: BaseException) -> str:
    """`Type: message`, even if the error's `__str__` is broken."""
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def note(error: BaseException, text: str) -> None:
    """Add a note once. Unlike `add_note`, this works on frozen dataclasses."""
    notes = vars(error).setdefault("__notes__", [])
    if isinstance(notes, list) and text not in notes:
        notes.append(text)
