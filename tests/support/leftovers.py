"""What this process holds that a pool could leak."""

import contextlib
import os
import threading

import psutil


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def holdings():
    """Child processes, threads, descriptors and shared memory, as a set."""
    found = {("process", child.pid) for child in psutil.Process().children(recursive=True)}
    # These belong to no pool: background threads exit when idle, and there is one timer thread.
    shared = "towline-background", "towline-callbacks", "towline-timers"
    found |= {(t.name, t.ident) for t in threading.enumerate() if t.name not in shared}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add((fd, os.readlink(f"/proc/self/fd/{fd}")))
    with open("/proc/self/maps") as maps:
        return found | {("memory", line.split()[4]) for line in maps if "memfd:towline" in line}
