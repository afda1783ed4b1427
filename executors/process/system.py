"""What the process pool asks of the operating system. All that is Linux-only is here."""

from __future__ import annotations

import fcntl
import os
import sys
import threading
from contextlib import suppress

SIGKILL = 9  # `signal` is slow to import, and every worker would pay
_MFD_CLOEXEC = 1
LINUX = sys.platform == "linux"


def memory_file(size: int) -> int:
    """A nameless file in memory. It is not under /dev/shm, so that mount's size is no limit."""
    fd = _memfd() if LINUX else None
    if fd is None:
        import tempfile

        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    try:
        if LINUX:  # reserved now, so that running out is an error here and not a SIGBUS later
            os.posix_fallocate(fd, 0, size)
        else:
            os.ftruncate(fd, size)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _memfd() -> int | None:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("towline")
    # A Python built against an old libc, as conda's are, lacks the call even where libc has it.
    import ctypes

    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        return None
    fd: int = create(b"towline", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def exit_notifier(pid: int) -> int | None:
    """A descriptor that turns readable when the process ends; `None` means it must be polled."""
    try:
        return os.pidfd_open(pid) if LINUX else None
    except (AttributeError, OSError):  # an old kernel, or a sandbox that filters the call
        return None


def descendants(pid: int) -> list[int]:
    if not os.path.exists(f"/proc/{pid}/task/{pid}/children"):
        import psutil

        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    # Saves importing psutil and reading every process, while the pool's other workers wait.
    family = [pid]
    for member in family:
        with suppress(OSError):  # it has just ended
            for thread in os.listdir(f"/proc/{member}/task"):
                with suppress(OSError), open(f"/proc/{member}/task/{thread}/children") as file:
                    family += map(int, file.read().split())
    return family[1:]


def die_with_parent(lifeline: int) -> None:
    """End this process group when the pipe's other end closes, however the parent went."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, SIGKILL)

    if not LINUX:
        threading.Thread(target=watch, name="towline-lifeline", daemon=True).start()
        return
    # The kernel sends the signal, so a task that holds the GIL is no obstacle. Unlike
    # PR_SET_PDEATHSIG, this also reaches the task's children and does not depend on any thread.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        watch()  # in case it has gone already
    except BlockingIOError:
        pass
