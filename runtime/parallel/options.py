"""The options that loops and streams share, checked and resolved."""

from __future__ import annotations

from typing import TypedDict

from towline import pools
from towline.executors.core.options import OnCancel, Options, RetryOn, optional_count, seconds
from towline.executors.core.outcome import site_of_caller
from towline.executors.pool import Pool
from towline.parallel.progress import ProgressOption


class StreamOptions(TypedDict, total=False):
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


class LoopOptions(StreamOptions, total=False):
    grain: int | None
    chunked: bool
    progress: ProgressOption


class Plan:
    """Where and how the parts of a loop or stream run."""

    def __init__(self, given: StreamOptions, allowed: type, name: str) -> None:
        known = allowed.__annotations__
        for key in given.keys() - known.keys():
            raise TypeError(
                f"unknown option {key!r}; the options are {', '.join(known)}. "
                "To give the function a keyword, use functools.partial"
            )
        self.site = site_of_caller(2)
        self.target = pools.Target(given.get("on", "thread"))
        self._concurrency = optional_count("concurrency", given.get("concurrency"))
        self.catch = bool(given.get("return_exceptions"))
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
        return self._concurrency or self.target.pool.parallelism()  # a cluster's size changes
