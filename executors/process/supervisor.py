"""The supervisor: it brings events to the scheduler, and does the I/O that the scheduler asks for.

    launcher --> queue --> scheduler --commands--> supervisor --> channel --> worker
    waiter <---- call <--- effects <---------------- receiver <-- channel <-----'

One lock guards the scheduler and the handles, and a task's lock is taken inside it. The
supervisor's thread takes it for each turn. Other threads take it through `run_event`, so that a
call can go straight to an idle worker. Nothing that blocks, and none of the users' code, runs under
it. Such work is noted as an *effect*, which runs after the release, or on a background thread.
"""

from __future__ import annotations

import operator
import os
import threading
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import starmap
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from towline.executors.core import background, interrupts
from towline.executors.core.admission import CLOSED, PoolState
from towline.executors.core.call import Call
from towline.executors.core.current import SERVICE, STOP, current
from towline.executors.core.state import RUNNING
from towline.executors.loops.interface import Action, EventLoop
from towline.executors.loops.running import running_loop
from towline.executors.process import commands, policy, protocol, system
from towline.executors.process.commands import Phase, Problem, ProcessRequest, WorkerState
from towline.executors.process.poller import LEASE, PATIENCE, LoopReader, Poller
from towline.executors.process.protocol import ToWorker
from towline.executors.process.receiver import Effect, Receiver, in_background
from towline.executors.process.scheduler import Scheduler
from towline.executors.process.starter import Starter
from towline.executors.process.worker_handle import WorkerHandle, no_fork
from towline.executors.remote import reply
from towline.executors.remote.payload import Payload
from towline.executors.remote.request import SharedFunction
from towline.guards.errors import log
from towline.guards.locks import is_held_here, new_event, new_lock
from towline.guards.settings.sending import Version

_HALF_PATIENCE = PATIENCE / 2
# From an event whose effects only end calls with no finalizers. Those are dropped on the spot.
_ONLY_DATA = object()
_FIRST_SPAWN = 0.005  # seconds
_POLL = 0.05  # seconds between looks at a process, where its exit cannot be waited for


