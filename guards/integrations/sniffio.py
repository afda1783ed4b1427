"""sniffio: its variable names the caller's event loop, which would mislead a task."""

import sys

from towline.guards.context import libraries


def activate() -> None:
    if var := getattr(sys.modules["sniffio"], "current_async_library_cvar", None):
        libraries.withhold(var, "sniffio.current_async_library")
