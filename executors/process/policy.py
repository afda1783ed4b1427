"""How far ahead calls are sent to a worker."""

from __future__ import annotations

AHEAD = 0.002  # seconds of work that a worker may have waiting
MOST_AHEAD = 256
STALL = 0.01  # a call that has run this long loses the calls waiting behind it


def depth(cost: float) -> int:
    """How many calls a worker may hold. Short ones go in batches, to share a write and a wake."""
    return max(1, min(MOST_AHEAD, int(AHEAD / max(cost, 1e-9))))


def next_cost(cost: float, sample: float) -> float:
    """The running estimate of a call's seconds: quick to rise, slow to fall."""
    return sample if sample > 16 * cost else cost + (sample - cost) / 4
