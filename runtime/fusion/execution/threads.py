"""All that the CPU kernels ask of the thread pool and of the background threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context

from towline.executors.core import background
from towline.executors.core.call import Call
from towline.executors.core.invoke import NO_KEYWORDS
from towline.executors.core.options import Options
from towline.executors.core.task import Task
from towline.guards.errors import RuntimeClosed
from towline.pools import pool_for

_OPTIONS = Options(name="fused kernel", on_cancel="wait")


def run_with_pool(own: Callable[[], None], others: Sequence[Callable[[], None]]) -> None:
    """Run `own` on this thread, and as many of `others` as the pool starts before it returns.

    They share one queue of work, so the caller finishes even if the pool has no thread to spare.
    """
    pool, calls = pool_for("thread"), []
    try:
        for fn in others[: pool.size] if pool.backend.in_process else ():
            call = Call(pool, fn, (), NO_KEYWORDS, (Context(), ()), _OPTIONS, _SITE)
            pool.submit(call, admitted=True)
            calls.append(call)
    except RuntimeClosed:
        pass
    own()
    for call in calls:
        if not call.withdraw():
            Task(call).result()


def unfinished_tasks() -> int:
    """How many tasks the thread pool is running or has queued."""
    return len(pool_for("thread").counts.unfinished)


def start_helper(fn: Callable[[], None]) -> bool:
    """Start `fn` on a thread that takes none of the pool's slots, if one can be started."""
    try:
        background.start_thread("towline-fusion", fn)
    except RuntimeError:
        return False
    return True


_SITE = run_with_pool.__code__, 0
