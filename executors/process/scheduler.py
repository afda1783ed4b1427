"""The scheduler: which worker gets which call, when workers start and stop, and crash recovery.

It does no I/O, takes no lock of its own, and runs no users' code. Events come in as method calls.
The answer is in `commands`, which the supervisor carries out before it brings another event, and
`review` is due at `next_review`.

Short calls are *sent ahead*, so that many share one write. Those that have not started are recalled
when they are cancelled, outranked or stuck behind a long call, and when their worker dies.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from towline.executors.core.call import Call
from towline.executors.core.current import STOP
from towline.executors.core.queue import CallQueue
from towline.executors.core.state import DONE, QUEUED, RUNNING
from towline.executors.process import policy, protocol
from towline.executors.process.commands import (
    Command,
    Drop,
    End,
    Flag,
    Kill,
    Load,
    Log,
    Lose,
    Phase,
    Problem,
    ProcessRequest,
    Recall,
    Send,
    Start,
    Trim,
    Warn,
    WorkerState,
)
from towline.executors.process.protocol import BATCH, RUN, Manifest, ToWorker
from towline.executors.remote.payload import Payload
from towline.executors.remote.request import SharedFunction
from towline.guards.errors import TowlineError, WorkerCrashed, describe
from towline.guards.settings.sending import difference

STARTING, SERVING, LOADING, CANCELLING, LEAVING = Phase


class Scheduler:
    def __init__(self, queue: CallQueue, limits: policy.Limits, clock: Callable[[], float]) -> None:
        self._queue, self._limits, self._clock = queue, limits, clock
        self.commands: deque[Command] = deque()
        self.next_review = 0.0
        self.workers: list[WorkerState] = []
        self.idle: list[WorkerState] = []  # the newest is used first, so the oldest can time out
        self.garbage: list[object] = []  # dropping these may run finalizers, so others do that
        self.closed = False
        self.wanted = 0  # workers to start although no call is waiting for them
        self.start_problem: Problem | None = None
        self.asleep_from = 0.0  # when the newest idle worker will have stopped polling
        self.cost = policy.STALL  # seconds that a call has lately taken
        self._failed_starts = 0
        self._has_warned = False
        self._no_starts_before = self._garbage_due = 0.0

    def review_at(self, when: float) -> None:
        if when < self.next_review:
            self.next_review = when

    def discard(self, references: object) -> None:
        if not self.garbage:
            self._garbage_due = self._clock() + policy.LINGER
            self.review_at(self._garbage_due)
        self.garbage.append(references)

    # Sending calls.

    def dispatch(self) -> None:
        """Calls have been queued, or workers have come free."""
        queue, idle, size = self._queue, self.idle, self._limits.size
        limit = policy.most_sent(self.cost)
        while idle and (waiting := len(queue)):
            self._feed(worker := idle.pop(), min(limit, -(-waiting // size)))
            if waiting == 1 and worker.sent:  # whoever has queued another since then dispatches too
                return
        if not queue:
            return
        if len(self.workers) < size:
            self.review_at(self._no_starts_before)
        if limit > 1:
            for worker in self.workers:
                held = len(worker.sent)
                if 0 < held <= limit // 2 and worker.phase is SERVING and not worker.stalled:
                    self._feed(worker, min(limit - held, len(queue) // size))

    def expect_call(self) -> None:
        """A call is being packed. An empty frame wakes its worker in the meantime."""
        if self.idle and self._limits.polls:
            self.commands.append(Send(self.idle[-1], [], []))
        self.asleep_from = math.inf  # until the next reply

    def assign(self, call: Call) -> tuple[Any, ...] | None:
        """Fast path for a new call, which saves the queue and the commands: the message for it.

        `None` if the call must be queued. Else the worker is the one that was newest in `idle`.
        """
        request, worker = call.request, self.idle[-1]
        function, arguments, state = request.function, request.arguments, request.state
        if (
            request.settings is not worker.settings
            or state is not worker.state
            or type(arguments) is Payload
            or (
                type(function) is SharedFunction
                and (function := function.key) not in worker.functions
            )
            or self._queue.has_entries()
            or call.flag[0]
            or not call.claim()
        ):
            return None
        ticket = worker.last_ticket = worker.last_ticket + 1
        del self.idle[-1]
        worker.sent[ticket], worker.progress = call, call.created
        mode = call.options.from_start or (call.options.is_batch and BATCH)
        recording, limits = request.recording, request.limits
        return RUN, ticket, function, None, request.changes, arguments, mode, recording, limits

    def _feed(self, worker: WorkerState, most: int) -> None:
        calls: list[Call] = []
        while len(calls) < most and (call := self._queue.pop()):
            if not call.claim():
                self.discard(call)
                continue
            request: ProcessRequest = call.request
            function = request.function
            if not (
                type(function) is SharedFunction
                and type(function.wire) is Payload
                and function.key not in worker.functions
            ):
                function = None
            large = function or type(request.arguments) is Payload
            if (calls or worker.sent) and (
                large or call.options.from_start or call.options.priority
            ):
                self._requeue([call])  # it must not wait behind another
                break
            if large:
                self.commands.append(Load(worker, request, function))
                worker.phase, worker.loading = LOADING, call
                return
            calls.append(call)
        if calls:
            self._send(worker, calls)
        elif not worker.sent:
            self.idle.append(worker)

    def _send(self, worker: WorkerState, calls: list[Call], loaded: Manifest | None = None) -> None:
        if not worker.sent:
            worker.progress = self._clock()
        tickets: list[int] = []
        messages: list[ToWorker] = []
        settings, state = worker.settings, worker.state
        for call in calls:
            ticket = worker.last_ticket = worker.last_ticket + 1
            request: Any = call.request
            function = request.function
            if type(function) is SharedFunction:
                if function.key not in worker.functions:
                    worker.functions.add(function.key)
                    messages.append((protocol.KEEP, function.key, function.wire))
                function = function.key
            if request.settings is not settings:
                messages.append((protocol.SETTINGS, difference(settings, request.settings)))
                settings = request.settings
            if call.flag[0]:
                self.commands.append(Flag(worker, ticket, call.flag[0]))
            new_state, state = None if request.state is state else request.state, request.state
            tickets.append(ticket)
            arguments = loaded or request.arguments
            mode = call.options.from_start or (call.options.is_batch and BATCH)
            parts = new_state, request.changes, arguments, mode, request.recording, request.limits
            messages.append((RUN, ticket, function, *parts))
            worker.sent[ticket] = call
        send, worker.settings, worker.state = Send(worker, tickets, messages), settings, state
        self.commands.append(send)  # with no call in between, at which Ctrl-C could strike
        if len(worker.sent) > 1:
            self.review_at(worker.progress + policy.STALL)

    def loaded(
        self,
        worker: WorkerState,
        function: Manifest | None,
        arguments: Manifest | None,
        error: Exception | None,
    ) -> None:
        call, worker.loading = worker.loading, None
        if call is None:  # the worker has died
            return
        if worker.phase is LOADING and isinstance(error, ConnectionError):  # it has died unnoticed
            self.kill(worker)
        if worker.phase is not LOADING:
            self._requeue([call])
            return
        worker.phase = SERVING
        self.used_shared_memory(worker)
        if function:  # whatever has been loaded must be received, so that its segment is released
            key = call.request.function.key
            worker.functions.add(key)
            self.commands.append(Send(worker, [], [(protocol.KEEP, key, function)]))
        if call.phase == RUNNING and error is None:
            self._send(worker, [call], arguments)
            return
        if arguments:  # with no ticket, it is not run
            self.commands.append(
                Send(worker, [], [(RUN, 0, None, None, [], arguments, False, None, None)])
            )
        problem = None
        if isinstance(error, TowlineError):  # from the part of its pickling that was put off
            problem = Problem(TowlineError, str(error), error.__cause__)
        elif error:
            text = f"the task's arguments cannot be put in shared memory ({describe(error)})"
            problem = Problem(TowlineError, text, error)
        self._end(worker, call, problem)
        self._mark_idle(worker)

    def used_shared_memory(self, worker: WorkerState) -> None:
        worker.trim_at = self._clock() + policy.TRIM_AFTER
        self.review_at(worker.trim_at)

    def forget(self, key: int) -> None:
        """A loop has ended, so workers can drop its function."""
        for worker in self.workers:
            if key in worker.functions:
                worker.functions.remove(key)
                self.commands.append(Send(worker, [], [(protocol.FORGET, key)]))

    # Replies.

    def replied(self, worker: WorkerState, ticket: int, seconds: float) -> None:
        """The supervisor ends the call itself."""
        sent = worker.sent
        sent[ticket].request.ending = True
        del sent[ticket]
        self.cost = policy.next_cost(self.cost, seconds)
        worker.progress, worker.stalled = self._clock(), False
        if not sent:
            self.asleep_from = worker.progress + policy.POLL_AFTER_REPLY
            self._mark_idle(worker)

    def check_sent_ahead(self, worker: WorkerState) -> None:
        """After some replies: calls may have become too long to wait behind each other."""
        if len(worker.sent) > 2 * policy.most_sent(self.cost):
            self.commands.append(Recall(worker))

    def _mark_idle(self, worker: WorkerState) -> None:
        """The worker owes nothing any more."""
        worker.stalled = False
        if worker.phase is CANCELLING:
            worker.phase, worker.kill_at = SERVING, None
        if worker.phase is SERVING:
            self.idle.append(worker)
            if self._limits.idle_timeout is not None:
                self.review_at(worker.progress + self._limits.idle_timeout)

    # Taking calls back.

    def flag_changed(self, call: Call) -> None:
        for worker in self.workers:
            if call not in worker.sent.values():
                continue
            if call.flag[0] == STOP:
                self.commands.append(Recall(worker))
            else:
                ticket = next(ticket for ticket, each in worker.sent.items() if each is call)
                self.commands.append(Flag(worker, ticket, call.flag[0]))

    def withdraw(self, call: Call) -> None:
        self.commands += [Recall(w, call) for w in self.workers if call in w.sent.values()]

    def outranked(self) -> None:
        """A call with a high priority has been queued."""
        self.commands += [Recall(worker) for worker in self.workers if len(worker.sent) > 1]

    def recalled(self, worker: WorkerState, tickets: list[int], withdrawn: Call | None) -> None:
        self._requeue([worker.sent.pop(ticket) for ticket in tickets], withdrawn)
        if not worker.sent:
            if tickets:
                self._mark_idle(worker)
            return
        # All that are left have started, so all but the last are over.
        ticket, call = next(reversed(worker.sent.items()))
        if call.phase > RUNNING:
            self.commands.append(Flag(worker, ticket, STOP))
            if worker.phase is SERVING:
                worker.phase = CANCELLING
            kill_after = self._limits.kill_after
            if call.options.kill and kill_after is not None and worker.kill_at is None:
                worker.kill_at = self._clock() + kill_after
                self.review_at(worker.kill_at)

    def _requeue(self, calls: Iterable[Call], withdrawn: Call | None = None) -> None:
        back = []
        for call in calls:
            if not call.unclaim():
                self._end(None, call, None)
            elif call is not withdrawn:
                back.append(call)
        self._queue.put_back(back)

    def _end(self, worker: WorkerState | None, call: Call, problem: Problem | None) -> None:
        request = call.request
        self.commands.append(End(worker, call, problem if call.phase == RUNNING else None))
        if request:
            request.ending = True

    # Starting workers.

    def warm_up(self, count: int) -> None:
        self.start_problem, self.wanted = None, count
        self.review_at(0)

    def is_warm(self) -> bool:
        starting = self.wanted or any(not worker.was_ready for worker in self.workers.copy())
        return bool(self.start_problem) or not starting

    def _start_workers(self, now: float) -> None:
        starting = sum(worker.phase is STARTING for worker in self.workers)
        wanted = max(len(self._queue) - starting - len(self.idle), self.wanted)
        free = set(range(self._limits.size)) - {worker.index for worker in self.workers}
        if wanted and free and not self.closed and now < self._no_starts_before:
            self.review_at(self._no_starts_before)
            return
        for index in sorted(free)[: 0 if self.closed else wanted]:
            self.workers.append(worker := WorkerState(index))
            self.commands.append(Start(worker))
        self.wanted = 0

    def spawned(self, worker: WorkerState) -> None:
        worker.progress = self._clock()
        if worker.phase is LEAVING:  # the pool has closed in the meantime
            self.kill(worker)

    def spawn_failed(self, worker: WorkerState, error: Exception) -> None:
        self.workers.remove(worker)
        if self.closed:
            self.review_at(0)
        if type(error) is WorkerCrashed:  # its template could not start
            self._cannot_start(str(error), error.__cause__)
        else:
            self._cannot_start(describe(error), error)

    def ready(self, worker: WorkerState) -> None:
        worker.start_seconds = self._clock() - worker.progress
        worker.was_ready, worker.progress = True, self._clock()
        self._failed_starts = 0
        if worker.phase is STARTING:
            worker.phase = SERVING
            self._mark_idle(worker)

    def init_failed(self, worker: WorkerState, error: Any, reason: str) -> None:
        self.leaving(worker)
        self._cannot_start(reason, error)
        worker.was_ready = True  # so that its death is not taken for a second failure

    def _cannot_start(self, reason: str, cause: object) -> None:
        text = f"pool {self._limits.name!r} cannot start a worker: {reason}"
        problem = self.start_problem = Problem(WorkerCrashed, text, cause)
        self.wanted = self._failed_starts = 0
        if any(worker.was_ready and worker.phase is not LEAVING for worker in self.workers):
            self._no_starts_before = self._clock() + policy.BACK_OFF
            self.commands.append(Log(problem))
            return
        while call := self._queue.pop():
            self._end(None, call, problem) if call.claim() else self.discard(call)

    # Stopping workers.

    def close(self) -> None:
        self.closed = True
        self.review_at(0)

    def limit_reached(self, worker: WorkerState) -> None:
        """It has reached a limit, and takes no more calls."""
        self.leaving(worker)
        self.commands.append(Recall(worker))

    def outdated(self, worker: WorkerState, ticket: int) -> None:
        """It has taken this ticket, but has a module that the application has reloaded."""
        self.leaving(worker)
        self._requeue([worker.sent.pop(ticket)])

    def retire_idle(self) -> None:
        for worker in self.idle.copy():
            self._dismiss(worker)

    def leaving(self, worker: WorkerState) -> None:
        if worker.phase is LEAVING:
            return
        worker.phase = LEAVING
        if worker in self.idle:
            self.idle.remove(worker)
        worker.kill_at = min(worker.kill_at or math.inf, self._clock() + policy.EXIT_GRACE)
        self.review_at(0)

    def kill(self, worker: WorkerState) -> None:
        self.leaving(worker)
        worker.kill_at = None
        self.commands.append(Kill(worker))

    def _warn_of_slow_start(self, worker: WorkerState) -> None:
        if worker.start_seconds > policy.SLOW_START and not self._has_warned:
            self._has_warned, limits = True, self._limits
            text = (
                f"pool {limits.name!r} killed a worker that took {worker.start_seconds:.1f} s to "
                f"start, since a task ran on for {limits.kill_after} s after its cancellation or "
                "timeout. Move the loading to the pool's `preload`, so that workers come back at "
                "once, or raise its `kill_after`, so that such tasks can finish"
            )
            self.commands.append(Warn(text))

    def _dismiss(self, worker: WorkerState) -> None:
        self.commands.append(Send(worker, [], [(protocol.EXIT,)]))
        self.leaving(worker)

    def review(self) -> None:
        """Do what has come due."""
        now, self.next_review = self._clock(), math.inf

        def due(when: float | None, delay: float | None = 0) -> bool:
            if when is None or delay is None:
                return False
            if when + delay > now:
                self.review_at(when + delay)
            return when + delay <= now

        for worker in self.workers:
            idle = worker in self.idle
            if idle and (self.closed or due(worker.progress, self._limits.idle_timeout)):
                self._dismiss(worker)
            elif due(worker.kill_at) or (self.closed and worker.phase is not LEAVING):
                if worker.phase is CANCELLING and not self.closed:
                    self._warn_of_slow_start(worker)
                self.kill(worker)
            elif len(worker.sent) > 1 and not worker.stalled and due(worker.progress, policy.STALL):
                worker.stalled = True
                self.commands.append(Recall(worker))
            if due(worker.trim_at):
                worker.trim_at = None
                if worker in self.idle:
                    self.commands.append(Trim(worker))
                elif worker.phase is not LEAVING:
                    self.used_shared_memory(worker)
        if self.garbage and due(self._garbage_due):
            self.commands.append(Drop(self.garbage))
            self.garbage = []
            # Without a GIL, what this thread has made is freed only when it next runs.
            self.review_at(now + policy.LINGER)
        if len(self.workers) < self._limits.size or self.wanted:
            self._start_workers(now)

    # Crash recovery.

    def died(self, worker: WorkerState, unstarted: list[int], how: str, cause: object) -> None:
        """All that it wrote has been read, and `unstarted` are the tickets that it left."""
        self.leaving(worker)
        self.workers.remove(worker)
        self.review_at(0)
        if call := worker.loading:
            worker.loading = None
            self._requeue([call])

        def problem(call: Call) -> Problem:
            return Problem(WorkerCrashed, f"task {call.name()!r} was lost: {how}", cause)

        waiting = [worker.sent.pop(ticket) for ticket in unstarted]
        started, worker.sent = list(worker.sent.values()), {}
        self.wanted += bool(started)
        if waiting and not started and (request := waiting[0].request):
            request.deaths_before_start += 1  # perhaps it died of reading this call
            if request.deaths_before_start >= policy.TRIES:
                self._end(worker, waiting[0], problem(waiting.pop(0)))
        self._requeue(waiting)
        for call in started:
            call.started, call.request.ending = worker.progress, True
            self.commands.append(Lose(worker, call, problem(call)))
        if not worker.was_ready and not self.closed:
            self._failed_starts += 1
            self.wanted += 1
            if self._failed_starts >= policy.TRIES:
                self._cannot_start(how, None)

    def repair(self, unfinished: Iterable[Call], error: BaseException) -> None:
        """An event was cut short by `error`. Find the calls and the workers that it dropped."""
        held = {call for w in self.workers for call in (*w.sent.values(), w.loading)}
        held.update(self._queue.calls())
        for call in unfinished:
            request = call.request
            if call in held or call.phase == DONE or not request or request.ending:
                continue
            if call.phase == QUEUED:
                self._queue.put_back([call])
            elif isinstance(error, Exception):  # which might come again and again
                text = f"task {call.name()!r} was lost in this process: {describe(error)}"
                self._end(None, call, Problem(WorkerCrashed, text, error))
            else:
                self._requeue([call])
        self.idle = [w for w in self.workers if w.phase is SERVING and not w.sent]
        self.review_at(0)
