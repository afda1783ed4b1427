"""A stand-in for the CUDA driver, on which the real CUDA builds of CuPy and torch run with no GPU.

It has devices, contexts, streams, events and memory, and runs copies in CUDA's order. Kernels are
compiled, checked against a device's limits and ordered, but execute nothing. `__main__` builds and
starts it, `model.h` describes it, and `gpu/test_driver.py` checks it against CUDA's documentation.

This module is what only a test can do with it. A stream is given by its handle, where 0 is the
current device's legacy stream.
"""

import contextlib
import ctypes
import functools
import os
from ctypes import byref, c_int, c_long, c_void_p

IS_ON = "STAND_IN_DEVICES" in os.environ


@functools.cache
def _library():
    return ctypes.CDLL("libcuda.so.1")


def _call(name, *args):
    status = getattr(_library(), f"stand_in_{name}")(*args)
    assert status == 0, f"{name} failed with CUDA error {status}"


def _ask(kind, name, *args):
    _call(name, *args, byref(answer := kind()))
    return answer.value


class Mark:
    """An operation that is queued on a stream."""

    def __init__(self, stream):
        self._handle = c_void_p(_ask(c_void_p, "mark", c_void_p(stream)))

    def is_before(self, other):
        """Whether streams and events alone order the two, however the host's threads ran."""
        return bool(_ask(c_int, "is_before", self._handle, other._handle))


@contextlib.contextmanager
def held(stream=None):
    """For a block, hold up a stream, or with `None` the creation of contexts.

    Gives a function that says whether anything is waiting yet.
    """
    target = None if stream is None else byref(c_void_p(stream))
    gate = c_void_p(_ask(c_void_p, "gate", target))
    try:
        yield lambda: bool(_ask(c_int, "is_reached", gate))
    finally:
        _call("open", gate)


def slowly_add(stream, address, amount):
    """Queue an addition to a 64-bit integer on the device."""
    _call("slowly_add", c_void_p(stream), c_void_p(address), c_long(amount))


def crash(stream):
    """Queue a kernel that makes an illegal access."""
    _call("crash", c_void_p(stream))


def fail_wait(error):
    """Make the next wait for an event fail, once."""
    _call("fail_wait", error)


def last_kernel():
    """The device and the stream of this thread's last kernel."""
    _call("last_kernel", byref(device := c_int()), byref(stream := c_void_p()))
    return device.value, stream.value or 0


def live(kind):
    """How many handles there are of a kind: "stream" or "event"."""
    return _ask(c_long, "live", kind.encode())


def take_mistakes():
    """The uses of destroyed handles and the like, which a real driver might not survive."""
    found = []
    while _library().stand_in_take_mistake(text := ctypes.create_string_buffer(100), 100) == 0:
        found.append(text.value.decode())
    return found
