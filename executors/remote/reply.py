"""A task's outcome between processes: packed in the worker, and opened in the application."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Final

from towline.executors.core.invoke import name_of
from towline.executors.core.outcome import Deferred, Site, deliverable, task_failure
from towline.executors.remote import pickling, small_values
from towline.executors.remote.payload import Payload
from towline.guards.errors import TowlineError, describe, note
from towline.guards.locks import new_lock

PLAIN: Final = 0  # the result itself
PICKLED: Final = 1
FAILED: Final = 2  # a `PackedError`
DATA: Final = 3  # a pickle that any thread may load, since it runs no users' code

_CONTAINERS = frozenset({dict, list, tuple})

Packed = tuple[int, Any]  # one of those kinds, and what it says
PackedError = tuple[str, str, bytes | str]  # a summary, the traceback, and the pickle or why not


def pack(
    result: object,
    share: Callable[[Payload], object] | None = None,
    in_band: bool = False,
    what: str = "result",
) -> Packed:
    """`share` puts a large result in shared memory. Raises if the result cannot be sent."""
    if small_values.is_plain(result):
        return PLAIN, result
    if type(result) in _CONTAINERS and (data := small_values.dumps_data(result)):
        return DATA, data
    problem = "pickled"
    try:
        wire = pickling.pack(result, in_band).wire() if share else pickling.dumps(result)
        problem = "put in shared memory"
        return PICKLED, share(wire) if share and isinstance(wire, Payload) else wire
    except Exception as cause:
        raise TowlineError(f"the task's {what} cannot be {problem} ({describe(cause)})") from None


def pack_error(error: BaseException) -> PackedError:
    import traceback

    data: bytes | str
    try:
        data = pickling.dumps(error)
    except Exception as cause:
        data = describe(cause)
    return describe(error), "".join(traceback.format_exception(error)), data


def unpack(kind: int, wire: Any, what: str = "result") -> tuple[Any, BaseException | None]:
    """(result, None) or (None, error)."""
    if kind == PLAIN:
        return wire, None
    if kind == FAILED:
        return None, unpack_error(wire)
    try:
        return pickling.unpack(wire), None
    except Exception as cause:
        problem = "taken from shared memory" if getattr(wire, "error", None) else "unpickled"
        error = TowlineError(f"the task's {what} cannot be {problem} ({describe(cause)})")
        error.__cause__ = cause
        return None, error


def unpack_error(wire: PackedError) -> BaseException:
    summary, traceback, data = wire
    try:
        if isinstance(data, bytes):
            error: BaseException = pickling.unpack(data)
            return error
        problem = f"pickled ({data})"
    except Exception as cause:
        problem = f"unpickled ({describe(cause)})"
    except BaseException as cause:
        return deliverable(cause)
    error = TowlineError(f"the task raised an exception that cannot be {problem}: {summary}")
    note(error, f"In the worker:\n{traceback}")
    return error


class Reply(Deferred):
    """A packed outcome. Whoever first asks for it unpickles it."""

    __slots__ = ("_kept", "_lock", "_origin", "_packed", "_value")

    def __init__(
        self, packed: Packed, origin: tuple[object, Site, Mapping[str, Any]], kept: object
    ) -> None:
        """`origin` is the task's name or function, its site and its debug info."""
        self._packed: Packed | None = packed
        self._origin, self._kept = origin, kept
        self._lock = new_lock()
        self._value: object = None

    def open(self) -> object:
        with self._lock:
            if self._packed:
                self._value, error = unpack(*self._packed)
                if error is not None:
                    name, site, info = self._origin
                    name = name if isinstance(name, str) else name_of(name)
                    self._value = task_failure(error, name, site, info)
                self._packed = self._kept = None
            return self._value
