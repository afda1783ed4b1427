"""Finalizers that run no Python code, for the objects that every launch may leave to its caller.

Python drops an exception that is raised in a finalizer. So a Ctrl-C is lost if it strikes while the
main thread is in a `__del__`, a `weakref.finalize` or a weak collection's callback.
"""

from __future__ import annotations

import atexit
import itertools
import weakref
from collections.abc import Callable
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

do_nothing: Callable[[], Any] = object  # a call into C

_keys = itertools.count()
_watched: dict[int, weakref.ref[Any]] = {}
exit_handlers: list[Callable[[], object]] = []  # ours, which a template's forks keep


def at_exit(handler: Callable[[], object]) -> Callable[[], object]:
    exit_handlers.append(handler)
    return atexit.register(handler)


at_exit(_watched.clear)  # other finalizers may still need what an action would release


class Finalized:
    """Calls `on_drop` when it is freed. Set that only while there is something to do."""

    on_drop: Callable[[], object] = do_nothing
    __del__: Any = property(attrgetter("on_drop"))


def when_dropped(owner: object, action: Callable[..., object], *args: object) -> None:
    """Call `action(*args)` when `owner` is freed, except at exit. It should be written in C."""
    key = next(_keys)
    forget = partial(_watched.pop, key, None)
    steps = map(methodcaller("__call__"), [forget, partial(action, *args)])
    # One `next` takes both steps. The dead reference, which it is also given, is its default.
    _watched[key] = weakref.ref(owner, partial(next, map(list, [steps])))
