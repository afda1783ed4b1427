"""Functions that hold nothing mutable, so that both sides may keep their pickles.

A function of the script is *fixed* while the globals that it uses, at any depth, are the same
immutable objects. Any thread may call; each cache is changed an entry at a time.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from towline.executors.remote import main_module, pickler, pickling
from towline.executors.remote.payload import LARGE
from towline.guards.context.export import is_immutable
from towline.guards.settings.reloads import reloads

KINDS = frozenset({FunctionType, BuiltinFunctionType, type})
_ABSENT = object()
_MOST = 256

Globals = dict[str, Any]


class _Known(NamedTuple):
    wire: bytes
    values: list[tuple[str, object]]
    handles: list[tuple[str, Callable[[], object]]]  # weakly, so that their values can be freed
    functions: list[tuple[Any, ...]]


_known: dict[object, _Known] = {}
self_contained: dict[object, bytes] = {}  # those that use nothing of the script
_obstacles: dict[object, str] = {}  # for a function that is not fixed: the global to blame
reloads.observers += _known.clear, self_contained.clear  # an old name now means a new function


def find(fn: Any, script_globals: Globals | None) -> tuple[bytes | None, list[object] | None]:
    """The pickle of `fn` if it is fixed, and the handles that its task must keep alive."""
    if type(fn) not in KINDS:
        return None, None
    space = script_globals or main_module.namespace()
    known = _known.get(fn)
    if not (known and _is_unchanged(known, space)) and not (known := _learn(fn, space)):
        return None, None
    return known.wire, [handle() for _, handle in known.handles] if known.handles else None


def _is_unchanged(known: _Known, space: Globals) -> bool:
    for name, value in known.values:
        if space.get(name, _ABSENT) is not value:
            return False
    for name, handle in known.handles:
        if space.get(name, _ABSENT) is not (handle() or handle):
            return False
    for fn, code, defaults in known.functions:
        if fn.__code__ is not code or fn.__defaults__ is not defaults or fn.__dict__:
            return False
    return True


def _learn(fn: Any, space: Globals) -> _Known | None:
    _known.pop(fn, None)
    if not _is_fixed(fn) or not _is_fixed(space.get(_obstacles.get(fn, ""), _ABSENT)):
        return None
    if len(_known) + len(_obstacles) > _MOST:
        for cache in _known, self_contained, _obstacles:
            cache.clear()
    packer = pickling.Packer(script_globals=space, defer=lambda rest: rest)
    try:
        wire = packer.pack(fn).wire()
    except Exception:  # the plain path says why
        return None
    packer.payload.discard()
    used = [(name, space.get(name, _ABSENT)) for name in packer.needs.globals]
    for name, value in used:
        if not _is_fixed(value):
            _obstacles[fn] = name
            return None
    if not isinstance(wire, bytes) or len(packer.needs.kept) > len(packer.needs.shared):
        return None
    handles = [(name, weakref.ref(v)) for name, v in used if type(v) in pickler.handles]
    values = [(name, value) for name, value in used if type(value) not in pickler.handles]
    functions = [(f, f.__code__, f.__defaults__) for _, f in values if type(f) is FunctionType]
    known = _known[fn] = _Known(wire, values, [*handles], functions)
    if not used:
        self_contained[fn] = wire
    return known


def _is_fixed(value: Any) -> bool:
    kind = type(value)
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType | None)
    if kind is FunctionType and value.__globals__ is main_module.namespace():
        extras = value.__closure__ or value.__dict__ or value.__kwdefaults__
        return not extras and is_immutable(value.__defaults__)
    if kind is FunctionType or isinstance(value, type):
        return pickler.is_importable(value)
    if kind in (str, bytes) and len(value) > LARGE // 8:  # it may become a shared value
        return False
    is_name = kind in (ModuleType, ContextVar) or kind in pickler.handles
    return value is _ABSENT or is_name or is_immutable(value)
