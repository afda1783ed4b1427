"""The worker process: it reads calls from its channel and runs them on its main thread.

Only the main thread reads. Any thread may write, under `_writing`.
"""

from __future__ import annotations

import _socket
import atexit
import faulthandler
import gc
import mmap
import os
import pickle
import select
import sys
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any

from towline.executors.core.current import current
from towline.executors.core.finalizers import do_nothing
from towline.executors.core.outcome import deliverable
from towline.executors.process import protocol, stack_requests, system
from towline.executors.process.batches import Batch
from towline.executors.process.channel import Channel
from towline.executors.process.initializing import forking, initialize
from towline.executors.process.policy import POLL_AFTER_REPLY, POLL_FOR_LAUNCH
from towline.executors.process.protocol import (
    FLAG_PAGE,
    TICKET_BYTES,
    FromWorker,
    Manifest,
    ToWorker,
)
from towline.executors.remote import forwarding, pickling, reply, runner, shared_values
from towline.executors.remote.forwarding import config, warning_filters
from towline.executors.remote.payload import Payload
from towline.guards.context import back_channel
from towline.guards.context.import_hooks import ImportWatcher
from towline.guards.errors import TowlineError, describe, note
from towline.guards.locks import new_lock
from towline.guards.settings import receiving
from towline.guards.settings.reloads import reloads

_MOST_FUNCTIONS, _MOST_STATES = 256, 16
_NO_DEBUGGER = (
    "a worker process has no terminal for a debugger; run the task in the application, "
    "with TOWLINE_INLINE=1 or inside `towline.testing.inline()`"
)


