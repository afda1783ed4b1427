"""Locks that survive a `fork`. Every lasting lock in towline is made here, and a test checks it.

A child has only the thread that forked, so a lock that another thread held would stay held for
ever. The locks are re-entrant, because a signal handler or a finalizer may run while one is held.
"""

from __future__ import annotations

import _thread
import os
import sys
import threading
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

# Not a `WeakSet`, which drops an entry in Python code, where Ctrl-C would be lost.
_locks: set[weakref.ref[Any]] = set()

if sys.version_info < (3, 14):
    _Lock = threading.RLock
else:

    class _Lock(_thread.RLock):
        """Here Ctrl-C can come between a plain lock's `__enter__` and the `with` block."""

        def __enter__(self) -> bool:
            try:
                return self.acquire()
            except BaseException:
                try:  # without asking first, since a second Ctrl-C could strike at that call
                    self.release()
                except RuntimeError:  # it was still waiting
                    pass
                raise


def new_lock() -> threading.RLock:
    """A lock that a forked child finds free, even if what it guards was being changed."""
    lock = _Lock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def new_fork_blocking_lock() -> threading.RLock:
    """A module's lock for which `fork` waits, so that a child finds what it guards whole."""
    lock: Any = _Lock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock  # type: ignore[no-any-return]


class _Condition(threading.Condition):
    """Ctrl-C can leave the standard one locked for ever, since it is entered and left in Python."""

    _lock: Any
    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException:
            if not is_held_here(self._lock):  # or `with` would replace the error by its own
                self.acquire()
            raise


def new_condition() -> threading.Condition:
    """A condition that Ctrl-C does not leave locked, and that a forked child finds free."""
    return _Condition(new_lock())


def new_event() -> threading.Event:
    """An event that still works after Ctrl-C has cut a wait short."""
    event: Any = threading.Event()
    event._cond = new_condition()
    return event  # type: ignore[no-any-return]


# Whether the current thread holds a lock.
is_held_here: Callable[[Any], bool] = _thread.RLock._is_owned  # type: ignore[attr-defined]


def _free_in_child() -> None:
    for reference in _locks.copy():
        if (lock := reference()) is not None and not is_held_here(lock):
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_in_child)
