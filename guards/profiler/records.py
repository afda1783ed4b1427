"""Records: named stretches of work, and the callbacks that hear of them.

Code that makes records does this, and pays one test while nobody listens:

    opened = records.begin(name, "operator") if records.ceiling else None
    ...
    if opened:
        records.end(opened, error)

`ceiling` is the highest sampling rate of any callback that still exists. A local callback exists
for as long as some context holds it, so a task keeps `ceiling` up for its own callbacks. One
random draw against `ceiling` dismisses most records before any callback is looked at.

`_lock` orders changes to `ceiling` and `_global`. Both are replaced whole, so readers take no lock.
"""

from __future__ import annotations

import _random
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from contextvars import Context
from time import monotonic
from typing import Any, NamedTuple, Self, TypeVar, cast

from towline.guards.errors import log
from towline.guards.locks import new_fork_blocking_lock
from towline.guards.tasklocal.variables import recording

F = TypeVar("F", bound=Callable[..., Any])
Hook = Callable[["Record"], object]

ceiling = 0.0
_rates: dict[object, float] = {}
_global: tuple[Callback, ...] = ()
_lock = new_fork_blocking_lock()
_sampler = _random.Random()  # our own, so that sampling does not disturb a seeded program
_draw = _sampler.random
os.register_at_fork(after_in_child=_sampler.seed)


class Place(NamedTuple):
    """A moment on a thread."""

    pid: int
    thread_id: int
    thread_name: str
    time: float


def current_place() -> tuple[int, int, str, float]:
    """The fields of a `Place`, as built-in values."""
    return os.getpid(), threading.get_native_id(), threading.current_thread().name, monotonic()


class Record:
    """What a callback is given: the same object at the start and at the end."""

    __slots__ = ("__weakref__", "_heard", "began", "ended", "error", "kind", "launch", "name")

    def __init__(self, name: str, kind: str, launch: Place | None) -> None:
        self.name = name
        self.kind = kind
        self.launch = launch
        self.began = monotonic()
        self.ended: float | None = None
        self.error: BaseException | None = None
        self._heard: list[Callback] = []

    def __repr__(self) -> str:
        return f"<towline record of {self.kind} {self.name!r}>"


class Callback:
    """A pair of hooks. It holds `ceiling` up for as long as it exists."""

    __slots__ = ("__weakref__", "end", "sample", "start", "wire")

    def __init__(self, start: Hook | None, end: Hook | None, sample: float) -> None:
        self.start, self.end, self.sample = start, end, sample
        self.wire: bytes | None = None  # for a pool that sends it to other processes
        key = object()
        _set_rate(key, sample)
        weakref.finalize(self, _set_rate, key, None).atexit = False


def _set_rate(key: object, rate: float | None) -> None:
    global ceiling
    with _lock:
        if rate is None:
            del _rates[key]
        else:
            _rates[key] = rate
        ceiling = max(_rates.copy().values(), default=0.0)


class _LocalCallbacks(tuple[Callback, ...]):
    """A context's callbacks."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Pools send callbacks one by one, so that one that cannot be pickled holds back no other.
        return tuple, ()


def callbacks_in(context: Context) -> tuple[Callback, ...]:
    """Those that a task launched with `context` is heard by."""
    return (*_global, *(context.get(recording) or ()))


def join_callbacks(context: Context, others: Iterable[Context]) -> None:
    """Give `context` the local callbacks of all the others."""
    if found := dict.fromkeys(each for other in others for each in other.get(recording) or ()):
        context.run(recording.set, _LocalCallbacks(found))


def adopt(context: Context, hooks: Iterable[tuple[Hook | None, Hook | None, float]]) -> None:
    """Give a task in a worker process its caller's callbacks."""
    # A module that adds a callback when it is imported has done so here as well.
    own = [(callback.start, callback.end, callback.sample) for callback in _global]
    context.run(
        recording.set, _LocalCallbacks(Callback(*each) for each in hooks if each not in own)
    )


class _Calling(threading.local):
    hook = False  # what a hook does is not recorded, or it would call itself without end


_calling = _Calling()


def begin(name: str, kind: str, launch: tuple[int, int, str, float] | None = None) -> Record | None:
    """Open a record in the current context. `None` if no callback wants it."""
    top = ceiling
    if top < 1 and _draw() >= top:
        return None
    callbacks = (*_global, *(recording.get() or ()))
    chosen = [c for c in callbacks if c.sample >= top or _draw() * top < c.sample]
    if not chosen or _calling.hook:
        return None
    record = Record(name, kind, Place(*launch) if launch else None)
    record._heard = [c for c in chosen if c.start is None or _call(c.start, record)]
    return record


def end(record: Record, error: BaseException | None = None) -> None:
    """Close a record, for exactly the callbacks that saw it begin."""
    record.ended, record.error = monotonic(), error
    heard, record._heard = record._heard, []
    for callback in reversed(heard):
        if callback.end is not None:
            _call(callback.end, record)


