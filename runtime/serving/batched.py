"""`batched`: concurrent calls of a function, gathered into calls of it on lists."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, Protocol, TypedDict, TypeVar, Unpack, overload

from towline import pools, shutdown
from towline.executors import inline_switch
from towline.executors.core.admission import PoolState, ShutDown
from towline.executors.core.current import current_scope
from towline.executors.core.invoke import NO_KEYWORDS, name_of
from towline.executors.core.options import (
    OnCancel,
    Options,
    RetryOn,
    check_callable,
    check_no_generator,
    count,
)
from towline.executors.core.outcome import Site, deliverable, site_of_caller
from towline.executors.core.task import Task
from towline.executors.pool import Pool
from towline.guards.context.snapshot import snapshot
from towline.serving.batch_calls import Member
from towline.serving.batch_runner import Pickled, picklable
from towline.serving.batch_state import Key, ScriptGlobals
from towline.serving.batcher import Batcher, Limits

T = TypeVar("T")
R = TypeVar("R")
_METHOD = (
    "batched cannot take the method {!r}; "
    "give it a plain function of the list, which gets its model from a global"
)


class BatchOptions(TypedDict, total=False):
    on: str | Pool
    device: object
    timeout: float | None
    priority: float
    name: str | None
    on_cancel: OnCancel
    retries: int
    retry_on: RetryOn | None
    backoff: float


class Batched(Generic[T, R]):
    """What `batched` makes of a function. `__wrapped__` is that function, which takes a list."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        fn: Callable[..., Any],
        limits: Limits,
        by: Sequence[ContextVar[Any]],
        on: str | Pool,
        options: Options,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._limits, self._by, self._on = limits, by, on
        self._globals = ScriptGlobals(fn)
        self._options = options.replace(name=options.name or name_of(fn))

    def __call__(self, item: T, /) -> Task[R]:
        site = site_of_caller()
        pool = pools.pool_for(self._on)
        while True:
            try:
                member = self._launch(pool, item, site)
                break
            except ShutDown:
                if pool is (pool := pools.pool_for(self._on)):  # else it has just been replaced
                    raise
        if pools.exiting:
            shutdown.finish_late(member)
        return Task(member)

    def _launch(self, pool: PoolState, item: T, site: Site) -> Member:
        pool.refuse_if_full()
        backend, state = pool.backend, snapshot()
        member = Member(pool, self.__wrapped__, (item,), NO_KEYWORDS, state, self._options, site)
        member.owner = pool.batchers.get(self) or self._new_batcher(pool)
        member.process_state = backend.process_state()
        used = member.script_globals = {} if backend.in_process else self._globals.current()
        more = member.process_state, [*map(id, used.values())], backend.device_for(item)
        member.key = Key(state, self._by, more)
        problem = None
        if not (backend.in_process or inline_switch.is_on()):
            try:
                _pack_item(member)
            except Exception as error:
                problem = deliverable(error)
        start = member.resubmit if problem is None else functools.partial(member.fail, problem)
        if scope := current_scope.get():
            scope.start(member, functools.partial(pool.admit, start=start))
        else:
            pool.admit(member, start)
        return member

    def _new_batcher(self, pool: PoolState) -> Any:
        if pool.backend.on_loop:
            raise ValueError("batched cannot run on='loop', which has no workers; use on='thread'")
        batcher = Batcher(pool, self.__wrapped__, self._limits, self._options)
        return pool.batchers.setdefault(self, batcher)

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._limits, self._by, self._on, self._options
        return Batched, (picklable(self.__wrapped__), *settings)

    def __repr__(self) -> str:
        return f"<towline.batched {self._options.name!r}>"


def _pack_item(member: Member) -> None:
    """Now, as for any launch, since the caller may go on to change it. A large one must wait."""
    from towline.executors.remote.request import pack_if_small

    if packed := pack_if_small(member.args[0], member.snapshot):
        member.args, member.kept = (Pickled(packed[0]),), packed[1]


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[[list[T]], Awaitable[Iterable[R]]], /) -> Batched[T, R]: ...
    @overload
    def __call__(self, fn: Callable[[list[T]], Iterable[R]], /) -> Batched[T, R]: ...


