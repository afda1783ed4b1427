"""The parent's hold on one worker process. Used only under the supervisor's lock.

Each call that is sent comes with a ticket, written to a pipe that both sides can read. The worker
must read the ticket before it starts the call, and the parent can read the tickets back. The kernel
gives each ticket to exactly one of them, so "has it started?" always has an answer: when a call is
cancelled, when calls are taken back for another worker, and after a crash.
"""

from __future__ import annotations

import _socket
import enum
import os
import signal
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic
from typing import Any

from towline.executors.core.call import Call
from towline.executors.process import system
from towline.executors.process.channel import FLAGS, TICKET, Channel, Message
from towline.executors.process.events import Courier
from towline.guards.errors import describe

# No names are bound, as this becomes the namespace of the user's script.
_BOOT = (
    "__import__('sys').path[:] = __import__('sys').argv[2:];"
    "__import__('towline.executors.process.worker', fromlist=['main']).main()"
)

# Held while a worker's descriptors are open but not on its pool's list. A child forked then would
# keep them: the worker would outlive its parent, and `Popen` would wait for that child to exit.
no_fork = threading.RLock()
os.register_at_fork(
    before=no_fork.acquire,
    after_in_parent=no_fork.release,
    after_in_child=no_fork._at_fork_reinit,  # type: ignore[attr-defined]
)


class Life(enum.Enum):
    STARTING = enum.auto()
    SERVING = enum.auto()
    LOADING = enum.auto()  # reserved, while a helper copies a large call into shared memory
    STOPPING = enum.auto()  # its call was cancelled: it gets no other until that one ends
    LEAVING = enum.auto()
    DEAD = enum.auto()


class Handle:
    def __init__(
        self, index: int, env: Mapping[str, str], write: Callable[[Handle, Message], object]
    ) -> None:
        self.index = index
        self.life = Life.STARTING
        self.was_ready = False
        self.sent: dict[int, Call[Any]] = {}  # by ticket, oldest first
        self.functions: set[int] = set()  # the loops' functions that it has
        self.progress = monotonic()  # when it last replied, or stopped being idle
        self.stalled = False  # in a long call, so nothing more is sent ahead to it
        self.kill_at: float | None = None
        self.trim_at: float | None = None
        self.fault: BaseException | None = None  # why the parent could not follow what it said
        self._next_ticket = 1
        self._flagged: set[int] = set()
        with ExitStack() as theirs, ExitStack() as ours:

            def own(stack: ExitStack, fd: int) -> int:
                stack.callback(os.close, fd)
                return fd

            def pair(ends: tuple[int, int]) -> tuple[int, int]:
                return own(theirs, ends[0]), own(ours, ends[1])

            socket, our_socket = pair(_socket_pair())
            dock, our_dock = pair(_socket_pair())
            lifeline, self._lifeline = pair(os.pipe())
            self._tickets, self._issue = (own(ours, fd) for fd in os.pipe())
            os.set_blocking(self._tickets, False)
            # The flags, followed by whatever `faulthandler` writes.
            self._page = own(ours, system.memory_file(FLAGS))
            fds = socket, dock, lifeline, self._tickets, self._page
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            path = [entry or os.curdir for entry in sys.path if isinstance(entry, str)]
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT, ",".join(map(str, fds)), *path],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                env=env,
                start_new_session=True,  # out of Ctrl-C's reach, and killable with its children
            )
            ours.pop_all()
        self.channel = Channel(our_socket, our_dock, blocking=False)
        self.exit_fd = system.exit_notifier(self.process.pid)
        self.courier = Courier(self.process.pid, partial(write, self))

    def issue(self, calls: list[Call[Any]]) -> range:
        """Tickets for calls that are about to be sent."""
        tickets = range(self._next_ticket, self._next_ticket + len(calls))
        self._next_ticket = tickets.stop
        self.sent.update(zip(tickets, calls, strict=True))
        os.write(self._issue, struct.pack(f"{len(calls)}Q", *tickets))
        return tickets

    def void_ticket(self) -> int:
        """A number for a message that the worker must read but not run."""
        self._next_ticket += 1
        return self._next_ticket - 1

    def recall(self) -> list[Call[Any]]:
        """Take back every call that the worker has not started."""
        try:
            data = os.read(self._tickets, TICKET * FLAGS) if self.sent else b""
        except BlockingIOError:
            return []
        return [self.take(ticket) for ticket in memoryview(data).cast("Q")]

    def take(self, ticket: int) -> Call[Any]:
        if ticket in self._flagged:
            self._flagged.remove(ticket)
            os.pwrite(self._page, b"\0", ticket % FLAGS)
        return self.sent.pop(ticket)

    def ticket_of(self, call: Call[Any]) -> int | None:
        return next((ticket for ticket, each in self.sent.items() if each is call), None)

    def flag(self, ticket: int, value: int) -> None:
        self._flagged.add(ticket)
        os.pwrite(self._page, bytes([value]), ticket % FLAGS)

    def kill(self) -> None:
        """End the worker and all that it started."""
        strays: list[int] = []
        with suppress(Exception):  # with no descriptor to spare, they cannot be listed
            if self.process.poll() is None:  # for those that left its process group
                strays = system.descendants(self.process.pid)
        self.kill_group()
        for stray in strays:
            with suppress(OSError):
                os.kill(stray, signal.SIGKILL)

    def kill_group(self) -> None:
        try:
            os.killpg(self.process.pid, signal.SIGKILL)
        except (ProcessLookupError, PermissionError):
            pass

    def cause_of_death(self) -> str:
        if self.fault:
            reason = f"a message from it could not be taken in ({describe(self.fault)})"
            return f"worker process {self.process.pid} was ended, since {reason}"
        code = self.process.returncode
        if code >= 0:
            text = f"exited with status {code}"
        elif -code in signal.valid_signals() and -code < signal.SIGRTMIN:
            text = f"was killed by {signal.Signals(-code).name}"
        else:
            text = f"was killed by signal {-code}"
        if code == -signal.SIGKILL:
            text += " (if nobody sent that, the machine or container ran out of memory)"
        stack = os.pread(self._page, 16384, FLAGS).decode(errors="replace").strip()
        return f"worker process {self.process.pid} {text}" + (f"\n{stack}" if stack else "")

    def close(self) -> None:
        self.channel.close()
        for fd in (self._lifeline, self._tickets, self._issue, self._page, self.exit_fd):
            if fd is not None:
                os.close(fd)


def _socket_pair() -> tuple[int, int]:
    first, second = _socket.socketpair()
    return first.detach(), second.detach()
