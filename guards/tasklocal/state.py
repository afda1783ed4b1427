"""Snapshots by hand: `ThreadLocalState`, its guard, and `propagate`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, ParamSpec, Self, TypeVar, cast

from towline.guards.context.carriers import Undo, undo_all
from towline.guards.context.snapshot import Snapshot, call_with, fresh_copy, snapshot
from towline.guards.tasklocal import stepping
from towline.guards.tasklocal.guard import Uncopyable
from towline.guards.tasklocal.holds import put_in_place, set_variable
from towline.guards.tasklocal.running import running_task

P = ParamSpec("P")
T = TypeVar("T")


class ThreadLocalState:
    """An immutable snapshot of this thread's context variables and carriers.

    Launches take one themselves. Use this for threads and callbacks that towline does not start.

    Args:
        keep_grad_mode: If false, code that runs under the snapshot keeps its own grad mode.

    Example:
        >>> with towline.no_grad():
        ...     state = towline.ThreadLocalState()
        >>> state.run(towline.is_grad_enabled)
        False
    """

    __slots__ = ("_snapshot",)

    def __init__(self, keep_grad_mode: bool = True) -> None:
        context, captured = snapshot()
        if not keep_grad_mode:
            captured = tuple(pair for pair in captured if not pair[0].is_grad_mode)
        self._snapshot = context, captured

    def run(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `fn(*args, **kwargs)` under this state, on any thread and any number of times.

        Returns:
            What `fn` returns. A coroutine or a generator goes on to run under the state too.

        Raises:
            TypeError: If `fn` returns an async generator.
        """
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
    """Put a snapshot in place for a `with` block. Variables that it lacks keep their values.

    Args:
        state: The snapshot.

    Raises:
        TypeError: If `state` is not a `ThreadLocalState`.

    Example:
        >>> with towline.no_grad():
        ...     state = towline.ThreadLocalState()
        >>> with towline.ThreadLocalStateGuard(state):
        ...     towline.is_grad_enabled()
        False
    """

    def __init__(self, state: ThreadLocalState) -> None:
        if not isinstance(state, ThreadLocalState):
            raise TypeError(f"expected a ThreadLocalState, not {type(state).__name__}")
        self._state = state
        self._entered: list[tuple[object, list[Undo]]] = []

    def __enter__(self) -> Self:
        context, captured = fresh_copy(self._state._snapshot)
        undos = put_in_place(captured)
        undos += [set_variable(*i) for i in context.items() if i[0] not in stepping.OF_ONE_TASK]
        self._entered.append((running_task(), undos))
        return self

    def __exit__(self, *exc_info: object) -> None:
        # Several tasks may be inside at once. A dropped coroutine is closed by none of them.
        task = running_task()
        mine = [i for i, (owner, _) in enumerate(self._entered) if owner is task]
        undo_all(self._entered.pop(mine[-1] if mine else -1)[1])


def propagate(fn: Callable[P, T]) -> Callable[P, T]:
    """Bind a function to the state of this moment.

    Args:
        fn: A plain or `async` function.

    Returns:
        A function that runs `fn` under that state, whichever thread calls it.

    Raises:
        TypeError: If `fn` is not callable.

    Example:
        >>> with towline.no_grad():
        ...     callback = towline.propagate(towline.is_grad_enabled)
        >>> callback()
        False
    """
    if not callable(fn):
        raise TypeError(f"propagate needs a function, not {type(fn).__name__}")
    state = ThreadLocalState()

    def bound(*args: P.args, **kwargs: P.kwargs) -> T:
        return state.run(fn, *args, **kwargs)

    async def bound_async(*args: P.args, **kwargs: P.kwargs) -> Any:
        return await cast("Awaitable[Any]", bound(*args, **kwargs))

    wrapper = bound_async if inspect.iscoroutinefunction(fn) else bound
    return cast("Callable[P, T]", functools.wraps(fn)(wrapper))
