"""Making one call on a worker, under a snapshot."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Sequence
from contextvars import Context
from types import CoroutineType
from typing import Any

from towline.executors.core.current import checkpoint, current
from towline.guards.context.carriers import Captured, undo_all
from towline.guards.profiler import records

NO_KEYWORDS: dict[str, Any] = {}


def resolved(value: Any) -> Any:
    """`value`, or its result if it is a coroutine."""
    return run_coroutine(value) if type(value) is CoroutineType else value


def run_to_end(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`resolved(fn(*args, **kwargs))`, with one call fewer."""
    result = fn(*args, **kwargs)
    return run_coroutine(result) if type(result) is CoroutineType else result


def invoke(
    context: Context,
    captured: Captured,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """`run_to_end` under a snapshot."""
    if captured:
        return context.run(run_carrying, captured, fn, args, kwargs)
    # `run_to_end` in line, since every task comes here.
    result = context.run(fn, *args, **kwargs) if kwargs else context.run(fn, *args)
    return context.run(run_coroutine, result) if type(result) is CoroutineType else result


def run_carrying(
    captured: Captured, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    undos = []
    try:  # `apply_all` and `run_to_end` in line
        for carrier, value in captured:
            undos.append(carrier.apply(value))
        result = fn(*args, **kwargs) if kwargs else fn(*args)
        return run_coroutine(result) if type(result) is CoroutineType else result
    finally:
        undos[0]() if len(undos) == 1 else undo_all(undos)


def recorded(
    name: str,
    launch: Any,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    kind: str = "task",
) -> Any:
    """`run_to_end` as a record. `invoke` is given this in place of `fn` while callbacks exist."""
    opened = records.begin(name, kind, launch)
    if opened is None:
        return run_to_end(fn, args, kwargs)
    try:
        result = run_to_end(fn, args, kwargs)
    except BaseException as error:
        records.end(opened, error)
        raise
    records.end(opened)
    return result


def name_of(fn: object) -> str:
    fn = getattr(fn, "func", fn)  # through `functools.partial`
    name = getattr(fn, "__qualname__", None)
    return name if isinstance(name, str) else type(fn).__qualname__


def run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a task's coroutine on this thread's own event loop, in the current context."""
    import asyncio

    if current.own_loop is None:
        import uvloop

        current.own_loop = uvloop.new_event_loop()
    loop, job = current.own_loop, current.job
    main = loop.create_task(_contained(coroutine))
    unwatch = job and job.when_stopped(lambda: loop.call_soon_threadsafe(main.cancel))
    try:
        result, error = loop.run_until_complete(main)
    finally:
        if unwatch:
            unwatch()
        coroutine.close()
        # As `asyncio.run` does: what it left behind must not run on during a later task.
        if strays := asyncio.all_tasks(loop):
            for stray in strays:
                stray.cancel()
            loop.run_until_complete(asyncio.gather(*strays, return_exceptions=True))
    if isinstance(error, asyncio.CancelledError):
        checkpoint()
    if error is not None:
        raise error
    return result


async def _contained(coroutine: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    try:
        return await coroutine, None
    except BaseException as error:  # `SystemExit` would otherwise stop the loop in mid-turn
        return None, error


def close_loop() -> None:
    """Release this thread's event loop, when the thread retires."""
    loop, current.own_loop = current.own_loop, None
    if loop is not None:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