class ProcessWorker:
    def __init__(self, fds: list[int]) -> None:
        self._fds = fds
        _, socket, passing, answers, tickets, page, journal, _ = fds
        self.back_channel = back_channel.BackChannel(pickling.dumps, self._flush)
        self.back_channel.storage[shared_values.Fetch] = self._fetch
        self.back_channel.storage[back_channel.OPEN_OUTLET] = self._open_outlet
        self._answers, self._fetching = _socket.socket(fileno=answers), new_lock()
        self._answers.setblocking(True)
        self._flags = memoryview(mmap.mmap(page, FLAG_PAGE))
        self.channel = Channel(socket, passing, blocking=True)
        poller = select.poll()
        poller.register(socket, select.POLLIN)
        self._poll, self.polls = poller.poll, False
        self._tickets, self._journal = tickets, journal
        self._ticket = 0  # of the latest call
        self.taken = 0, 0  # as in the latest TAKEN
        self._writing = new_lock()
        self._mid_frame = False
        self._inbox: deque[tuple[Any, ...]] = deque()  # the arguments of `_call`
        # A loop's by its key, and those that hold nothing mutable by their pickle.
        self._functions: dict[int | bytes | None, runner.Function] = {}
        self._settings: Any = {}  # the process-wide ones, for the calls that are read next
        self._state: Any = None  # the caller's, for the same calls
        self._states: dict[bytes, runner.CallerState] = {}
        self._calls_left = sys.maxsize
        self._max_memory: int | None = None
        self._spare = [os.dup(page)]  # given up to import what it takes to report an error

    # As a `current.Worker`. Its subtasks have threads of their own, so it has no slot to give up.

    def begin_wait(self, task: object) -> None:
        pass

    def run_inline(self, task: object) -> None:
        pass

    def end_wait(self, wait_for_slot: bool) -> None:
        runner.restorer.catch_up()  # the subtask may have imported something

    # Reading.

    def serve(self) -> None:
        """Until `EOFError`."""
        inbox, poll_for = self._inbox, 0.0
        while True:
            if not inbox:
                idle_since = monotonic()
                while not inbox:
                    self.read(poll_for)
                    poll_for = self.polls and POLL_FOR_LAUNCH  # a call may be on its way
                came_soon = monotonic() - idle_since < POLL_AFTER_REPLY and len(inbox) == 1
                poll_for = came_soon and self.polls and POLL_AFTER_REPLY
            try:
                data = os.read(self._tickets, TICKET_BYTES)
            except BlockingIOError:  # the application has taken them all back
                inbox.clear()
                continue
            if not data:
                raise EOFError
            ticket = self._ticket = int.from_bytes(data, sys.byteorder)
            while not inbox or inbox[0][0] < ticket:
                if inbox:
                    inbox.popleft()
                else:
                    self.read(0)
            settings = inbox[0][1]
            if settings is not runner.follower.version:
                runner.follower.follow(settings)
                if reloads.is_outdated:
                    self.send((protocol.OUTDATED, ticket))
                    raise EOFError
            self._run(ticket)

    def read(self, poll_for: float) -> None:
        if poll_for:
            deadline = monotonic() + poll_for
            while not self._poll(0) and monotonic() < deadline:
                os.sched_yield()
        messages: list[ToWorker] | None = self.channel.receive()
        if messages is None:
            raise EOFError
        for message in messages:
            if message[0] == protocol.RUN:
                _, ticket, function, state, changes, arguments, mode, recording, limits = message
                if state is not None:
                    self._state = self._states.get(state) or self._new_state(state)
                known = self._functions.get(function) or self._new_function(function)
                if type(arguments) is tuple:
                    arguments = self._mapped(arguments)
                self._inbox.append(
                    (
                        ticket,
                        self._settings,
                        known,
                        arguments,
                        self._state,
                        changes,
                        recording,
                        limits,
                        mode,
                    )
                )
            elif message[0] == protocol.SETTINGS:
                self._settings = receiving.updated(self._settings, message[1])
            elif message[0] == protocol.TAKEN:
                self.taken = message[1:]
            elif message[0] == protocol.KEEP:
                self._functions[message[1]] = runner.Function(self._mapped(message[2]), True)
            elif message[0] == protocol.FORGET:
                del self._functions[message[1]]
            elif message[0] == protocol.RELEASED:
                self.channel.segments().released(message[1])
            elif message[0] == protocol.TRIM:
                self.channel.segments().forget()
            elif message[0] == protocol.TELL:
                fn, args = pickle.loads(message[1])
                fn(*args)
            elif message[0] == protocol.SETUP:
                self._set_up(*message[1:])
            elif message[0] == protocol.FORK:
                self.send((protocol.ANSWER, self._fork(message[1])))
            elif message[0] == protocol.REAP:
                self.send((protocol.ANSWER, forking().exit_status(message[1])))
            else:
                raise EOFError

    def _new_function(self, wire: Any) -> runner.Function | None:
        if wire is None:
            return None
        if len(self._functions) > _MOST_FUNCTIONS:
            self._functions = {key: f for key, f in self._functions.items() if type(key) is int}
        function = self._functions[wire] = runner.Function(wire)
        return function

    def _new_state(self, wire: bytes) -> runner.CallerState:
        if len(self._states) >= _MOST_STATES:
            self._states = {}
        state = self._states[wire] = runner.CallerState(wire)
        return state

    def _mapped(self, wire: Any) -> Any:
        return self.channel.segments().read(wire) if type(wire) is tuple else wire

    def _fetch(self, key: bytes) -> list[memoryview]:
        from towline.executors.process import fetching

        with self._fetching:
            return fetching.fetch(self._answers, key)

    def _open_outlet(self, window: int) -> object:
        from towline.executors.process.generators.outlet import ProcessOutlet

        return ProcessOutlet(self, self._ticket, self._flags[self._ticket % FLAG_PAGE :], window)

    # Starting.

    def _set_up(self, setup: dict[str, Any], *functions: bytes | None) -> None:
        self._calls_left = setup["max_tasks"] or sys.maxsize
        self._max_memory, self.polls = setup["max_memory"], setup["polls"]
        if self._max_memory and setup["kind"] == "forked":  # the template's memory is not its own
            self._max_memory += _memory_used()
        if failed := initialize(self.back_channel, self._settings, setup, *functions):
            self.send((protocol.INIT_FAILED, reply.pack_error(failed[0]), failed[1]))
            raise EOFError
        self.send((protocol.READY,))

    def _fork(self, count: int) -> int | str:
        """In a template: the new worker's id, or why there is none."""
        fds: list[int] = []

        def run_worker() -> None:
            self._close()
            _serve(fds)

        try:
            fds += self.channel.segments().receive_descriptors(count)
            return int(forking().fork(run_worker))
        except OSError as error:
            return describe(error)
        finally:
            for fd in fds:
                os.close(fd)

    def _close(self) -> None:
        """In a forked worker, whose copies would hide the template's death."""
        lifeline, _, _, _, *files = self._fds
        self.channel.close()
        self._answers.close()
        for fd in lifeline, *files, *self._spare:
            os.close(fd)

    # Running.

    def _run(self, ticket: int) -> None:
        began, batch = monotonic(), None
        current.job = job = runner.Job(self._flags[ticket % FLAG_PAGE :], self._report)
        try:
            if self._inbox[0][-1] == protocol.BATCH:
                batch = Batch(self._journal, ticket, job.flag, self._share, self._finish_call)
                kind, wire = self._call(*self._inbox.popleft(), batch=batch)
            else:
                kind, wire = reply.pack(self._call(*self._inbox.popleft()), self._share)
        except BaseException as error:
            kind, wire = self._pack_error(deliverable(error))
        current.job = job = None  # type: ignore[assignment]
        self._finish_call()
        answers: list[FromWorker] = [(protocol.REPLY, ticket, kind, wire, began, monotonic())]
        if batch:
            answers.insert(0, (protocol.EARLIER, ticket, *batch.earlier()))
        self._calls_left -= 1
        for is_unfit in back_channel.unfit_checks:
            if is_unfit():
                self._calls_left = 0
        if self._calls_left and not (self._max_memory and _memory_used() > self._max_memory):
            self.send(*answers)
        else:
            self.send((protocol.LIMIT_REACHED,), *answers)
            raise EOFError

    def _finish_call(self, is_item: bool = False) -> None:
        if current.worker is not self:  # the task forked, and the child has returned here too
            os._exit(0)
        if self.back_channel.collectors:
            self.back_channel.collect()
        try:
            getattr(sys.stdout, "flush_own", sys.stdout.flush)()
        except (AttributeError, OSError, ValueError):
            pass
        if is_item and self.back_channel.events:  # else they go with the reply
            self.send()

    def _call(
        self,
        ticket: int,
        settings: object,
        function: Any,
        arguments: Any,
        state: runner.CallerState,
        changes: list[Any],
        recording: Any,
        limits: Any,
        mode: int,
        *,
        batch: Batch | None = None,
    ) -> Any:
        started = self._started if mode == protocol.TIMED else None
        run_batch = batch and partial(self._run_batch, batch, state)
        parts = function, arguments, state, changes, recording, limits, started, run_batch
        return self._as_caller(state, runner.run, *parts)

    def _run_batch(
        self, batch: Batch, state: runner.CallerState, items: list[Any], call: Callable[[Any], Any]
    ) -> reply.Packed:
        return batch.run(items, partial(self._as_caller, state, call))

    def _as_caller(self, state: runner.CallerState, fn: Callable[..., Any], *args: Any) -> Any:
        """Call `fn` with the caller's folder, path and filters, whatever earlier code has set."""
        caller = self.back_channel.storage[config.Config]
        if caller.wire != state.config:
            floor, caller = caller.floor, forwarding.put_in_force(self.back_channel, state.config)
            if caller.floor != floor and (logging := sys.modules.get("logging")):
                logging.disable(logging.NOTSET)  # the caller's new value replaces this worker's own
        warning_filters.apply(caller)
        if sys.path != state.path:
            sys.path[:] = state.path
        if state.folder:
            os.chdir(state.folder)
        streams = sys.stdout, sys.stderr
        try:
            return fn(*args)
        finally:
            if True in caller.replaced:  # as the caller's block will, whatever the task assigned
                sys.stdout, sys.stderr = streams

    def _started(self, context: Context) -> None:
        self.send((protocol.START_CLOCK, self._ticket))

    def _report(self, result: object, error: BaseException | None) -> None:
        try:
            packed = reply.pack(result, self._share) if error is None else self._pack_error(error)
        except Exception as problem:
            packed = self._pack_error(deliverable(problem))
        self.back_channel.collect()  # the item now counts as done, even if the next one crashes
        self.send((protocol.REPORT, self._ticket, *packed))

    # Writing.

    def _share(self, payload: Payload) -> Manifest:
        return self.channel.segments().write(payload)

    def _pack_error(self, error: BaseException) -> reply.Packed:
        try:
            os.close(os.dup(self._tickets))
        except OSError:  # tasks have leaked every descriptor, so a new worker takes over
            self._calls_left = 1
            if self._spare:
                os.close(self._spare.pop())
        if type(error).__name__ == "BdbQuit":
            note(error, _NO_DEBUGGER)
        return reply.FAILED, reply.pack_error(error)

    def send(self, *messages: FromWorker) -> None:
        """Write `messages`, behind the events that have been posted."""
        posted = self.back_channel
        with self._writing:
            if self._mid_frame:  # a signal handler or a finalizer has logged: that goes next
                return
            self._mid_frame = True
            try:
                if messages and not posted.events:
                    self.channel.send([*messages])
                    messages = ()
                while posted.events:
                    self.channel.send([(protocol.EVENTS, self._ticket, posted.take()), *messages])
                    messages = ()
            finally:
                self._mid_frame = False

    def _flush(self) -> None:
        try:
            self.send()
        except OSError:  # the application has gone, and this process is about to
            pass

    def retire(self) -> None:
        self.back_channel.collect(last=True)
        self._flush()


