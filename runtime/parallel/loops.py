"""`parallel_for`, `parallel_map` and `parallel_reduce`."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar, Unpack, overload

from towline.executors.core.call import name_of
from towline.executors.core.options import check_callable, check_plain
from towline.executors.core.task import Task
from towline.parallel.loop_task import NOTHING, Loop
from towline.parallel.options import LoopOptions, Plan

T = TypeVar("T")


def parallel_for(
    fn: Callable[[Any], object], items: Iterable[Any], **options: Unpack[LoopOptions]
) -> Task[None]:
    """Call `fn(item)` for each item, several at a time."""
    check_callable(fn)
    plan = Plan(options, LoopOptions, name_of(fn))
    return Loop(plan, options, fn, items, keep=False)._launch_now()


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
    """`[fn(item) for item in items]`, several at a time."""
    check_callable(fn)
    plan = Plan(options, LoopOptions, name_of(fn))
    return Loop(plan, options, fn, items, keep=True)._launch_now()


def parallel_reduce(
    fn: Callable[[Any], Any],
    items: Iterable[Any],
    combine: Callable[[T, T], T],
    initial: T = NOTHING,
    **options: Unpack[LoopOptions],
) -> Task[T]:
    """Combine `initial` and every `fn(item)`, in order. `combine` must be associative."""
    check_callable(fn)
    check_plain(combine, "combine")
    plan = Plan(options, LoopOptions, name_of(fn))
    return Loop(plan, options, fn, items, keep=True, combine=combine, initial=initial)._launch_now()
