"""Swapping a task's thread-local state in at the start of each step, and out at its end.

A *step* is what a task runs between two suspensions. The variable `held` maps the carriers that a
task *holds* to their values, so the tasks that it starts inherit them. During a step, the task's
`Stepper` keeps the thread's own values as its base.

Several tasks may be given one `Context`. The first to use a guard is its *owner*. The others are
*sharers*, and their steps also swap towline's context variables, so that no task sees another's.

A `Stepper` is used only by its event loop's thread.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any

from towline.guards.context import carriers
from towline.guards.context.carriers import Carrier, Settable
from towline.guards.context.snapshot import active_carriers
from towline.guards.errors import log
from towline.guards.tasklocal.variables import debug_info, device, held, keys

Values = dict[Settable, Any]

_SWAPPED = held, device, debug_info, keys
_owner: ContextVar[Stepper | None] = ContextVar("towline.owner", default=None)
carriers.never_exported.add(_owner)
OF_ONE_TASK = held, _owner  # these must not be copied from one task's context into another's
_get_held = held.get  # on an imported name, `held.get()` makes a bound method at each call


class _Everything(Settable):
    """Held by a task that also holds the carriers that become active later."""

    name = module = "towline.isolate"

    def capture(self) -> None:
        pass

    def set(self, value: None) -> None:
        pass


EVERYTHING = _Everything()


class _Thread(threading.local):
    stepper: Stepper | None = None  # the one whose step is open


thread = _Thread()


class Stepper:
    """Opens and closes the steps of one task."""

    missed_suspension = (
        False  # a step ended unnoticed, so other tasks may have seen this one's state
    )
    saved: Values | None = None  # what `save` last put in the context
    _context_id = 0  # an owner's context
    _sharers: weakref.WeakKeyDictionary[Any, Stepper] | None = None
    # For an owner, the variables before its first guard. For a sharer, those not now in place.
    _variables: tuple[Any, ...]

    def __init__(self, task: Callable[[], Any]) -> None:
        self.task = task  # a weak reference
        self.base: Values = {}
        self.outer: Stepper | None = None  # an eager task's step is inside its parent's
        self.known: tuple[Carrier, ...] | None = None  # what `EVERYTHING` last stood for
        # By carrier: what a guard's exit restored in this step, and the thread's different value.
        self.released: dict[Settable, tuple[Any, Any]] | None = None
        self.unwatch: Callable[[], object] | None = None  # while `suspension` watches the step
        self.shared: Context | None = None  # a sharer's context

    def open(self, values: Values | None = None) -> None:
        """Begin a step, in the task's context, with `values` or else with those that it holds."""
        self.outer, thread.stepper = thread.stepper, self
        if self.shared is not None:
            self._swap_variables()
        base = self.base
        for carrier, value in ((held.get() or {}) if values is None else values).items():
            try:
                base[carrier] = carrier.swap(value)
            except Exception:  # raising would drop the step, and so hang the task
                log().exception("%r could not be put in place for a task", carrier.name)
        if EVERYTHING in base:
            self.hold_new_carriers(in_step=False)

    def close(self, save: bool = True) -> None:
        """End the step. With `save`, this must run in the task's context."""
        if self.shared is not None and current_context() is not self.shared:
            return self.shared.run(self.close, save)
        while (inner := thread.stepper) is not self:
            if inner is None:
                return
            inner.close(save=False)  # an eager task ended inside a guard
        if self.unwatch:
            self.unwatch()
            self.unwatch = None
        thread.stepper, self.outer = self.outer, None
        if EVERYTHING in self.base:
            self.hold_new_carriers(in_step=True)
            if len(self.base) == 1:  # no carrier is active: this saves most of what follows
                self.base.clear()
        base, self.base, self.known, values = self.base, {}, None, held.get() or {}
        for carrier, value in base.items():
            try:
                now = carrier.swap(value)
                if save and now is not values.get(carrier, base):
                    held.set(values := {**values, carrier: now})
            except Exception:
                log().exception("%r could not be taken away from a task", carrier.name)
        while self.released:
            carrier, (restored, value) = self.released.popitem()
            if carrier.capture() is restored:
                carrier.set(value)
        if self.shared is not None:
            self._swap_variables()

    def save(self) -> None:
        """Bring the context up to date, for a task that is about to copy it."""
        if self.base:
            self.saved = {carrier: carrier.capture() for carrier in self.base}
            held.set(self.saved)

    def set_held(self, values: Values) -> None:
        # Loops call a stepper only while `held` is not `None`, and a sharer always needs one.
        held.set(values if values or self._sharers or self.shared is not None else None)

    def hold_new_carriers(self, in_step: bool) -> None:
        """For a task that holds `EVERYTHING`."""
        if (active := active_carriers()) is not self.known:
            self.known = active
            for carrier in active:
                if isinstance(carrier, Settable) and carrier not in self.base:
                    # If the task itself has just imported the library, the thread's is untouched.
                    blank = in_step and hasattr(carrier, "blank")
                    self.base[carrier] = carrier.blank if blank else carrier.capture()

    def _swap_variables(self) -> None:
        away, self._variables = self._variables, _read_variables()
        for var, value in zip(_SWAPPED, away, strict=True):
            var.set(value)


