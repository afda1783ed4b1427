"""Hooks that make an event loop call the `Stepper` of each task that holds something.

The first guard on a loop installs them. The step in which a task first holds something began
without a hook, so it is opened late, and on asyncio `suspension` watches for its end.
"""

from __future__ import annotations

import sys
from collections.abc import Coroutine, Generator
from contextvars import Context
from functools import cache
from types import coroutine
from typing import Any, TypeVar

from towline.guards.context import carriers
from towline.guards.errors import TowlineError
from towline.guards.tasklocal import stepping, suspension
from towline.guards.tasklocal.running import asyncio_loop, running_task
from towline.guards.tasklocal.stepping import Stepper, run_step, stepper_of, thread
from towline.guards.tasklocal.variables import held

T = TypeVar("T")

_HAS_EAGER_TASKS = sys.version_info >= (3, 12)


def is_hooked(loop: object) -> bool:
    return getattr(loop, "_towline_hooked", False)


def hook(loop: Any) -> None:
    """Hook an asyncio loop, or with `None` the running trio loop."""
    if is_hooked(loop):
        return
    # A launched task gets its values from the carriers. Until now, launches had no such work.
    carriers.withhold(held)
    if loop is None:
        sys.modules["trio"].lowlevel.add_instrument(_trio_instrument())
        return
    plain_call_soon, plain_create_task = loop.call_soon, loop.create_task

    def call_soon(callback: Any, *args: object, context: Context | None = None) -> Any:
        if (
            context is not None
            and context.get(held) is not None
            and hasattr(getattr(callback, "__self__", None), "get_coro")
        ):
            return plain_call_soon(run_step, callback, args, context=context)
        if args:
            return plain_call_soon(callback, *args, context=context)
        return plain_call_soon(callback, context=context)  # saves packing the arguments again

    def create_task(coro: Any, **options: Any) -> Any:
        if held.get() is None:
            return plain_create_task(coro, **options)
        if not thread.stepper and (creator := running_task()):
            open_step(creator, loop)  # it may be a sharer, whose child must not get the owner's
        if not (parent := thread.stepper):
            return plain_create_task(coro, **options)
        parent.save()
        context = options.get("context")
        if context is not None and context is stepping.current_context():
            stepper_of(task := plain_create_task(coro, **options), inherits=True)
            return task
        if not (_HAS_EAGER_TASKS and (loop.get_task_factory() or options.get("eager_start"))):
            return plain_create_task(coro, **options)
        # The task may start here and now, before it exists, so its first step has no task.
        first = Stepper(lambda: None)
        first.saved = values = held.get() if context is None else stepping.inherited_in(context)
        first.open({**parent.base, **values})
        try:
            task = plain_create_task(coro, **options)
            # Unless a guard of its own has saved its values already.
            if not task.done() and task.get_context().get(held) is first.saved:
                task.get_context().run(first.close)
            return task
        finally:
            if thread.stepper is not parent:
                first.close(save=False)

    try:
        loop.call_soon, loop.create_task, loop._towline_hooked = call_soon, create_task, True
    except AttributeError:
        raise TowlineError(
            f"guards cannot follow tasks on a {type(loop).__name__}, whose `call_soon` cannot be "
            "replaced; use asyncio's own loop, uvloop or trio"
        ) from None


@cache
def _trio_instrument() -> Any:
    import trio

    class Instrument(trio.abc.Instrument):
        def before_task_step(self, task: trio.lowlevel.Task) -> None:
            if task.context.get(held) is not None:
                task.context.run(lambda: stepper_of(task).open())

        def after_task_step(self, task: trio.lowlevel.Task) -> None:
            if stepper := active_stepper(task):
                task.context.run(stepper.close)

        def task_spawned(self, task: trio.lowlevel.Task) -> None:
            if (parent := thread.stepper) and parent.base and task.context.get(held) is held.get():
                parent.save()
                task.context.run(held.set, held.get())

    return Instrument()


def active_stepper(task: object) -> Stepper | None:
    """The stepper of `task`, if its step is open."""
    stepper = thread.stepper
    return stepper if stepper and stepper.task() is task else None


def open_step(task: Any, loop: Any, watch: bool = True) -> Stepper:
    """Open the running task's step, if it is not open. Without `watch`, the caller closes it."""
    if stepper := active_stepper(task):
        return stepper
    stale = thread.stepper
    if stale and stale.unwatch and (not _HAS_EAGER_TASKS or stale.task().done()):
        _close_unnoticed(stale, stale.unwatch)
    stepper = stepper_of(task)
    if watch or stepper.shared is not None:
        hook(loop)
    stepper.open({})
    stepper.base = {carrier: carrier.capture() for carrier in held.get() or ()}
    if watch and loop:
        try:
            stepper.unwatch = suspension.watch(task, stepper.close)
        except BaseException:
            stepper.close()
            raise
        loop.call_soon(_close_unnoticed, stepper, stepper.unwatch)
    return stepper


def _close_unnoticed(stepper: Stepper, unwatch: object) -> None:
    """Close a step whose watch saw no end: the task ended in a guard, or the hook was lost."""
    if stepper.unwatch is unwatch:
        task = stepper.task()
        # A task that runs a nested event loop has not suspended.
        is_running = task and getattr(task.get_coro(), "cr_running", False)
        stepper.missed_suspension = not (task is None or task.done() or is_running)
        stepper.close(save=False)


@coroutine
def stepped(coro: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await `coro`, which is going to enter a guard. Seeing it suspend from here saves a watch."""
    loop, task = asyncio_loop(), running_task()
    is_seen = loop is None or active_stepper(task)
    work: Any = coro if is_seen else closing_step(open_step(task, loop, watch=False), coro)
    return (yield from work)  # type: ignore[no-any-return]


@coroutine
def closing_step(stepper: Stepper, work: Any) -> Generator[Any, Any, Any]:
    """`yield from work`, which closes the open step when `work` first suspends or ends."""
    try:
        try:
            awaited = work.send(None)
        finally:
            stepper.close()
        while True:
            try:
                yield awaited
            except BaseException as error:
                thrown = error
            else:
                return (yield from work)
            try:  # outside the handler, so that `work` does not run as if it were handling it
                awaited = work.throw(thrown)
            finally:
                del thrown
    except StopIteration as stop:
        return stop.value
