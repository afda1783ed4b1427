"""What a launch takes from the whole process: settings, streams, `sys.path` and log levels.

Nothing announces a change to these, so each launch has to look. It makes one comparison for all of
them, and only a difference leads to the slower code that packs each. Any thread may call.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import Context
from operator import call
from typing import Any, NamedTuple

from towline.executors.remote import pickling
from towline.executors.remote.forwarding import capture, output
from towline.guards.context import export, libraries
from towline.guards.settings import of_process
from towline.guards.settings.sending import Packer, Version

settings_packer = Packer(pickling.dumps)
_modules = sys.modules


class ProcessState(NamedTuple):
    settings: Version
    streams: output.Streams | None  # `sys.stdout` and `sys.stderr`, if either has been replaced
    path: list[str]
    config: bytes  # as `capture.pack` gives it


_NO_MEMO: tuple[list[Callable[[], Any]], list[Any] | None, Any] = [], None, None
_memo = _NO_MEMO


def current() -> ProcessState:
    """The same object for as long as nothing changes."""
    global _memo
    probes, expected, state = _memo
    try:
        if [*map(call, probes)] == expected:
            return state  # type: ignore[no-any-return]
    except Exception:  # from comparing a changed value, such as an array
        pass
    libraries.wake_for_export()
    probes = [_probe, capture.probe, *settings_packer.probes()]
    try:  # before the state is read, so that a change in between shows next time
        expected = of_process.copied([*map(call, probes)])
    except Exception:  # a test may have put a mock in a library's place
        expected = None
    streams, path = output.replaced_streams(), [p for p in sys.path if isinstance(p, str)]
    state = ProcessState(settings_packer.version(), streams, path, capture.pack(Context(), streams))
    is_importing = libraries.has_imported(libraries.dormant_until_export)
    _memo = _NO_MEMO if is_importing else (probes, expected, state)
    return state


def _probe() -> list[object]:
    imports = len(_modules), next(reversed(_modules))  # a new library may have settings
    active = of_process.active.get  # a method is equal only to that of the same object
    return [imports, active, len(export.kept), sys.path, sys.stdout, sys.stderr]
