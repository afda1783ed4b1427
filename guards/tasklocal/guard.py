"""Guards that are also decorators: their base, `isolate` and `DebugInfoGuard`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar, cast

from towline.guards.context.carriers import Settable, Undo, undo_all
from towline.guards.context.snapshot import active_carriers
from towline.guards.tasklocal import debug

if TYPE_CHECKING:
    from towline.guards.tasklocal.stepping import Hold

F = TypeVar("F", bound=Callable[..., Any])


def set_var(var: ContextVar[Any], value: object) -> Undo:
    token = var.set(value)

    def undo() -> None:
        try:
            var.reset(token)
        except ValueError:  # a dropped coroutine is being closed by some other task or thread
            pass

    return undo


class Uncopyable:
    """What all guards share: each belongs to one `with` block, so it cannot be duplicated."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be copied or pickled; make a new one where you need it"
        )


class Scope(Uncopyable):
    """A `with` block, or a decorator of plain and `async` functions."""

    _undos: list[Undo] | None = None  # a list while it is entered

    def __init__(self, *unwanted: object) -> None:
        if unwanted:
            name = type(self).__name__
            raise TypeError(f"{name} takes no arguments; as a decorator, write `@{name}()`")

    def _act(self) -> None:
        """Take effect, through `_hold` and `_set`."""
        raise NotImplementedError

    def _hold(self, *carriers: Settable) -> Hold:
        from towline.guards.tasklocal.stepping import Hold

        assert self._undos is not None
        hold = Hold(carriers)
        self._undos.append(hold.release)
        return hold

    def _set(self, var: ContextVar[Any], value: object) -> None:
        assert self._undos is not None
        self._undos.append(set_var(var, value))

    def __enter__(self) -> Self:
        if self._undos is not None:
            raise RuntimeError(
                f"this {type(self).__name__} is already in use; make one for each `with` block"
            )
        self._undos = []
        try:
            self._act()
        except BaseException:
            self._leave()
            raise
        return self

    def _leave(self) -> None:
        undos, self._undos = self._undos, None
        undo_all(undos or [])

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave()

    def __call__(self, fn: F) -> F:
        if isinstance(fn, staticmethod | classmethod):
            return cast("F", type(fn)(self(fn.__func__)))
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"{type(self).__name__} decorates functions, not {fn!r}")
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError(
                f"{type(self).__name__} cannot decorate a generator, whose body runs after the "
                "call; put a `with` block around the work between its yields"
            )
        make = _Maker(self)

        def plain(*args: Any, **kwargs: Any) -> Any:
            with make():
                result = fn(*args, **kwargs)
            # A callable object, or a plain wrapper of an `async def`: its work is still to come.
            return _under(make, lambda: result) if inspect.iscoroutine(result) else result

        async def asynchronous(*args: Any, **kwargs: Any) -> Any:
            from towline.guards.tasklocal.stepping import stepped

            return await stepped(_under(make, lambda: fn(*args, **kwargs)))

        wrapper: Any = asynchronous if inspect.iscoroutinefunction(fn) else plain
        return cast("F", functools.wraps(fn)(wrapper))


class _Maker:
    """Makes a decorator's guard for each call. Unlike a guard, it can go to another process."""

    def __init__(self, scope: Scope) -> None:
        self._kind, self._fields = type(scope), {**vars(scope), "_undos": None}

    def __call__(self) -> Scope:
        scope = object.__new__(self._kind)
        vars(scope).update(self._fields)
        return scope


async def _under(make: _Maker, start: Callable[[], Any]) -> Any:
    with make():
        return await start()


class isolate(Scope):
    """Within it, every carrier's state belongs to this task, and to the tasks that it starts."""

    def _act(self) -> None:
        from towline.guards.tasklocal.stepping import EVERYTHING

        self._hold(EVERYTHING, *(c for c in active_carriers() if isinstance(c, Settable)))


class DebugInfoGuard(Scope):
    """Adds its keywords to `debug_info()`, and to the notes of errors that leave the block."""

    def __init__(self, /, **info: object) -> None:
        self._info = info

    def _act(self) -> None:
        from towline.guards.tasklocal import variables

        self._all = {**dict(variables.debug_info.get() or ()), **self._info}
        self._set(variables.debug_info, tuple(self._all.items()))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            debug.add_note(error, self._all)
        self._leave()
