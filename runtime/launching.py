"""`launch`: start one call."""

from __future__ import annotations

import sys
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar, overload

from towline import runtimes
from towline.executors.core.call import Call
from towline.executors.core.options import DEFAULT, OnCancel, Options, check_callable
from towline.executors.pool import Pool
from towline.executors.core.task import Task
from towline.guards.context.snapshot import snapshot

P = ParamSpec("P")
T = TypeVar("T")


class Launcher:
    """`launch(fn, *args, **kwargs)` starts `fn` under the caller's state and returns its `Task`."""

    __slots__ = ("_on", "_options")

    def __init__(self, on: str | Pool, options: Options) -> None:
        self._on: Any = on if isinstance(on, str) else runtimes.pool_for(on)
        self._options = options

    @overload
    def __call__(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Task[T]: ...

    @overload
    def __call__(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...

    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Task[Any]:
        if not callable(fn):
            check_callable(fn)
        pool = runtimes.quick.get(self._on) or runtimes.pool_for(self._on)
        frame = sys._getframe(1)
        site = frame.f_code, frame.f_lasti
        call: Call[Any] = Call(pool, fn, args, kwargs, snapshot(), self._options, site)
        pool._submit(call)
        if runtimes.exiting:
            runtimes.finish_late(call)
        return call

    def options(
        self,
        *,
        on: str | Pool = "thread",
        device: object = None,
        timeout: float | None = None,
        priority: float = 0,
        name: str | None = None,
        on_cancel: OnCancel = "abandon",
        retries: int = 0,
    ) -> Launcher:
        """A `launch` with these options. It can be kept and used any number of times."""
        options = Options(
            device=device,
            timeout=timeout,
            priority=priority,
            name=name,
            on_cancel=on_cancel,
            retries=retries,
        )
        return Launcher(on, options)


launch = Launcher("thread", DEFAULT)
