"""Moving calls from a pool's queue to its workers, and their replies back.

Everything here runs under the supervisor's lock, never blocks, and runs no users' code.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from towline.executors.core import background
from towline.executors.core.call import Call
from towline.executors.core.current import STOP
from towline.executors.core.invoke import deliverable
from towline.executors.core.task import DONE, RUNNING
from towline.executors.process import channel as words
from towline.executors.process import policy
from towline.executors.process.channel import FAILED, PICKLED, PLAIN, RUN, Message
from towline.executors.process.child import Handle, Life
from towline.executors.remote.pickling import LARGE, Parcel
from towline.executors.remote.request import Order, Reply, SharedFunction
from towline.guards.errors import TowlineError, describe

if TYPE_CHECKING:
    from towline.executors.process.supervisor import Supervisor

_TRIM_AFTER = 20.0  # idle seconds before a worker's segments are given back
SERVING = Life.SERVING


class Dispatcher:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._pool = supervisor.pool
        self._queue = supervisor.pool._queue
        self._workers = supervisor.workers
        self._write = supervisor.switchboard.write
        self._cost = policy.AHEAD
        self.idle: list[Handle] = []  # the newest is used first, so the oldest can time out

    # Outward.

    def dispatch(self) -> None:
        queue, idle = self._queue, self.idle
        depth = policy.depth(self._cost)
        while idle and (waiting := len(queue)):
            self._feed(idle.pop(), min(depth, -(-waiting // self._pool._size)))
        if not queue:
            return
        self._supervisor.crew.want_workers()
        if depth > 1:
            for worker in self._workers:
                held = len(worker.sent)
                if 0 < held <= depth // 2 and worker.life is SERVING and not worker.stalled:
                    self._feed(worker, min(depth - held, len(queue) // self._pool._size))

    def _feed(self, worker: Handle, most: int) -> None:
        calls: list[Call[Any]] = []
        while len(calls) < most and (call := self._queue.take()):
            order: Order = call._ticket
            large = type(order.arguments) is Parcel or self._needs_large_function(worker, order)
            if (calls or worker.sent) and (large or order.mode or call._options.priority):
                self.requeue([call])  # it must not wait behind another
                break
            if large:
                background.errands.do(partial(self._load, worker, call))
                worker.life, order.landed = Life.LOADING, True
                return
            calls.append(call)
        if calls:
            self._send(worker, calls)
        elif not worker.sent:
            self.idle.append(worker)

    @staticmethod
    def _needs_large_function(worker: Handle, order: Order) -> bool:
        shared = order.function
        if type(shared) is not SharedFunction:
            return False
        return type(shared.wire) is Parcel and shared.key not in worker.functions

    def _send(self, worker: Handle, calls: list[Call[Any]], arguments: Any = None) -> None:
        if not worker.sent:
            worker.progress = monotonic()
        messages: list[Message] = []
        try:
            for ticket, call in zip(worker.issue(calls), calls, strict=True):
                order: Order = call._ticket
                function: Any = order.function
                if type(function) is SharedFunction:
                    if function.key not in worker.functions:
                        worker.functions.add(function.key)
                        messages.append((words.KEEP, function.key, function.wire))
                    function = function.key
                if call._flag[0]:
                    worker.flag(ticket, call._flag[0])
                wire = arguments or order.arguments
                messages.append((RUN, ticket, function, order.state, wire, order.mode, order.brief))
            self._write(worker, messages)
        except BaseException:  # Ctrl-C in a launching thread: the frame may be torn
            worker.kill_group()
            raise
        if len(worker.sent) > 1:
            self._supervisor.review_at(worker.progress + policy.STALL)

    def _load(self, worker: Handle, call: Call[Any]) -> None:
        """On a helper thread, without the lock: copy a large call into shared memory."""
        order: Order = call._ticket
        function = arguments = error = None
        try:
            dock = worker.channel.open_dock()
            if isinstance(order.function, SharedFunction) and self._needs_large_function(
                worker, order
            ):
                function = words.KEEP, order.function.key, dock.load(order.function.parcel)
            if isinstance(order.arguments, Parcel):
                arguments = dock.load(order.arguments)
        except Exception as cause:
            text = f"the task's arguments cannot be put in shared memory ({describe(cause)})"
            error = TowlineError(text)
            error.__cause__ = cause
        self._supervisor.act(partial(self._loaded, worker, call, function, arguments, error))

    def _loaded(
        self,
        worker: Handle,
        call: Call[Any],
        function: Message | None,
        arguments: Any,
        error: Exception | None,
    ) -> None:
        if call._state == DONE:  # an audit has ended it
            return
        call._ticket.landed = False
        if worker.life is Life.LOADING and error and isinstance(error.__cause__, ConnectionError):
            worker.kill_group()  # it has died unnoticed, or can no longer be reached
            self._supervisor.crew.let_go(worker)
        if worker.life is not Life.LOADING:
            self.requeue([call])
            return
        worker.life = SERVING
        self._trim_later(worker)
        if function:
            worker.functions.add(function[1])
            self._write(worker, [function])
        if call._state == RUNNING and error is None:
            self._send(worker, [call], arguments)
            return
        if arguments:
            void = RUN, worker.void_ticket(), None, b"", arguments, 0, None
            self._write(worker, [void])
        call._end(error and call._failure(error))
        self.idle.append(worker)

    def _trim_later(self, worker: Handle) -> None:
        worker.trim_at = monotonic() + _TRIM_AFTER
        self._supervisor.review_at(worker.trim_at)

    # Back to the queue.

    def requeue(self, calls: Iterable[Call[Any]]) -> None:
        self._queue.put_back([call for call in calls if call._unclaim()][::-1])

    def recall(self, worker: Handle) -> None:
        calls = worker.recall()
        self.requeue(calls)
        if calls and not worker.sent:
            self.rest(worker)

    def recall_ahead(self) -> None:
        """Take back what was sent ahead, for a call that outranks it."""
        for worker in self._workers:
            if len(worker.sent) > 1:
                self.recall(worker)

    def _holder(self, call: Call[Any]) -> Handle | None:
        return next((worker for worker in self._workers if call in worker.sent.values()), None)

    def withdraw(self, call: Call[Any]) -> None:
        if worker := self._holder(call):
            self.recall(worker)

    def forget(self, key: int) -> None:
        """A loop has ended, so workers can drop its function."""
        for worker in self._workers:
            if key in worker.functions:
                worker.functions.remove(key)
                self._write(worker, [(words.FORGET, key)])

    def signal(self, call: Call[Any]) -> None:
        if (worker := self._holder(call)) and (ticket := worker.ticket_of(call)):
            worker.flag(ticket, call._flag[0])

    def interrupt(self, call: Call[Any], kill: bool) -> None:
        worker = self._holder(call)
        if worker is None:
            return
        self.recall(worker)
        # If a later call has started, this one is over and its reply is on the way.
        if worker.sent and next(reversed(worker.sent.values())) is call:
            worker.flag(next(reversed(worker.sent)), STOP)
            if worker.life is SERVING:
                worker.life = Life.STOPPING
            if kill and self._pool._kill_after is not None and worker.kill_at is None:
                worker.kill_at = monotonic() + self._pool._kill_after
                self._supervisor.review_at(worker.kill_at)

    # Inward.

    def rest(self, worker: Handle) -> None:
        """The worker owes nothing any more."""
        worker.stalled = False
        if worker.life is Life.STOPPING:
            worker.life, worker.kill_at = SERVING, None
        if worker.life is SERVING:
            self.idle.append(worker)
            if self._pool._idle_timeout is not None:
                self._supervisor.review_at(worker.progress + self._pool._idle_timeout)

    def receive(self, worker: Handle, messages: list[Message]) -> None:
        """If one message cannot be taken in, the others still are, and then this raises."""
        replied, fault = False, None
        for message in messages:
            kind = message[0]
            try:
                if PLAIN <= kind <= FAILED:
                    _, ticket, wire, began, ended = message
                    call = worker.take(ticket)
                    call._started = began
                    self._cost = policy.next_cost(self._cost, ended - began)
                    replied = True
                    if kind == PLAIN and not worker.courier.steps:
                        call._end(wire)
                    else:
                        self._deliver(worker, call, kind, wire)
                else:
                    self._hear(worker, message)
            except BaseException as error:
                fault = fault or error
                if kind == words.REPORT:  # later items would take this one's place
                    break
        if fault:
            raise fault
        if replied:
            worker.progress, worker.stalled = monotonic(), False
            if not worker.sent:
                self.rest(worker)
            elif len(worker.sent) > 2 * policy.depth(self._cost):
                self.recall(worker)

    def _hear(self, worker: Handle, message: Message) -> None:
        kind = message[0]
        if kind == words.HOME:
            worker.courier.carry(message[2], worker.sent.get(message[1]))
            if len(worker.courier.steps) > policy.BACKLOG and worker.life is not Life.LEAVING:
                self._supervisor.switchboard.hold(worker)
        elif kind == words.STARTED:
            worker.sent[message[1]]._start_clock()
        elif kind == words.REPORT:
            wire = self._unload(worker, message[2], message[3])
            worker.sent[message[1]]._report((message[2], wire))
        elif kind == words.RELEASED:
            worker.channel.open_dock().released(message[1])
        else:
            self._supervisor.crew.hear(worker, message)

    def _unload(self, worker: Handle, kind: int, wire: Any) -> Any:
        if kind != PICKLED or type(wire) is bytes:
            return wire
        self._trim_later(worker)
        return worker.channel.open_dock().unload(wire)

    def _deliver(self, worker: Handle, call: Call[Any], kind: int, wire: Any) -> None:
        wire = self._unload(worker, kind, wire)
        order, reply = call._ticket, Reply(call, kind, wire)
        # An error is unpickled now, to be counted and logged; a long pickle, to spare the loop.
        long = kind == PICKLED and type(wire) is not bytes and _pickle_size(wire) >= LARGE
        if kind == FAILED or long:
            worker.courier.after(partial(background.errands.do, partial(_open, call, reply)))
        else:
            worker.courier.after(partial(call._end, wire if kind == PLAIN else reply))
        order.landed = True


def _open(call: Call[Any], reply: Reply) -> None:
    try:
        outcome = reply.open()
    except BaseException as error:
        outcome = call._failure(deliverable(error))
    call._end(outcome)


def _pickle_size(cargo: Any) -> int:
    return int(cargo.parts[0].nbytes) if cargo.parts else 0
