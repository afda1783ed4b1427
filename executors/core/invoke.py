"""Making one call on a worker, under a snapshot."""

from __future__ import annotations

import sys
from collections.abc import Callable, Coroutine
from contextvars import Context
from types import CoroutineType
from typing import Any

from towline.executors.core.current import cancelled, here
from towline.guards.context.carriers import Captured, apply_all, undo_all
from towline.guards.errors import TaskCancelled
from towline.guards.profiler import records

# Raised in an awaiter, these would end its loop or its process, or pass for something else.
_CONTROL_FLOW = (StopIteration, SystemExit, KeyboardInterrupt, GeneratorExit)


def invoke(
    context: Context,
    captured: Captured,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`fn(*args, **kwargs)` under the snapshot. An `async def` is run to its end."""
    if captured:
        return context.run(_invoke_carrying, captured, fn, args, kwargs)
    result = context.run(fn, *args, **kwargs)
    return context.run(run_coroutine, result) if type(result) is CoroutineType else result


def _invoke_carrying(
    captured: Captured, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    undos = apply_all(captured)
    try:
        result = fn(*args, **kwargs)
        return run_coroutine(result) if type(result) is CoroutineType else result
    finally:
        undo_all(undos)


def recorded(
    name: str,
    launch: Any,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    kind: str = "task",
) -> Any:
    """A call as a record. `invoke` is given this in place of `fn` while callbacks exist."""
    opened = records.begin(name, kind, launch)
    if opened is None:
        return fn(*args, **kwargs)
    try:
        result = fn(*args, **kwargs)
        if type(result) is CoroutineType:
            result = run_coroutine(result)
    except BaseException as error:
        records.end(opened, error)
        del opened  # the traceback keeps this frame, and the cycle would delay the error's log
        raise
    records.end(opened)
    return result


def name_of(fn: object) -> str:
    fn = getattr(fn, "func", fn)  # through `functools.partial`
    name = getattr(fn, "__qualname__", None)
    return name if isinstance(name, str) else type(fn).__qualname__


def deliverable(error: BaseException) -> BaseException:
    """`error`, or a `RuntimeError` caused by it if raising it would derail the awaiter."""
    asyncio = sys.modules.get("asyncio")
    if isinstance(error, _CONTROL_FLOW) or (asyncio and isinstance(error, asyncio.CancelledError)):
        wrapper = RuntimeError(f"the task raised {type(error).__name__}")
        wrapper.__cause__ = error
        return wrapper
    return error


def run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a task's coroutine on this thread's own event loop, in the current context."""
    import asyncio

    if here.loop is None:
        import uvloop

        here.loop = uvloop.new_event_loop()
    loop = here.loop
    main = loop.create_task(_contained(coroutine))
    unwatch = here.job and here.job._when_stopped(lambda: loop.call_soon_threadsafe(main.cancel))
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
    if isinstance(error, asyncio.CancelledError) and cancelled():
        raise TaskCancelled("this task was cancelled, or its time ran out") from None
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
    loop, here.loop = here.loop, None
    if loop is not None:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
