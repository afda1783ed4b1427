"""Names for context variables and thread-locals that mean the same object in another process.

An object in an importable module is named by module and attributes. Any other, such as one in
`__main__`, gets a token: the other process makes a twin the first time it meets that token.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextvars import Context, ContextVar
from types import ModuleType
from typing import Any

Address = tuple[str, tuple[str, ...]]
Reduction = tuple[Any, tuple[Any, ...]]

# By `id`. Each entry keeps its object alive, as a ContextVar cannot be referenced weakly.
_found: dict[int, tuple[object, Address]] = {}
_tokens: dict[int, str] = {}
_twins: dict[str, Any] = {}
# How many modules were loaded when a search for a name failed: only an import can change that.
_missed: dict[str, int] = {}


def is_wrapper(value: object) -> bool:
    return type(value).__module__ in (
        "contextvars_extras.context_var_ext",
        "contextvars_extras.context_var_descriptor",
    )


def _members(value: object) -> dict[str, Any]:
    """An object's own attributes, read without waking lazy modules and proxies."""
    if issubclass(type(value), type):
        return dict(type.__getattribute__(value, "__dict__"))
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _paths(owner: object, module: str, target: object, depth: int) -> Iterator[tuple[str, ...]]:
    for name, value in _members(owner).items():
        kind = type(value)
        if value is target:
            yield (name,)
        elif issubclass(kind, type):
            if depth < 3 and _members(value).get("__module__") == module:
                yield from ((name, *rest) for rest in _paths(value, module, target, depth + 1))
        elif not kind.__dictoffset__ or callable(value) or issubclass(kind, ModuleType):
            continue
        elif depth == 0 or is_wrapper(value):
            yield from ((name, *rest) for rest in _paths(value, module, target, 3))


def address_of(target: object) -> Address | None:
    """Where an importable module keeps `target`."""
    if known := _found.get(id(target)):
        return known[1]
    label = target.name if isinstance(target, ContextVar) else f"#{id(target)}"
    if id(target) in _tokens or _missed.get(label) == len(sys.modules):
        return None
    # A module moves to the end of `sys.modules` when its import ends, so the module that defines
    # an object comes before those that import it.
    for name, module in sys.modules.copy().items():
        if name not in ("__main__", "__mp_main__"):
            for path in _paths(module, name, target, 0):
                _found[id(target)] = target, (name, path)
                return name, path
    if len(_missed) > 1024:
        _missed.clear()
    _missed[label] = len(sys.modules)
    return None


def has_twin(var: ContextVar[Any]) -> bool:
    """Whether tasks can reach `var` although no importable module holds it."""
    if id(var) not in _tokens and any(_paths(sys.modules.get("__main__"), "__main__", var, 0)):
        _token(var)
    return id(var) in _tokens


def twin_count() -> int:
    return len(_twins)


def _token(target: object) -> str:
    fresh = os.urandom(8).hex()
    token = _tokens.setdefault(id(target), fresh)
    _twins[token] = target
    return token


def reduce(target: ContextVar[Any] | threading.local) -> Reduction:
    """How to pickle `target` so that every task of a worker finds the same object."""
    if address := address_of(target):
        return resolve, address
    if not isinstance(target, ContextVar):
        return _twin, (_token(target), type(target), (), {})
    try:
        keywords = {"default": Context().run(target.get)}
    except LookupError:
        keywords = {}
    return _twin, (_token(target), _new_var, (target.name,), keywords)


def _new_var(name: str, **keywords: Any) -> ContextVar[Any]:
    return ContextVar(name, **keywords)


def _twin(token: str, make: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if token not in _twins:
        _tokens[id(_twins.setdefault(token, make(*args, **keywords)))] = token
    return _twins[token]


def resolve(module: str, path: tuple[str, ...]) -> Any:
    found: Any = importlib.import_module(module)
    for name in path:
        if hasattr(found, "_registry_var_descriptors") and not hasattr(found, name):
            # A contextvars-extras registry allocates a variable when it is first assigned.
            Context().run(found.__setitem__, name, None)
        found = getattr(found, name)
    return found
