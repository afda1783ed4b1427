"""`parallel_for`, `parallel_map` and `parallel_reduce`."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar, Unpack, overload

from towline.executors.core.invoke import name_of
from towline.executors.core.options import check_callable, check_plain
from towline.executors.core.task import Task
from towline.parallel.loop_task import NOTHING, LoopTask
from towline.parallel.options import LoopOptions, Plan

T = TypeVar("T")


def parallel_for(
    fn: Callable[[Any], object], items: Iterable[Any], **options: Unpack[LoopOptions]
) -> Task[None]:
    """Call `fn(item)` for each item, several at a time, under the caller's state.

    Args:
        fn: A function or an `async def`. Its results are dropped.
        items: Any iterable. An iterator is read to its end first; for a long one, use `stream`.
        **options: As for `parallel_map`. With `return_exceptions`, errors are logged.

    Returns:
        A `Task`. The first error stops the loop, and has a note that names its item.

    Raises:
        TypeError, ValueError: If an option is unknown or out of range.
        Overloaded: If the pool is at `max_queued`.

    Example:
        >>> seen = set()
        >>> towline.parallel_for(seen.add, "abc").result()
        >>> sorted(seen)
        ['a', 'b', 'c']
    """
    check_callable(fn)
    plan = Plan(options, LoopOptions, name_of(fn))
    return LoopTask(plan, options, fn, keep=False).launch_over(items)


@overload
def parallel_map(
    fn: Callable[[Any], Coroutine[Any, Any, T]],
    items: Iterable[Any],
    **options: Unpack[LoopOptions],
) -> Task[list[T]]: ...


@overload
def parallel_map(
    fn: Callable[[Any], T], items: Iterable[Any], **options: Unpack[LoopOptions]
) -> Task[list[T]]: ...


def parallel_map(
    fn: Callable[[Any], Any], items: Iterable[Any], **options: Unpack[LoopOptions]
) -> Task[list[Any]]:
    """`[fn(item) for item in items]`, several at a time, under the caller's state.

    Args:
        fn: A function or an `async def`.
        items: Any iterable. An iterator is read to its end first; for a long one, use `stream`.
        **options: `on`, `device`, `retries`, `retry_on`, `backoff`, `priority` and `name`, as for
            `launch.options`, and:
            timeout: Seconds for the whole loop.
            item_timeout: Seconds for each item, from when it starts.
            on_cancel: By default "wait": a cancelled loop ends when its running items have.
            concurrency: The most items that run at once.
            grain: Items in a chunk. By default it is found by timing the first items.
            chunked: Call `fn` with each chunk, as a slice of `items`, and not with each item.
            return_exceptions: Go on after an error, which takes the place of its item's result.
            progress: `True` or a label for a bar on stderr, or a function `(done, total)`.

    Returns:
        A `Task` for the list. The first error stops the loop, and has a note that names its item.

    Raises:
        TypeError, ValueError: If an option is unknown or out of range.
        Overloaded: If the pool is at `max_queued`.

    Example:
        >>> towline.parallel_map(len, ["a", "bc"], on="process").result()
        [1, 2]
    """
    check_callable(fn)
    plan = Plan(options, LoopOptions, name_of(fn))
    return LoopTask(plan, options, fn, keep=True).launch_over(items)


def parallel_reduce(
    fn: Callable[[Any], Any],
    items: Iterable[Any],
    combine: Callable[[T, T], T],
    initial: T = NOTHING,
    **options: Unpack[LoopOptions],
) -> Task[T]:
    """Combine `initial` and every `fn(item)`, in order, without keeping all the results.

    Args:
        fn: A function or an `async def`.
        items: Any iterable.
        combine: An associative function of two results. It runs on the workers too.
        initial: The value to start from. Without it, `items` must not be empty.
        **options: As for `parallel_map`.

    Returns:
        A `Task` for the combined value.

    Raises:
        TypeError, ValueError: If an option is unknown or out of range.
        Overloaded: If the pool is at `max_queued`.

    Example:
        >>> towline.parallel_reduce(len, ["a", "bc"], max).result()
        2
    """
    check_callable(fn)
    check_plain(combine, "combine")
    plan = Plan(options, LoopOptions, name_of(fn))
    loop = LoopTask(plan, options, fn, keep=True, combine=combine, initial=initial)
    return loop.launch_over(items)
