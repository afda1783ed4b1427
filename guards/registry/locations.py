"""Where a module keeps an object that it made, so that another process can find its counterpart.

Unlike `addresses`, this looks only in the modules whose code made the object, and so can afford to
look inside their containers and closures. It keeps nothing alive.
"""

from __future__ import annotations

import importlib
import sys
from collections import deque
from collections.abc import Hashable
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from towline.guards.context.crawler import attributes

_MOST_MAKERS = 4
_DEEPEST = 5
_MOST_SEEN = 50_000
_KEYS = (str, int, bytes, bool)
_LEAVES = frozenset({*_KEYS, float, type(None)})


class Birth(NamedTuple):
    makers: tuple[str, ...]  # the modules whose code was running
    importing: str | None  # the one whose import made the object, if any did


class Whereabouts(NamedTuple):
    importing: str | None
    holder: str
    path: tuple[Hashable, ...]


def birth(frame: FrameType | None) -> Birth:
    """The circumstances in which the code in `frame` is making an object."""
    makers: dict[str, None] = {}
    while frame:
        name = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "<module>":
            module = sys.modules.get(name)
            imported = getattr(module, "__dict__", None) is frame.f_globals
            if imported and name not in ("__main__", "__mp_main__"):
                return Birth((name, *makers), name)
            break
        if len(makers) < _MOST_MAKERS and not name.startswith("towline."):
            makers[name] = None
        frame = frame.f_back
    return Birth(tuple(makers), None)


def parts(value: Any) -> dict[Any, Any]:
    """What `value` holds, read without running any of its code."""
    kind = type(value)
    if issubclass(kind, dict):
        return {key: held for key, held in [*dict.items(value)] if type(key) in _KEYS}
    for sequence in (list, tuple):
        if issubclass(kind, sequence):
            return dict(zip(range(_MOST_SEEN), sequence.__iter__(value), strict=False))
    held: dict[Any, Any] = attributes(value).copy()
    for index, cell in enumerate((kind is FunctionType and value.__closure__) or ()):
        try:
            held[index] = cell.cell_contents
        except ValueError:  # not assigned yet
            pass
    return held


def locate(target: object, born: Birth) -> Whereabouts | None:
    """The shortest way from one of its makers to `target`."""
    queue: deque[tuple[str, tuple[Hashable, ...], Any]]
    queue = deque((name, (), sys.modules[name]) for name in born.makers if name in sys.modules)
    seen = {id(vars(sys.modules["builtins"]))}
    while queue and len(seen) < _MOST_SEEN:
        holder, path, value = queue.popleft()
        for key, held in parts(value).items():
            if held is target:
                return Whereabouts(born.importing, holder, (*path, key))
            kind = type(held)
            if kind in _LEAVES or id(held) in seen or issubclass(kind, ModuleType):
                continue
            seen.add(id(held))
            foreign = (
                issubclass(kind, type) and attributes(held).get("__module__") not in born.makers
            )
            if len(path) < _DEEPEST and not foreign:
                queue.append((holder, (*path, key), held))
    return None


def follow(where: Whereabouts) -> Any:
    """What this process has there, or `None`."""
    # Not through the import lock if it can be helped: its holder may be waiting for this thread.
    found: Any = sys.modules.get(where.holder)
    for key in where.path:
        found = parts(found).get(key)
    if found is None and where.importing:  # not imported yet, or not to the end
        importlib.import_module(where.importing)
        return follow(where._replace(importing=None))
    return found
