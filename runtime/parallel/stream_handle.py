"""`Stream`: the object that `stream` and `launch.iter` return. Each of those has a `Reader`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from towline.executors.core import waiting
from towline.executors.core.finalizers import Finalized, do_nothing
from towline.executors.core.outcome import Failure
from towline.executors.core.state import RUNNING
from towline.executors.core.task import block_on, follow_parent
from towline.executors.loops.interface import Action

T = TypeVar("T")


class Reader(Iterator[T], AsyncIterator[T]):
    """The consumer's half of a stream. Only the consumer's thread uses it."""

    task: Any = None  # the `TaskState` that makes the items, from `start` at the latest
    is_started = False
    _has_ended = False
    _unfollow: Action | None = None

    def start(self, is_async: bool) -> None:
        """Start the task, and then call `follow`."""
        raise NotImplementedError

    def follow(self) -> None:
        """The consumer waits for the task from the start."""
        waiting.tell_observer(self.task)
        self._unfollow, self.is_started = follow_parent(self.task), True

    def ending(self, end: type[Exception]) -> Failure:
        """What to raise after the last item: the work's error once, or else `end`."""
        had_ended, self._has_ended = self._has_ended, True
        if had_ended or type(outcome := self.task.open()) is not Failure:
            raise end
        if isinstance(outcome.error, StopAsyncIteration):  # it would pass for the end
            raise RuntimeError("the task raised StopAsyncIteration") from outcome.take()
        return outcome

    def stop(self) -> None:
        self._has_ended = True
        self.task.cancel()
        if self._unfollow:
            self._unfollow()

    def block_until_stopped(self, is_interrupted: bool) -> None:
        if not self.task.is_done():
            block_on(self.task, None)

    async def wait_stopped(self, is_cancelled: bool) -> None:
        raise NotImplementedError


class Stream(Finalized, Generic[T]):
    """Items that come from workers. Its `with` or `async with` block starts and stops the work."""

    def __init__(self, reader: Reader[T]) -> None:
        self._reader = reader

    def _open(self, is_async: bool) -> Self:
        if self._reader.is_started:
            raise RuntimeError("a stream can be entered only once; make a new one")
        self.on_drop = partial(_cancel_if_running, self._reader)  # Ctrl-C can prevent `__exit__`
        self._reader.start(is_async)
        return self

    def _close(self) -> None:
        self._reader.stop()
        self.on_drop = do_nothing

    def __enter__(self) -> Self:
        return self._open(False)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close()
        self._reader.block_until_stopped(isinstance(error, KeyboardInterrupt))

    async def __aenter__(self) -> Self:
        return self._open(True)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close()
        await self._reader.wait_stopped(not isinstance(error, Exception | GeneratorExit | None))

    def __iter__(self) -> Reader[T]:
        """The reader itself, which saves a call for each item."""
        if not self._reader.is_started:
            raise RuntimeError(
                "use `with stream(...) as items:` or `with launch.iter(...) as items:`, "
                "so that the work is stopped"
            )
        return self._reader

    __aiter__ = __iter__

    if TYPE_CHECKING:

        def __next__(self) -> T: ...
        async def __anext__(self) -> T: ...

    else:  # methods would show in the traceback of an item's error
        __next__ = property(lambda self: iter(self).__next__)
        __anext__ = property(lambda self: iter(self).__anext__)


def _cancel_if_running(reader: Reader[Any]) -> None:
    if reader.task and reader.task.phase <= RUNNING:
        reader.task.cancel()
