"""Carriers: they move state that a library keeps outside context variables.

The tables here are replaced whole and never changed in place, so readers take no lock.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, TypeVar

from towline.guards.locks import new_lock

T = TypeVar("T")
Undo = Callable[[], object]
# How to set a value again in another process: (module to wait for, function, its arguments).
Setter = tuple[str, Callable[..., object], tuple[Any, ...]]


class Carrier:
    """One piece of thread-local state: a capture, and an apply that returns its undo."""

    name: str
    module: str  # a worker process applies the state once it has imported this
    is_grad_mode = False

    def capture(self) -> Any:
        raise NotImplementedError

    def apply(self, value: Any) -> Undo:
        """Put `value` in place. The undo restores what was here, whatever happens meanwhile."""
        raise NotImplementedError

    def exportable(self, value: Any) -> Any:
        """The part of `value` that means something in another process."""
        return value

    def setters(self, value: Any) -> list[Setter] | None:
        """How another process gets a (carrier, value), if not by this carrier's name."""
        return None

    def stays(self, value: Any) -> str:
        """Why a part of `value` does not go to another process, if the user should be warned."""
        return ""

    def keep_initial(self) -> None:
        """A worker's initializer has just run on this thread."""


class Settable(Carrier):
    """State that can be set outright, so that tasks can own it and end in any order."""

    blank: Any  # if it has one: its value on a new thread

    def set(self, value: Any) -> None:
        raise NotImplementedError

    def swap(self, value: Any) -> Any:
        """Set `value`, and return what was there."""
        before = self.capture()
        if before != value:
            self.set(value)
        return before

    def apply(self, value: Any) -> Undo:
        before = self.capture()  # `swap` in line
        if before != value:
            self.set(value)
        return partial(self.swap, before)


class UserCarrier(Settable):
    """A thread-local behind the getter and setter given to `register_state`."""

    def __init__(
        self, name: str, module: str, get: Callable[[], Any], set: Callable[[Any], object]
    ) -> None:
        self.name, self.module, self._get, self._set = name, module, get, set

    def capture(self) -> Any:
        try:
            return self._get()
        except AttributeError:  # a `threading.local` that this thread has never set
            return None

    def set(self, value: Any) -> None:
        self._set(value)

    def swap(self, value: Any) -> Any:
        before = self.capture()
        self._set(value)  # users' values may have no `!=`, or a surprising one
        return before

    def apply(self, value: Any) -> Undo:
        return partial(self.swap, self.swap(value))


Captured = tuple[tuple[Carrier, Any], ...]

active: tuple[Carrier, ...] = ()
# Variables whose value a task must not share with its caller, each with what the task gets.
rewritten: dict[ContextVar[Any], Callable[[Any], Any]] = {}
# The same for variables that are known only by their values. Each changes a context in place.
rewriters: dict[Callable[[Context], object], None] = {}
never_exported: set[ContextVar[Any]] = set()  # our own variables that mean nothing elsewhere
_lock = new_lock()


def activate(carrier: Carrier) -> None:
    """Add `carrier`, in place of any other of its name."""
    global active
    with _lock:
        active = (*(c for c in active if c.name != carrier.name), carrier)


def deactivate(name: str) -> None:
    global active
    with _lock:
        active = tuple(c for c in active if c.name != name)


def named(name: str) -> Carrier | None:
    return next((c for c in active if c.name == name), None)


def rewrite(var: ContextVar[T], replacement: Callable[[T], T]) -> None:
    """Give tasks `replacement(value)` in place of the caller's value of `var`."""
    global rewritten
    with _lock:
        rewritten = {**rewritten, var: replacement}


def add_rewriter(rewriter: Callable[[Context], object]) -> None:
    global rewriters
    with _lock:
        rewriters = {**rewriters, rewriter: None}


def withhold(var: ContextVar[Any]) -> None:
    """Give tasks `None` for a variable that describes the caller's thread."""
    if var not in rewritten:
        rewrite(var, lambda _: None)


def apply_all(captured: Iterable[tuple[Carrier, Any]]) -> list[Undo]:
    """Apply every value, or none if a carrier fails."""
    undos: list[Undo] = []
    try:
        for carrier, value in captured:
            undos.append(carrier.apply(value))
    except BaseException:
        undo_all(undos)
        raise
    return undos


def undo_all(undos: list[Undo]) -> None:
    """Undo in reverse order. One that fails does not keep the others from running."""
    try:
        while undos:
            undos.pop()()
    finally:
        if undos:
            undo_all(undos)


def register_state(name: str, get: Callable[[], T], set: Callable[[T], object]) -> None:
    """Carry a thread-local into every task, on threads and in other processes.

    Each launch reads the value in the caller. The worker sets it before the task runs, and puts
    its own value back afterwards. A library can call this from an entry point of the group
    `towline.carriers`, so that its users need not.

    Args:
        name: The carrier's name, for `explain` and `keep_local`. Registering a name again replaces
            its carrier.
        get: Returns this thread's value. If it raises `AttributeError`, the value is `None`.
        set: Sets this thread's value.

    Raises:
        TypeError: If `name` is not a non-empty string, or `get` or `set` is not callable.
        ValueError: If a built-in carrier has that name.

    Example:
        >>> import threading
        >>> from functools import partial
        >>> local = threading.local()
        >>> getter, setter = partial(getattr, local, "shop"), partial(setattr, local, "shop")
        >>> towline.register_state("shop", getter, setter)
        >>> local.shop = "acme"
        >>> towline.launch(lambda: local.shop).result()
        'acme'
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"register_state needs a name as its first argument, not {name!r}")
    if not (callable(get) and callable(set)):
        raise TypeError(f"register_state({name!r}) needs two functions: get() and set(value)")
    if not isinstance(named(name), UserCarrier | None):
        raise ValueError(f"{name!r} is the name of a built-in carrier; choose another")
    namespace = getattr(get, "__globals__", sys._getframe(1).f_globals)
    activate(UserCarrier(name, namespace.get("__name__", "__main__"), get, set))
