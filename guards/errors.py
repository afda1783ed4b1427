"""The errors that towline raises itself, and its log."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging


class TowlineError(Exception):
    """The base of towline's own errors."""


class TaskCancelled(TowlineError):
    """The task was cancelled."""


class WorkerCrashed(TowlineError):
    """The worker died, or could not start, while it owed this task a result."""


class Overloaded(TowlineError):
    """The pool already holds as many tasks as `max_queued` allows."""


class RuntimeClosed(TowlineError):
    """The pool or runtime has been shut down."""


class DeviceError(TowlineError):
    """A CUDA device is missing or has failed."""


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
