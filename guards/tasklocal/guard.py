"""The base of the guards that are also decorators, with `isolate` and `DebugInfoGuard`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeVar, cast

from towline.guards.context.carriers import Undo, undo_all
from towline.guards.tasklocal import debug, holds, variables
from towline.guards.tasklocal.loop_hooks import stepped

F = TypeVar("F", bound=Callable[..., Any])


class Uncopyable:
    """An object that belongs to one `with` block."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be copied or pickled; make a new one where you need it"
        )


class Guard(Uncopyable):
    """A `with` block, or a decorator of plain and `async` functions."""

    _undos: list[Undo] | None = None  # a list while it is entered

    def __init__(self, *unwanted: object) -> None:
        if unwanted:
            name = type(self).__name__
            raise TypeError(f"{name} takes no arguments; as a decorator, write `@{name}()`")

    def take_effect(self, undos: list[Undo]) -> None:
        """For subclasses: change the task's state, and add to `undos` what the exit must call."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        if self._undos is not None:
            raise RuntimeError(
                f"this {type(self).__name__} is already in use; make one for each `with` block"
            )
        self._undos = []
        try:
            self.take_effect(self._undos)
        except BaseException:
            self.__exit__(None, None, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        undos, self._undos = self._undos, None
        undo_all(undos or [])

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
            return await stepped(_under(make, lambda: fn(*args, **kwargs)))

        wrapper: Any = asynchronous if inspect.iscoroutinefunction(fn) else plain
        return cast("F", functools.wraps(fn)(wrapper))


class _Maker:
    """Makes a decorator's guard for each call. Unlike a guard, it can go to another process."""

    def __init__(self, guard: Guard) -> None:
        self._kind, self._fields = type(guard), {**vars(guard), "_undos": None}

    def __call__(self) -> Guard:
        guard = object.__new__(self._kind)
        vars(guard).update(self._fields)
        return guard


async def _under(make: _Maker, start: Callable[[], Any]) -> Any:
    with make():
        return await start()


class isolate(Guard):
    """Make every carrier's state the task's own, for code that uses a library's own blocks.

    Inside it, a plain `with torch.no_grad():` around an `await` affects no other task of the event
    loop. Use it as a `with` block or a decorator, inside the task and not around `asyncio.run`.

    Raises:
        TowlineError: If the event loop cannot be hooked, or a hook is lost inside the block.

    Example:
        >>> from towline.testing import simulated_devices
        >>> with simulated_devices(2) as gpus:
        ...     with towline.isolate():
        ...         gpus.set(1)  # as another library would
        ...     gpus.current()
        0
    """

    def take_effect(self, undos: list[Undo]) -> None:
        undos.append(holds.Hold(holds.every_carrier()).release)


class DebugInfoGuard(Guard):
    """Add facts to `debug_info()`, and to the notes of errors, as a `with` block or a decorator.

    The facts follow the tasks that are started inside it, on any pool.

    Args:
        **info: The facts. They replace those of the same names from an outer guard.

    Example:
        >>> with towline.DebugInfoGuard(request="r1"):
        ...     error = towline.launch(int, "x").exception()
        >>> "Debug info: request='r1'" in error.__notes__
        True
    """

    def __init__(self, /, **info: object) -> None:
        self._info = self._all = info

    def take_effect(self, undos: list[Undo]) -> None:
        holds.unshare_variables()
        self._all = {**dict(variables.debug_info.get() or ()), **self._info}
        undos.append(holds.set_variable(variables.debug_info, tuple(self._all.items())))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            debug.add_note(error, self._all)
        super().__exit__(kind, error, traceback)
