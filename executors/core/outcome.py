"""How a task ended: with a result, with a `Failure`, or with a `Deferred` that is either."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Mapping
from functools import partial
from types import CodeType, TracebackType
from typing import Any

from towline.executors.core.finalizers import Finalized, do_nothing
from towline.guards.errors import describe, log, note
from towline.guards.tasklocal import debug

Site = tuple[CodeType, int]  # a launch's code and instruction: a line number costs more

# Raised in an awaiter, these would end its loop or its process, or pass for something else.
_CONTROL_FLOW = (StopIteration, SystemExit, KeyboardInterrupt, GeneratorExit)
_ALSO = "Also failed: "
_OWN_MODULES = __name__.partition(".")[0] + "."


def site_of_caller(depth: int = 1) -> Site:
    """Where the function that calls this was called, or the one `depth` calls up."""
    frame = sys._getframe(depth + 1)
    return frame.f_code, frame.f_lasti


def describe_site(site: Site) -> str:
    code, offset = site
    line = next((n for start, end, n in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line} in {code.co_name}"


def is_awaited(site: Site) -> bool:
    """Whether the call there is written `await f(...)`, so that its caller never sees the task."""
    import dis

    code, offset = site
    after = next((each for each in dis.get_instructions(code) if each.offset > offset), None)
    return after is not None and after.opname == "GET_AWAITABLE"


def deliverable(error: BaseException) -> BaseException:
    """An error that a task raised, as its waiter gets it.

    Its traceback starts in the task's own code. One that would derail the waiter becomes the cause
    of a `RuntimeError`.
    """
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        traceback = traceback.tb_next
    BaseException.with_traceback(error, traceback)
    cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", ())
    if isinstance(error, (_CONTROL_FLOW, cancelled)):
        wrapper = RuntimeError(f"the task raised {type(error).__name__}")
        wrapper.__cause__ = error
        return wrapper
    return error


class Failure(Finalized):
    """An outcome that is an error. If nobody has seen it when it is dropped, it is logged.

    `with failure as error: raise error` keeps the frame that raises out of the traceback.
    """

    def __init__(self, error: BaseException, cancelled: bool = False) -> None:
        self.error = error
        self.traceback = error.__traceback__
        self.cancelled = cancelled
        if not cancelled:
            self.on_drop = partial(log_unseen_error, error, self.traceback)
            _failures[weakref.ref(self, _failures.pop)] = None

    def mark_seen(self) -> None:
        self.on_drop = do_nothing

    def is_seen(self) -> bool:
        return self.on_drop is do_nothing

    def take(self) -> BaseException:
        """The error, with the task's own traceback. It now counts as seen."""
        self.mark_seen()
        return BaseException.with_traceback(self.error, self.traceback)

    __enter__ = take

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.take()


def log_unseen_error(error: BaseException, traceback: TracebackType | None) -> None:
    BaseException.with_traceback(error, traceback)
    log().error("a task failed, and nobody looked at its error", exc_info=error)


def task_failure(error: BaseException, name: str, site: Site, info: Mapping[str, Any]) -> Failure:
    """`error` as a task's outcome, with notes that say which task it is."""
    note(error, f"Task {name!r} was launched at {describe_site(site)}")
    debug.add_note(error, info)
    return Failure(error)


def note_also(first: BaseException, other: BaseException) -> None:
    """Tell of `other` in notes on `first`, and of the errors that it holds or tells of itself."""
    notes = [*map(str, getattr(other, "__notes__", ()))]
    if isinstance(other, BaseExceptionGroup):
        for each in other.exceptions:
            note_also(first, each)
    else:
        where = [text for text in notes if text.startswith("On ")]
        where = where or [text for text in notes if text.startswith("Task ")][:1]
        note(first, " ".join([f"{_ALSO}{describe(other)}.", *where]))
    pass_on_notes(first, other)


def pass_on_notes(first: BaseException, other: BaseException) -> None:
    """Tell in notes on `first` of the errors that `other` tells of."""
    for text in [*map(str, getattr(other, "__notes__", ()))]:
        if text.startswith(_ALSO):
            note(first, text)


_failures: dict[weakref.ref[Failure], None] = {}
os.register_at_fork(after_in_child=_failures.clear)  # they are the parent's to log


def log_unseen() -> None:
    """Log the errors of tasks that are still held at exit, while logging still works."""
    for reference in _failures.copy():
        if failure := reference():
            log_error, failure.on_drop = failure.on_drop, do_nothing
            log_error()


class Deferred:
    """An outcome that is still to be unpickled, by a thread that may run users' code."""

    __slots__ = ()

    def open(self) -> object:
        """The result or a `Failure`: the same object every time."""
        raise NotImplementedError
