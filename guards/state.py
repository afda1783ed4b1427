"""Snapshots of a thread's state, and running code under them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextvars import Context, ContextVar, Token, copy_context
from typing import Any, NoReturn, ParamSpec, Self, TypeVar, cast

from towline.guards import carriers, libraries
from towline.guards.carriers import Captured, Undo, apply_all, undo_all

P = ParamSpec("P")
T = TypeVar("T")
Snapshot = tuple[Context, Captured]

_none_to_wake = functools.partial(libraries.dormant.keys().isdisjoint, sys.modules.keys())


def capture() -> Captured:
    """The value of every active carrier on this thread."""
    if not _none_to_wake():
        libraries.wake()
    if not carriers.active:
        return ()
    return tuple([(carrier, carrier.capture()) for carrier in carriers.active])


def detach(context: Context) -> Context:
    """Replace, in `context`, the values that must not be shared between threads."""
    for var, replacement in carriers.rewritten:
        value = context.get(var)
        if value is not None:
            context.run(var.set, replacement(value))
    return context


def snapshot() -> Snapshot:
    """Here and now, for one use: running under it changes its context."""
    captured = capture() if carriers.active or not _none_to_wake() else ()
    context = copy_context()
    return detach(context) if carriers.rewritten else context, captured


def again(state: Snapshot) -> Snapshot:
    """A copy to run under, which leaves `state` as it is."""
    return detach(state[0].copy()), state[1]


def call_with(captured: Captured, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `fn` with the carriers' values in place."""
    undos = apply_all(captured)
    try:
        return fn(*args, **kwargs)
    finally:
        undo_all(undos)


def run_under(state: Snapshot, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    context, captured = again(state)
    return context.run(call_with, captured, fn, *args, **kwargs)


class ThreadLocalState:
    """An immutable snapshot of this thread's context variables and carriers.

    With `keep_grad_mode=False`, code that runs under it keeps its own grad mode.
    """

    __slots__ = ("_snapshot",)

    def __init__(self, keep_grad_mode: bool = True) -> None:
        context, captured = snapshot()
        if not keep_grad_mode:
            captured = tuple(pair for pair in captured if not pair[0].is_grad_mode)
        self._snapshot = context, captured

    def run(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `fn` under this state: on any thread, many at once, any number of times."""
        return run_under(self._snapshot, fn, *args, **kwargs)


class Guard:
    """What all guards share: each belongs to one `with` block, so it cannot be duplicated."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be copied or pickled; make a new one where you need it"
        )


class ThreadLocalStateGuard(Guard):
    """Lays a snapshot over the current context, and puts back what was there."""

    def __init__(self, state: ThreadLocalState) -> None:
        if not isinstance(state, ThreadLocalState):
            raise TypeError(f"expected a ThreadLocalState, not {type(state).__name__}")
        self._state = state
        self._entered: list[list[Undo]] = []

    def __enter__(self) -> Self:
        context, captured = again(self._state._snapshot)
        undos = apply_all(captured)
        tokens: list[tuple[ContextVar[Any], Token[Any]]] = [
            (var, var.set(value)) for var, value in context.items()
        ]
        self._entered.append([*undos, *(functools.partial(v.reset, t) for v, t in tokens)])
        return self

    def __exit__(self, *exc_info: object) -> None:
        undo_all(self._entered.pop())


def propagate(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, bound to the state of this moment."""
    if not callable(fn):
        raise TypeError(f"propagate needs a function, not {type(fn).__name__}")
    state = snapshot()

    @functools.wraps(fn)
    def bound(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_under(state, fn, *args, **kwargs)

    return cast("Callable[P, T]", bound)
