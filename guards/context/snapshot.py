"""Snapshots of a thread's state, and running code under them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context, ContextVar, copy_context
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, NoReturn, ParamSpec, Self, TypeVar, cast

from towline.guards.context import carriers, libraries
from towline.guards.context.carriers import Captured, Carrier, Settable, Undo, apply_all, undo_all
from towline.guards.tasklocal.running import running_task

P = ParamSpec("P")
T = TypeVar("T")
Snapshot = tuple[Context, Captured]

_none_to_wake = functools.partial(libraries.dormant.keys().isdisjoint, sys.modules.keys())


def active_carriers() -> tuple[Carrier, ...]:
    if not _none_to_wake():
        libraries.wake()
    return carriers.active


def capture() -> Captured:
    """The value of every active carrier on this thread."""
    return tuple([(carrier, carrier.capture()) for carrier in active_carriers()])


def set_var(var: ContextVar[T], value: T) -> Undo:
    token = var.set(value)

    def undo() -> None:
        try:
            var.reset(token)
        except ValueError:  # a dropped coroutine is being closed by some other task or thread
            pass

    return undo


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


def fresh_copy(state: Snapshot) -> Snapshot:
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
    context, captured = fresh_copy(state)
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
        state = context, captured = fresh_copy(self._snapshot)
        result: Any = context.run(call_with, captured, fn, *args, **kwargs)
        if type(result) is CoroutineType:
            result = self._awaiting(result)
        elif type(result) is GeneratorType:
            result = _iterating(state, result)
        elif type(result) is AsyncGeneratorType:
            raise TypeError(
                "an async generator cannot be bound to a state; "
                "put `with ThreadLocalStateGuard(state):` around the loop that reads it"
            )
        return cast("T", result)

    async def _awaiting(self, coroutine: Awaitable[T]) -> T:
        with ThreadLocalStateGuard(self):
            return await coroutine


def _iterating(state: Snapshot, generator: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
    context, captured = state
    resume: Callable[[Any], Any] = generator.send
    value: Any = None
    while True:
        try:
            item = context.run(call_with, captured, resume, value)
        except StopIteration as stop:
            return cast("T", stop.value)
        try:
            resume, value = generator.send, (yield item)
        except BaseException as error:
            resume, value = generator.throw, error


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
        self._entered: list[tuple[object, list[Undo]]] = []

    def __enter__(self) -> Self:
        from towline.guards.tasklocal import stepping, variables

        context, captured = fresh_copy(self._state._snapshot)
        hold = stepping.Hold(c for c, _ in captured if isinstance(c, Settable))
        try:
            undos = apply_all(captured)
        except BaseException:
            hold.release()
            raise
        hold.changed()
        undos = [u for u, (c, _) in zip(undos, captured, strict=True) if c not in hold.originals]
        undos += [
            set_var(var, value) for var, value in context.items() if var is not variables.held
        ]
        self._entered.append((running_task(), [hold.release, *undos]))
        return self

    def __exit__(self, *exc_info: object) -> None:
        # Several tasks may be inside at once. A dropped coroutine is closed by none of them.
        task = running_task()
        mine = [i for i, (owner, _) in enumerate(self._entered) if owner is task]
        undo_all(self._entered.pop(mine[-1] if mine else -1)[1])


def propagate(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, bound to the state of this moment."""
    if not callable(fn):
        raise TypeError(f"propagate needs a function, not {type(fn).__name__}")
    import inspect

    state = ThreadLocalState()

    def bound(*args: P.args, **kwargs: P.kwargs) -> T:
        return state.run(fn, *args, **kwargs)

    async def bound_async(*args: P.args, **kwargs: P.kwargs) -> Any:
        return await cast("Awaitable[Any]", bound(*args, **kwargs))

    wrapper = bound_async if inspect.iscoroutinefunction(fn) else bound
    return cast("Callable[P, T]", functools.wraps(fn)(wrapper))
