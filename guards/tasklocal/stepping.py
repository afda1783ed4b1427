"""Giving a task its own thread-local state: in place at each step, and away at each suspension.

A task's context maps the carriers that it *holds* to their values. A `Step` swaps those in, keeps
the thread's own as its base, and swaps back at the end. Steps are opened by hooks that the first
guard puts on a loop. The step in which a task first holds something has no hook around it, so
`suspension` watches for its end. Everything here belongs to one thread.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Coroutine, Generator, Iterable
from contextvars import Context, Token
from functools import cache
from types import coroutine
from typing import Any, TypeVar

from towline.guards.context.carriers import Carrier, Settable
from towline.guards.context.snapshot import active_carriers
from towline.guards.errors import TowlineError, log
from towline.guards.tasklocal import suspension
from towline.guards.tasklocal.running import asyncio_loop, running_task
from towline.guards.tasklocal.variables import held

T = TypeVar("T")
Values = dict[Settable, Any]


class _Everything(Settable):
    """Held by a task that also owns the carriers that become active later."""

    name = module = "towline.isolate"

    def capture(self) -> None:
        pass

    def set(self, value: None) -> None:
        pass


EVERYTHING = _Everything()


class _Thread(threading.local):
    step: Step | None = None


_thread = _Thread()


class Step:
    __slots__ = ("base", "known", "outer", "released", "task", "unwatch")

    def __init__(self, task: object) -> None:
        self.task = task  # `None` for an eager task, which does not exist before it runs
        self.base: Values = {}
        self.known: tuple[Carrier, ...] = ()
        self.released: dict[Settable, tuple[Any, Any]] | None = None
        self.unwatch: Callable[[], object] | None = None
        self.outer, _thread.step = _thread.step, self

    def enter(self, values: Values) -> None:
        base = self.base
        for carrier, value in values.items():
            try:
                base[carrier] = carrier.swap(value)
            except Exception:  # raising would drop the step, and so hang the task
                log().exception("%r could not be put in place for a task", carrier.name)
        if EVERYTHING in base:
            self._adopt(midway=False)

    def leave(self, save: bool = True) -> None:
        """Put the thread's state back. With `save`, this runs in the task's context."""
        if EVERYTHING in self.base:
            self._adopt(midway=True)
        base, self.base, self.known = self.base, {}, ()
        values = held.get() or {}
        changed = None
        for carrier, value in base.items():
            try:
                now = carrier.swap(value)
            except Exception:
                log().exception("%r could not be taken away from a task", carrier.name)
                continue
            if now is not values.get(carrier, base):
                changed = changed or values.copy()
                changed[carrier] = now
        if changed and save:
            held.set(changed)
        while self.released:
            carrier, (restored, value) = self.released.popitem()
            if carrier.capture() is restored:
                carrier.set(value)

    def _adopt(self, midway: bool) -> None:
        active = active_carriers()
        if active is not self.known:
            self.known = active
            for carrier in active:
                if isinstance(carrier, Settable) and carrier not in self.base:
                    # If the task itself has just imported the library, the thread's is untouched.
                    blank = midway and hasattr(carrier, "blank")
                    self.base[carrier] = carrier.blank if blank else carrier.capture()

    def save(self) -> None:
        """Bring the context up to date, for a task that is about to copy it."""
        if self.base:
            held.set({carrier: carrier.capture() for carrier in self.base})

    def close(self, save: bool = True) -> None:
        if _thread.step is self:
            if self.unwatch:
                self.unwatch()
            _thread.step = self.outer
            self.leave(save)


def _run_step(callback: Any, *args: object) -> None:
    step = Step(callback.__self__)
    try:
        step.enter(held.get() or {})
        callback(*args)
    finally:
        _end_step(step)


def _end_step(step: Step) -> None:
    while (inner := _thread.step) is not step and inner:  # an eager task ended inside a guard
        inner.close(save=False)
    step.close()


def _quick_stepper() -> Callable[[Any, tuple[object, ...]], None]:
    """`_run_step` for one loop, and the usual task: it holds one carrier, and goes on holding it.

    This saves making a `Step`, and five calls: about half of the cost.
    """
    thread, get_held, step = _thread, held.get, Step(None)
    thread.step, step.outer = step.outer, None

    def run_step(callback: Any, args: tuple[object, ...]) -> None:
        values = get_held()
        if not values or len(values) > 1 or EVERYTHING in values or thread.step:
            return _run_step(callback, *args)
        for carrier in values:
            try:
                before = carrier.swap(value := values[carrier])
            except Exception:
                return _run_step(callback, *args)
        step.task, step.base, thread.step = callback.__self__, {carrier: before}, step
        try:
            callback(*args)
        finally:
            if get_held() is values and thread.step is step:
                thread.step = None
                if (now := carrier.swap(before)) is not value:
                    held.set({carrier: now})
            else:
                _end_step(step)
            step.task = None

    return run_step


def _hook_asyncio(loop: Any) -> None:
    plain_call_soon, plain_create_task, run_step = (
        loop.call_soon,
        loop.create_task,
        _quick_stepper(),
    )

    def call_soon(callback: Any, *args: object, context: Context | None = None) -> Any:
        if (
            context is not None
            and context.get(held)
            and hasattr(getattr(callback, "__self__", None), "get_coro")
        ):
            return plain_call_soon(run_step, callback, args, context=context)
        if args:
            return plain_call_soon(callback, *args, context=context)
        return plain_call_soon(callback, context=context)  # saves packing the arguments again

    def create_task(coro: Any, **options: Any) -> Any:
        parent = _thread.step
        if parent is None or not parent.base:
            return plain_create_task(coro, **options)
        if sys.version_info < (3, 12) or not (
            loop.get_task_factory() or options.get("eager_start")
        ):
            parent.save()
            return plain_create_task(coro, **options)
        # The task may start here and now, so it gets a step of its own.
        parent.leave()
        context, task = options.get("context"), None
        child = Step(None)
        try:
            child.enter((held.get() if context is None else context.get(held)) or {})
            task = plain_create_task(coro, **options)
            return task
        finally:
            try:
                if task is not None and not task.done():
                    task.get_context().run(child.close)
            except RuntimeError:  # it shares its parent's context, so it has not started
                pass
            child.close(save=False)
            parent.enter(held.get() or {})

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

    class Stepper(trio.abc.Instrument):
        def before_task_step(self, task: trio.lowlevel.Task) -> None:
            if values := task.context.get(held):
                Step(task).enter(values)

        def after_task_step(self, task: trio.lowlevel.Task) -> None:
            if (step := _thread.step) and step.task is task:
                task.context.run(step.close)

        def task_spawned(self, task: trio.lowlevel.Task) -> None:
            if (step := _thread.step) and step.base and task.context.get(held) is held.get():
                step.save()
                task.context.run(held.set, held.get())

    return Stepper()


def _step_of(task: object) -> Step | None:
    step = _thread.step
    return step if step and (step.task is task or step.task is None) else None


def _open_midway(task: object) -> Step:
    stale: Any = _thread.step
    if stale and stale.unwatch and stale.task.done():  # it ended inside a guard
        stale.close(save=False)
    step = Step(task)
    if values := held.get():
        step.base = {carrier: carrier.capture() for carrier in values}
    return step


def _running_step() -> tuple[bool, Step | None]:
    """Whether an event loop is running, and the step of its task, which is opened if need be."""
    loop, task = asyncio_loop(), running_task()
    if loop and not getattr(loop, "_towline_hooked", False):
        _hook_asyncio(loop)
    if task is None:
        return loop is not None, None
    step = _step_of(task)
    if step is None:
        step = _open_midway(task)
        if loop is None:
            sys.modules["trio"].lowlevel.add_instrument(_trio_instrument())
            return True, step
        try:
            step.unwatch = suspension.watch(step.close)
        except BaseException:
            step.close()
            raise
        loop.call_soon(step.close, False)  # in case the task ends without leaving its guard
    return True, step


class Hold:
    """Makes some carriers the current task's own, until `release` restores what they were."""

    def __init__(self, carriers: Iterable[Settable]) -> None:
        self.originals = {carrier: carrier.capture() for carrier in carriers}
        self.task = running_task()
        self._token: Token[Any] | None = None
        looping, step = _running_step()
        if not looping:
            return
        self._before = before = held.get() or {}
        self._token = held.set({**before, **self.originals})
        for carrier, value in self.originals.items():
            if step and carrier not in step.base:
                earlier = step.released.pop(carrier, None) if step.released else None
                step.base[carrier] = earlier[1] if earlier and earlier[0] is value else value

    def changed(self) -> None:
        """Call after setting a carrier, so that tasks started from here on inherit its value."""
        if self._token:
            held.set({**held.get(), **{carrier: carrier.capture() for carrier in self.originals}})

    def release(self) -> None:
        if self._token and not self._let_go(self._token):
            return
        for carrier, value in reversed(self.originals.items()):
            carrier.swap(value)
        step = _thread.step
        if step and step.unwatch and not step.base:
            step.close()  # watching slows the rest of the step

    def _let_go(self, token: Token[Any]) -> bool:
        values = dict(held.get() or {})
        try:
            held.reset(token)
        except ValueError:  # a dropped coroutine is being closed by some other task or thread
            return False
        task = running_task()
        step = _step_of(task) if task else None
        if EVERYTHING in self.originals and EVERYTHING not in self._before:
            for late in (step.base if step else values).keys() - self._before.keys():
                self.originals.setdefault(late, step.base[late] if step else values[late])
        for carrier, original in self.originals.items():
            if carrier in self._before:
                values[carrier] = original
                continue
            values.pop(carrier, None)
            base = step.base.pop(carrier, original) if step else original
            if step and base is not original:
                # Unguarded code changed the thread's value meanwhile, and must find it again.
                step.released = {**(step.released or {}), carrier: (original, base)}
        held.set(values or None)
        return True


@coroutine
def stepped(coro: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await `coro`, which is going to enter a guard. Seeing it suspend from here saves a watch."""
    loop, task = asyncio_loop(), running_task()
    if loop is None or _step_of(task):
        return (yield from coro)  # type: ignore[no-any-return]
    step = _open_midway(task)
    try:
        awaited = coro.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        step.close()
    while True:
        try:
            yield awaited
        except BaseException as error:
            thrown = error
        else:
            return (yield from coro)  # type: ignore[no-any-return]
        try:
            awaited = coro.throw(thrown)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            del thrown
