"""How many CPUs this process may use."""

from __future__ import annotations

import functools
import math
import os


def usable_cpus() -> int:
    """The CPUs of this process's affinity mask, or fewer if a cgroup quota says so."""
    affinity = getattr(os, "sched_getaffinity", None)
    cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, math.ceil(min(cpus, cgroup_quota())))


@functools.cache
def cgroup_quota(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> float:
    """The tightest CPU quota on this process's cgroup and its ancestors, in CPUs."""
    limits = [_read(f"{root}/cpu/cpu.cfs_quota_us") + _read(f"{root}/cpu/cpu.cfs_period_us")]
    own = next((word[3:] for word in _read(membership) if word.startswith("0::")), "")
    parts = own.rstrip("/").split("/")
    limits += [_read(f"{root}{'/'.join(parts[: n + 1])}/cpu.max") for n in range(len(parts))]
    quotas = [int(w[0]) / int(w[1]) for w in limits if len(w) == 2 and w[0].isdigit()]
    return min(quotas, default=math.inf)


def _read(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []
