"""`asyncio.gather` of our tasks, without an `asyncio.Task` around each, which is half of its cost.

`gather` wraps whatever is not a future. So a `Task` says that it is one, but to `gather` alone,
which keeps its children private. To all other code it is a coroutine, as `create_task` needs.

One `Gathering` then does for all the children of a `gather` what their wrappers would have done. It
belongs to the loop's thread, except that `wake` is for any.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

from towline.executors.core import waiting
from towline.executors.core.current import current
from towline.executors.core.outcome import Deferred, Failure
from towline.executors.core.state import ABANDONED, TaskState
from towline.executors.loops.running import running_loop

_IS_KNOWN = sys.version_info < (3, 15)  # what `gather` asks of its children is private

_FAILING = Failure, Deferred

_gather: CodeType | None = None
_callback: CodeType | None = None  # the function that `gather` has called for each child


def may_be_child(state: TaskState) -> bool:
    """For a task that is asked whether it is a future: is `gather` asking, and may it be one?"""
    try:
        asker = sys._getframe(4).f_code  # past the property, `isfuture` and `ensure_future`
    except ValueError:
        return False
    if asker is not _gather and not _learn(asker):
        return False
    # The others need what `Task.__await__` does when it is cancelled, or inside a task.
    if state.options.wait or current.worker or current.job:
        return False
    return state.loop is not None and state.loop is running_loop()


def _learn(code: CodeType) -> bool:
    global _gather, _callback
    gather = getattr(sys.modules.get("asyncio.tasks"), "gather", None)
    if _IS_KNOWN and code is getattr(gather, "__code__", None):
        for constant in code.co_consts:
            if getattr(constant, "co_name", "") == "_done_callback":
                _callback, _gather = constant, code
    return code is _gather


def called_by_gather() -> bool:
    """Whether the method that calls this was called by `gather`."""
    return sys._getframe(2).f_code is _callback


class Gathering:
    """Tells `gather` of each child that is done: once, and on the loop."""

    def __init__(self, callback: Callable[[Any], object]) -> None:
        self._callback = callback
        self.pending: dict[Any, TaskState] = {}  # the tasks that `gather` has not been told of
        self.is_cancelled = False
        self.finished: deque[Any] = deque()
        self._signal = waiting.Signal()
        # It stands in `all_tasks` for the wrappers, so that the end of `asyncio.run` cancels them.
        self._runner = sys.modules["asyncio"].get_running_loop().create_task(self._run())
        self._runner._log_destroy_pending = False
        self._runner.add_done_callback(self._cancel_rest)

    def wake(self, task: object) -> None:
        self.finished.append(task)
        if self._signal.watchers:
            self._signal.notify()

    async def _run(self) -> None:
        try:
            if not self.pending:  # it has started eagerly, while `gather` is still being called
                await waiting.yield_to_loop()
            while self._report():
                await self._signal.until(self.finished.__len__)  # type: ignore[arg-type]
        except GeneratorExit:  # the loop has been dropped
            for task in self.pending:
                task.cancel()
            raise

    def _report(self) -> bool:
        """True while some children are not done."""
        finished, pending, callback = self.finished, self.pending, self._callback
        success = self._runner.get_loop().create_future()
        success.set_result(None)
        for _ in range(len(finished)):
            if state := pending.pop(task := finished.popleft(), None):
                # Any resolved future tells it the same as a success, and sooner.
                callback(
                    task if isinstance(state.outcome, _FAILING) or self.is_cancelled else success
                )
        return bool(pending)

    def _cancel_rest(self, runner: object) -> None:
        for task in [*self.pending]:
            task.cancel(msg=None)
            self.finished.append(task)
        self._report()
        self.finished.clear()
        self._callback = self._runner = id  # they lead back to the tasks


def adopt(task: object, state: TaskState, fn: Any) -> Gathering | None:
    """If the done callback `fn` is that of a `gather`: its `Gathering`, with `task` added."""
    if getattr(fn, "__code__", False) is not _callback:
        return None
    try:  # each call of `gather` makes a function of its own
        gathering: Gathering = fn.gathering
    except AttributeError:
        gathering = fn.gathering = Gathering(fn)
    gathering.pending[task] = state
    if state.phase >= ABANDONED:
        gathering.finished.append(task)
    else:
        if waiting.wait_observer.get():
            waiting.tell_observer(state)
        state.expect_waiter(state.loop)
        state.subscribe(MethodType(gathering.wake, task))
    return gathering
