"""The script's large globals. Each is held once while it stays the same, and sent to a worker once.

Only a comparison can tell that a value has not been changed in place, so each launch still pickles
it, though with no copy of its buffers. Any thread may call; at worst two keep the same value twice.
"""

from __future__ import annotations

from typing import Any

from towline.executors.remote.memory_files import file_of
from towline.executors.remote.payload import Payload
from towline.executors.remote.shared_values import SharedValue
from towline.guards.errors import log

_SLOW = 0.01  # CPU seconds for one check

_latest: dict[str, LargeGlobal] = {}
_warned: set[str] = set()


class LargeGlobal(SharedValue):
    def __init__(self, value: object, parts: list[list[memoryview]]) -> None:
        super().__init__()
        self.globals, self.identity = {}, id(value)
        self._parts = [b"".join(part) for part in parts]

    def equals(self, parts: list[list[memoryview]]) -> bool:
        return len(parts) == len(self._parts) and all(map(_is_made_of, self._parts, parts))

    def open(self) -> int:
        return file_of([[memoryview(part)] for part in self._parts])


def _is_made_of(whole: bytes, pieces: list[memoryview]) -> bool:
    at = 0
    for piece in pieces:
        if not whole.startswith(piece, at):  # `==` on views takes 50 times as long
            return False
        at += piece.nbytes
    return at == len(whole)


def share(name: str, value: object, payload: Payload) -> tuple[LargeGlobal, bool]:
    """The copy of a global that has just been packed, and whether that was there already."""
    parts, known = payload.parts(), _latest.get(name)
    if known and known.equals(parts):
        known.identity = id(value)
        return known, True
    known = _latest[name] = LargeGlobal(value, parts)
    return known, False


def warn_if_slow(name: str, seconds: float) -> None:
    if seconds > _SLOW and name not in _warned:
        _warned.add(name)
        log().warning(
            "each launch spends %.0f ms on checking that the script's global %r has not changed. "
            "If it never does, wrap it in towline.broadcast, and read it with .get().",
            seconds * 1000,
            name,
        )


def drop_stale(script_globals: dict[str, Any], in_use: dict[str, Any]) -> None:
    """Let go of the copies of globals that have since been deleted or assigned."""
    for name, known in _latest.copy().items():
        if name not in in_use and id(script_globals.get(name)) != known.identity:
            _latest.pop(name, None)
