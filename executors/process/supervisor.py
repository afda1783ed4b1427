"""The supervisor: it brings events to the scheduler, and does the I/O that the scheduler asks for.

    launcher --> queue --> scheduler --commands--> supervisor --> channel --> worker
    waiter <---- call <--- effects <-------------- supervisor <-- channel <-----'

One lock guards the scheduler and the children, and a task's lock is taken inside it. The
supervisor's thread takes it for each turn. Other threads take it through `act`, so that a call can
go straight to an idle worker. Nothing that blocks, and none of the users' code, runs under it. Such
work is noted as an *effect*, which runs after the release, or on a background thread.
"""

from __future__ import annotations

import operator
import threading
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from itertools import starmap
from selectors import EVENT_READ
from time import monotonic
from typing import Any

from towline.executors.core import background, interrupts
from towline.executors.core.admission import CLOSED, PoolState
from towline.executors.core.call import Call
from towline.executors.core.current import SERVICE, current
from towline.executors.core.outcome import deliverable
from towline.executors.core.state import NO_SNAPSHOT
from towline.executors.loops.interface import Action, EventLoop
from towline.executors.loops.running import running_loop
from towline.executors.process import commands, policy, protocol
from towline.executors.process.child import Child, no_fork
from towline.executors.process.commands import Phase, Problem, ProcessRequest, WorkerState
from towline.executors.process.poller import TICK, Poller
from towline.executors.process.protocol import FromWorker, ToWorker
from towline.executors.process.scheduler import Scheduler
from towline.executors.remote import reply
from towline.executors.remote.pickling import Payload
from towline.executors.remote.reply import PICKLED, PLAIN, Reply
from towline.executors.remote.request import SharedFunction
from towline.guards.errors import log
from towline.guards.locks import is_held_here, new_lock
from towline.guards.tasklocal import debug

Effect = tuple[Any, ...]  # a function and its arguments; it may be run twice
_POLL = 0.05  # seconds between looks at a process, where its exit cannot be waited for


