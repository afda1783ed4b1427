"""The caller's log levels, warning filters, span sampler and streams, as a worker knows them.

`capture` packs them for each launch. The worker keeps them on the task's back channel, so on a
worker that is shared with others only the task's own logs, warnings and spans are forwarded.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from towline.guards.context import back_channel

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


class Config:
    """It holds only built-in values, so reading it imports nothing."""

    def __init__(self, wire: bytes) -> None:
        self.wire = wire
        logs, self.filters, self.sampler, self.loguru, self.replaced = pickle.loads(wire)
        self.levels, self.floor, self.handlers = logs


# In a worker.


def put_in_force(channel: back_channel.BackChannel, wire: bytes) -> Config:
    config: Config | None = channel.storage.get(Config)
    if config is None or config.wire != wire:
        config = channel.storage[Config] = Config(wire)
    return config


def current() -> Config | None:
    """`None` for code whose output is not ours to forward, such as a task's forked child."""
    channel = back_channel.current()
    return channel.storage.get(Config) if channel else None


def post(fn: Callable[..., object], /, *args: Any) -> None:
    """Have the application call `fn`. It is sent at once, so that a later kill loses nothing."""
    if channel := back_channel.current():
        channel.post(fn, *args, now=True)


def is_atom(value: object) -> bool:
    return type(value) in _ATOMS


def wrap(value: object) -> tuple[bytes | None, str]:
    """A user's value, and the text that stands in for it if it cannot be pickled or unpickled."""
    try:
        text = repr(value)
    except Exception:
        text = object.__repr__(value)
    try:
        channel = back_channel.current()
        return channel.dumps(value) if channel else None, text
    except Exception:
        return None, text


# In the application.


def unwrap(wrapped: tuple[bytes | None, str]) -> Any:
    data, text = wrapped
    try:
        return text if data is None else pickle.loads(data)
    except Exception:
        return text
