"""`Meter`: how one stage has spent its time."""

from __future__ import annotations

from time import monotonic
from typing import NamedTuple


class Shares(NamedTuple):
    """Fractions of a stage's capacity, or the seconds that they add up to. The rest is starved."""

    working: float = 0.0  # it has a call under way
    blocked: float = 0.0  # it has results that the next stage has not taken
    held: float = 0.0  # its window is full of results that wait for an earlier item


IDLE, WORKING, BLOCKED = Shares(), Shares(working=1.0), Shares(blocked=1.0)


class Meter:
    """One thread at a time may `set` it, and any may read it."""

    def __init__(self) -> None:
        self._state = Shares(), IDLE, 0.0  # the totals, and the shares since that time

    def set(self, shares: Shares) -> None:
        if shares != self._state[1]:
            self._state = self.seconds(now := monotonic()), shares, now

    def seconds(self, now: float) -> Shares:
        (working, blocked, held), shares, since = self._state
        passed = max(now - since, 0.0)
        return Shares(
            working + passed * shares[0], blocked + passed * shares[1], held + passed * shares[2]
        )
