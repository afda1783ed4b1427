"""The worker's half of `launch.iter`: it runs the generator, and puts its items in an `Outlet`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import CoroutineType
from typing import Any, Protocol

from towline.executors.core.current import STOP, current
from towline.executors.core.invoke import name_of
from towline.guards.context import back_channel
from towline.guards.tasklocal.running import asyncio_loop, running_task


class Outlet(Protocol):
    """Where a running generator's items go. Only the generator's thread uses it."""

    def put(self, item: Any) -> bool:
        """Hand an item over. False if the generator must `wait` before it makes another."""

    def put_all(self, items: Iterator[Any]) -> None:
        """Until there are no more, or the task has been stopped."""
        for item in items:
            if not (self.put(item) or self.wait()):
                return

    def wait(self) -> bool:
        """Block until there is room in the window. False if the task has been stopped."""

    async def wait_async(self) -> bool: ...


class Producer:
    """What is launched in place of a generator function."""

    def __init__(self, func: Callable[..., Any], window: int) -> None:
        self.func, self.window = func, window

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outlet, made = self._outlet(), self.func(*args, **kwargs)
        if hasattr(made, "__aiter__"):
            return _feed_async(aiter(made), outlet)
        if isinstance(made, str | bytes) or not hasattr(made, "__iter__"):
            if type(made) is CoroutineType:
                made.close()
            raise TypeError(
                f"launch.iter needs a generator, but {name_of(self.func)!r} returned "
                f"{type(made).__name__}; have it `yield` its items, or use a plain `launch`"
            )
        items = iter(made)
        try:
            outlet.put_all(items)
        finally:
            if close := getattr(items, "close", None):
                close()
        return None

    def _outlet(self) -> Outlet:
        job: Any = current.job
        if hasattr(job, "open_outlet"):  # it runs in the reader's process
            return job.open_outlet()  # type: ignore[no-any-return]
        channel = back_channel.current()
        assert channel
        return channel.storage[back_channel.OPEN_OUTLET](self.window)  # type: ignore[no-any-return]


async def _feed_async(items: Any, outlet: Outlet) -> None:
    job = current.job
    assert job
    try:
        async for item in items:
            if not (outlet.put(item) or await outlet.wait_async()):
                if job.flag[0] == STOP and (loop := asyncio_loop()):
                    await _cancellation(loop)
                break
    finally:
        if close := getattr(items, "aclose", None):
            await close()


async def _cancellation(loop: Any) -> None:
    """The coroutine is about to be cancelled, which must not cut `aclose` short."""
    task: Any = running_task()
    if not task.cancelling():  # else the generator has already caught it
        await loop.create_future()
