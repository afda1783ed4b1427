"""Batches on threads: one call that runs a stream's function on several quick items."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from time import monotonic, thread_time
from types import CoroutineType
from typing import Any

from towline.executors.core.backend import Batches
from towline.executors.core.current import current
from towline.executors.core.invoke import run_coroutine
from towline.guards.context.snapshot import context_copier, settable_values


class ThreadBatches(Batches):
    is_local = True
    sent_as_is: frozenset[type] = frozenset()

    def runner(self, fn: Callable[[Any], Any]) -> Callable[..., Any]:
        return partial(_run, fn)

    def pack(self, item: object) -> tuple[object]:
        return (item,)

    def unpack(self, packed: object) -> object:
        return packed

    def open(self, result: object) -> tuple[Any, None]:
        return result, None

    def split(self, call: Any, then: Callable[[list[Any]], object]) -> None:
        call.split()
        then(call.earlier[0].copy())


def _run(fn: Callable[[Any], Any], /, *items: Any) -> Any:
    """Returns or raises the outcome of the item after which it stops."""
    call: Any = current.job
    began, flag, results = monotonic(), call.flag, call.earlier[0]
    cpu_before = thread_time()
    try:
        if len(items) > 1:
            fresh, state = context_copier(copy_context()), settable_values()
            for item in items[:-1]:
                result = (own := fresh()).run(fn, item)
                if type(result) is CoroutineType:
                    result = own.run(run_coroutine, result)
                # In this order, so that at most one more item runs than `split` has seen.
                results.append(result)
                if flag[0]:
                    return results.pop()
                for swap, value in state:  # what one item sets must not reach the next
                    swap(value)
        result = fn(items[-1])
        return run_coroutine(result) if type(result) is CoroutineType else result
    finally:
        call.earlier = results, monotonic() - began
        call.cpu_seconds = thread_time() - cpu_before
        del call  # a traceback keeps this frame, and the cycle would delay the error's log
