"""The pool behind `on="loop"`: each call is a task of the event loop that launched it.

Any thread may submit, and the loop's thread starts the calls that have gathered. A loop gives no
notice when it stops, so a timer looks for calls that can never end, and fails them.
"""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from time import monotonic
from types import coroutine
from typing import Any

from towline.executors.core.admission import OPEN, PoolState
from towline.executors.core.backend import Activity, Backend
from towline.executors.core.call import Call, Part
from towline.executors.core.current import STOP, WORKER, callers_loop, current
from towline.executors.core.finalizers import do_nothing
from towline.executors.core.invoke import name_of
from towline.executors.core.outcome import deliverable
from towline.executors.core.state import DONE, RUNNING
from towline.executors.core.timers import Timer
from towline.executors.from_thread import Unreachable
from towline.executors.loops.interface import EventLoop
from towline.executors.loops.running import running_loop
from towline.executors.pool import Pool
from towline.guards.locks import new_lock
from towline.guards.profiler import records
from towline.guards.tasklocal import holds

_CONCURRENCY = 64  # of a parallel loop or a stream, unless it is told
_LOOK, _STUCK_LOOKS = 0.25, 4  # seconds between looks, and how many make a loop count as stuck
_NO_LOOP = (
    "on='loop' needs an event loop: launch from asyncio or trio, or from a thread task that was "
    "launched there. Elsewhere, use on='thread'"
)
_ENDED = "the event loop of a task with on='loop' has stopped; await the task before the loop ends"
_CANCELLED = (
    "a task with on='loop' was cancelled by its event loop, as when that ends; await the task "
    "before then"
)
_BLOCKED = (
    "a task with on='loop' cannot run while its event loop is blocked in result(), or in a plain "
    "`with` or `for`. There, use `await`, `async with` or `async for` instead"
)


class LoopPool(Pool):
    def __init__(self) -> None:
        super().__init__(_Unlimited("loop", LoopBackend, sys.maxsize))


class _Unlimited(PoolState):
    def parallelism(self) -> int:
        return _CONCURRENCY

    def stats(self) -> dict[str, int]:
        return super().stats() | {"max_workers": 0}


