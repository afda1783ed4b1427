"""Dask's cluster: its current client and worker describe the caller's thread."""

import sys

from towline.guards.context import libraries

_VARIABLES = {"distributed.client": "_current_client", "distributed.worker": "_worker_cvar"}


def activate() -> None:
    for module, name in _VARIABLES.items():
        libraries.withhold(getattr(sys.modules[module], name), module)
