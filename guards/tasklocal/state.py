"""Snapshots by hand: `ThreadLocalState`, its guard, and `propagate`."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, ParamSpec, Self, TypeVar, cast

from towline.guards.context.carriers import Settable, Undo, apply_all, undo_all
from towline.guards.context.snapshot import Snapshot, call_with, fresh_copy, snapshot
from towline.guards.tasklocal import stepping, variables
from towline.guards.tasklocal.guard import Uncopyable, set_var
from towline.guards.tasklocal.running import running_task

P = ParamSpec("P")
T = TypeVar("T")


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


class ThreadLocalStateGuard(Uncopyable):
    """Lays a snapshot over the current context, and puts back what was there."""

    def __init__(self, state: ThreadLocalState) -> None:
        if not isinstance(state, ThreadLocalState):
            raise TypeError(f"expected a ThreadLocalState, not {type(state).__name__}")
        self._state = state
        self._entered: list[tuple[object, list[Undo]]] = []

    def __enter__(self) -> Self:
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
