"""How a guard changes its task's state: by holding carriers, or by setting a context variable."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Generator, Iterable
from contextvars import ContextVar, Token
from functools import partial
from types import coroutine
from typing import Any, TypeVar

from towline.guards.context.carriers import Captured, Settable, Undo, apply_all, undo_all
from towline.guards.context.snapshot import active_carriers
from towline.guards.errors import TowlineError
from towline.guards.tasklocal import loop_hooks
from towline.guards.tasklocal.running import asyncio_loop, running_task
from towline.guards.tasklocal.stepping import EVERYTHING, Stepper, stepper_of, thread
from towline.guards.tasklocal.variables import held

T = TypeVar("T")


def unshare_variables() -> None:
    """Call before a guard reads or sets one of towline's variables, in case it shares a context."""
    if (task := running_task()) and stepper_of(task).shared is not None:
        loop_hooks.open_step(task, asyncio_loop())


def set_variable(var: ContextVar[Any], value: object) -> Undo:
    return partial(_reset, var.set(value))


def _reset(token: Token[Any]) -> bool:
    try:
        token.var.reset(token)
    except ValueError:  # a dropped coroutine is being closed by some other task or thread
        return False
    return True


def every_carrier() -> list[Settable]:
    return [EVERYTHING, *[c for c in active_carriers() if isinstance(c, Settable)]]


class Hold:
    """Makes some carriers the current task's own, until `release` restores what they were."""

    _token: Token[Any] | None = None  # `None` outside an event loop
    _stepper: Stepper | None = None

    def __init__(self, carriers: Iterable[Settable]) -> None:
        self.originals = {carrier: carrier.capture() for carrier in carriers}
        loop, task = asyncio_loop(), running_task()
        if loop:
            loop_hooks.hook(loop)
        if task:
            self._stepper = stepper = loop_hooks.open_step(task, loop)
            for carrier, value in self.originals.items():
                if carrier not in stepper.base:
                    past = stepper.released.pop(carrier, None) if stepper.released else None
                    stepper.base[carrier] = past[1] if past and past[0] is value else value
        if loop or task:
            self._before = held.get() or {}
            self._token = held.set({**self._before, **self.originals})

    def changed(self) -> None:
        """Call after setting a carrier, so that tasks started from here on inherit its value."""
        if self._token:
            held.set({**held.get(), **{carrier: carrier.capture() for carrier in self.originals}})

    def release(self) -> None:
        if self._token and not self._stop_holding(self._token):
            return
        for carrier, value in reversed(self.originals.items()):
            carrier.swap(value)
        stepper = thread.stepper
        if stepper and stepper.unwatch and not stepper.base and stepper.shared is None:
            stepper.close()  # watching slows the rest of the step
        if self._stepper and self._stepper.missed_suspension:
            self._stepper.missed_suspension = False
            raise TowlineError(
                "this guard missed its task's first suspension, so other tasks may have run under "
                "it. Something replaced the trace or profile hook inside the block, or the task is "
                "not written in Python. Use the guard as a decorator of an `async def` instead"
            )

    def _stop_holding(self, token: Token[Any]) -> bool:
        values = dict(held.get() or {})
        if not _reset(token):
            return False
        task = running_task()
        stepper = loop_hooks.active_stepper(task) if task else None
        base = stepper.base if stepper else dict(values)
        if EVERYTHING in self.originals and EVERYTHING not in self._before:
            for late in base.keys() - self._before.keys():
                self.originals.setdefault(late, base[late])
        for carrier, original in self.originals.items():
            if carrier in self._before:
                values[carrier] = original
                continue
            values.pop(carrier, None)
            if stepper and (own := base.pop(carrier, original)) is not original:
                # Unguarded code changed the thread's value meanwhile, and must find it again.
                stepper.released = {**(stepper.released or {}), carrier: (original, own)}
        if stepper:
            stepper.set_held(values)
        else:
            held.set(values or None)
        return True


def put_in_place(captured: Captured) -> list[Undo]:
    """Give the running task a snapshot's carriers. Returns what `undo_all` needs to end that."""
    hold = Hold(c for c, _ in captured if isinstance(c, Settable))
    try:
        undos = apply_all(captured)
    except BaseException:
        hold.release()
        raise
    hold.changed()
    others = [u for u, (c, _) in zip(undos, captured, strict=True) if c not in hold.originals]
    return [hold.release, *others]


def under(captured: Captured, work: Awaitable[T]) -> Awaitable[T]:
    """`work`, with those carriers in place."""
    return loop_hooks.stepped(_under(captured, work)) if captured else work


async def _under(captured: Captured, work: Awaitable[T]) -> T:
    undos = put_in_place(captured)
    try:
        return await work
    finally:
        undo_all(undos)


def isolated(work: Awaitable[None]) -> Awaitable[None]:
    """`work` under `isolate()`, at a third of the cost where no guard is around it."""
    loop = asyncio_loop()
    if loop_hooks.is_hooked(loop) and held.get() is None and not thread.stepper:
        return _isolated_alone(work.__await__(), sys.modules["asyncio"].current_task(loop))
    return loop_hooks.stepped(_isolated(work))


async def _isolated(work: Awaitable[None]) -> None:
    hold = Hold(every_carrier())
    try:
        await work
    finally:
        hold.release()


@coroutine
def _isolated_alone(work: Generator[Any, Any, None], task: object) -> Generator[Any, Any, None]:
    stepper = stepper_of(task)
    stepper.open({})
    stepper.base[EVERYTHING] = None
    stepper.hold_new_carriers(in_step=False)
    token = held.set(stepper.base.copy())
    try:
        yield from loop_hooks.closing_step(stepper, work)
    finally:
        if _reset(token):
            stepper.set_held({})
            if thread.stepper is stepper:
                stepper.close(save=False)
