"""Warnings: filtered in a worker as the caller would filter them, and shown by the application."""

from __future__ import annotations

import builtins
import re
import sys
import warnings
from typing import Any

from towline.executors.remote.forwarding import config
from towline.executors.remote.forwarding.config import Config

_module: Any = warnings
_show_here = warnings.showwarning
_MOST_REMEMBERED = 4096

# In a worker.

# While a task is unpickled. The caller has had the warnings of those imports, or ignored them.
muted = False
_caller: Config | None = None
_imposed: list[Any] = []  # the filters that are not the worker's own
_whole: list[Any] = []


class _Test(type):
    """A filter's category that needs no import, since it knows the real one by name."""

    def __subclasscheck__(cls, kind: type) -> bool:
        if cls is _Muted:
            return muted
        name = cls.__module__, cls.__qualname__
        return any((base.__module__, base.__qualname__) == name for base in kind.__mro__)


class _Muted(Warning, metaclass=_Test):
    pass


def install() -> None:
    global _imposed
    _imposed = list(warnings.filters)
    warnings.showwarning = _forward


def apply(caller: Config) -> None:
    """Put the caller's filters ahead of those that this worker's own code has added."""
    global _caller, _imposed, _whole
    if caller is _caller and warnings.filters == _whole:
        return
    own = [rule for rule in warnings.filters if rule not in _imposed]
    if caller is not _caller:
        _imposed = [("ignore", None, _Muted, None, 0)]
        for action, text, kind, module, line in caller.filters[1]:
            _imposed.append((action, _matcher(text), _category(*kind), _matcher(module), line))
    _caller, _whole = caller, _imposed + own
    _module.filters[:] = _whole
    _module._filters_mutated()


def reapply() -> None:
    """After imports, since a library may have put its own filters first."""
    if _caller:
        apply(_caller)


class _Pattern:
    """A regular expression that is compiled only if a warning ever comes."""

    def __init__(self, pattern: str, flags: int) -> None:
        self.pattern, self.flags = pattern, flags

    def match(self, text: str) -> object:
        return re.match(self.pattern, text, self.flags)


def _matcher(pattern: Any) -> object:
    return _Pattern(*pattern) if type(pattern) is tuple else pattern


def _category(module: str, name: str) -> object:
    if module == "builtins" and hasattr(builtins, name):
        return getattr(builtins, name)
    return _Test(name, (Warning,), {"__module__": module, "__qualname__": name})


def _forward(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: Any = None,
    line: str | None = None,
) -> None:
    caller = config.current()
    recorded = getattr(_module, "_use_context", False) and _module._get_context().log is not None
    if caller is None or file is not None or recorded:
        _show_here(message, category, filename, lineno, file, line)
        return
    text = str(message)
    action = _action(text, category, filename, lineno)
    place = {"once": (), "module": (filename,), "default": (filename, lineno)}.get(action)
    key = None if place is None else (caller.filters[0], text, category.__qualname__, *place)
    base = next((base for base in category.__mro__ if base.__module__ == "builtins"), Warning)
    config.post(_show, config.wrap(message), base, text, filename, lineno, key)


def _action(text: str, category: type[Warning], filename: str, lineno: int) -> str:
    """Which filter let this warning through: `showwarning` is not told."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename != filename:
        frame = frame.f_back
    name = frame.f_globals.get("__name__", "") if frame else filename.removesuffix(".py")
    for action, pattern, kind, module, line in getattr(_module, "_get_filters", _all)():
        fits = _fits(pattern, text) and _fits(module, name) and line in (0, lineno)
        if fits and issubclass(category, kind):
            return str(action)
    return "default"


def _all() -> Any:
    return warnings.filters


def _fits(matcher: Any, text: str) -> bool:
    return matcher is None or bool(matcher == text if type(matcher) is str else matcher.match(text))


# In the application.

_shown: dict[object, object] = {}  # so that a warning due once is not shown once for each worker


def _show(
    wrapped: Any, base: type[Warning], text: str, filename: str, lineno: int, key: object
) -> None:
    if key is not None:
        if len(_shown) > _MOST_REMEMBERED:
            _shown.clear()
        mine = object()
        if _shown.setdefault(key, mine) is not mine:
            return
    message = config.unwrap(wrapped)
    if not isinstance(message, Warning):
        message = base(text)
    warnings.showwarning(message, type(message), filename, lineno)