class Supervisor:
    def __init__(self, pool: PoolState, limits: policy.Limits, starter: Starter) -> None:
        self._pool, self._queue, self._starter = pool, pool.queue, starter
        self.scheduler = Scheduler(pool.queue, limits, monotonic)
        self.scheduler.warm_up(1)  # it boots while the first call is being packed
        self._polled_cost = policy.POLLED_COST if limits.polls else 0.0
        self.poller = Poller()
        self.receiver = Receiver(self, self.scheduler, self.poller)
        self.lock = new_lock()
        self.handles: set[WorkerHandle] = set()  # from before their descriptors could be inherited
        self.dead_with_events: set[WorkerHandle] = set()  # that are still to run
        self._thread: threading.Thread | None = None
        self._permit = [None]  # taken for good by the first thread that starts
        self._begun = new_event()
        self._has_spawned: SimpleQueue[None] = SimpleQueue()
        self._posted: deque[Action] = deque()
        self.effects: list[Effect] = []
        self._command: commands.Command | None = None  # the one being carried out
        self._sending_to: WorkerState | None = None  # in `send_at_once`
        self._garbage: list[list[object]] = []
        self._cut_short: BaseException | None = None
        self._handlers: dict[type, Callable[..., object]] = {
            commands.Start: lambda worker: self._off_thread(self._spawn, worker),
            commands.Send: self._send,
            commands.Load: partial(self._off_thread, self._load),
            commands.Recall: self._recall,
            commands.Flag: self._flag,
            commands.Trim: self._trim,
            commands.Kill: self._kill,
            commands.Drop: self._garbage.append,
            commands.End: partial(self._end_unanswered, _end),
            commands.Lose: partial(self._end_unanswered, _lose),
            commands.Warn: partial(self._off_thread, lambda text: log().warning("%s", text)),
            commands.Log: partial(self._off_thread, lambda p: log().error("%s", error_for(p))),
        }

    def start(self) -> None:
        """Ctrl-C may cut this short, so it can be called again."""
        if self._permit:
            background.start_thread("towline-supervisor", self._run)
            # Else packing the first call would keep the GIL from the thread that spawns.
            with suppress(Empty):
                self._has_spawned.get(timeout=_FIRST_SPAWN)
            self._starter.initial_settings()  # now, before the caller can change them

    def join(self) -> None:
        """Until the workers of a closed pool have gone. Those that are slow to exit are killed."""
        self._begun.wait()
        assert self._thread is not None
        self._thread.join()

    # Taking the lock.

    def post(self, event: Action | None) -> None:
        """Leave `event` to the supervisor's thread."""
        if event:
            self._posted.append(event)
        self.poller.wake()

    def run_event(self, event: Action | None, wait: bool = True, dispatch: bool = True) -> None:
        """Handle `event` and dispatch: here and now if the lock can be had, else by `post`."""
        lock, scheduler, role = self.lock, self.scheduler, current.role
        if is_held_here(lock):  # this is a signal handler or a finalizer
            return self.post(event)
        effects: list[Effect] = []
        dropped: list[object] = [effects]
        changing = False
        try:
            if not lock.acquire(wait):
                return self.post(event)
            changing = True
            current.role, self.effects, review = SERVICE, effects, scheduler.next_review
            if self._cut_short:
                self._repair(self._cut_short)
            harmless = len(effects) if event and event() is _ONLY_DATA else 0
            if scheduler.commands:
                self.run_commands()
            if dispatch and self._queue.has_entries():
                scheduler.dispatch()
                self.run_commands()
            if len(effects) > harmless:
                scheduler.discard(dropped)
            must_wake = scheduler.next_review < review or not dispatch
            changing = False
            lock.release()
            if must_wake and threading.current_thread() is not self._thread:
                self.poller.wake()
            dropped += starmap(operator.call, effects)
            if len(effects) == harmless:
                effects.clear()
        except BaseException as error:
            if changing:
                self._cut_short = error
            try:  # without asking first, since a second Ctrl-C could strike at that call
                lock.release()
            except RuntimeError:  # it was not held
                pass
            interrupts.recover(partial(_run_apart, [*effects, (self.poller.wake,)]))
            raise
        finally:
            current.role = role

    def send_at_once(self, call: Call) -> bool:
        """`run_event` cut down for a new call and an idle worker. False if it must be queued."""
        lock, scheduler, role = self.lock, self.scheduler, current.role
        if is_held_here(lock):
            return False
        message: tuple[Any, ...] | None = None
        try:
            if not lock.acquire(False):
                return False
            current.role, review = SERVICE, scheduler.next_review
            if scheduler.idle and not self._cut_short:
                worker = self._sending_to = scheduler.idle[-1]
                if message := scheduler.assign(call):
                    self._send(worker, [message[1]], [message])
                self._sending_to = None
            lock.release()
            if scheduler.next_review < review:
                self.poller.wake()
            return message is not None
        except BaseException as error:
            if self._sending_to:
                self._cut_short = error
            try:  # as in `run_event`
                lock.release()
            except RuntimeError:
                pass
            interrupts.recover(self.poller.wake)
            raise
        finally:
            current.role = role

    def run_commands(self) -> None:
        """Carry out the scheduler's commands."""
        pending = self.scheduler.commands
        while pending:
            command = self._command = pending[0]
            self._handlers[type(command)](*command)
            pending.popleft()
            self._command = None

    def _repair(self, error: BaseException) -> None:
        """The last holder of the lock was cut short: by Ctrl-C, a lack of memory or a bug."""
        scheduler, command, self._cut_short = self.scheduler, self._command, None
        if scheduler.commands and scheduler.commands[0] is command:
            if isinstance(command, commands.Send | commands.Recall | commands.Load):
                scheduler.commands.popleft()  # these cannot be done twice
                command.worker.handle.fault = error
                scheduler.kill(command.worker)
            elif isinstance(error, Exception):  # it would only fail again
                scheduler.commands.popleft()
        worker, self._sending_to = self._sending_to, None
        if worker and worker.sent:
            worker.handle.fault = error
            scheduler.kill(worker)
        self.run_commands()
        scheduler.repair(self._pool.calls(), error)
        self.run_commands()

    def _off_thread(self, action: Callable[..., object], *args: object) -> None:
        self.effects.append(in_background(action, *args))

    def notify(self) -> None:
        """Wake whoever waits for the pool to start or stop."""
        self.effects.append((self._pool.changed.notify,))

    # The supervisor's thread.

    def _run(self) -> None:
        try:
            self._permit.pop()
        except IndexError:
            return
        self._thread, current.role, scheduler = threading.current_thread(), SERVICE, self.scheduler
        self._begun.set()
        while scheduler.workers or not scheduler.closed:
            exited = self.poller.wait(scheduler.next_review - monotonic())
            try:
                self.run_event(partial(self._turn, exited))
            except Exception as error:
                text = f"the supervisor of pool {self._pool.name!r} failed, and has recovered"
                background.submit(partial(log().error, text, exc_info=error))
            while self._garbage:  # only now, when no frame of this thread refers to any of it
                background.submit(self._garbage.pop().clear)
        with self.lock:
            self.poller.take_back()
            self.poller.close()
        self._starter.close()
        if scheduler.garbage:
            background.submit(scheduler.garbage.clear)

    def _turn(self, exited: list[WorkerState]) -> None:
        scheduler, poller = self.scheduler, self.poller
        if self._pool.phase == CLOSED and not scheduler.closed:
            scheduler.close()
            self._off_thread(self._starter.cancel_start)
        had_news = self.receiver.read_all()
        for worker in exited:
            self._died(worker)
        self.run_posted()
        scheduler.dispatch()
        self.run_commands()
        if scheduler.next_review <= (now := monotonic()):
            self._review(now)
        if poller.reader:
            self._check_reader(poller.reader, now, had_news)

    def _review(self, now: float) -> None:
        scheduler = self.scheduler
        if scheduler.wanted:
            self.notify()
        scheduler.review()
        self.run_commands()
        for worker in [worker for worker in scheduler.workers if worker.handle]:
            if worker.phase is Phase.LEAVING:
                self.receiver.resume(worker)  # it has only so long to say the rest
            if worker.handle.exit_fd is None and worker.handle.process.poll() is not None:
                self._died(worker)
            elif worker.handle.exit_fd is None and worker not in scheduler.idle:
                scheduler.review_at(now + _POLL)

    def run_posted(self) -> None:
        while self._posted:
            self.scheduler.discard(event := self._posted.popleft())
            event()
            self.run_commands()

    # Who reads the replies.

    def expect_waiter(self, loop: EventLoop | None) -> bool:
        reader = self.poller.reader
        if reader is None:
            if loop and loop.takes_readers:
                self.run_event(partial(self._hand_to, loop))
        elif reader.loop is loop:
            if len(self._pool.counts.unfinished) == 1 and self.scheduler.cost < self._polled_cost:
                reader.poll_until = monotonic() + policy.POLL_FOR_REPLY
                return True
        elif loop is None or reader.loop.has_stopped():
            self.post(self.poller.take_back)  # the reader's loop may be what is about to block
        return False

    def poll(self, call: Call) -> None:
        """On the reader's loop. If that has other work, the time is over before this is called."""
        reader = self.poller.reader
        if reader and reader.loop is running_loop():
            while call.phase == RUNNING and monotonic() < reader.poll_until:
                if reader.poll(0):
                    self.run_event(self._read_on_loop)
                else:
                    os.sched_yield()

    def _hand_to(self, loop: EventLoop) -> None:
        if not self.poller.reader and not self.scheduler.closed and running_loop() is loop:
            self.scheduler.review_at(monotonic() + PATIENCE)
            self.poller.hand_to(loop, partial(self.run_event, self._read_on_loop))
            if self.poller.reader:
                self._set_deadline(self.poller.reader)

    def _read_on_loop(self) -> object:
        if reader := self.poller.reader:
            self.receiver.read_expected()
            if reader.deadline < monotonic() + _HALF_PATIENCE:
                self._set_deadline(reader)
        for effect in self.effects:
            if effect[0] is not Call.end or not effect[1].request.is_data:
                return None
        return _ONLY_DATA

    def _set_deadline(self, reader: LoopReader) -> None:
        deadline = monotonic() + PATIENCE
        if alarm := self.poller.alarm:
            alarm.set()
        else:
            self.scheduler.review_at(deadline)
        reader.deadline = deadline

    def _check_reader(self, reader: LoopReader, now: float, had_news: bool) -> None:
        """Take the reading back from a loop that has left replies unread, or has no use for it."""
        scheduler = self.scheduler
        if now < reader.deadline:
            if not self.poller.alarm:
                scheduler.review_at(reader.deadline)
        elif had_news or len(scheduler.idle) < len(scheduler.workers):
            self.poller.take_back()
        elif reader.deadline or now < reader.lease_ends:
            if reader.deadline:
                reader.deadline, reader.lease_ends = 0.0, now + LEASE
            scheduler.review_at(reader.lease_ends)
        else:
            self.poller.take_back()

    def _add_alarm(self) -> None:
        """On a background thread, since the import would slow the first call."""
        with no_fork:  # a child would find the module half loaded
            from towline.executors.process.libc import Alarm

        def add() -> None:
            if not (self.poller.alarm or self.scheduler.closed):
                with suppress(AttributeError, OSError):  # the supervisor then keeps the time
                    self.poller.take_back()  # its deadline would have no alarm
                    self.poller.add_alarm(Alarm(PATIENCE))

        self.run_event(add)

    # Commands.

    def _spawn(self, worker: WorkerState) -> None:
        """On a background thread."""
        try:
            handle, setup = self._start_process(worker)
        except Exception as error:
            self.run_event(partial(self._not_spawned, worker, error))
            self._note_spawn()
        else:
            self._note_spawn()
            settings = self._starter.initial_settings()
            self.run_event(partial(self._spawned, worker, handle, settings, setup(settings)))
        system.prepare_descendants()
        self._add_alarm()

    def _start_process(self, worker: WorkerState) -> tuple[WorkerHandle, Any]:
        for tries_left in reversed(range(policy.TRIES)):
            start, setup = self._starter.plan(worker.index)
            try:
                with no_fork:
                    self.handles.add(handle := WorkerHandle(start, partial(self._tell, worker)))
                break
            except ConnectionError:  # its template has just died
                if not tries_left:
                    raise
        return handle, setup

    def _note_spawn(self) -> None:
        if self._has_spawned.empty():
            self._has_spawned.put(None)

    def _not_spawned(self, worker: WorkerState, error: Exception) -> None:
        self.scheduler.spawn_failed(worker, error)
        self.notify()

    def _spawned(
        self, worker: WorkerState, handle: WorkerHandle, settings: Version, setup: list[ToWorker]
    ) -> None:
        worker.handle, worker.settings = handle, settings
        self.poller.watch_exit(worker, True)
        self.poller.watch_channel(worker)
        self._send(worker, [], setup)
        self.scheduler.spawned(worker)

    def _tell(self, worker: WorkerState, wire: bytes) -> None:
        self.post(partial(self._send, worker, [], [(protocol.TELL, wire)]))

    def tell_taken(self, worker: WorkerState, ticket: int, count: int) -> None:
        """For a generator's reader."""

        def tell() -> None:
            if ticket in worker.sent:
                self._send(worker, [], [(protocol.TAKEN, ticket, count)])

        self.run_event(tell)

    def _flag(self, worker: WorkerState, ticket: int, value: int) -> None:
        worker.handle.flag(ticket, value)
        if value == STOP:  # a generator may be asleep, waiting for its reader
            self._send(worker, [], [])

    def _send(self, worker: WorkerState, tickets: list[int], messages: list[ToWorker]) -> None:
        handle = worker.handle
        if tickets:
            os.write(handle.ticket_writer, array("Q", tickets))
        try:
            handle.channel.send(messages)
        except OSError:  # it has died, and `_died` will recover the calls
            pass
        if handle.channel.unsent:
            self.poller.watch_channel(worker)
        if handle.exit_fd is None:
            self.scheduler.review_at(monotonic() + _POLL)
        self.receiver.last_sent_to = worker
        if (reader := self.poller.reader) and not reader.deadline and messages:
            self._set_deadline(reader)

    def _recall(self, worker: WorkerState, withdrawn: Call | None) -> None:
        self.scheduler.recalled(worker, worker.handle.recall() if worker.sent else [], withdrawn)

    def _load(
        self, worker: WorkerState, request: ProcessRequest, shared: SharedFunction | None
    ) -> None:
        """On a background thread."""
        function = arguments = error = None
        try:
            segments = worker.handle.channel.segments()
            if shared:
                function = segments.write(shared.payload)
            if isinstance(request.arguments, Payload):
                arguments = segments.write(request.arguments)
        except Exception as cause:
            error = cause
        self.run_event(partial(self.scheduler.loaded, worker, function, arguments, error))

    def _kill(self, worker: WorkerState) -> None:
        if worker.handle:  # else `spawned` will ask again
            self.effects.append((worker.handle.kill,))

    def _trim(self, worker: WorkerState) -> None:
        self.effects.append((worker.handle.channel.segments().forget().clear,))
        self._send(worker, [], [(protocol.TRIM,)])

    def _end_unanswered(
        self, end: Callable[..., None], worker: WorkerState | None, call: Call, problem: object
    ) -> None:
        self.receiver.after_events(
            worker.handle if worker else None, in_background(end, call, problem)
        )

    # Workers that have exited.

    def _died(self, worker: WorkerState) -> None:
        handle = worker.handle
        if not handle.is_forked:
            handle.reap()
        elif not handle.is_reaped():
            self._reap_forked(worker)
            return
        while not handle.fault and self.receiver.read(worker):
            pass  # what it wrote before it died
        self.receiver.disconnect(worker)
        self.run_commands()
        self.receiver.recover_batches(worker)
        how = handle.cause_of_death()  # up to here, a failure only means another try
        self.poller.watch_exit(worker, False)
        self.handles.discard(handle)
        self.dead_with_events.add(handle)
        try:
            self.scheduler.died(worker, handle.recall(), how, handle.fault)
        finally:
            handle.close()
        self.run_commands()
        if handle.events.used:
            self.receiver.queue_event(handle, handle.events.exited)
        self.receiver.after_events(handle, (self._events_have_run, handle))

    def _reap_forked(self, worker: WorkerState) -> None:
        """That takes a request to its template. The worker is found dead again afterwards."""

        def watch_again() -> None:
            self.poller.watch_exit(worker, True)
            self.scheduler.review_at(0)

        def reap() -> None:
            try:
                worker.handle.reap()
            finally:
                self.run_event(watch_again)

        worker.handle.process.is_reaping = True
        self.poller.watch_exit(worker, False)
        self.scheduler.leaving(worker)
        self._off_thread(reap)

    def _events_have_run(self, handle: WorkerHandle) -> None:
        self.dead_with_events.discard(handle)
        self._pool.changed.notify()

    def after_fork(self) -> None:
        """In a forked child, whose copies of the descriptors would keep the workers alive."""
        for handle in self.handles:
            handle.disown()
        self.poller.close()
        self._starter.after_fork()


def _run_apart(effects: list[Effect]) -> None:
    for effect in effects:  # so that one which fails stops no other
        background.submit(partial(effect[0], *effect[1:]))


def error_for(problem: Problem) -> Exception:
    error, cause = problem.kind(problem.text), problem.cause
    error.__cause__ = reply.unpack_error(cause) if isinstance(cause, tuple) else cause
    return error


def _lose(call: Call, problem: Problem) -> None:
    call.lose(error_for(problem))


def _end(call: Call, problem: Problem | None) -> None:
    call.end(problem and call.failure(error_for(problem)))
