"""`EventLoop`: all that towline needs of an event loop."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from typing import Any, Protocol

Action = Callable[[], object]


class Waitable(Protocol):
    """Something that another thread brings about."""

    def subscribe(self, wake: Action) -> None:
        """Have `wake` called when it has happened: by any thread, and perhaps more than once."""

    def unsubscribe(self, wake: Action) -> None: ...


class Interruption(Protocol):
    """Can cancel one block of one of a loop's tasks. Only the loop's thread may use it."""

    def request(self) -> None:
        """Cancel the block at its next await, unless it has ended."""

    def close(self, error: BaseException | None) -> BaseException | None:
        """The block has ended with `error`. Returns what is left of it without our cancellation."""


class EventLoop(Protocol):
    """One running loop. Only `call_soon` and `has_stopped` may be used from other threads."""

    is_blocked: bool = False  # its thread is in a blocking wait for tasks
    busy_since: float | None = None  # see `waiting.is_loop_held_up`
    takes_readers: bool = False  # `add_reader` may work
    survives_errors: bool  # a callback may raise without ending the loop for good

    def call_soon(self, action: Action) -> bool:
        """Have the loop call `action`, in an empty context. False if the loop has closed."""

    def has_stopped(self) -> bool:
        """Whether an action that `call_soon` has accepted may never be called."""

    def call_later(self, delay: float, action: Action) -> Action:
        """Call `action` in `delay` seconds. Returns a function that cancels this."""

    def spawn(self, main: Callable[[], Coroutine[Any, Any, None]], context: Context) -> Action:
        """Run `main`, which must not raise, as a task. Returns a function that cancels it."""

    def suspend(self, target: Waitable, shield: bool = False) -> Generator[Any, Any, None]:
        """Suspend the running task until `target` wakes it.

        With `shield`, a cancellation waits too. asyncio's is then dropped, so use this only while
        there is already a cancellation to raise.
        """

    def interruption(self) -> Interruption:
        """For the block that the running task is about to enter."""

    def is_cancellation(self, error: BaseException) -> bool: ...

    def checkpoint(self) -> Generator[Any, Any, None]:
        """Let the loop's other tasks run."""

    def future_for(self, target: Waitable) -> Any:
        """A fast `suspend`: an object for the running task to yield, or `None` if there is none."""
        return None

    def add_reader(self, fd: int, action: Action) -> Action | None:
        """Call `action` whenever `fd` is readable. Returns how to stop, or `None` if it cannot."""
        return None
