"""Debug info: facts about the work at hand, which show in the notes of its errors."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import Context
from types import MappingProxyType
from typing import Any

from towline.guards.errors import note
from towline.guards.tasklocal import variables

_LABEL = "Debug info: "


def debug_info() -> Mapping[str, Any]:
    """Read the facts of the enclosing `DebugInfoGuard`s.

    Returns:
        An immutable mapping, which is empty outside any such guard.

    Example:
        >>> with towline.DebugInfoGuard(request="r1"):
        ...     dict(towline.launch(towline.debug_info).result())
        {'request': 'r1'}
    """
    return MappingProxyType(dict(variables.debug_info.get() or ()))


def info_in(context: Context | None) -> dict[str, Any]:
    return dict(context.get(variables.debug_info) or ()) if context is not None else {}


def add_note(error: BaseException, info: Mapping[str, Any]) -> None:
    """Note `info` on an error, unless it has the fuller note of an inner guard or task."""
    if info and not any(str(n).startswith(_LABEL) for n in getattr(error, "__notes__", ())):
        import reprlib

        short = reprlib.Repr()  # it also survives a broken `__repr__`
        short.maxstring = short.maxother = 200
        note(error, _LABEL + ", ".join(f"{key}={short.repr(v)}" for key, v in info.items()))
