"""Running a call again: after its worker has crashed, or after an error that `retry_on` names.

Between two attempts a call stays RUNNING, but no backend has it. So it holds no worker, and an old
entry of a queue cannot start it early. Its timer and its cancellation race for one `once`.
"""

from __future__ import annotations

import _random
import os
from functools import partial
from typing import Any

from towline.executors.core import background
from towline.executors.core.options import Options
from towline.executors.core.timers import Timer
from towline.guards.context.snapshot import Snapshot, fresh_copy
from towline.guards.errors import TaskCancelled, TowlineError, describe, note

_LONGEST = 60.0  # seconds, past which a backoff does not double
_MOST_NOTES, _LONGEST_NOTE = 10, 300

_dice = _random.Random()  # our own, so that the jitter does not disturb a seeded program
os.register_at_fork(after_in_child=_dice.seed)


def delay(backoff: float, failures: int, chance: float) -> float:
    """Seconds before the next attempt. `chance` is from 0 to 1, and adds up to a half."""
    doubled = backoff * 2.0 ** min(failures - 1, 64)
    return min(doubled, max(backoff, _LONGEST)) * (1 + chance / 2)


def is_named(error: BaseException, options: Options) -> bool:
    """Whether `retry_on` matches. Ours, such as a value that cannot be pickled, never does."""
    is_ours = type(error) is TowlineError or isinstance(error, TaskCancelled)
    return not is_ours and isinstance(error, options.retry_on)


class Attempts:
    """One call's failed attempts. Only the thread that ends an attempt changes it."""

    def __init__(self, snapshot: Snapshot | None = None) -> None:
        """`snapshot` is for a call on a thread, whose attempt changes the one that it is given."""
        self._snapshot = snapshot and fresh_copy(snapshot)
        self._notes: list[str] = []
        self.failures = 0

    def add_notes(self, error: BaseException) -> None:
        for text in self._notes:
            note(error, text)
        if self.failures > _MOST_NOTES:
            note(error, f"{self.failures - _MOST_NOTES} more attempts failed")

    def retry(self, call: Any, error: BaseException) -> None:
        """The attempt of `call` has ended with `error`, and it has more."""
        self.failures, options = self.failures + 1, call.options
        if self.failures <= _MOST_NOTES:
            summary = describe(error).partition("\n")[0][:_LONGEST_NOTE]
            self._notes.append(f"Attempt {self.failures} of {options.retries + 1}: {summary}")
        if self._snapshot:
            call.snapshot = fresh_copy(self._snapshot)
        if options.from_start and call.timer:
            call.timer.cancel()  # each attempt has the whole of `item_timeout`
        if not options.backoff:
            _resume(call, [])
            return
        undos: list[Any] = []
        resume = background.once(partial(_resume, call, undos))
        undos.append(call.when_stopped(partial(background.submit, resume)))
        seconds = delay(options.backoff, self.failures, _dice.random())
        undos.append(Timer(seconds, call.begin_backoff(resume)).cancel)


def _resume(call: Any, undos: list[Any]) -> None:
    while undos:
        undos.pop()()
    if call.unclaim():
        call.resubmit()
    else:  # it has been stopped
        call.end(None)
