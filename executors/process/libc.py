"""Calls into libc, where the standard library's own would hold the wrong things.

`mmap.mmap` would keep a descriptor open for each mapping, and copy with the GIL held.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int, c_long, c_size_t, c_void_p
from functools import partial
from typing import Any

from towline.executors.core.finalizers import when_dropped

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
_libc.mmap.restype = c_void_p
_libc.munmap.argtypes = c_void_p, c_size_t
_python = ctypes.PyDLL(None)
_python.PyObject_GetBuffer.argtypes = ctypes.py_object, c_void_p, c_int
_python.PyBuffer_Release.argtypes = (c_void_p,)
_python.PyBuffer_Release.restype = None
_python.getcwd.restype = ctypes.c_char_p
_Path = ctypes.c_char * 4096


class Mapping:
    """A mapping of a file, which lasts as long as this object or any view of it."""

    def __init__(self, fd: int, size: int, flags: int = mmap.MAP_SHARED) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc.mmap(None, size, access, flags, fd, 0)
        if self.address == c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.size = size
        when_dropped(self, _libc.munmap, self.address, size)

    def view(self, on_release: Callable[[], object] | None = None) -> memoryview:
        """All of the memory. `on_release` is called when nothing made from this view is left."""
        exporter: Any = (ctypes.c_char * self.size).from_address(self.address)
        exporter.mapping = self
        if on_release:
            when_dropped(exporter, on_release)
        return memoryview(exporter).cast("B")


class Alarm:
    """A descriptor that turns readable at a set time. Raises `AttributeError` except on Linux."""

    def __init__(self, seconds: float) -> None:
        self.fd: int = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC | os.O_NONBLOCK)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        delay = (c_long * 4)(0, 0, int(seconds), int(seconds % 1 * 1e9))
        # For `seconds` from now. It keeps the GIL, and replaces the time that was set before.
        self.set = partial(_python.timerfd_settime, self.fd, 0, delay, None)

    def silence(self) -> None:
        with suppress(BlockingIOError):  # it has just been set again
            os.read(self.fd, 8)

    def close(self) -> None:
        os.close(self.fd)


def address_of(view: memoryview) -> int:
    description = (c_void_p * 16)()  # room for a Py_buffer, whose first field is the address
    _python.PyObject_GetBuffer(view, description, 0)
    address: int = description[0] or 0
    _python.PyBuffer_Release(description)
    return address


def copy(address: int, source: memoryview) -> None:
    """Copy with the GIL released, so that the event loop goes on."""
    ctypes.memmove(address, address_of(source), source.nbytes)


def working_directory() -> bytes | None:
    """`os.getcwdb` without letting go of the GIL, which would halve the rate of launches."""
    buffer = _Path()
    path: bytes | None = _python.getcwd(buffer, 4096)
    return path
