"""A process pool's limits: calls sent ahead, tries, and the threads of a worker's libraries."""

from __future__ import annotations

from collections.abc import Mapping

AHEAD = 0.002  # seconds of work that a worker may have waiting
MOST_AHEAD = 256
STALL = 0.01  # a call that has run this long loses the calls waiting behind it
TRIES = 3  # starts that may fail in a row, and workers that may die before they start one call
BACKLOG = 512  # errands and replies that may wait for the parent before their worker has to


def depth(cost: float) -> int:
    """How many calls a worker may hold. Short ones go in batches, to share a write and a wake."""
    return max(1, min(MOST_AHEAD, int(AHEAD / max(cost, 1e-9))))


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
