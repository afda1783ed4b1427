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
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

Path = tuple[str, ...]
Address = tuple[str, Path]
Reduction = tuple[Any, tuple[Any, ...]]

_BARREN = frozenset({FunctionType, BuiltinFunctionType, ModuleType, str, int, tuple})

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


def _holdings(owner: object, module: str, depth: int = 0) -> Iterator[tuple[Path, object]]:
    """The variables and thread-locals in a module, its classes and its top-level objects."""
    for name, value in _members(owner).items():
        kind = type(value)
        if kind in _BARREN:
            continue
        if kind is ContextVar or issubclass(kind, threading.local):
            yield (name,), value
            continue
        if issubclass(kind, type):
            inside = depth + 1 if depth < 3 and _members(value).get("__module__") == module else 0
        else:
            inside = 3 if kind.__dictoffset__ and (depth == 0 or is_wrapper(value)) else 0
        for path, held in _holdings(value, module, inside) if inside else ():
            yield (name, *path), held


def address_of(target: object) -> Address | None:
    """Where an importable module keeps `target`."""
    if id(target) in _tokens:
        return None
    if known := _found.get(id(target)):
        return known[1]
    label = target.name if isinstance(target, ContextVar) else f"#{id(target)}"
    if _missed.get(label) == len(sys.modules):
        return None
    # A module moves to the end of `sys.modules` when its import ends, so the module that defines
    # an object comes before those that import it.
    for name, module in sys.modules.copy().items():
        if name not in ("__main__", "__mp_main__"):
            for path, held in _holdings(module, name):
                _found.setdefault(id(held), (held, (name, path)))
            if known := _found.get(id(target)):
                return known[1]
    if len(_missed) > 1024:
        _missed.clear()
    _missed[label] = len(sys.modules)
    return None


def has_twin(var: ContextVar[Any]) -> bool:
    """Whether tasks can reach `var` although no importable module holds it."""
    script = _holdings(sys.modules.get("__main__"), "__main__")
    if id(var) not in _tokens and any(held is var for _, held in script):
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
