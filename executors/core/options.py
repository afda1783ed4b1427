"""A task's options, and the checks on numbers that users pass."""

from __future__ import annotations

import operator
from collections.abc import AsyncGenerator, Coroutine, Generator
from typing import Any, Literal

OnCancel = Literal["abandon", "wait"]
RetryOn = type[BaseException] | tuple[type[BaseException], ...]


class Options:
    """How one task is run. Checked once, and shared by any number of tasks."""

    __slots__ = (
        "backoff",
        "device",
        "from_start",
        "is_batch",
        "kill",
        "name",
        "priority",
        "recorded",
        "retries",
        "retry_on",
        "timeout",
        "wait",
        "window",
    )

    def __init__(
        self,
        *,
        timeout: float | None = None,
        priority: float = 0,
        name: str | None = None,
        on_cancel: OnCancel = "abandon",
        retries: int = 0,
        retry_on: RetryOn | None = None,
        backoff: float = 0,
        device: object = None,
        from_start: bool = False,
        window: int = 64,
    ) -> None:
        if on_cancel not in ("abandon", "wait"):
            raise ValueError(f"on_cancel must be 'abandon' or 'wait', not {on_cancel!r}")
        if not isinstance(priority, int | float) or priority != priority:
            raise TypeError(f"priority must be a number (higher runs first), not {priority!r}")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, not {name!r}")
        self.timeout = seconds("timeout", timeout)
        self.from_start = from_start  # the timeout counts from the start, not from the call
        self.priority = priority
        self.name = name
        self.wait = on_cancel == "wait"
        self.retries = count("retries", retries, least=0)
        self.retry_on = _exception_types(retry_on)
        self.backoff = seconds("backoff", backoff) or 0.0
        if backoff == float("inf"):
            raise ValueError("backoff must be a finite number of seconds")
        if (self.retry_on or self.backoff) and not self.retries:
            given = "retry_on" if self.retry_on else "backoff"
            raise ValueError(f"{given} needs `retries`, which says how often: add retries=3, say")
        self.device = device
        self.window = count("window", window)  # the items that a generator may be ahead by
        self.kill = True  # a loop that stops for an error lets its other items finish
        self.is_batch = False  # its arguments are items, and the function is called on each
        self.recorded = True  # record callbacks hear of it

    def replace(self, **changes: object) -> Options:
        copy = object.__new__(Options)
        for name in self.__slots__:
            setattr(copy, name, changes.get(name, getattr(self, name)))
        return copy


def _exception_types(retry_on: Any) -> tuple[type[BaseException], ...]:
    kinds = () if retry_on is None else retry_on if isinstance(retry_on, tuple) else (retry_on,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(f"retry_on must be an exception type or a tuple of them, not {retry_on!r}")
    return kinds


def seconds(name: str, value: float | None) -> float | None:
    if value is None or value == float("inf"):
        return None
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds or None, not {value!r}")
    if not value >= 0:
        raise ValueError(f"{name} must be zero or more seconds, or None, not {value!r}")
    return value


def count(name: str, value: int, least: int = 1) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value


def optional_count(name: str, value: int | None, least: int = 1) -> int | None:
    return None if value is None else count(name, value, least)


def check_callable(fn: Any, role: str = "fn") -> None:
    if callable(fn):
        return
    if isinstance(fn, Coroutine):
        name = getattr(fn, "__qualname__", "fn")
        fn.close()  # or Python would add a second complaint, that it was never awaited
        raise TypeError(
            f"{role} is a coroutine object, not a function: "
            f"pass `{name}` and its arguments, not `{name}(...)`"
        )
    if isinstance(fn, Generator | AsyncGenerator):
        raise TypeError(f"{role} is a generator object: pass the function and its arguments")
    raise TypeError(f"{role} must be callable, but it is of type {type(fn).__name__}")


def check_no_generator(fn: Any, role: str) -> None:
    import inspect

    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{role} must not `yield`, since nothing would run its body")


def check_plain(fn: Any, role: str) -> None:
    """For a callback that nothing would await."""
    import inspect

    check_callable(fn, role)
    if inspect.iscoroutinefunction(fn):
        raise TypeError(f"{role} must be a plain function, not an `async def`")


DEFAULT = Options()
