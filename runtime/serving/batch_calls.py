"""The three kinds of call behind `batched`.

A `Member` is the user's task. The pool counts it, but no backend sees it. A `Batch` is what the
backend runs for several members. A `Turn` only keeps a place for a batch in a busy pool's queue.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from towline.executors.core import background
from towline.executors.core.admission import PoolState
from towline.executors.core.call import Call, Part
from towline.executors.core.invoke import NO_KEYWORDS
from towline.executors.core.options import Options
from towline.executors.core.outcome import Failure, deliverable
from towline.executors.core.state import RUNNING, TaskState
from towline.guards.context.snapshot import Snapshot
from towline.guards.errors import TowlineError
from towline.serving.batch_runner import Pickled
from towline.serving.batch_state import Key


class Owner(Protocol):
    """What a member needs of its batcher. Any thread may call."""

    def add(self, member: Member) -> None: ...
    def stopped(self, member: Member) -> None: ...
    def promoted(self, member: Member) -> None: ...


class Member(Call):
    """QUEUED while it waits for a batch, and RUNNING from then until its batch is over."""

    pool: PoolState
    owner: Owner
    key: Key
    kept: object = None  # what the pickle of its item refers to
    batch: Batch | None = None
    is_alone = False  # it may be what has spoilt a batch, so it shares no other

    def interrupt(self) -> None:
        super().interrupt()
        self.owner.stopped(self)

    def retire(self) -> object:
        self.pool.members.discard(self)
        if self.batch is None:
            self.owner.stopped(self)
        references: tuple[object, ...]
        references = super().retire(), self.batch, self.kept, vars(self).pop("key", None)
        references += (self.script_globals,)
        self.batch = self.kept = self.script_globals = None
        return references

    def resubmit(self) -> None:
        self.owner.add(self)

    def wait_again(self, is_alone: bool = False) -> None:
        """Its batch has not run."""
        self.batch, self.is_alone = None, self.is_alone or is_alone
        self.resubmit() if self.unclaim() else self.end(None)

    def queued_calls(self) -> Iterable[TaskState]:
        return ()

    def expect_waiter(self, loop: object) -> bool:
        self.pool.backend.expect_waiter(None)
        return False

    def promote(self, depth: int) -> None:
        if not self.needed or depth > self.depth:
            TaskState.promote(self, depth)
            self.owner.promoted(self)


class Batch(Part):
    is_waiting = False  # for a call of its own function, which therefore needs another batch
    _was_lost = False

    def __init__(
        self, members: list[Member], fn: Callable[..., Any], state: Snapshot, options: Options
    ) -> None:
        first, items = members[0], [member.args[0] for member in members]
        super().__init__(first, first.pool, fn, (items,), NO_KEYWORDS, state, options)
        self.members, self.process_state = members, first.process_state
        if first.script_globals:
            from towline.executors.remote import main_module

            self.script_globals = main_module.namespace() | first.script_globals
        self.parent = self.loop = None  # which calls it has must not matter
        self.depth = max(member.depth for member in members)
        self.needed = any(member.needed for member in members)

    def tasks(self) -> Sequence[Call]:
        return self.members

    def lose(self, error: BaseException) -> None:
        self._was_lost = True
        super().lose(error)

    def hand_out(self) -> None:
        """It is done: end each member, or have it wait again. This runs users' code."""
        outcome, members = self.open(), [each for each in self.members if each.batch is self]
        if type(outcome) is not Failure:
            try:
                pairs = list(zip(self.members, outcome, strict=True))
            except Exception as problem:
                outcome = self.failure(deliverable(problem))
            else:
                self._hand_out_results(pairs)
                return
        error = outcome.take()
        for member in members:
            if not self.started and outcome.cancelled:
                member.wait_again()
            elif not self.started and type(error) is TowlineError and len(self.members) > 1:
                member.wait_again(is_alone=True)  # one of the items cannot be sent
            else:
                # Another call's item may be the cause, so its last attempt is its own.
                failures = member.attempts.failures if hasattr(member, "attempts") else 0
                member.is_alone |= self._was_lost or failures + 1 >= member.options.retries
                self._fail(member, error)

    def _hand_out_results(self, pairs: list[tuple[Member, Any]]) -> None:
        for member, result in pairs:
            if member.batch is not self:  # Ctrl-C has cut an earlier pass short
                continue
            if type(result) is Pickled:
                from towline.executors.remote import reply

                value, error = reply.unpack(*result.wire)
                result = value if error is None else error
            if isinstance(result, BaseException):
                self._fail(member, deliverable(result))
            else:
                member.started = self.started
                member.end(result)

    def _fail(self, member: Member, shared: BaseException) -> None:
        """Each gets its own copy, since the notes name a request."""
        from towline.executors.remote.reducers import copy_exception

        error = copy_exception(shared)
        ours = f"Task {self.name()!r} was launched at "
        if notes := getattr(error, "__notes__", None):
            vars(error)["__notes__"] = [text for text in notes if not str(text).startswith(ours)]
        member.started, member.batch = self.started, None
        if member.phase > RUNNING:
            member.end(None)
        elif not (self._was_lost and member.retry(error)):
            member.fail(error)


class Turn(Part):
    """When a worker would take it, it ends instead. A batch is then formed, as late as can be."""

    def claim(self) -> bool:
        background.submit(self.cancel)
        return False

    def tasks(self) -> Sequence[Call]:
        return ()
