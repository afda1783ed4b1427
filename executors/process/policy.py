"""A process pool's limits: calls sent ahead, tries, waits, and its workers' library threads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

# In seconds.
AHEAD = 0.002  # of work that a worker may have waiting
STALL = 0.01  # a call that has run this long loses the calls waiting behind it
LINGER = 0.025  # for which finished calls are gathered, to be dropped by a background thread
BACK_OFF = 1.0  # without new starts, when some workers are fine and one cannot start
EXIT_GRACE = 3.0  # for a leaving worker's exit handlers
# Waking a process takes as long as a short call. So a worker polls, and does not sleep, while its
# next call is about to come: after a reply if the last came this soon, or when a launch says so.
POLL_AFTER_REPLY = 0.0002
POLL_FOR_LAUNCH = 0.0005
# So does an event loop with nothing else to do, for a lone call, if calls have cost less than this.
POLLED_COST = 0.00015
POLL_FOR_REPLY = 0.0003
# After one end of a generator has woken the other. Else both might sleep once for each window.
POLL_AFTER_WAKING = 0.002
BETWEEN_LOOKS = 0.00002  # of a generator's reader, which polls as long while items come in bursts
SLOW_START = 1.0  # from which the kill of a worker is worth a warning
TRIM_AFTER = 20.0  # without a large value, before a worker's shared memory is given back

MOST_AHEAD = 256
LARGEST_WINDOW = 4096  # of a generator's items
MOST_LARGE_AHEAD = 3  # of those in shared memory: so few that their segments are used again
TRIES = 3  # starts that may fail in a row, and workers that may die before they start one call
BACKLOG = 512  # events and replies that may wait for the application before their worker has to


class Limits(NamedTuple):
    """One pool's own."""

    name: str
    size: int
    idle_timeout: float | None
    kill_after: float | None
    polls: bool = False  # its workers do, since they need not take the application's core for it


def most_sent(cost: float) -> int:
    """How many calls a worker may hold. Short ones go in batches, to share a write and a wake."""
    return max(2 if cost < STALL / 2 else 1, min(MOST_AHEAD, int(AHEAD / max(cost, 1e-9))))


def next_cost(cost: float, sample: float) -> float:
    """The running estimate of a call's seconds: quick to rise, slow to fall."""
    return sample if sample > 16 * cost else cost + (sample - cost) / 4


def thread_limits(env: Mapping[str, str], cpus: int, workers: int) -> dict[str, str]:
    """The variables that hold BLAS, OpenMP and torch to one worker's share of the cores."""
    if env.get("OMP_NUM_THREADS"):  # the others fall back on it, and would override it if set
        return {}
    libraries = "OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR"
    names = [*(f"{library}_NUM_THREADS" for library in libraries), "VECLIB_MAXIMUM_THREADS"]
    return {name: str(max(1, cpus // workers)) for name in names if not env.get(name)}
