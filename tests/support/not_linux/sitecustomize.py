"""Hides what only Linux has, in every Python that starts with this folder on its path.

`/proc` is hidden from towline's code alone, since psutil and the tests themselves need it here.
"""

import _socket
import builtins
import ctypes
import fcntl
import os
import sys

for owner, names in [
    (os, "memfd_create pidfd_open posix_fallocate sched_getaffinity"),
    (fcntl, "F_SETSIG"),
    (_socket, "MSG_NOSIGNAL"),
    (sys.modules.get("socket", _socket), "MSG_NOSIGNAL"),
]:
    for name in names.split():
        vars(owner).pop(name, None)


def _without_linux_calls(library, name, find=ctypes.CDLL.__getitem__):
    if name in ("memfd_create", "pidfd_open", "prctl", "timerfd_create"):
        raise AttributeError(name)
    return find(library, name)


def _without_proc(call, missing):
    def hiding(path=".", *args, **kwargs):
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("towline.")
        if is_ours and str(path).startswith(("/proc", "/sys")):
            return missing(path)
        return call(path, *args, **kwargs)

    return hiding


def _not_found(path):
    raise FileNotFoundError(path)


ctypes.CDLL.__getitem__ = _without_linux_calls
builtins.open = _without_proc(builtins.open, _not_found)
os.listdir = _without_proc(os.listdir, _not_found)
os.path.exists = _without_proc(os.path.exists, lambda path: False)
