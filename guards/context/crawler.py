"""Finding where a module keeps an object, so that another process can find its own copy there.

Nothing here runs an object's code, which could wake a lazy module or a proxy, or keeps it alive.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Mapping
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

Path = tuple[Hashable, ...]  # attribute names, keys and indexes

_DEEPEST, _DEEPEST_CLASS, _MOST_SEEN = 5, 3, 50_000
_KEYS = (str, int, bytes, bool)
_WRAPPERS = ("contextvars_extras.context_var_ext", "contextvars_extras.context_var_descriptor")
_ENTERED = (*_WRAPPERS, "asgiref.local")  # at any depth, since they only hold a variable
_SKIP, _WANTED, _CLASS, _OBJECT, _WRAPPER = range(5)
_class_attributes = vars(type)["__dict__"].__get__


def is_wrapper(value: object) -> bool:
    """Whether `value` is contextvars-extras' wrapper of a variable."""
    return type(value).__module__ in _WRAPPERS


def attributes(value: object) -> Any:
    """The mapping of an object's own attributes."""
    if issubclass(type(value), type):
        return _class_attributes(value) or {}  # `None` for a C type that has not been used yet
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if type(found) is dict else dict(found)


def _contents(value: Any) -> Mapping[Any, Any]:
    """The items of a container, else the attributes of an object and the cells of a closure."""
    kind = type(value)
    if issubclass(kind, dict):
        return {key: item for key, item in [*dict.items(value)] if type(key) in _KEYS}
    for sequence in (list, tuple):
        if issubclass(kind, sequence):
            return dict(enumerate(islice(sequence.__iter__(value), _MOST_SEEN)))
    found: dict[Any, Any] = attributes(value).copy()
    for index, cell in enumerate((kind is FunctionType and value.__closure__) or ()):
        try:
            found[index] = cell.cell_contents
        except ValueError:  # not assigned yet
            pass
    return found


def follow(module: str, path: Path) -> Any:
    """What an imported module has at `path`, or `None`."""
    found: Any = sys.modules.get(module)
    for key in path:
        is_container = type(key) is not str or issubclass(type(found), dict)
        found = (_contents(found) if is_container else attributes(found)).get(key)
    return found


class Crawler(dict[type, int]):
    """One search for instances of the `wanted` types. It maps each type met to what to do with it.

    It looks in a module's globals, its own classes and its top-level objects. With `deep_in`, the
    modules whose classes may be entered, it also looks in containers, closures and inner objects,
    which is too slow for more than a few modules.
    """

    def __init__(self, wanted: tuple[type, ...], deep_in: tuple[str, ...] = ()) -> None:
        self._wanted, self._deep_in = wanted, deep_in
        self._seen = {id(vars(sys.modules["builtins"]))}

    def __missing__(self, kind: type) -> int:
        if issubclass(kind, self._wanted):
            role = _WANTED
        elif issubclass(kind, type):
            role = _CLASS
        elif issubclass(kind, ModuleType):
            role = _SKIP
        elif self._deep_in:
            role = (
                _OBJECT if kind.__dictoffset__ or issubclass(kind, dict | list | tuple) else _SKIP
            )
        elif kind.__dictoffset__ and kind is not FunctionType:
            role = _WRAPPER if kind.__module__ in _ENTERED else _OBJECT
        else:
            role = _SKIP
        self[kind] = role
        return role

    def search(self, module: str) -> Iterator[tuple[Path, Any]]:
        """The wanted objects in an imported module, nearest first."""
        deep, seen = self._deep_in, self._seen
        own = deep or (module,)
        queue: list[tuple[Path, Any, int]] = [((), sys.modules.get(module), _CLASS)]
        for path, owner, owner_role in queue:
            depth = len(path)
            enters_objects = depth < _DEEPEST if deep else depth == 0
            enters_classes = enters_objects or (owner_role == _CLASS and depth < _DEEPEST_CLASS)
            for key, value in (_contents(owner) if deep else attributes(owner).copy()).items():
                if not (role := self[type(value)]):
                    continue
                if role == _WANTED:
                    yield (*path, key), value
                    continue
                if role == _CLASS:
                    enters = enters_classes and attributes(value).get("__module__") in own
                else:
                    enters = enters_objects or role == _WRAPPER
                if enters and id(value) not in seen:
                    seen.add(id(value))
                    queue.append(((*path, key), value, role))
            if deep and len(seen) > _MOST_SEEN:
                return
