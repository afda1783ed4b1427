"""`WorkerHandle`: the application's handle on one worker process, with its descriptors.

Each call that is sent comes with a ticket, written to a pipe that both sides can read. The worker
must read the ticket before it starts the call, and the application can read the tickets back. The
kernel gives each ticket to exactly one of them, so "has it started?" always has an answer: when a
call is cancelled, when calls are taken back for another worker, and after a crash.
"""

from __future__ import annotations

import _socket
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from towline.executors.core.finalizers import do_nothing
from towline.executors.process import journal, system
from towline.executors.process.channel import Channel
from towline.executors.process.events import EventQueue
from towline.executors.process.protocol import FLAG_PAGE, TICKET_BYTES
from towline.executors.remote.memory_files import memory_file
from towline.guards.errors import describe
from towline.guards.locks import new_fork_blocking_lock

# No names are bound, as this becomes the namespace of the user's script. Collecting garbage would
# take a sixth of the time of the imports, and find none.
_BOOT = (
    "__import__('gc').disable();"
    "__import__('sys').path[:] = __import__('sys').argv[2:];"
    f"__import__('{__package__}.worker', fromlist=['main']).main()"
)

# Held while a worker's descriptors are open but not on its pool's list. A child forked then would
# keep them: the worker would outlive its parent, and `Popen` would wait for that child to exit.
no_fork = new_fork_blocking_lock()


class _Reaped(subprocess.Popen[bytes]):
    """It may be freed on the main thread, where Ctrl-C would be lost in a Python `__del__`."""

    __del__ = do_nothing


Start = Callable[[Sequence[int]], Any]  # given a worker's descriptors: a `Popen`, or a `Forked`


def start_interpreter(env: Mapping[str, str], inherited: Sequence[int], fds: Sequence[int]) -> Any:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    path = [entry or os.curdir for entry in sys.path if isinstance(entry, str)]
    return subprocess.Popen(
        [sys.executable, *flags, "-c", _BOOT, ",".join(map(str, fds)), *path],
        stdin=subprocess.DEVNULL,
        pass_fds=(*fds, *inherited),
        env=env,
        start_new_session=True,  # out of Ctrl-C's reach, and killable with its children
    )


class WorkerHandle:
    def __init__(self, start: Start, tell: Callable[[bytes], object]) -> None:
        self.connected = True  # its channel is still to be read
        self.on_hold = False
        self.fault: BaseException | None = None  # why the application could not follow it
        self.flagged: set[int] = set()
        with ExitStack() as theirs, ExitStack() as ours:

            def own(stack: ExitStack, fd: int) -> int:
                stack.callback(os.close, fd)
                return fd

            def pair(ends: tuple[int, int]) -> tuple[int, int]:
                return own(theirs, ends[0]), own(ours, ends[1])

            socket, our_socket = pair(_socket_pair())
            passing, our_passing = pair(_socket_pair())
            answers, our_answers = pair(_socket_pair())
            lifeline, self._lifeline = pair(os.pipe())
            self._ticket_reader, self.ticket_writer = (own(ours, fd) for fd in os.pipe())
            os.set_blocking(self._ticket_reader, False)
            # The flags, followed by whatever `faulthandler` writes.
            self._page = own(ours, memory_file(FLAG_PAGE))
            self.journal = own(ours, journal.create())
            self.stack_file = own(ours, journal.create())  # see `stack_requests`
            files = self._ticket_reader, self._page, self.journal, self.stack_file
            self.process = start((lifeline, socket, passing, answers, *files))
            ours.pop_all()
        self.is_forked = not isinstance(self.process, subprocess.Popen)
        self._is_closed = False
        self.channel = Channel(our_socket, our_passing, blocking=False)
        self.exit_fd = system.exit_notifier(self.process.pid)
        self.events = EventQueue(self.process.pid, tell, our_answers)

    def recall(self) -> list[int]:
        """Take back the tickets of the calls that the worker has not started."""
        try:
            tickets = (
                memoryview(os.read(self._ticket_reader, TICKET_BYTES * FLAG_PAGE))
                .cast("Q")
                .tolist()
            )
        except BlockingIOError:
            return []
        for ticket in self.flagged.intersection(tickets):
            self.unflag(ticket)
        return tickets

    def flag(self, ticket: int, value: int) -> None:
        self.flagged.add(ticket)
        os.pwrite(self._page, bytes([value]), ticket % FLAG_PAGE)

    def unflag(self, ticket: int) -> None:
        if ticket in self.flagged:
            os.pwrite(self._page, b"\0", ticket % FLAG_PAGE)
            self.flagged.remove(ticket)

    def is_reaped(self) -> bool:
        process = self.process
        return bool(process.is_reaped if self.is_forked else process.returncode is not None)

    def kill(self) -> None:
        """End the worker and all that it started."""
        if self.is_reaped():
            return
        strays: list[int] = []
        with suppress(Exception):  # with no descriptor to spare, they cannot be listed
            strays = system.descendants(self.process.pid)  # some may have left its process group
        self.kill_group()
        for stray in strays:
            with suppress(OSError):
                os.kill(stray, signal.SIGKILL)

    def reap(self) -> None:
        """It has exited. Its children go first, while it still holds the group's number.

        For a forked worker this blocks, since its template has to be asked.
        """
        self.kill_group()
        if self.is_forked:
            self.process.fetch_status()
        else:
            self.process.wait()
            self.process.__class__ = _Reaped

    def kill_group(self) -> None:
        if self.is_forked and not self.is_reaped():  # a new one may have no group yet
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self.process.pid, signal.SIGKILL)
        if not self._is_closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def cause_of_death(self) -> str:
        if self.fault:
            reason = f"a message to or from it was lost ({describe(self.fault)})"
            return f"worker process {self.process.pid} was ended, since {reason}"
        code = self.process.returncode
        if code is None:
            text = "ended, and its status was lost with the template that it was forked from"
        elif code >= 0:
            text = f"exited with status {code}"
        elif -code in signal.valid_signals() and -code < signal.SIGRTMIN:
            text = f"was killed by {signal.Signals(-code).name}"
        else:
            text = f"was killed by signal {-code}"
        if code == -signal.SIGKILL:
            text += " (if nobody sent that, the machine or container ran out of memory)"
        stack = os.pread(self._page, 16384, FLAG_PAGE).decode(errors="replace").strip()
        return f"worker process {self.process.pid} {text}" + (f"\n{stack}" if stack else "")

    def disown(self) -> None:
        """In a forked child of the application, whose copies would keep the worker alive."""
        self.close()
        self.process.returncode = 0  # not this process's child to wait for

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self.events.close()
        self.channel.close()
        for fd in (
            self._lifeline,
            self._ticket_reader,
            self.ticket_writer,
            self._page,
            self.journal,
            self.stack_file,
            self.exit_fd,
        ):
            if fd is not None:
                os.close(fd)


def _socket_pair() -> tuple[int, int]:
    first, second = _socket.socketpair()
    return first.detach(), second.detach()
