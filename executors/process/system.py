"""What the process pool asks of the operating system. Some of it is Linux's alone.

Each function looks for the calls that it wants, and has a portable way if they are missing.
"""

from __future__ import annotations

import _socket
import fcntl
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

SIGKILL = 9  # `signal` is slow to import, and every worker would pay
_SO_NOSIGPIPE = 0x1022  # on macOS, where Python has no name for it
NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)


def without_sigpipe(socket: Any, send: Callable[..., int]) -> Callable[..., int]:
    """A method of `socket`, to be given `NO_SIGPIPE`, that only raises if the other end has gone.

    An application may have restored SIGPIPE's default action, which would kill it.
    """
    if NO_SIGPIPE:
        return send
    if sys.platform == "darwin":  # where the signal goes to the process, so a mask is of no use
        socket.setsockopt(_socket.SOL_SOCKET, _SO_NOSIGPIPE, 1)
        return send
    return partial(_send_blocking_sigpipe, send)


def send_fds(socket: Any, data: bytes, fds: list[int]) -> None:
    """Not `socket.send_fds`, which ignores its flags."""
    rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds)
    without_sigpipe(socket, socket.sendmsg)([data], [rights] if fds else [], NO_SIGPIPE)


def _send_blocking_sigpipe(send: Callable[..., int], *args: object) -> int:
    with sigpipe_blocked():
        return send(*args)


@contextmanager
def sigpipe_blocked() -> Iterator[None]:
    """On this thread. One that comes meanwhile is dropped."""
    import signal

    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        yield
    finally:
        if signal.SIGPIPE in signal.sigpending():
            signal.sigwait([signal.SIGPIPE])
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_notifier(pid: int) -> int | None:
    """A descriptor that turns readable when the process ends; `None` means it must be polled."""
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):  # not Linux, an old kernel, or a sandbox that filters it
        return None


def can_fork() -> bool:
    """Whether a process can go on after a fork with libraries loaded. On macOS some crash."""
    return sys.platform == "linux" and os.path.exists("/proc/self/task")


def has_exited(pid: int) -> bool:
    """For a process that must not be reaped yet, or is not a child. It needs `can_fork`."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1] in b"ZX"
    except (FileNotFoundError, ProcessLookupError):
        return True


def _lists_children(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}/task/{pid}/children")


def prepare_descendants() -> None:
    """An import during the exit that follows Ctrl-C would turn its status from SIGINT to 1."""
    if not _lists_children(os.getpid()):
        __import__("psutil")


def descendants(pid: int) -> list[int]:
    if not _lists_children(pid):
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

    if not hasattr(fcntl, "F_SETSIG"):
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


def check_interpreter() -> None:
    """Raise unless running `sys.executable` starts Python, and not this application again."""
    name = os.path.basename(sys.executable or "")
    if name and not name.removeprefix("python").rstrip("t").strip("0123456789."):
        return
    if getattr(sys, "frozen", False) or not name or name.startswith("uwsgi"):
        what = "a frozen application" if getattr(sys, "frozen", False) else "not a Python"
        raise OSError(
            f"sys.executable ({sys.executable!r}) is {what}, so it cannot run a worker; "
            "set it to an interpreter that can import your code and towline, or use threads"
        )
