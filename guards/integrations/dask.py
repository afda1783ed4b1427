"""Dask: its current client and worker describe the caller's thread, so a task gets neither."""

import sys

from towline.guards.context import carriers

_VARIABLES = {"distributed.client": "_current_client", "distributed.worker": "_worker_cvar"}


def activate() -> None:
    for module, name in _VARIABLES.items():
        carriers.withhold(getattr(sys.modules[module], name))
