"""Tokens: random names by which processes agree on an object that no module has as an attribute.

A process makes its own copy when it first meets a token. The tables keep no original alive. A
worker keeps a copy that has state, such as a thread-local, until the original has been collected.

Any thread may call this module. `_lock` guards the tables, and no user's code is called under it.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from towline.guards.context import back_channel
from towline.guards.context.back_channel import Sender
from towline.guards.locks import new_fork_blocking_lock

_MOST_KEPT = 256  # by a shared worker, which is not told when an original is collected

_tokens: dict[int, str] = {}  # by the object's `id`
_references: dict[str, weakref.ref[Any]] = {}
_variables: dict[str, ContextVar[Any]] = {}  # they cannot be referenced weakly: see `_sweep`
_kept: dict[str, object] = {}  # in a worker
_known_to: dict[Sender, set[str]] = {}  # in the application: the copies that each worker keeps
_next_sweep = 0
_lock = new_fork_blocking_lock()
os.register_at_fork(after_in_child=_known_to.clear)


def existing(target: object) -> str | None:
    return _tokens.get(id(target))


def token_of(target: object) -> str:
    """The token of `target`, which is given one if need be."""
    return _tokens.get(id(target)) or _add(os.urandom(8).hex(), target)


def find(token: str) -> Any:
    """This process's object for `token`, or `None`."""
    with _lock:
        reference = _references.get(token)
        return reference() if reference else _variables.get(token)


def copy_for(token: str, make: Callable[[], Any], keep: bool) -> Any:
    """This process's object for `token`, made if need be. With `keep`, it outlives the task."""
    found, channel = find(token), back_channel.current()
    if is_new := found is None:
        made = make()
        with _lock:
            if (found := find(token)) is None:
                _add(token, found := made)
    if keep and channel and (is_new or token in _kept):
        with _lock:
            _kept.pop(token, None)
            _kept[token] = found
            is_full = channel.per_task and len(_kept) > _MOST_KEPT
            oldest = _kept.pop(next(iter(_kept))) if is_full else None
        del oldest  # its finalizers run outside the lock
        if is_new and not channel.per_task:
            channel.post(_note_copy, token)
    return found


def _add(token: str, target: Any) -> str:
    key = id(target)
    unused = _sweep() if type(target) is ContextVar else []
    with _lock:
        if _tokens.setdefault(key, token) is token:
            if type(target) is ContextVar:
                _variables[token] = target
            else:
                _references[token] = weakref.ref(target, lambda dead: _collected(key, token, dead))
        token = _tokens[key]
    unused.clear()  # the finalizers of their default values run outside the lock
    return token


def _count_references(table: dict[str, Any], token: str) -> int:
    return sys.getrefcount(table[token])


_UNUSED = _count_references({"": ContextVar("")}, "")


def _sweep() -> list[ContextVar[Any]]:
    """Remove the variables that only the table refers to. Its cost per new variable is constant."""
    global _next_sweep
    with _lock:
        if len(_variables) < _next_sweep:
            return []
        dead = [t for t in tuple(_variables) if _count_references(_variables, t) <= _UNUSED]
        unused = [_variables.pop(token) for token in dead]
        for var in unused:
            del _tokens[id(var)]
        _next_sweep = len(_variables) * 5 // 4
    return unused


def _collected(key: int, token: str, dead: weakref.ref[Any]) -> None:
    # The collector may call this under any other lock, so it takes none.
    _tokens.pop(key, None)
    if _references.get(token) is dead:
        _references.pop(token, None)
    for sender, tokens in _known_to.copy().items():
        if token in tokens:
            tokens.discard(token)
            sender.tell(_release, token)


def _note_copy(token: str) -> None:
    """In the application: the sender keeps a copy."""
    if sender := back_channel.sender():
        if (original := find(token)) is not None:
            _known_to.setdefault(sender, set()).add(token)
            sender.on_exit(_forget)
            del original  # it could not be collected before it was noted
        else:
            sender.tell(_release, token)


def _forget(sender: Sender) -> None:
    _known_to.pop(sender, None)


def _release(token: str) -> None:
    """In a worker: the original has been collected."""
    _kept.pop(token, None)
