"""The limits and locks of the fuser's caches.

A hit takes no lock. A miss takes its function's lock, so that threads which miss together trace and
compile once. `llvm_lock` is taken after that one.
"""

from __future__ import annotations

from typing import Any, TypeVar

from towline.guards.locks import new_fork_blocking_lock, new_lock

V = TypeVar("V")
SIZES, VARIANTS = 256, 32  # entries in a cache that is keyed by sizes, and in any other

# A fork waits for this lock, because a child could not free the locks inside LLVM and llvmlite.
llvm_lock = new_fork_blocking_lock()


class CacheState:
    """One fused function's lock, and the counts of its misses."""

    def __init__(self) -> None:
        self.lock = new_lock()
        self.traces = self.analyses = self.compilations = 0
        self.has_warned = False  # that it cannot be traced


def remember(cache: dict[Any, V], key: object, value: V, limit: int) -> V:
    """Store a value, dropping the oldest if the cache is full. The caller holds its lock."""
    if len(cache) >= limit and key not in cache:
        del cache[next(iter(cache))]
    cache[key] = value
    return value