# Each hears of a task whose worker died, and so could not close its record. It is called in the
# task's context, with its name, when it was launched and began, and the reason.
on_lost: dict[Callable[[str, float, float, BaseException], object], None] = {}


def note_lost(
    context: Context, name: str, launched: float, began: float, error: BaseException
) -> None:
    for observer in on_lost.copy():
        try:
            context.copy().run(observer, name, launched, began, error)
        except Exception:
            log().exception("a record callback failed on lost task %r", name)


def _call(hook: Hook, record: Record) -> bool:
    _calling.hook = True
    try:
        hook(record)
    except KeyboardInterrupt:
        raise
    except BaseException:
        log().exception("a record callback failed on %s %r", record.kind, record.name)
        return False
    finally:
        _calling.hook = False
    return True


class record_function:
    """Name a stretch of work for callbacks and profiles.

    Use it as a `with` block, or as a decorator of a plain or `async` function. It costs almost
    nothing while there is no callback or profile.

    Args:
        name: The name of the record.

    Raises:
        TypeError: If `name` is not a string, or the decorated function is a generator.

    Example:
        >>> with towline.add_callback(lambda record: print(record.name), local=True):
        ...     with towline.record_function("decode"):
        ...         pass
        decode
    """

    __slots__ = ("_name", "_open")

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f'record_function needs a name, as in ("decode"), not {name!r}')
        self._name = name
        self._open: tuple[Record | None, Any] | None = None  # a stack, linked

    def __enter__(self) -> None:
        opened = begin(self._name, "function") if ceiling else None
        if opened or self._open:
            self._open = opened, self._open

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if top := self._open:
            opened, self._open = top
            if opened:
                end(opened, error)

    def __call__(self, fn: F) -> F:
        import inspect

        if not callable(fn):
            raise TypeError(f"record_function decorates a function, not {fn!r}")
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError(
                "record_function cannot decorate a generator, whose work is done after the call; "
                "use a `with record_function(...)` block inside it"
            )
        name = self._name

        # These may be pickled by value, so they must not read this module's variables themselves.
        def plain(*args: Any, **kwargs: Any) -> Any:
            with record_function(name):
                return fn(*args, **kwargs)

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with record_function(name):
                return await fn(*args, **kwargs)

        wrapper = awaiting if inspect.iscoroutinefunction(fn) else plain
        return cast("F", functools.wraps(fn)(wrapper))


class CallbackHandle:
    """Removes a callback: by `remove()`, or at the end of a `with` block."""

    def __init__(self, callback: Callback, local: bool) -> None:
        self._callback = weakref.ref(callback)  # a handle that is kept must not hold `ceiling` up
        self._local = local

    def remove(self) -> None:
        """Remove the callback. A second call does nothing.

        A local callback leaves only the current context. Tasks that were launched with it keep it.
        """
        global _global
        callback = self._callback()
        if self._local:
            rest = _LocalCallbacks(c for c in recording.get(None) or () if c is not callback)
            recording.set(rest or None)
        else:
            with _lock:
                _global = tuple(c for c in _global if c is not callback)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.remove()


def add_callback(
    start: Hook | None, end: Hook | None = None, sample: float = 1.0, local: bool = False
) -> CallbackHandle:
    """Call `start(record)` and `end(record)` around each task and `record_function` block.

    Both run on the record's thread, in worker processes too. One that raises is logged, and does
    not break the work.

    Args:
        start: Called when a record begins, or `None`. A record has the attributes `name`, `kind`,
            `began`, `ended`, `error` and `launch`.
        end: Called with the same object when the record ends, or `None`.
        sample: The fraction of records to hear, from 0 to 1.
        local: If true, hear only this context and the tasks that it goes on to start. If false,
            hear the whole process.

    Returns:
        A handle. Call its `remove()`, or use it as a `with` block.

    Raises:
        TypeError: If neither function is given, one is `async`, or `sample` is not a number.
        ValueError: If `sample` is not from 0 to 1.

    Example:
        >>> names = []
        >>> with towline.add_callback(None, lambda record: names.append(record.name), local=True):
        ...     towline.launch(abs, -1).result()
        1
        >>> names
        ['abs']
    """
    import inspect

    global _global
    for role, hook in (("start", start), ("end", end)):
        if hook is not None and (not callable(hook) or inspect.iscoroutinefunction(hook)):
            raise TypeError(f"{role} must be a plain function of one record, or None, not {hook!r}")
    if start is None and end is None:
        raise TypeError("add_callback needs a start function, an end function, or both")
    if isinstance(sample, bool) or not isinstance(sample, int | float):
        raise TypeError(f"sample must be a number from 0 to 1, not {sample!r}")
    if not 0 <= sample <= 1:
        raise ValueError(f"sample must be from 0 to 1, not {sample!r}")
    callback = Callback(start, end, float(sample))
    if local:
        recording.set(_LocalCallbacks((*(recording.get(None) or ()), callback)))
    else:
        with _lock:
            _global = (*_global, callback)
    return CallbackHandle(callback, local)