@overload
def batched(
    fn: Callable[[list[T]], Awaitable[Iterable[R]] | Iterable[R]],
    /,
    *,
    max_size: int = ...,
    max_wait: float = ...,
    by: Iterable[ContextVar[Any]] = ...,
    **options: Unpack[BatchOptions],
) -> Batched[T, R]: ...


@overload
def batched(
    *,
    max_size: int = ...,
    max_wait: float = ...,
    by: Iterable[ContextVar[Any]] = ...,
    **options: Unpack[BatchOptions],
) -> _Decorator: ...


def batched(
    fn: Any = None,
    /,
    *,
    max_size: int = 32,
    max_wait: float = 0,
    by: Iterable[ContextVar[Any]] = (),
    **options: Unpack[BatchOptions],
) -> Any:
    """Turn a function of a list into one of an item, whose concurrent calls run together.

    Each call returns a `Task` of its own result. Calls share a batch only if the state that changes
    results agrees, such as grad mode, autocast, the device and libraries' settings. The batch sees
    that state and the variables in `by`, and no other context variable.

    Args:
        fn: Takes a list, and returns a list, an array or a tensor of the same length. An exception
            in the list fails that call alone. One that is raised fails all the batch's calls.
        max_size: The most calls in a batch.
        max_wait: Seconds for which a call may wait for others. With 0, batches form only while the
            workers are busy.
        by: Context variables that must be equal in a batch, and that the function can then read.
        **options: `on`, `device`, `priority`, `name`, `timeout`, `on_cancel`, `retries`, `retry_on`
            and `backoff`, as for `launch.options`. Timeouts and retries apply to each call.

    Raises:
        TypeError, ValueError: If `fn` is a method, or an option is unknown or out of range.
        Overloaded, RuntimeClosed: From a call, as from `launch`.

    Example:
        >>> @towline.batched(max_size=8)
        ... def lengths(texts):
        ...     return [len(text) for text in texts]
        >>> tasks = [lengths(text) for text in ("a", "bb", "ccc")]
        >>> [task.result() for task in tasks]
        [1, 2, 3]
    """
    for key in options.keys() - BatchOptions.__annotations__.keys():
        known = ", ".join(["max_size", "max_wait", "by", *BatchOptions.__annotations__])
        raise TypeError(f"unknown option {key!r}; the options are {known}")
    if not (isinstance(max_wait, int | float) and 0 <= max_wait < float("inf")):
        raise ValueError(f"max_wait must be zero or more seconds, not {max_wait!r}")
    limits, on = Limits(count("max_size", max_size), max_wait), options.pop("on", "thread")
    if not isinstance(on, str):
        pools.pool_for(on)
    listed = by if isinstance(by, Iterable) and not isinstance(by, str) else [by]
    variables: list[Any] = [getattr(var, "context_var", var) for var in listed]
    if not all(isinstance(var, ContextVar) for var in variables):
        raise TypeError(f"by must list ContextVars, as in by=[tenant], not {by!r}")
    checked = Options(**options)  # type: ignore[misc]

    def decorate(fn: Any) -> Batched[Any, Any]:
        _check_function(fn)
        return Batched(fn, limits, variables, on, checked)

    return decorate if fn is None else decorate(fn)


def _check_function(fn: Any) -> None:
    scopes = getattr(fn, "__qualname__", "").split(".")[:-1]
    is_in_class = inspect.isfunction(fn) and scopes and not scopes[-1].startswith("<")
    if is_in_class or inspect.ismethod(fn) or isinstance(fn, classmethod):
        raise TypeError(_METHOD.format(name_of(fn)))
    check_callable(fn)
    check_no_generator(fn, "a batched function")
