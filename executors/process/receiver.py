"""`Receiver`: reads what workers say, and turns it into the scheduler's events and into effects.

All of it runs under the supervisor's lock.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import partial
from selectors import EVENT_READ
from typing import Any, Protocol

from towline.executors.core import background
from towline.executors.core.call import Call, Part
from towline.executors.core.outcome import deliverable
from towline.executors.core.state import NO_SNAPSHOT
from towline.executors.loops.interface import Action
from towline.executors.process import journal, policy, protocol
from towline.executors.process.commands import Phase, WorkerState
from towline.executors.process.poller import Poller
from towline.executors.process.protocol import FromWorker
from towline.executors.process.scheduler import Scheduler
from towline.executors.process.worker_handle import WorkerHandle
from towline.executors.remote import reply
from towline.executors.remote.payload import Payload
from towline.executors.remote.reply import DATA, PICKLED, PLAIN, Reply
from towline.guards.tasklocal import debug

Effect = tuple[Any, ...]  # a function and its arguments; it may be run twice


def in_background(action: Callable[..., object], *args: object) -> Effect:
    return background.submit, background.once(partial(action, *args))


class Owner(Protocol):
    """What this needs of the supervisor."""

    effects: list[Effect]

    def run_event(self, event: Action) -> None: ...
    def post(self, event: Action) -> None: ...
    def run_commands(self) -> None: ...
    def notify(self) -> None: ...
    def tell_taken(self, worker: WorkerState, ticket: int, count: int) -> None: ...


class Receiver:
    def __init__(self, owner: Owner, scheduler: Scheduler, poller: Poller) -> None:
        self._owner, self._scheduler, self._poller = owner, scheduler, poller
        self.last_sent_to: WorkerState | None = None

    def read_expected(self) -> None:
        """Fast path, which saves a poll: with one worker at work, it is that one which replied."""
        scheduler, worker = self._scheduler, self.last_sent_to
        if worker and worker.sent and len(scheduler.workers) - len(scheduler.idle) == 1:
            handle = worker.handle
            if handle.connected and not handle.on_hold and self.read(worker):
                return
        self.read_all()

    def read_all(self) -> bool:
        """False if no channel was ready."""
        ready = self._poller.ready_channels() if self._scheduler.workers else ()
        for key, mask in ready:
            worker = key.data
            if mask & EVENT_READ:
                self.read(worker)
            else:
                worker.handle.channel.flush_or_drop()
                if not worker.handle.channel.unsent:
                    self._poller.watch_channel(worker)
        return bool(ready)

    def read(self, worker: WorkerState) -> bool:
        """False if there was nothing to read."""
        handle = worker.handle
        try:
            messages = handle.channel.receive()
            if messages is None:
                self.disconnect(worker)
                return False
            if len(messages) == 1 and messages[0][0] == protocol.REPLY:  # saves a call
                self._take_reply(worker, messages[0])
            else:
                self._receive(worker, messages)
            if worker.sent:
                self._scheduler.check_sent_ahead(worker)
        except BlockingIOError:
            return False
        except BaseException as error:
            # A part of what it said is lost, so nothing more that it says can be relied on.
            handle.fault = error
            self._scheduler.kill(worker)
            self.disconnect(worker)
            raise
        if self._scheduler.commands:
            self._owner.run_commands()
        return True

    def disconnect(self, worker: WorkerState) -> None:
        worker.handle.connected = False
        self._poller.watch_channel(worker)
        self._scheduler.leaving(worker)

    def _receive(self, worker: WorkerState, messages: list[FromWorker]) -> None:
        """If one reply cannot be taken in, the others still are, and then this raises."""
        fault = None
        for message in messages:
            if message[0] != protocol.REPLY:
                self._take_message(worker, message)
                continue
            try:
                self._take_reply(worker, message)
            except Exception as error:
                fault = fault or error
        if fault:
            raise fault

    def _take_reply(self, worker: WorkerState, message: Any) -> None:
        _, ticket, kind, outcome, began, ended = message
        call, handle = worker.sent[ticket], worker.handle
        call.started = began
        # An error is opened now, to be counted and logged. Shared memory is to be freed at once.
        urgent = type(call.request.arguments) is Payload
        if kind == DATA:
            outcome = pickle.loads(outcome)
        elif kind != PLAIN:
            urgent = urgent or type(outcome) is not bytes
            origin = call.options.name or call.fn, call.site, debug.info_in(call.snapshot[0])
            packed = kind, self._mapped(worker, kind, outcome)
            outcome = Reply(packed, origin, call.request.kept)
        effect = in_background(_end_opened, call, outcome) if urgent else (Call.end, call, outcome)
        if handle.events.serial.actions:
            self.after_events(handle, effect)
        else:
            self._owner.effects.append(effect)
        if handle.flagged:
            handle.unflag(ticket)
        self._scheduler.replied(worker, ticket, ended - began)

    def _mapped(self, worker: WorkerState, kind: int, wire: Any) -> Any:
        if kind != PICKLED or type(wire) is bytes:
            return wire
        self._scheduler.used_shared_memory(worker)
        return worker.handle.channel.segments().read(wire)

    def _take_message(self, worker: WorkerState, message: FromWorker) -> None:
        scheduler, handle = self._scheduler, worker.handle
        if message[0] == protocol.EVENTS:
            call, handle.events.used = worker.sent.get(message[1]), True
            state = call.snapshot if call else NO_SNAPSHOT
            self.queue_event(handle, partial(handle.events.run_under, state, message[2]))
            backlog = len(handle.events.serial.actions) > policy.BACKLOG
            if backlog and not handle.on_hold and worker.phase is not Phase.LEAVING:
                handle.on_hold = True  # read no more until these have run, so that none pile up
                self._poller.watch_channel(worker)
                self.queue_event(handle, partial(self._owner.post, partial(self.resume, worker)))
        elif message[0] in (protocol.ITEM, protocol.RING, protocol.WAKE_READER):
            self._take_item(worker, message)
        elif message[0] == protocol.START_CLOCK:
            worker.sent[message[1]].start_clock()
        elif message[0] == protocol.REPORT:
            part: Any = worker.sent[message[1]]
            part.reports.append(
                partial(reply.unpack, message[2], self._mapped(worker, *message[2:]))
            )
        elif message[0] == protocol.EARLIER:
            batch: Any = worker.sent[message[1]]
            batch.earlier = journal.values(message[2]), message[3]
        elif message[0] == protocol.RELEASED:
            handle.channel.segments().released(message[1])
        elif message[0] == protocol.LIMIT_REACHED:
            scheduler.limit_reached(worker)
        elif message[0] == protocol.OUTDATED:
            scheduler.limit_reached(worker)
            self._owner.run_commands()  # first, so that the calls behind this one stay behind it
            scheduler.outdated(worker, message[1])
        elif message[0] == protocol.READY:
            scheduler.ready(worker)
            self._owner.notify()
        elif message[0] == protocol.INIT_FAILED:
            scheduler.init_failed(worker, *message[1:])
            self._owner.notify()

    def _take_item(self, worker: WorkerState, message: Any) -> None:
        call: Any = worker.sent[message[1]]
        if not call.reports:
            tell_taken = partial(self._owner.tell_taken, worker, message[1])
            call.source.connect(tell_taken, call.request.kept)
            call.note_item()
        if message[0] == protocol.ITEM:
            call.source.messages.append((message[2], self._mapped(worker, *message[2:])))
        elif message[0] == protocol.RING:
            call.source.add_ring(worker.handle.channel.segments().receive_descriptors(1)[0])
        self._owner.effects.append((call.changed.notify,))

    def split(self, call: Call, then: Callable[[list[Any]], object]) -> None:
        """See `Batches.split`. The call's flag has been set."""
        for worker in self._scheduler.workers:
            if ticket := next((key for key, each in worker.sent.items() if each is call), None):
                handle = worker.handle
                handle.flag(ticket, call.flag[0])
                entries = journal.read(handle.journal, ticket)
                while not handle.on_hold and ticket in worker.sent:
                    if not self.read(worker):  # so no reply had been sent
                        if handle.connected:
                            self.after_events(handle, (then, journal.values(entries)))
                        return
                return

    def recover_batches(self, worker: WorkerState) -> None:
        """The worker has died."""
        for ticket, call in worker.sent.items():
            if isinstance(call, Part) and call.options.is_batch:
                call.earlier = journal.values(journal.read(worker.handle.journal, ticket)), 0.0

    def resume(self, worker: WorkerState) -> None:
        if worker.handle.on_hold:
            worker.handle.on_hold = False
            self._poller.watch_channel(worker)

    def queue_event(self, handle: WorkerHandle, action: Action) -> None:
        serial = handle.events.serial
        serial.actions.append(action)
        if len(serial.actions) == 1:
            self._owner.effects.append((background.submit, serial.run))

    def after_events(self, handle: WorkerHandle | None, effect: Effect) -> None:
        """Note an effect that must follow the events which the worker has sent so far."""
        if handle and handle.events.serial.actions:
            self.queue_event(
                handle, partial(self._owner.run_event, lambda: self._owner.effects.append(effect))
            )
        else:
            self._owner.effects.append(effect)


def _end_opened(call: Call, outcome: object) -> None:
    try:
        outcome = outcome.open() if type(outcome) is Reply else outcome
    except BaseException as error:
        outcome = call.failure(deliverable(error))
    call.end(outcome)
