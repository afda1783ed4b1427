"""Work for the pools, and values that travel badly."""

import contextlib
import os
import signal
import threading
from contextvars import ContextVar

import towline
from support.sync import PATIENCE, until

request = ContextVar("request", default="unset")
anything = ContextVar("anything", default=None)


class Settings:
    locale = ContextVar("locale", default="unset")


@contextlib.contextmanager
def bound(var, value):
    token = var.set(value)
    try:
        yield
    finally:
        var.reset(token)


def identity(x):
    return x


def square(x):
    return x * x


def where(_=None):
    return os.getpid(), threading.get_native_id()


def get_request(_=None):
    return request.get()


def swap_request(value):
    before = request.get()
    request.set(value)
    return before


def fail(kind=ValueError, *args):
    raise kind(*args)


def fail_on(bad, item):
    if item == bad:
        raise ValueError(f"bad {item}")
    return item


def die(number=signal.SIGKILL):
    """Signal this process: for process workers only."""
    os.kill(os.getpid(), number)
    until(lambda: False)


def until_cancelled(gate, _=None):
    """Mark "started", wait to be cancelled, mark "told" and return."""
    gate.mark("started")
    until(towline.cancelled)
    gate.mark("told")


def linger(gate, _=None):
    """`until_cancelled`, then keep running until the gate opens, and mark "ended"."""
    until_cancelled(gate)
    until(gate.is_open)
    gate.mark("ended")


def call(on, fn, *args):
    """Launch `fn` and wait for it; launched itself, this is a nested launch."""
    return towline.launch.options(on=on)(fn, *args).result(PATIENCE)


def descend(on, depth):
    return 0 if depth == 0 else 1 + call(on, descend, on, depth - 1)


async def async_descend(on, depth):
    return (
        0 if depth == 0 else 1 + await towline.launch.options(on=on)(async_descend, on, depth - 1)
    )


def count_leaves(on, depth):
    if depth == 0:
        return 1
    children = [towline.launch.options(on=on)(count_leaves, on, depth - 1) for _ in range(3)]
    return sum(child.result(PATIENCE) for child in children)


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


class TwoArgumentError(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code
        self.reason = reason


class KeywordError(Exception):
    def __init__(self, code, reason, *, retry):
        super().__init__(code)
        self.code = code
        self.reason = reason
        self.retry = retry


class WontPickle:
    def __reduce__(self):
        raise ValueError("refuses to travel")


class WontUnpickle:
    def __reduce__(self):
        return fail, (ValueError, "refuses to travel")


class WontPickleError(WontPickle, Exception):
    pass


class WontUnpickleError(WontUnpickle, Exception):
    pass
