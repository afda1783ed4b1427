"""The options that loops and streams share, checked and resolved."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, TypedDict

from towline import pools
from towline.executors.core.options import (
    OnCancel,
    Options,
    RetryOn,
    check_no_generator,
    check_plain,
    optional_count,
    seconds,
)
from towline.executors.core.outcome import site_of_caller
from towline.executors.pool import Pool
from towline.parallel.progress import ProgressOption, checked_progress


class SharedOptions(TypedDict, total=False):
    on: str | Pool
    device: object
    retries: int
    retry_on: RetryOn | None
    backoff: float
    timeout: float | None
    priority: float
    name: str | None
    on_cancel: OnCancel
    concurrency: int | None
    item_timeout: float | None
    return_exceptions: bool
    progress: ProgressOption


class StreamOptions(SharedOptions, total=False):
    on_error: Literal["raise", "skip"] | Callable[[Any, Any], object]


class LoopOptions(SharedOptions, total=False):
    grain: int | None
    chunked: bool


def _checked_on_error(option: Any, catch: bool) -> Any:
    """`None` for "raise"."""
    if callable(option):
        check_plain(option, "on_error")
        check_no_generator(option, "on_error")
        with suppress(ValueError):  # some built-in functions have no signature
            try:
                inspect.signature(option).bind(None, None)
            except TypeError:
                raise TypeError(
                    "on_error must take two arguments: the item and the error"
                ) from None
    elif not (isinstance(option, str) and option in ("raise", "skip")):
        raise ValueError(f"on_error must be 'raise', 'skip' or fn(item, error), not {option!r}")
    elif option == "raise":
        return None
    if catch:
        raise ValueError("give either on_error or return_exceptions, not both")
    return option


class Plan:
    """Where and how the parts of a loop or stream run."""

    def __init__(self, given: SharedOptions, allowed: type, name: str) -> None:
        known = allowed.__annotations__
        for key in given.keys() - known.keys():
            known = {"ordered": 0, "window": 0} | known if allowed is StreamOptions else known
            raise TypeError(
                f"unknown option {key!r}; the options are {', '.join(known)}. "
                "To give the function a keyword, use functools.partial"
            )
        self.site = site_of_caller(2)
        self.target = pools.Target(given.get("on", "thread"))
        self.given_concurrency = optional_count("concurrency", given.get("concurrency"))
        self.catch = bool(given.get("return_exceptions"))
        self.on_error = _checked_on_error(given.get("on_error", "raise"), self.catch)
        self.progress = checked_progress(given.get("progress", False))
        self.item_timeout = seconds("item_timeout", given.get("item_timeout"))
        name = given.get("name") or name
        priority, on_cancel = given.get("priority", 0), given.get("on_cancel", "wait")
        self.whole = Options(
            timeout=given.get("timeout"), priority=priority, name=name, on_cancel=on_cancel
        )
        device = given.get("device")
        if device is not None:
            from towline.guards.cuda.devices import index_of

            device = index_of(device)
        self.part = Options(
            device=device,
            retries=given.get("retries", 0),
            retry_on=given.get("retry_on"),
            backoff=given.get("backoff", 0),
            timeout=self.item_timeout,
            from_start=self.item_timeout is not None,
            priority=priority,
            name=name,
            on_cancel=on_cancel,
        )
        self.retries_items = bool(self.part.retry_on or self.part.backoff)
        # A clock or a count of attempts for each item means a call for each item.
        self.is_per_item = self.item_timeout is not None or self.retries_items

    @property
    def concurrency(self) -> int:
        return self.given_concurrency or self.target.pool.parallelism()  # a cluster may grow