def _memory_used() -> int:
    import psutil

    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))  # not the shared arrays, nor libraries


def _share_resource_tracker(_: str) -> None:
    from towline.executors.process import inheritance

    inheritance.share_resource_tracker()


def _breakpoint(*args: Any, **kwargs: Any) -> Any:
    if os.getenv("PYTHONBREAKPOINT"):  # switched off, or a debugger that needs no terminal
        return sys.__breakpointhook__(*args, **kwargs)
    raise TowlineError(f"breakpoint() was called, but {_NO_DEBUGGER}")


def main() -> None:
    gc.enable()
    # Once glibc has freed a block, it keeps twice as much free memory, and not 128 KiB. That spares
    # tasks the page faults of taking the same memory from the system again and again.
    bytes(16 * 2**20)  # two decoded photographs
    if sys.breakpointhook is sys.__breakpointhook__:  # an IDE's debugger may have attached
        sys.breakpointhook = _breakpoint
    _serve([int(fd) for fd in sys.argv[1].split(",")], _install_hooks)


def _install_hooks() -> None:
    runner.restorer.install()
    forwarding.install()
    ImportWatcher("multiprocessing.shared_memory".__eq__, _share_resource_tracker).install()


def _serve(fds: list[int], install_hooks: Callable[[], object] = do_nothing) -> None:
    lifeline, *_, page, _, stack_file = fds
    for fd in fds:
        os.set_inheritable(fd, False)
    system.die_with_parent(lifeline)
    os.lseek(page, FLAG_PAGE, os.SEEK_SET)
    faulthandler.enable(page)
    stack_requests.answer_on(stack_file)
    worker = current.worker = ProcessWorker(fds)
    back_channel.connect(worker.back_channel)
    atexit.register(worker.retire)  # the first, so it runs last: after the subtasks have drained
    install_hooks()
    try:
        worker.serve()
    except (EOFError, ConnectionError):
        current.worker = None
