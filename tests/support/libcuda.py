"""NVIDIA's driver or the stand-in, called behind the backs of towline, CuPy and torch."""

import contextlib
import ctypes
from ctypes import byref, c_int, c_void_p

GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # the modes of a graph capture


def status(name, *args):
    return getattr(ctypes.CDLL("libcuda.so.1"), name)(*args)


def call(name, *args):
    assert (error := status(name, *args)) == 0, f"{name} failed with CUDA error {error}"


def make(name, *args):
    call(name, byref(handle := c_void_p()), *args)
    return handle


def is_started():
    return status("cuCtxGetCurrent", byref(c_void_p())) == 0


def contexts():
    """The devices that have one."""
    if not is_started():
        return set()
    call("cuDeviceGetCount", byref(count := c_int()))
    active = {index: c_int() for index in range(count.value)}
    for index, flag in active.items():
        call("cuDevicePrimaryCtxGetState", index, byref(c_int()), byref(flag))
    return {index for index, flag in active.items() if flag}


@contextlib.contextmanager
def capturing(stream, mode=GLOBAL):
    """Capture a graph. The end of the block fails if anything has spoilt the capture."""
    call("cuStreamBeginCapture_v2", c_void_p(stream), mode)
    try:
        yield
    finally:
        call("cuStreamEndCapture", c_void_p(stream), byref(c_void_p()))