class Supervisor:
    def __init__(
        self,
        pool: PoolState,
        limits: policy.Limits,
        environment: Callable[[int], Mapping[str, str]],
        setup: ToWorker,
    ) -> None:
        self._pool, self._environment, self._setup = pool, environment, setup
        self.scheduler = Scheduler(pool.queue, limits, monotonic)
        self.scheduler.warm_up(1)  # it boots while the first call is being packed
        self.poller = Poller()
        self.lock = new_lock()
        self.children: set[Child] = set()  # from before their descriptors could be inherited
        self.unsettled: set[Child] = set()  # dead, but with events still to run
        self._thread: threading.Thread | None = None
        self._permit = [None]  # taken for good by the first thread that starts
        self._begun = threading.Event()
        self._posted: deque[Action] = deque()
        self._effects: list[Effect] = []
        self._command: commands.Command | None = None  # the one being carried out
        self._last_sent_to: WorkerState | None = None
        self._garbage: list[list[object]] = []
        self._cut_short: BaseException | None = None
        self._handlers: dict[type, Callable[..., object]] = {
            commands.Start: lambda worker: self._off_thread(self._spawn, worker),
            commands.Send: self._send,
            commands.Load: partial(self._off_thread, self._load),
            commands.Recall: self._recall,
            commands.Flag: lambda worker, ticket, value: worker.child.flag(ticket, value),
            commands.Trim: self._trim,
            commands.Kill: self._kill,
            commands.Drop: self._garbage.append,
            commands.End: self._end_unanswered,
            commands.Log: partial(self._off_thread, lambda p: log().error("%s", error_for(p))),
        }

    def start(self) -> None:
        """Ctrl-C may cut this short, so it can be called again."""
        if self._permit:
            threading.Thread(target=self._run, name="towline-supervisor", daemon=True).start()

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

    def act(self, event: Action | None, wait: bool = True, dispatch: bool = True) -> None:
        """Handle `event` and dispatch: here and now if the lock can be had, else by `post`."""
        lock, scheduler, role = self.lock, self.scheduler, current.role
        if is_held_here(lock):  # this is a signal handler or a finalizer
            return self.post(event)
        effects: list[Effect] = []
        dropped: list[object] = [effects]
        try:
            if not lock.acquire(wait):
                return self.post(event)
            current.role, self._effects, review = SERVICE, effects, scheduler.next_review
            if self._cut_short:
                self._repair(self._cut_short)
            if event:
                event()
                if scheduler.commands:
                    self._obey()
            if dispatch and self._pool.queue:
                scheduler.dispatch()
                self._obey()
            if effects:
                scheduler.discard(dropped)
            must_wake = scheduler.next_review < review or not dispatch
            lock.release()
            if must_wake and threading.current_thread() is not self._thread:
                self.poller.wake()
            dropped += starmap(operator.call, effects)
        except BaseException as error:
            if is_held_here(lock):
                self._cut_short = error
                lock.release()
            interrupts.recover(partial(_run_apart, [*effects, (self.poller.wake,)]))
            raise
        finally:
            current.role = role

    def _obey(self) -> None:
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
                command.worker.child.fault = error
                scheduler.kill(command.worker)
            elif isinstance(error, Exception):  # it would only fail again
                scheduler.commands.popleft()
        self._obey()
        scheduler.repair(self._pool.counts.unfinished.copy(), error)
        self._obey()

    def _off_thread(self, action: Callable[..., object], *args: object) -> None:
        self._effects.append(_in_background(action, *args))

    def _notify(self) -> None:
        self._effects.append((self._pool.changed.notify,))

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
                self.act(partial(self._turn, exited))
            except Exception as error:
                text = f"the supervisor of pool {self._pool.name!r} failed, and has recovered"
                background.submit(partial(log().error, text, exc_info=error))
            while self._garbage:  # only now, when no frame of this thread refers to any of it
                background.submit(self._garbage.pop().clear)
        with self.lock:
            self.poller.take_back()
            self.poller.close()
        if scheduler.garbage:
            background.submit(scheduler.garbage.clear)

    def _turn(self, exited: list[WorkerState]) -> None:
        scheduler, poller = self.scheduler, self.poller
        if self._pool.phase == CLOSED and not scheduler.closed:
            scheduler.close()
        self.read_replies()
        for worker in exited:
            self._died(worker)
        self.run_posted()
        scheduler.dispatch()
        self._obey()
        if scheduler.next_review > (now := monotonic()):
            return
        if scheduler.wanted:
            self._notify()
        scheduler.review()
        self._obey()
        for worker in [worker for worker in scheduler.workers if worker.child]:
            if worker.phase is Phase.LEAVING:
                self._resume(worker)  # it has only so long to say the rest
            if worker.child.exit_fd is None and worker.child.process.poll() is not None:
                self._died(worker)
            elif worker.child.exit_fd is None and worker not in scheduler.idle:
                scheduler.review_at(now + _POLL)
        if poller.reader and poller.reader.asked:
            poller.reader.asked = False
            scheduler.review_at(now + TICK)
        else:
            poller.take_back()

    def run_posted(self) -> None:
        while self._posted:
            self.scheduler.discard(event := self._posted.popleft())
            event()
            self._obey()

    # Who reads the replies.

    def expect_waiter(self, loop: EventLoop | None) -> None:
        reader = self.poller.reader
        if reader is None:
            if loop and loop.takes_readers:
                self.act(partial(self._hand_to, loop))
        elif reader.loop is loop:
            reader.asked = True
        elif loop is None:  # the reader's loop may be what is about to block
            self.post(self.poller.take_back)

    def _hand_to(self, loop: EventLoop) -> None:
        if not self.poller.reader and not self.scheduler.closed and running_loop() is loop:
            self.scheduler.review_at(monotonic() + TICK)
            self.poller.hand_to(loop, self._read_on_loop)

    def _read_on_loop(self) -> None:
        if reader := self.poller.reader:
            reader.asked = True
            self.act(self._read_expected)

    def _read_expected(self) -> None:
        """Fast path, which saves a poll: with one worker at work, it is that one which replied."""
        scheduler, worker = self.scheduler, self._last_sent_to
        alone = worker and worker.sent and len(scheduler.workers) - len(scheduler.idle) == 1
        if not (
            worker
            and alone
            and worker.child.connected
            and not worker.child.on_hold
            and self._read(worker)
        ):
            self.read_replies()

    # Commands.

    def _spawn(self, worker: WorkerState) -> None:
        """On a background thread."""
        try:
            with no_fork:
                child = Child(self._environment(worker.index), partial(self._tell, worker))
                self.children.add(child)
        except Exception as error:
            self.act(partial(self._not_spawned, worker, error))
        else:
            self.act(partial(self._spawned, worker, child))

    def _not_spawned(self, worker: WorkerState, error: Exception) -> None:
        self.scheduler.spawn_failed(worker, error)
        self._notify()

    def _spawned(self, worker: WorkerState, child: Child) -> None:
        worker.child = child
        self.poller.watch_exit(worker, True)
        self.poller.watch_channel(worker)
        self._send(worker, [], [self._setup])
        self.scheduler.spawned(worker)

    def _tell(self, worker: WorkerState, wire: bytes) -> None:
        self.post(partial(self._send, worker, [], [(protocol.TELL, wire)]))

    def _send(self, worker: WorkerState, tickets: list[int], messages: list[ToWorker]) -> None:
        child = worker.child
        if tickets:
            child.issue(tickets)
            self._last_sent_to = worker
        if child.exit_fd is None:
            self.scheduler.review_at(monotonic() + _POLL)
        try:
            child.channel.send(messages)
        except OSError:  # it has died, and `_died` will recover the calls
            return
        if child.channel.unsent:
            self.poller.watch_channel(worker)

    def _recall(self, worker: WorkerState, withdrawn: Call | None) -> None:
        self.scheduler.recalled(worker, worker.child.recall() if worker.sent else [], withdrawn)

    def _load(
        self, worker: WorkerState, request: ProcessRequest, shared: SharedFunction | None
    ) -> None:
        """On a background thread."""
        function = arguments = error = None
        try:
            segments = worker.child.channel.segments()
            if shared:
                function = segments.write(shared.payload)
            if isinstance(request.arguments, Payload):
                arguments = segments.write(request.arguments)
        except Exception as cause:
            error = cause
        self.act(partial(self.scheduler.loaded, worker, function, arguments, error))

    def _kill(self, worker: WorkerState) -> None:
        if worker.child:  # else `spawned` will ask again
            self._effects.append((worker.child.kill,))

    def _trim(self, worker: WorkerState) -> None:
        self._effects.append((worker.child.channel.segments().forget().clear,))
        self._send(worker, [], [(protocol.TRIM,)])

    def _end_unanswered(
        self, worker: WorkerState | None, call: Call, problem: Problem | None
    ) -> None:
        self._after_events(worker.child if worker else None, _in_background(_end, call, problem))

    # What workers say.

    def read_replies(self) -> None:
        for key, mask in self.poller.ready_channels() if self.scheduler.workers else ():
            worker = key.data
            if mask & EVENT_READ:
                self._read(worker)
            else:
                worker.child.channel.flush_or_drop()
                if not worker.child.channel.unsent:
                    self.poller.watch_channel(worker)

    def _read(self, worker: WorkerState) -> bool:
        """False if there was nothing to read."""
        child = worker.child
        try:
            messages = child.channel.receive()
            if messages is None:
                self._disconnect(worker)
                return False
            self._receive(worker, messages)
            if worker.sent:
                self.scheduler.check_depth(worker)
        except BlockingIOError:
            return False
        except BaseException as error:
            # A part of what it said is lost, so nothing more that it says can be relied on.
            child.fault = error
            self.scheduler.kill(worker)
            self._disconnect(worker)
            raise
        if self.scheduler.commands:
            self._obey()
        return True

    def _disconnect(self, worker: WorkerState) -> None:
        worker.child.connected = False
        self.poller.watch_channel(worker)
        self.scheduler.leaving(worker)

    def _receive(self, worker: WorkerState, messages: list[FromWorker]) -> None:
        """If one reply cannot be taken in, the others still are, and then this raises."""
        fault = None
        for message in messages:
            if message[0] != protocol.REPLY:
                self._hear(worker, message)
                continue
            try:
                self._take_reply(worker, *message[1:])
            except Exception as error:
                fault = fault or error
        if fault:
            raise fault

    def _take_reply(
        self, worker: WorkerState, ticket: int, kind: int, wire: Any, began: float, ended: float
    ) -> None:
        call, child = worker.sent[ticket], worker.child
        request, call.started, outcome = call.request, began, wire
        # An error is opened now, to be counted and logged. Shared memory is to be freed at once.
        urgent = type(request.arguments) is Payload
        if kind != PLAIN:
            urgent = urgent or type(wire) is not bytes
            origin = call.options.name or call.fn, call.site, debug.info_in(call.snapshot[0])
            outcome = Reply((kind, self._mapped(worker, kind, wire)), origin, request.classes)
        effect = _in_background(_end_opened, call, outcome) if urgent else (Call.end, call, outcome)
        if child.events.serial.actions:
            self._after_events(child, effect)
        else:
            self._effects.append(effect)
        if child.flagged:
            child.unflag(ticket)
        self.scheduler.replied(worker, ticket, ended - began)

    def _mapped(self, worker: WorkerState, kind: int, wire: Any) -> Any:
        if kind != PICKLED or type(wire) is bytes:
            return wire
        self.scheduler.used_shared_memory(worker)
        return worker.child.channel.segments().read(wire)

    def _hear(self, worker: WorkerState, message: FromWorker) -> None:
        scheduler, child = self.scheduler, worker.child
        if message[0] == protocol.EVENTS:
            call, child.events.used = worker.sent.get(message[1]), True
            state = call.snapshot if call else NO_SNAPSHOT
            self._queue_event(child, partial(child.events.run_under, state, message[2]))
            backlog = len(child.events.serial.actions) > policy.BACKLOG
            if backlog and not child.on_hold and worker.phase is not Phase.LEAVING:
                child.on_hold = True  # read no more until these have run, so that none pile up
                self.poller.watch_channel(worker)
                self._queue_event(child, partial(self.post, partial(self._resume, worker)))
        elif message[0] == protocol.STARTED:
            worker.sent[message[1]].start_clock()
        elif message[0] == protocol.REPORT:
            part: Any = worker.sent[message[1]]
            part.reports.append(
                partial(reply.unpack, message[2], self._mapped(worker, *message[2:]))
            )
        elif message[0] == protocol.RELEASED:
            child.channel.segments().released(message[1])
        elif message[0] == protocol.LEAVING:
            scheduler.retiring(worker)
        elif message[0] == protocol.READY:
            scheduler.ready(worker)
            self._notify()
        elif message[0] == protocol.INIT_FAILED:
            scheduler.init_failed(worker, message[1])
            self._notify()

    def _resume(self, worker: WorkerState) -> None:
        if worker.child.on_hold:
            worker.child.on_hold = False
            self.poller.watch_channel(worker)

    def _queue_event(self, child: Child, action: Action) -> None:
        serial = child.events.serial
        serial.actions.append(action)
        if len(serial.actions) == 1:
            self._effects.append((background.submit, serial.run))

    def _after_events(self, child: Child | None, effect: Effect) -> None:
        """Note an effect that must follow the events which the worker has sent so far."""
        if child and child.events.serial.actions:
            self._queue_event(child, partial(self.act, lambda: self._effects.append(effect)))
        else:
            self._effects.append(effect)

    def _died(self, worker: WorkerState) -> None:
        child = worker.child
        child.reap()
        while not child.fault and self._read(worker):
            pass  # what it wrote before it died
        self._disconnect(worker)
        self._obey()
        how = child.cause_of_death()  # up to here, a failure only means another try
        self.poller.watch_exit(worker, False)
        self.children.discard(child)
        self.unsettled.add(child)
        try:
            self.scheduler.died(worker, child.recall(), how, child.fault)
        finally:
            child.close()
        self._obey()
        if child.events.used:
            self._queue_event(child, child.events.exited)
        self._after_events(child, (self._settled, child))

    def _settled(self, child: Child) -> None:
        self.unsettled.discard(child)
        self._pool.changed.notify()

    def after_fork(self) -> None:
        """In a forked child, whose copies of the descriptors would keep the workers alive."""
        for child in self.children:
            child.close()
            child.process.returncode = 0  # not this process's child to wait for
        self.poller.close()


def _in_background(action: Callable[..., object], *args: object) -> Effect:
    return background.submit, background.once(partial(action, *args))


def _run_apart(effects: list[Effect]) -> None:
    for effect in effects:  # so that one which fails stops no other
        background.submit(partial(*effect))


def error_for(problem: Problem) -> Exception:
    error, cause = problem.kind(problem.text), problem.cause
    error.__cause__ = reply.unpack_error(cause) if isinstance(cause, tuple) else cause
    return error


def _end(call: Call, problem: Problem | None) -> None:
    call.end(problem and call.failure(error_for(problem)))


def _end_opened(call: Call, outcome: object) -> None:
    try:
        outcome = outcome.open() if type(outcome) is Reply else outcome
    except BaseException as error:
        outcome = call.failure(deliverable(error))
    call.end(outcome)
