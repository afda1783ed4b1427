"""The process scheduler and the task's state machine, in seeded random orders of events.

`World` plays the supervisor, the workers and the application, with no process and no thread.
After each event it checks that no task is lost, doubled or left without a slot.
"""

import os
import random
import sys
from collections import Counter, deque
from types import SimpleNamespace

import pytest

from towline.executors.core.call import Call
from towline.executors.core.options import Options
from towline.executors.core.outcome import Failure
from towline.executors.core.queue import CallQueue
from towline.executors.core.state import ABANDONED, DONE, NO_SNAPSHOT, QUEUED, RUNNING, Counts
from towline.executors.core.waiting import Signal
from towline.executors.process import commands, policy, protocol
from towline.executors.process.commands import Phase, ProcessRequest
from towline.executors.process.scheduler import Scheduler
from towline.executors.remote.payload import Payload

SEEDS = int(os.environ.get("TOWLINE_SEEDS", "60"))
SITE = (lambda: None).__code__, 0


class Process:
    def __init__(self):
        self.booted = self.doomed = self.retired = False
        self.tickets = deque()
        self.running = None
        self.said = deque()  # what the supervisor has yet to read


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now, self.queue, self.counts, self.backend = 0.0, CallQueue(), Counts(), self
        self.size = rng.randint(1, 3)
        limits = policy.Limits("p", self.size, rng.choice([None, 0.1]), rng.choice([None, 0, 0.5]))
        self.scheduler = Scheduler(self.queue, limits, lambda: self.now)
        self.seconds = rng.choice([[1e-6], [1e-6] * 20 + [0.1], [0.1]])
        self.calls, self.starts, self.wakes, self.seen = [], Counter(), Counter(), Counter()
        self.later = []  # what background threads have yet to do
        self.ending = Counter()  # the calls that `later` will end
        self.outcomes, self.open = {}, []
        self.faults = True

    # As a call's pool and backend.

    observers, phase, changed = (), 0, Signal()

    def retire(self, call):
        pass

    def resubmit(self, call):
        call.request.ending = False
        self.queue.put_back([call])

    def signal(self, call):
        self.later.append(lambda: self.scheduler.flag_changed(call))

    def recall(self, call):
        self.scheduler.withdraw(call)
        self.run_commands()

    # As the supervisor.

    def run_commands(self):
        while self.scheduler.commands:
            command = self.scheduler.commands.popleft()
            self.seen[type(command).__name__] += 1
            match command:
                case commands.Start(worker):
                    self.later.append(lambda worker=worker: self.spawn(worker))
                case commands.Send(worker, tickets, messages):
                    worker.handle.tickets += tickets
                    worker.handle.doomed |= (protocol.EXIT,) in messages
                case commands.Load(worker):
                    error = self.maybe(OSError("full")) or self.maybe(ConnectionError())
                    manifest = None if error else (1, 0, (), [], [])
                    parts = worker, None, manifest, error
                    self.later.append(lambda parts=parts: self.scheduler.loaded(*parts))
                case commands.Recall(worker, withdrawn):
                    tickets = list(worker.handle.tickets)
                    worker.handle.tickets.clear()
                    self.scheduler.recalled(worker, tickets, withdrawn)
                case commands.Kill(worker) if worker.handle:
                    worker.handle.doomed = True
                case commands.End(_, call, problem):
                    self.end_later(call, problem and Failure(problem.kind(problem.text)))
                case commands.Lose(_, call, problem):
                    self.end_later(call, problem.kind(problem.text), Call.lose)

    def maybe(self, value):
        return value if self.faults and self.rng.random() < 0.08 else None

    def spawn(self, worker):
        if error := self.maybe(OSError("no")):
            self.scheduler.spawn_failed(worker, error)
        else:
            worker.handle = Process()
            self.scheduler.spawned(worker)

    def end_later(self, call, outcome, how=Call.end):
        def end():
            self.ending[call] -= 1
            how(call, outcome)
            if type(call.outcome) is Failure:
                call.outcome.mark_seen()

        if type(outcome) is Failure:
            outcome.mark_seen()
        self.ending[call] += 1
        self.later.append(end)

    def read(self, worker):
        while worker.handle.said:
            kind, ticket = worker.handle.said.popleft()
            if kind == "reply":
                self.end_later(worker.sent[ticket], "result")
                self.scheduler.replied(worker, ticket, self.rng.choice(self.seconds))
            elif kind == "outdated":
                self.scheduler.limit_reached(worker)
                self.run_commands()
                self.scheduler.outdated(worker, ticket)
            elif kind == "init_failed":
                self.scheduler.init_failed(worker, ("Error",), "it raised")
            else:
                getattr(self.scheduler, kind)(worker)
        self.scheduler.check_sent_ahead(worker)

    def died(self, worker):
        self.read(worker)
        self.run_commands()
        self.scheduler.died(worker, list(worker.handle.tickets), "it died", None)

    # As a worker.

    def work(self, worker):
        process = worker.handle
        if process.retired or process.doomed:
            self.died(worker)
        elif not process.booted:
            process.booted, process.retired = True, bool(self.maybe(True))
            process.said.append(("init_failed" if process.retired else "ready", None))
        elif process.running:
            if self.maybe(True):
                process.retired = True
                process.said.append(("limit_reached", None))
            process.said.append(("reply", process.running))
            process.running = None
        elif process.tickets and self.maybe(True):
            process.retired = True
            process.said.append(("outdated", process.tickets.popleft()))
        elif process.tickets:
            process.running = process.tickets.popleft()
            self.starts[worker.sent[process.running]] += 1

    # As the application.

    def launch(self):
        rng = self.rng
        options = Options(
            priority=rng.choice([0] * 12 + [1, -1]),
            retries=rng.choice([0, 0, 2]),
            on_cancel=rng.choice(["wait", "abandon"]),
        )
        call = Call(self, int, (), {}, NO_SNAPSHOT, options, SITE)
        call.request = request = ProcessRequest()
        request.function, request.state, request.changes, request.recording = b"f", b"", [], None
        request.arguments = Payload() if rng.random() < 0.08 else []
        call.subscribe(lambda: self.wakes.update([call]))
        self.calls.append(call)
        self.open.append(call)
        self.counts.unfinished[call] = None
        self.queue.add(call)
        if options.priority > 0:
            self.scheduler.outranked()

    def disturb(self):
        rng, call = self.rng, self.rng.choice(self.calls[-12:])
        workers = [worker for worker in self.scheduler.workers if worker.handle]
        action = rng.choice(
            ["cancel", "withdraw", "time_out", "abandon", "repair", "crash", "drop"]
        )
        if action == "crash" and workers:
            self.died(rng.choice(workers))
        elif action == "drop":  # as Ctrl-C can, in the middle of a dispatch
            self.queue.take() if rng.random() < 0.5 else self.queue.pop()
            self.scheduler.idle[-1:] = []
            self.scheduler.repair(list(self.counts.unfinished), KeyboardInterrupt())
        elif action == "withdraw":
            started = self.starts[call]
            if call.phase <= RUNNING and call.withdraw():
                assert not started or call.options.retries, "withdrawn, but it ran"
        elif action != "crash":
            getattr(call, action)()
        if type(call.outcome) is Failure:
            call.outcome.mark_seen()

    def proceed(self):
        """One of the things that happen by themselves."""
        rng, kind = self.rng, self.rng.random()
        workers = [worker for worker in self.scheduler.workers if worker.handle]
        if kind < 0.3 and self.later:
            self.later.pop(rng.randrange(len(self.later)))()
        elif kind < 0.7 and workers:
            self.work(rng.choice(workers))
        elif kind < 0.9 and workers:
            self.read(rng.choice(workers))
        else:
            self.now += rng.choice([0.001, 0.001, 0.02, 1 if self.faults else 0.2])
            if self.scheduler.next_review <= self.now:
                self.scheduler.review()

    def step(self, event):
        event()
        self.run_commands()
        self.scheduler.dispatch()
        self.run_commands()
        self.check()

    def check(self):
        scheduler, workers = self.scheduler, self.scheduler.workers
        held = Counter(call for w in workers for call in (*w.sent.values(), w.loading) if call)
        queued = set(self.queue.calls())
        self.open = [call for call in self.open if call.phase != DONE or self.rng.random() < 0.9]
        for call in self.open:  # those that are done are checked for a while
            places = held[call] + self.ending[call] + (call in queued)
            assert places == (call.phase != DONE), f"lost or doubled: in {places} places"
            assert (call.phase == QUEUED) == (call in queued)
            assert (call.phase != DONE) == (call in self.counts.unfinished)
            assert (call.phase >= ABANDONED) == bool(self.wakes[call])
            assert self.starts[call] <= 1 + call.options.retries, "it ran twice"
            if call.phase > RUNNING:
                assert self.outcomes.setdefault(call, call.outcome) is call.outcome is not None
        assert sum(self.counts.ended.values()) + len(self.counts.unfinished) == len(self.calls)
        assert len({w.index for w in workers}) == len(workers) <= self.size
        free = [w for w in workers if w.phase is Phase.SERVING and not w.sent]
        assert sorted(map(id, free)) == sorted(map(id, scheduler.idle)), "a slot is lost"
        assert not (queued and free), "a task waits beside a free worker"
        if queued and len(workers) < self.size:
            assert scheduler.next_review <= self.now + policy.BACK_OFF, "nobody will start a worker"

    def run(self):
        for _ in range(300):
            kind = self.rng.random()
            if kind < 0.15 or not self.calls:
                for _ in range(self.rng.choice([1, 1, 1, 8])):
                    self.step(self.launch)
            else:
                self.step(self.disturb if kind < 0.27 else self.proceed)
        self.faults = False
        self.settle(lambda: not self.counts.unfinished)
        self.now += policy.TRIM_AFTER
        self.step(self.scheduler.review)
        self.step(self.scheduler.close)
        self.settle(lambda: not self.scheduler.workers)
        return SimpleNamespace(seen=self.seen, ended=self.counts.ended)

    def settle(self, is_over):
        for _ in range(20_000):
            if is_over():
                return
            self.step(self.proceed)
        pytest.fail("it hangs")


