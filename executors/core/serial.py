"""`Serial`: actions that run one at a time and in order, with nobody waiting for a lock.

Any thread may add an action and call `run`. If another thread is already running them, it returns
at once, and that thread runs the new action too.
"""

from __future__ import annotations

from collections import deque

from towline.executors.core import interrupts
from towline.executors.loops.interface import Action
from towline.guards.locks import is_held_here, new_lock


class Serial:
    def __init__(self) -> None:
        # An action stays here until it has run, so that empty means that none is outstanding.
        self.actions: deque[Action] = deque()
        self._lock = new_lock()

    def run(self) -> None:
        """An action that raises, as on Ctrl-C, is run again on a background thread."""
        actions, lock = self.actions, self._lock
        if is_held_here(lock):  # an action has led to another
            return
        try:
            while actions and lock.acquire(blocking=False):
                while actions:
                    actions[0]()
                    actions.popleft()
                lock.release()
        except BaseException:
            try:  # without asking first, since a second Ctrl-C could strike at that call
                lock.release()
            except RuntimeError:  # it was not held
                pass
            interrupts.recover(self.run)
            raise
