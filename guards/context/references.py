"""Names for context variables and thread-locals that mean the same object in another process.

An object in an importable module is named by its location: the module and a path of attributes.
Any other, such as one in `__main__`, is named by a token.

A search of all modules takes tens of milliseconds in a large application, and some programs make a
variable or a thread-local for each request. So such searches get a small share of the time, and
the others read only the modules that are likely to have changed. Any thread may search; at worst
two do the same work.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
from contextvars import Context, ContextVar
from functools import partial
from time import monotonic
from typing import Any

from towline.guards.context import tokens
from towline.guards.context.crawler import Crawler, Path, attributes, follow
from towline.guards.context.crawler import is_wrapper as is_wrapper

Location = tuple[str, Path]
Reduction = tuple[Any, tuple[Any, ...]]

_KINDS = ContextVar, threading.local
_OWN_MODULES = __name__.partition(".")[0] + "."
_MOST_REMEMBERED = 1024
_FREE_SECONDS, _SHARE = 0.5, 0.01  # for full searches: at first, and then of the time that passes

_locations: dict[int, Location] = {}  # by `id`, which may have been reused: check before use
_sizes: dict[str, int] = {}  # how many globals each module had when it was last searched
# By a variable's name or a thread-local's class: how many modules there were when none had it.
_missed: dict[str, int] = {}
_not_in_script: set[tuple[int, str, int]] = set()
_next_full_search = 0.0


def locate(target: ContextVar[Any] | threading.local) -> Location | None:
    """Where an importable module keeps `target`."""
    global _next_full_search
    if tokens.existing(target):
        return None
    known = _locations.get(id(target))
    if known and follow(*known) is target:
        return known
    label = target.name if isinstance(target, ContextVar) else repr(type(target))
    if not known and isinstance(target, ContextVar) and _missed.get(label) == len(sys.modules):
        return None
    began = monotonic()
    is_new = bool(known) or label not in _missed
    is_full = is_new and began >= _next_full_search
    holders = {module for module, _ in _locations.copy().values()} if is_new else set()
    found = _search(target, set(sys.modules) if is_full else holders)
    if is_full:
        earliest = max(_next_full_search, began - _FREE_SECONDS / _SHARE)
        _next_full_search = earliest + (monotonic() - began) / _SHARE
    if not found:
        _locations.pop(id(target), None)
        if len(_missed) > _MOST_REMEMBERED:
            _missed.clear()
        _missed[label] = len(sys.modules)
    return found


def _search(target: object, again: set[str]) -> Location | None:
    """Search the modules that are new, have gained or lost a global, or are in `again`."""
    crawler = Crawler(_KINDS)
    # For a script's own variable this saves most of the search, which may stall an event loop.
    in_script = id(target) in map(id, attributes(sys.modules.get("__main__")).copy().values())
    skipped = {"__main__", "__mp_main__", *(_not_the_applications() if in_script else ())}
    # A module moves to the end of `sys.modules` when its import ends, so the module that defines
    # an object comes before those that import it.
    for name, module in sys.modules.copy().items():
        size = len(attributes(module))
        if name in skipped or (_sizes.get(name) == size and name not in again):
            continue
        for path, value in crawler.search(name):
            known = _locations.get(id(value))
            if not known or follow(*known) is not value:
                _locations[id(value)] = name, path
        _sizes[name] = size
        if (known := _locations.get(id(target))) and follow(*known) is target:
            return known
    return None


def _not_the_applications() -> list[str]:
    """towline's modules and the standard library's, whose names an application may use too."""
    folder = os.path.dirname(os.__file__)
    return [
        name
        for name, module in sys.modules.copy().items()
        if name.startswith(_OWN_MODULES)
        or (
            name.partition(".")[0] in sys.stdlib_module_names
            and str(attributes(module).get("__file__", folder)).startswith(folder)
        )
    ]


def located() -> list[Any]:
    """The variables and thread-locals that searches have found so far."""
    return [follow(*location) for location in _locations.copy().values()]


def has_token(var: ContextVar[Any]) -> bool:
    """Whether tasks can reach `var` without a location: it was pickled, or `__main__` has it."""
    if tokens.existing(var):
        return True
    key = id(var), var.name, len(attributes(sys.modules.get("__main__")))
    if key in _not_in_script:
        return False
    if any(value is var for _, value in Crawler(_KINDS).search("__main__")):
        return bool(tokens.token_of(var))
    if len(_not_in_script) > _MOST_REMEMBERED:
        _not_in_script.clear()
    _not_in_script.add(key)
    return False


def reduce(target: ContextVar[Any] | threading.local) -> Reduction:
    """How to pickle `target` so that every task of a worker finds the same object."""
    if location := locate(target):
        return resolve, location
    token = tokens.token_of(target)
    if not isinstance(target, ContextVar):
        return tokens.copy_for, (token, type(target), True)
    try:
        return _variable, (token, target.name, {"default": Context().run(target.get)})
    except LookupError:
        return _variable, (token, target.name, {})


def _variable(token: str, name: str, keywords: dict[str, Any]) -> Any:
    # Its values are in contexts, so a variable that nothing refers to has no state to keep.
    return tokens.copy_for(token, partial(ContextVar, name, **keywords), keep=False)


def resolve(module: str, path: tuple[str, ...]) -> Any:
    found: Any = importlib.import_module(module)
    for name in path:
        if hasattr(found, "_registry_var_descriptors") and not hasattr(found, name):
            # A contextvars-extras registry allocates a variable when it is first assigned.
            Context().run(found.__setitem__, name, None)
        found = getattr(found, name)
    return found
