"""All that the CPU kernels ask of the thread pool and of the background threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context

from towline import runtimes
from towline.executors.core.background import errands
from towline.executors.core.call import Call
from towline.executors.core.options import Options
from towline.guards.errors import RuntimeClosed

_OPTIONS = Options(name="fused kernel", on_cancel="wait")


def run_with_pool(own: Callable[[], None], others: Sequence[Callable[[], None]]) -> None:
    """Run `own` on this thread, and as many of `others` as the pool starts before it returns.

    They share one queue of work, so the caller finishes even if the pool has no thread to spare.
    """
    pool, calls = runtimes.pool_for("thread"), []
    try:
        for fn in others[: pool._size] if pool._in_process else ():
            call: Call[None] = Call(pool, fn, (), {}, (Context(), ()), _OPTIONS, _SITE)
            pool._submit(call, admitted=True)
            calls.append(call)
    except RuntimeClosed:
        pass
    own()
    for call in calls:
        if not call._withdraw():
            call.result()


def unfinished_tasks() -> int:
    """How many tasks the thread pool is running or has queued."""
    return len(runtimes.pool_for("thread")._calls)


def in_background(fn: Callable[[], None]) -> None:
    """Start `fn` on a thread that takes none of the pool's slots."""
    errands.do(fn)


_SITE = run_with_pool.__code__, 0
