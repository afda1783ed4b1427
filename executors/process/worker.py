"""The worker process: it reads calls from its channel and runs them on its main thread.

Only the main thread reads. Any thread may write, under `_writing`.
"""

from __future__ import annotations

import atexit
import faulthandler
import mmap
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context
from time import monotonic
from typing import Any

from towline.executors.core.current import STOP, here
from towline.executors.core.invoke import deliverable, invoke, name_of, recorded
from towline.executors.process import channel as words
from towline.executors.process import system
from towline.executors.process.channel import FAILED, FLAGS, PICKLED, PLAIN, RUN, Channel, Message
from towline.executors.remote import main_module, pickling, record_callbacks
from towline.executors.remote.forwarding import config, warning_filters
from towline.guards.context import back_channel, carriers
from towline.guards.context.restore import Restorer
from towline.guards.context.snapshot import Snapshot, fresh_copy
from towline.guards.errors import TowlineError, describe
from towline.guards.profiler import records

_WATCH = 0.02  # seconds between looks at the flag, for a task that is waiting or is a coroutine
_NO_KEYWORDS: dict[str, Any] = {}


class Job:
    """The call that this worker is running, as its code sees it."""

    __slots__ = ("_flag", "_ticket", "_worker")

    def __init__(self, worker: Worker, ticket: int) -> None:
        self._worker, self._ticket = worker, ticket
        self._flag = worker.flags[ticket % FLAGS :]

    def _when_stopped(self, action: Callable[[], object]) -> Callable[[], object]:
        from towline.executors.core.timers import after

        wanted = True

        def look() -> None:
            if wanted and self._flag[0] == STOP:
                action()
            elif wanted:
                after(_WATCH, look)

        def unwatch() -> None:
            nonlocal wanted
            wanted = False

        look()
        return unwatch

    def _report(self, value: Any) -> None:
        result, error = value
        report = words.REPORT, self._ticket, *self._worker.pack(result, error)
        self._worker.back.collect()  # the item now counts as done, even if the worker dies on the next
        self._worker.send(report)