def current_context() -> Context:
    """The context that is running. Python 3.11 exposes it only as a token's first referent."""
    context: Context = gc.get_referents(_owner.set(_owner.get()))[0]
    return context


def _read_variables() -> tuple[Any, ...]:
    return held.get(), device.get(), debug_info.get(), keys.get()


def _owns(owner: Stepper, context: Context) -> bool:
    """False if `context` is a mere copy of the owner's, or if its tasks have ended."""
    if owner._context_id != id(context):
        return False
    task = owner.task()
    is_done = task is None or (task.done() if hasattr(task, "done") else not task.coro.cr_frame)
    return not is_done or bool(owner._sharers)


def stepper_of(task: Any, inherits: bool = False) -> Stepper:
    """The stepper of a task of this context. With `inherits`, the running guards apply to it."""
    owner = _owner.get()
    if owner and owner.task() is task:
        return owner
    stepper = Stepper(weakref.ref(task))
    context = gc.get_referents(_owner.set(stepper))[0]  # as in `current_context`
    if not (owner and _owns(owner, context)):
        stepper._context_id, stepper._variables = id(context), _read_variables()
        return stepper
    _owner.set(owner)
    if held.get() is None:
        held.set({})
    values, *others = _read_variables() if inherits else owner._variables
    stepper.shared, stepper._variables = context, (values or {}, *others)
    if owner._sharers is None:
        owner._sharers = weakref.WeakKeyDictionary()
    return owner._sharers.setdefault(task, stepper)


def inherited_in(context: Context) -> Values:
    """What a new task that is given `context` holds."""
    owner = context.get(_owner)
    return (owner._variables[0] if owner and _owns(owner, context) else context.get(held)) or {}


def run_step(callback: Any, args: tuple[object, ...]) -> None:
    """Call a method of an asyncio task as one of its steps."""
    stepper, values = _owner.get(), _get_held()
    if stepper is None or stepper.task() is not callback.__self__:
        stepper = stepper_of(callback.__self__)
    elif values and len(values) == 1 and EVERYTHING not in values and thread.stepper is None:
        # `open` and `close` inline, for an owner that holds one carrier. It saves half their cost.
        (carrier,) = values
        try:
            stepper.base[carrier] = before = carrier.swap(value := values[carrier])
        except Exception:
            pass  # `open` logs it
        else:
            thread.stepper = stepper
            try:
                return callback(*args)  # type: ignore[no-any-return]
            finally:
                if _get_held() is not values or thread.stepper is not stepper:
                    stepper.close()
                else:
                    thread.stepper = None
                    del stepper.base[carrier]
                    if (now := carrier.swap(before)) is not value:
                        held.set({carrier: now})
    stepper.open()
    try:
        callback(*args)
    finally:
        stepper.close()
