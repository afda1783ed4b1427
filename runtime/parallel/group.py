"""`Group`: a task made of many calls, which stop together.

Its bookkeeping is done in *updates*, which a `Serial` runs one at a time, on whichever thread
brings the first. So nobody waits for a lock, and one may cause others. They may run users' code.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from towline import pools, shutdown
from towline.executors.core import background, interrupts
from towline.executors.core.admission import PoolState, ShutDown
from towline.executors.core.backend import Backend
from towline.executors.core.call import Part
from towline.executors.core.current import callers_loop, current_scope, start_in_scope
from towline.executors.core.options import Options
from towline.executors.core.outcome import Failure, Site, deliverable, note_also, pass_on_notes
from towline.executors.core.serial import Serial
from towline.executors.core.state import DONE, RUNNING, TaskState
from towline.executors.core.task import Task
from towline.executors.loops.interface import Action, EventLoop
from towline.guards.context.snapshot import fresh_copy, snapshot
from towline.guards.errors import TaskCancelled

_MOST_NOTES = 10


class Group(TaskState):
    spares_workers = True  # its first error kills no worker
    callers_loop: EventLoop | None = None  # for its parts with `on="loop"`

    def __init__(self, target: pools.Target, options: Options, site: Site) -> None:
        super().__init__(snapshot(), options, site)
        self._target, self.pool = target, target.pool
        self.calls: dict[TaskState, Any] = {}  # those under way, each with the subclass's tag
        self.script_globals: dict[str, Any] | None = None
        self.process_state = self.pool.backend.process_state()
        self._updates = Serial()
        self._backing_off: set[TaskState] = set()
        self._due: deque[tuple[TaskState, Action]] = deque()  # their backoff is over
        self._further_errors = 0

    # What a kind of group provides. All are called within an update.

    def advance(self) -> None:
        """Start what can start, or `end` if all is done."""
        raise NotImplementedError

    def collect(self, tag: Any, call: Any) -> None:
        """Take in a call that is done."""
        raise NotImplementedError

    def locate(self, tag: Any, error: BaseException) -> None:
        """Add a note that says which part failed."""

    def reaped(self, call: TaskState) -> None:
        """A call is done, whether or not the group still wants its outcome."""

    def fail_with_the_rest(self) -> None:
        """It has stopped and is about to end: call `fail_with` on the errors that it has kept."""

    def fit_to_pool(self) -> None:
        """Before any call is under way, the pool has been replaced, perhaps by another kind."""

    def backends(self) -> Sequence[Backend]:
        """Of the pools that its calls run on. Any thread may ask."""
        return (self.pool.backend,)

    # Starting.

    def join_pool(self) -> None:
        while True:
            try:
                return self.pool.add_group(self)
            except ShutDown:
                if not self._target.follow_name():
                    raise
                self.pool = self._target.pool
                self.process_state = self.process_state or self.pool.backend.process_state()
                self.fit_to_pool()

    def launch(self) -> Task[Any]:
        self.begin()
        if pools.exiting:
            shutdown.finish_late(self)
        return Task(self)

    def begin(self) -> None:
        self.callers_loop = callers_loop(self.loop)
        start_in_scope(self, Group._begin)

    def _begin(self) -> None:
        try:
            self.join_pool()
            self.claim()
            self.start_clock()
            self.update()
        except Exception:
            self.cancel()
            raise
        except BaseException:
            interrupts.recover(self.cancel)
            raise

    def freeze_globals(self) -> None:
        """Calls that are packed later are to see the script's globals as they are now."""
        from towline.executors.remote import main_module

        self.script_globals = main_module.namespace().copy()

    def spawn(
        self,
        tag: Any,
        pool: PoolState,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Options,
        request: object = None,
    ) -> Part:
        call = Part(self, pool, fn, args, kwargs, fresh_copy(self.snapshot), options)
        call.request, call.script_globals = request, self.script_globals
        call.process_state = self.process_state
        if options.backoff:
            call.on_backoff = self._begin_backoff
        if pool.backend.on_loop:
            call.loop = self.callers_loop
        if timer := self.timer:
            call.group_deadline = timer.when
        start = partial(pool.submit, call, True)
        # The group may end before a part that it abandons, but the scope must not.
        if not options.wait and (scope := self.snapshot[0].get(current_scope)):
            start = partial(scope.start, call, partial(pool.submit, admitted=True))
        self.adopt(tag, call, start)
        if self.phase > RUNNING:  # another thread has stopped the group, and may have missed it
            call.cancel()
        return call

    def adopt(self, tag: Any, call: TaskState, start: Action) -> None:
        # Subscribed first and recorded last, so that after Ctrl-C no call is waited for in vain.
        call.subscribe(partial(self.reap_soon, call))
        start()
        self.calls[call] = tag

    # Calls that wait to be retried. They make room for others, and then wait for room themselves.

    def backing_off(self) -> int:
        return len(self._backing_off)

    def active_calls(self) -> int:
        return len(self.calls) - len(self._backing_off)

    def has_room(self, limit: float) -> bool:
        """Whether a new call may start, once the retries that are due have."""
        while self.phase == RUNNING and len(self.calls) - len(self._backing_off) < limit:
            if not self._due:
                return True
            call, resume = self._due.popleft()
            self._backing_off.discard(call)
            resume()
        return False

    def _begin_backoff(self, call: TaskState, resume: Action) -> Action:
        self.update(partial(self._backing_off.add, call))
        return partial(self.update, partial(self._due.append, (call, resume)))

    # Updates.

    def update(self, action: Action | None = None) -> None:
        """Run `action` and then `advance`: now, or after the update that is running."""
        self._updates.actions.append(partial(self._apply, action))
        self._updates.run()

    def update_later(self, action: Action) -> None:
        """Leave `action` to the next update, which the caller must see to."""
        self._updates.actions.append(partial(self._apply, action))

    def update_soon(self, action: Action | None = None) -> None:
        """The same, for a thread that may not be allowed to run users' code."""
        background.call_unless_service(partial(self.update, action))

    def _apply(self, action: Action | None) -> None:
        try:
            if action:
                action()
            if self.phase == RUNNING and len(self._updates.actions) == 1:  # else the last one will
                self.advance()
        except BaseException as error:
            on_main_thread = threading.current_thread() is threading.main_thread()
            if on_main_thread and not isinstance(error, Exception):  # the update is half done
                self.cancel()
                raise
            self.fail_with(deliverable(error))
        if RUNNING < self.phase < DONE and not self.calls:
            self.fail_with_the_rest()
            self.end(None)

    def reap_soon(self, call: TaskState) -> None:
        """On any thread: `call` is done."""
        self.update_soon(partial(self.reap, call))

    def reap(self, call: TaskState) -> None:
        if call not in self.calls:
            return
        tag = self.calls.pop(call)
        self._backing_off.discard(call)
        self.reaped(call)
        if self.phase == RUNNING:
            self.collect(tag, call)
        elif type(outcome := call.own_failure or call.open()) is Failure:
            self.locate(tag, outcome.error)
            self.fail_with(outcome.take())

    def fail_with(self, error: BaseException) -> None:
        """The first error stops the group. Further ones become its notes."""
        if self.phase == RUNNING:
            for call in self.calls if self.spares_workers else ():
                call.options = call.options.replace(kill=False)
            if self.stop(self.failure(error)):
                return
        first = self.outcome
        if type(first) is not Failure or error is first.error:
            return
        if isinstance(error, TaskCancelled):
            pass_on_notes(first.error, error)
            return
        self._further_errors += 1
        if isinstance(first.error, TaskCancelled) or self._further_errors > _MOST_NOTES:
            self.keep_for_scope(error)  # since no note of it will be read
        if self._further_errors <= _MOST_NOTES:
            note_also(first.error, error)

    # As a `TaskState`.

    def interrupt(self) -> None:
        self._cancel_calls()  # at once, so that nothing queued starts after `cancel` returns
        self.update_soon(self._cancel_calls)

    def _cancel_calls(self) -> None:
        for call in reversed(self.calls.copy()):
            call.cancel()

    def cancel(self) -> bool:
        if self.phase > RUNNING:
            self.allow_kill()
        return super().cancel()

    def allow_kill(self) -> None:
        for call in self.calls.copy():
            call.allow_kill()

    def retire(self) -> object:
        self.pool.remove_group(self)
        references, self.script_globals = self.script_globals, None
        return references

    def queued_calls(self) -> Iterator[TaskState]:
        while self.phase == RUNNING:
            queued = next((call for call in self.calls.copy() if call.queued_calls()), None)
            if queued is None:
                return
            yield queued

    def expect_waiter(self, loop: EventLoop | None) -> bool:
        for backend in self.backends():
            backend.expect_waiter(None)
        return False

    def check_blocking(self) -> None:
        for backend in self.backends():
            backend.check_blocking()
            if backend.on_loop:  # which may have no call of this group yet
                from towline.executors.loop_pool import check_not_on

                check_not_on(self.callers_loop)

    def pool_grew(self) -> None:
        self.update()

    def promote(self, depth: int) -> None:
        if not self.needed or depth > self.depth:
            super().promote(depth)
            self.update_soon(self._promote_calls)  # in an update, so that no new call is missed

    def _promote_calls(self) -> None:
        for call in self.calls:
            call.promote(self.depth)

    def hold_shutdown(self) -> Action | None:
        return self.pool.hold_shutdown()