class LoopBackend(Backend):
    on_loop = places_calls = True

    def __init__(self, pool: PoolState) -> None:
        self._pool = pool
        self._lock = new_lock()
        self._due: dict[EventLoop, deque[Call]] = {}  # each of these loops has been asked to start
        self._running: set[Call] = set()
        self._is_watched = False

    def check_function(self, fn: Callable[..., Any]) -> None:
        if not _is_async(fn):
            raise TypeError(
                f"on='loop' needs an `async def`, but {name_of(fn)!r} is a plain function, which "
                "would block the event loop. If it only calls an `async def`, pass that, or a "
                "functools.partial of it; else use on='thread'"
            )

    def place(self, call: Call) -> None:
        self.check_function(call.fn)
        if not isinstance(call, Part):  # which may be launched on any thread, and has its group's
            call.loop = callers_loop(call.loop)
        if call.loop is None:
            raise Unreachable(_NO_LOOP)
        if call.options.device is not None:
            super().place(call)

    def submit(self, call: Call) -> None:
        loop = call.loop
        assert loop
        with self._lock:
            is_first = loop not in self._due
            self._due.setdefault(loop, deque()).append(call)
            was_watched, self._is_watched = self._is_watched, True
        if not was_watched:
            Timer(_LOOK, partial(self._look, {}))
        if is_first:
            self._ask_to_start(loop)

    def wake(self) -> None:
        for loop in self._due.copy():
            self._ask_to_start(loop)

    def _ask_to_start(self, loop: EventLoop) -> None:
        if not loop.call_soon(partial(self._start, loop)):
            with self._lock:
                calls = self._due.pop(loop, ())
            for call in calls:
                self._give_up(call, _ENDED)

    def signal(self, call: Call) -> None:
        if call.flag[0] == STOP and call.loop:
            call.loop.call_soon(lambda: call.request and call.request())

    def running(self) -> list[Call]:
        return [*self._running.copy()]

    def activities(self) -> dict[Call, Activity]:
        return {call: Activity("the event loop", call.started) for call in self.running()}

    def worker_count(self) -> int:
        return 0

    def check_blocking(self) -> None:
        if (loop := running_loop()) and any(call.loop is loop for call in self._pool.calls()):
            check_not_on(loop)

    # On the loop's thread.

    def _start(self, loop: EventLoop) -> None:
        with self._lock:
            calls = self._due.pop(loop, ())
        for call in calls:
            context = call.snapshot[0]
            if call.claim():
                try:
                    call.request = loop.spawn(partial(self._run, call, loop), context)
                except RuntimeError:  # trio is about to finish
                    self._give_up(call, _ENDED)

    async def _run(self, call: Call, loop: EventLoop) -> None:
        if call.phase > RUNNING:
            return _end(call, None)
        self._running.add(call)
        call.started = monotonic()
        if call.options.from_start:
            call.start_clock()
        outcome: object = None
        try:
            outcome = await holds.under(call.snapshot[1], _as_job(call))
        except BaseException as error:
            is_cancelled = loop.is_cancellation(error) or isinstance(error, GeneratorExit)
            if is_cancelled:  # which counts only if it was not our doing
                outcome = call.failure(Unreachable(_CANCELLED)) if call.phase == RUNNING else None
            else:
                outcome = call.failure(deliverable(error))
            if is_cancelled or (isinstance(error, KeyboardInterrupt) and loop.survives_errors):
                raise
        finally:
            self._running.discard(call)
            _end(call, outcome)
            del call, outcome  # a traceback keeps this frame, and the cycle would delay the log

    # On a background thread.

    def _look(self, stuck: dict[EventLoop, int]) -> None:
        calls = self._pool.calls()
        loops = {call.loop for call in calls if call.loop}
        closed = {loop for loop in loops if not loop.call_soon(do_nothing)}
        stuck = {it: stuck.get(it, 0) + 1 for it in loops if it.is_blocked or it.has_stopped()}
        for call in calls:
            # The loop may yet go on. But it may be waiting for whoever waits for this call.
            is_awaited = call.needed or self._pool.phase != OPEN
            if call.loop and call.loop.has_stopped():
                scope = call.scope
                is_awaited |= call.phase > RUNNING or bool(scope and scope.is_ending())
            if call.loop in closed:
                self._give_up(call, _ENDED)
            elif call.loop and is_awaited and stuck.get(call.loop, 0) >= _STUCK_LOOKS:
                self._give_up(call, _BLOCKED if call.loop.is_blocked else _ENDED)
        with self._lock:
            for loop in closed:
                self._due.pop(loop, None)
            self._is_watched = is_needed = bool(self._pool.counts.unfinished)
        if is_needed:
            Timer(_LOOK, partial(self._look, stuck))

    def _give_up(self, call: Call, reason: str) -> None:
        cancel, loop = call.request, call.loop
        self._running.discard(call)
        if call.phase != DONE:
            call.stop(call.failure(Unreachable(reason)))
            call.end(None)
        if cancel and loop:
            loop.call_soon(cancel)


def check_not_on(loop: EventLoop | None) -> None:
    """Before this thread blocks on work that needs `loop`."""
    if loop and running_loop() is loop:
        raise Unreachable(_BLOCKED)


def _is_async(fn: Any) -> bool:
    """Through partials, decorators, callable objects and our own wrappers."""
    for _ in range(64):
        if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
            return True
        if inspect.iscoroutinefunction(type(fn).__call__):
            return True
        if (fn := getattr(fn, "func", None) or getattr(fn, "__wrapped__", None)) is None:
            break
    return False


def _end(call: Call, outcome: object) -> None:
    role, current.role = current.role, WORKER  # done callbacks may block, so not on the loop
    try:
        call.end(outcome)
    finally:
        current.role = role


async def _call(call: Call) -> Any:
    is_recorded = records.ceiling and call.options.recorded
    record = records.begin(call.name(), "task", call.launched_at) if is_recorded else None
    try:
        made = call.fn(*call.args, **call.kwargs)
        result = await made if isinstance(made, Awaitable) else made
    except BaseException as error:
        if record:
            records.end(record, error)
        raise
    finally:
        del call  # as in `_run`
    if record:
        records.end(record)
    return result


@coroutine
def _as_job(call: Call) -> Generator[Any, Any, Any]:
    """Await the call's function, which is the thread's job for the length of each step."""
    work = _call(call)
    resume: Callable[[Any], Any] = work.send
    value: Any = None
    try:
        while True:
            outer, current.job = current.job, call
            try:
                awaited = resume(value)
            except StopIteration as stop:
                return stop.value
            finally:
                current.job = outer
            try:
                resume, value = work.send, (yield awaited)
            except BaseException as error:
                resume, value = work.throw, error
    finally:
        del call, value  # as in `_run`