class Worker:
    def __init__(self, socket: int, dock: int, tickets: int, page: int) -> None:
        self.flags = memoryview(mmap.mmap(page, FLAGS))
        self._channel = Channel(socket, dock, blocking=True)
        self._tickets = tickets
        self._writing = threading.RLock()
        self._mid_frame = False
        self._inbox: deque[Message] = deque()
        self._fixed: dict[bytes, Any] = {}  # functions that hold nothing mutable
        self._generation = 0
        self._ticket = 0  # of the latest call
        self._shared: dict[int, list[Any]] = {}  # a loop's function: [wire, function once loaded]
        self._state_wire = b""
        self._state: tuple[Any, ...] = ()
        self._terms: config.Terms
        self._built: tuple[Snapshot, int, object] | None = None
        self._calls_left = sys.maxsize
        self._max_memory: int | None = None
        self._pid = os.getpid()
        self.back = back_channel.BackChannel(pickling.dumps, self.flush)
        self._spare = [os.dup(page)]  # given up to import what it takes to report an error
        self._arrivals = Restorer(pickling.unpack, self._refuse)

    # As a `Lender`: its subtasks have threads of their own, so there is nothing to lend.

    def lend(self) -> None:
        pass

    def run_inline(self, task: Any) -> None:
        pass

    def resume(self, patient: bool) -> None:
        self._arrivals.catch_up()  # the subtask may have imported something

    # Reading.

    def serve(self) -> None:
        self._arrivals.install()
        config.install()
        warning_filters.install()
        inbox = self._inbox
        while True:
            while not inbox:
                self._read()
            try:
                ticket = int.from_bytes(os.read(self._tickets, words.TICKET), sys.byteorder)
            except BlockingIOError:  # the parent has taken them all back
                inbox.clear()
                continue
            if not ticket:
                raise EOFError
            while not inbox or inbox[0][1] < ticket:
                if inbox:
                    inbox.popleft()
                else:
                    self._read()
            self._run(ticket)

    def _read(self) -> None:
        messages = self._channel.receive()
        if messages is None:
            raise EOFError
        for message in messages:
            kind = message[0]
            if kind == RUN:
                _, ticket, function, state, arguments, mode, brief = message
                if type(function) is int or type(arguments) is tuple:
                    function = self._shared[function] if type(function) is int else function
                    message = RUN, ticket, function, state, self._unload(arguments), mode, brief
                self._inbox.append(message)
            elif kind == words.KEEP:
                self._shared[message[1]] = [self._unload(message[2]), None]
            elif kind == words.FORGET:
                del self._shared[message[1]]
            elif kind == words.RELEASED:
                self._channel.open_dock().released(message[1])
            elif kind == words.TRIM:
                self._channel.open_dock().forget()
            elif kind == words.TOLD:
                fn, args = pickle.loads(message[1])
                fn(*args)
            elif kind == words.SETUP:
                self._set_up(*message[1:])
            else:
                raise EOFError

    def _unload(self, wire: Any) -> Any:
        return self._channel.open_dock().unload(wire) if type(wire) is tuple else wire

    def _set_up(self, settings: dict[str, Any], initializer: bytes | None) -> None:
        sys.argv[:] = settings["argv"]
        main_module.namespace()["__package__"] = settings["package"]
        self._calls_left = settings["max_tasks"] or sys.maxsize
        self._max_memory = settings["max_memory"]
        terms = config.assume(settings["terms"])
        try:
            if initializer:
                warning_filters.obey(terms)
                fn, args = _unpack_quietly(initializer)
                invoke(Context(), (), fn, args, {})
        except BaseException as error:
            self.send((words.UNFIT, pickling.pack_error(error)))
            raise EOFError from None
        self.back.collect()
        self.send((words.READY,))

    # Running.

    def _run(self, ticket: int) -> None:
        began = monotonic()
        here.job = Job(self, ticket)
        self._ticket = ticket
        try:
            kind, wire = self.pack(self._call(self._inbox.popleft()), None)
        except BaseException as error:
            kind, wire = self.pack(None, deliverable(error))
        here.job = None
        if os.getpid() != self._pid:  # the task forked, and the child has returned here too
            os._exit(0)
        if self.back.collectors:
            self.back.collect()
        try:
            sys.stdout.flush()
        except (AttributeError, OSError, ValueError):
            pass
        reply = kind, ticket, wire, began, monotonic()
        self._calls_left -= 1
        if self._calls_left and not (self._max_memory and _memory_used() > self._max_memory):
            self.send(reply)
        else:
            self.send((words.LEAVING,), reply)
            raise EOFError

    def _call(self, message: Message) -> Any:
        _, ticket, function, state, arguments, mode, brief = message
        del message
        self._enter(state)
        # First, so that the globals which come with the function are the ones that stay.
        hooks = brief and record_callbacks.load(brief[2], self._refuse)
        try:
            fn = self._function(function)
            if type(arguments) is list:
                args, kwargs = arguments, _NO_KEYWORDS
            else:
                own, args, kwargs = _unpack_quietly(arguments)
                fn = own if function is None else fn
        except Exception as error:
            lost = getattr(arguments, "error", None)
            problem = "taken from shared memory" if lost else "unpickled"
            raise TowlineError(
                f"the function or an argument cannot be {problem} in the worker: {describe(error)}"
            ) from error
        context, captured = self._snapshot()
        if hooks:
            records.adopt(context, hooks)
        if records.ceiling:
            name, launch = brief[:2] if brief else (name_of(fn), None)
            fn, args, kwargs = recorded, [name, launch, fn, args, kwargs], _NO_KEYWORDS
        if mode & words.ANNOUNCE:
            self.send((words.STARTED, ticket))
        return invoke(context, captured, fn, args, kwargs)  # type: ignore[arg-type]

    def _function(self, wire: bytes | list[Any] | None) -> Any:
        if type(wire) is list:
            if wire[1] is None:
                wire[1] = _unpack_quietly(wire[0])
            return wire[1]
        if type(wire) is not bytes:
            return None
        if self._generation != main_module.generation or len(self._fixed) > 256:
            self._generation, self._fixed = main_module.generation, {}
        fn = self._fixed.get(wire)
        if fn is None:
            fn = self._fixed[wire] = _unpack_quietly(wire)
        return fn

    def _enter(self, wire: bytes) -> None:
        if wire != self._state_wire:
            self._state_wire, self._state, self._built = wire, pickle.loads(wire), None
            self._terms = config.assume(self._state[4])
        warning_filters.obey(self._terms)
        _, _, path, folder, _ = self._state
        if sys.path != path:
            sys.path[:] = path
        if folder:
            os.chdir(folder)

    def _snapshot(self) -> Snapshot:
        entries, immutable, _, _, _ = self._state
        built = self._built
        if not built or built[1] != len(sys.modules) or built[2] is not carriers.active:
            built = self._arrivals.rebuild(entries), len(sys.modules), carriers.active
            self._built = built if immutable else None
        return fresh_copy(built[0])

    def _refuse(self, name: str, reason: str) -> None:
        from towline.guards.context.export import warn_stays

        self.back.post(warn_stays, name, reason, now=True)

    # Writing.

    def pack(self, result: object, error: BaseException | None) -> tuple[int, Any]:
        if error is not None:
            return self._pack_failure(error)
        if pickling.is_plain(result):
            return PLAIN, result
        problem = "pickled"
        try:
            wire = pickling.pack(result).wire()
            problem = "put in shared memory"
            return PICKLED, wire if isinstance(wire, bytes) else self._channel.open_dock().load(
                wire
            )
        except Exception as cause:
            error = TowlineError(f"the task's result cannot be {problem} ({describe(cause)})")
            return self._pack_failure(error)

    def _pack_failure(self, error: BaseException) -> tuple[int, Any]:
        try:
            os.close(os.dup(self._tickets))
        except OSError:  # tasks have leaked every descriptor, so a new worker takes over
            self._calls_left = 1
            if self._spare:
                os.close(self._spare.pop())
        return FAILED, pickling.pack_error(error)

    def send(self, *messages: Message) -> None:
        """Write `messages`, behind the errands that have been posted."""
        with self._writing:
            if self._mid_frame:  # a signal handler or a finalizer has logged: that goes next
                return
            self._mid_frame = True
            try:
                if messages and not self.back.events:
                    self._channel.send([*messages])
                    messages = ()
                while self.back.events:
                    self._channel.send([(words.HOME, self._ticket, self.back.take()), *messages])
                    messages = ()
            finally:
                self._mid_frame = False

    def flush(self) -> None:
        try:
            self.send()
        except OSError:  # the parent has gone, and this process is about to
            pass

    def retire(self) -> None:
        self.back.collect(last=True)
        self.flush()


def _unpack_quietly(wire: Any) -> Any:
    """Without the warnings of the imports that it causes, which the caller is already past."""
    modules, warning_filters.muted = len(sys.modules), True
    try:
        return pickling.unpack(wire)
    finally:
        warning_filters.muted = False
        if len(sys.modules) != modules and (terms := config.current()):
            warning_filters.obey(terms)  # a library may have put its filters first


def _memory_used() -> int:
    import psutil

    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))  # not the parent's arrays, nor libraries


def main() -> None:
    socket, dock, lifeline, tickets, page = fds = [int(fd) for fd in sys.argv[1].split(",")]
    for fd in fds:
        os.set_inheritable(fd, False)
    system.die_with_parent(lifeline)
    os.lseek(page, FLAGS, os.SEEK_SET)
    faulthandler.enable(page)
    pickling.in_worker = True
    worker = here.worker = Worker(socket, dock, tickets, page)
    back_channel.connect(worker.back)
    atexit.register(worker.retire)  # the first, so it runs last: after the subtasks have drained
    try:
        worker.serve()
    except (EOFError, ConnectionError):
        here.worker = None