@pytest.mark.timeout(0 if "TOWLINE_SEEDS" in os.environ else 300)
def test_no_order_of_events_loses_or_doubles_a_task_or_a_slot(monkeypatch):
    monkeypatch.setattr(policy, "SLOW_START", -1)
    seen, ended = Counter(), Counter()
    for seed in range(SEEDS):
        try:
            result = World(seed).run()
        except BaseException as error:
            error.add_note(f"With seed {seed}")
            raise
        seen += result.seen
        ended += Counter(result.ended)
    assert set(seen) == {command.__name__ for command in commands.Command.__args__}
    assert set(ended) == {"done", "failed", "cancelled"}


def test_a_task_looks_done_only_once_its_outcome_and_its_count_are_in_place():
    """Without a GIL, another thread may look between any two lines of a transition."""
    world, views = World(0), set()
    world.launch()
    (call,) = world.calls

    def look(*_):
        views.add((call.is_done(), call.outcome, bool(world.counts.unfinished)))
        return look

    tracer = sys.gettrace()
    sys.settrace(look)
    try:
        call.end("result")
    finally:
        sys.settrace(tracer)
    assert {view for view in views if view[0]} == {(True, "result", False)}


@pytest.mark.parametrize("event", ["_requeue", "_mark_idle", "_end"])
def test_the_checks_notice_a_scheduler_that_forgets(monkeypatch, event):
    monkeypatch.setattr(Scheduler, event, lambda *_: None)
    with pytest.raises(AssertionError, match="lost"):
        for seed in range(20):
            World(seed).run()
