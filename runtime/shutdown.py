"""Draining pools: at the end of a runtime's block, and when the interpreter exits."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import monotonic

from towline import pools
from towline.executors.core import background, finalizers
from towline.executors.core.admission import PoolState, all_pools
from towline.executors.core.current import current
from towline.executors.core.outcome import log_unseen
from towline.executors.core.state import TaskState
from towline.executors.core.task import block_on
from towline.guards.errors import log
from towline.inspection import describe_tasks, unfinished_tasks

_GRACE = 1.0  # seconds for cancelled work to end, before its worker is killed or left behind

Pools = Callable[[], list[PoolState]]  # a task may add to them during the drain


def drain(them: Pools, timeout: float | None, quietly: bool) -> None:
    """Stop admission, wait for the work that got in, cancel what is left, and stop the workers."""
    try:
        for pool in them():
            pool.drain()
        _wait_for(them, timeout, _is_done)
    finally:
        try:
            left = [] if quietly else unfinished_tasks(them())
            _cancel_all(them)
            if left := [info for info in left if info.state != "stopping"]:
                text = "shutdown cancelled %d unfinished tasks:\n%s"
                log().warning(text, len(left), describe_tasks(left))
            _wait_for(them, _GRACE, PoolState.is_settled)
        finally:
            _close(them, quietly)


def _close(them: Pools, quietly: bool) -> None:
    for pool in them():
        pool.close()
    _cancel_all(them)  # subtasks launched since, which no worker would ever take
    running_on = [] if quietly else unfinished_tasks(them())
    for pool in them():
        pool.backend.join(_GRACE if pool.is_empty() else 0)
        for task in reversed(pool.unfinished()):
            task.abandon()
    if running_on:
        log().warning(
            "shutdown gave up on %d tasks that went on running after their cancellation; "
            "have long work call towline.checkpoint():\n%s",
            len(running_on),
            describe_tasks(running_on),
        )


def _is_done(pool: PoolState) -> bool:
    """A task that was abandoned counts as done."""
    return all(task.is_done() for task in pool.unfinished()) and pool.has_run_callbacks()


def _cancel_all(them: Pools) -> None:
    left = [task for pool in them() for task in pool.unfinished() if not task.is_done()]
    for task in reversed(left):  # the queued ones first, so that none starts in between
        task.cancel()


def _wait_for(them: Pools, timeout: float | None, test: Callable[[PoolState], bool]) -> None:
    deadline = monotonic() + (float("inf") if timeout is None else timeout)
    # Round and round, since one pool's tasks may give work to another.
    while busy := next((pool for pool in them() if not test(pool)), None):
        # A task is abandoned with no notice to its pool, hence the short waits.
        busy.changed.block_until(busy.is_settled, min(monotonic() + 0.1, deadline))
        if monotonic() >= deadline:
            return


def finish_late(task: TaskState) -> None:
    """A task launched after the last drain, by another exit handler, has to finish at once."""
    if current.job is None and not task.is_done():
        try:
            block_on(task, pools.newest.drain_timeout)
        except TimeoutError:
            task.cancel()


@finalizers.at_exit
def _at_exit() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    timeout = 0 if interrupted else pools.newest.drain_timeout
    pools.newest.draining = True
    try:
        for task in [task for pool in list(all_pools) for task in pool.unfinished()]:
            if task.needs_reader and task.parent is None:  # the program's own code has ended
                task.cancel()
        if not interrupted and hasattr(sys, "last_value"):  # after a traceback, it looks hung
            left = sum(not task.is_done() for pool in all_pools for task in pool.unfinished())
            if left:
                log().warning("waiting for %d unfinished tasks; Ctrl-C cancels them", left)
        drain(lambda: list(all_pools), timeout, quietly=interrupted)
        # Workers' log records may still be on their way to a slow handler.
        background.join(max(timeout or 0, _GRACE))
    finally:
        pools.start_afresh()
        log_unseen()
