"""`launch`: start one call."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from towline import pools, shutdown
from towline.executors.core.admission import ShutDown
from towline.executors.core.call import Call
from towline.executors.core.current import current_scope, start_in_scope
from towline.executors.core.invoke import NO_KEYWORDS
from towline.executors.core.options import DEFAULT, OnCancel, Options, RetryOn, check_callable
from towline.executors.core.outcome import site_of_caller
from towline.executors.core.task import Task
from towline.executors.pool import Pool
from towline.guards.context.snapshot import snapshot

if TYPE_CHECKING:
    from towline.streams.stream import Stream

P = ParamSpec("P")
T = TypeVar("T")


class Launcher:
    """`launch(fn, *args, **kwargs)`: start `fn` on a worker, under the caller's state.

    It runs on a thread. `launch.options(...)` chooses another pool, a timeout and more.

    Args:
        fn: A function. If it gives a coroutine, that is run on the worker's own event loop.
        *args, **kwargs: Its arguments.

    Returns:
        A `Task`, to await or to block on. The work has started whether or not it is awaited.

    Raises:
        Overloaded: If the pool is at `max_queued`.
        RuntimeClosed: If the pool has been shut down.

    Example:
        >>> towline.launch(sorted, [3, 1, 2], reverse=True).result()
        [3, 2, 1]
        >>> towline.launch.options(on="process", timeout=30)(pow, 2, 5).result()
        32
    """

    __slots__ = ("_name", "_options", "_pool")

    def __init__(self, on: str | Pool, options: Options) -> None:
        self._name = on if isinstance(on, str) else ""
        self._pool = None if isinstance(on, str) else pools.pool_for(on)
        self._options = options

    @overload
    def __call__(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Task[T]: ...

    @overload
    def __call__(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...

    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Task[Any]:
        if not callable(fn):
            check_callable(fn)
        pool = self._pool or pools.quick.get(self._name) or pools.pool_for(self._name)
        frame = sys._getframe(1)  # `site_of_caller`, without the call
        call = Call(
            pool,
            fn,
            args,
            kwargs or NO_KEYWORDS,
            snapshot(),
            self._options,
            (frame.f_code, frame.f_lasti),
        )
        try:
            if scope := current_scope.get():
                scope.start(call, pool.submit)
            else:
                pool.submit(call)
        except ShutDown:
            call = self._launch_on_successor(call)
        if pools.exiting:
            shutdown.finish_late(call)
        return Task(call)

    def _launch_on_successor(self, refused: Call) -> Call:
        """Its pool has closed, which is an error unless another has just taken its name."""
        target, last = pools.Target(self._pool or self._name), refused.pool
        parts = refused.fn, refused.args, refused.kwargs, snapshot(), self._options, refused.site
        while target.pool is not last or target.follow_name():
            last = target.pool
            with suppress(ShutDown):
                start_in_scope(call := Call(last, *parts), last.submit)
                return call
        raise  # the refusal that is being handled

    @overload
    def iter(
        self, fn: Callable[P, AsyncIterable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Stream[T]: ...

    @overload
    def iter(
        self, fn: Callable[P, Iterable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Stream[T]: ...

    def iter(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Run a generator on a worker, under the caller's state, and read its items here.

        Use it in a `with` or `async with` block, and iterate over it there. The generator starts
        with the block, and runs at most `window` items ahead. The block's end closes it.

        Args:
            fn: A generator function, plain or async, or any function that returns an iterable.
            *args, **kwargs: Its arguments.

        Raises:
            Overloaded, RuntimeClosed: On entering the block, as for `launch`. The generator's own
                error, or `WorkerCrashed`, is raised by the iteration, after the items so far.

        Example:
            >>> def words(text):
            ...     yield from text.split()
            >>> with towline.launch.iter(words, "one by one") as items:
            ...     list(items)
            ['one', 'by', 'one']
        """
        from towline.streams.sources import GeneratorSource
        from towline.streams.stream import Stream

        check_callable(fn)
        target = pools.Target(self._pool or self._name)
        return Stream(GeneratorSource(target, fn, args, kwargs, self._options, site_of_caller()))

    def options(
        self,
        *,
        on: str | Pool = "thread",
        device: object = None,
        timeout: float | None = None,
        priority: float = 0,
        name: str | None = None,
        on_cancel: OnCancel = "abandon",
        retries: int = 0,
        retry_on: RetryOn | None = None,
        backoff: float = 0,
        window: int = 64,
    ) -> Launcher:
        """A `launch` with these options. It can be kept and used any number of times.

        Args:
            on: A pool, or its name in the runtime: "thread", "process", "cuda" or one of your own.
                With "loop", an `async def` runs on the caller's own event loop.
            device: The CUDA device that the task runs under.
            timeout: Seconds from the launch, after which the task raises `TimeoutError`.
            priority: Queued tasks with a higher one start first.
            name: For errors, profiles and `Runtime.tasks`. The default is the function's.
            on_cancel: After a cancellation or a timeout, "abandon" wakes the waiters at once, and
                "wait" only when the function has stopped.
            retries: How many times the task is run again if its worker dies.
            retry_on: An exception type, or a tuple of them. If the function raises one, that is
                retried too. It needs `retries`.
            backoff: Seconds before the first retry. Each further wait is twice as long.
            window: For `iter`, the most items by which the generator may be ahead of its reader.

        Raises:
            TypeError, ValueError: If an option is of the wrong type or out of range.
        """
        options = Options(
            device=device,
            timeout=timeout,
            priority=priority,
            name=name,
            on_cancel=on_cancel,
            retries=retries,
            retry_on=retry_on,
            backoff=backoff,
            window=window,
        )
        return Launcher(on, options)


launch = Launcher("thread", DEFAULT)
