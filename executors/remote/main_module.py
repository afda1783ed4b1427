"""The user's `__main__` in a worker: one lasting namespace, brought up to date name by name.

A parcel carries a table of the globals that its code refers to, each pickled apart. A worker
takes a value only when the parent's has changed since it last looked, so whatever an initializer or
a task assigned there stays.
"""

from __future__ import annotations

import importlib
import marshal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from towline.guards.context import carriers
from towline.guards.errors import TowlineError

# name: (digest, pickle), or (None, why it cannot be pickled, or "" if that does not matter)
Table = dict[str, tuple[int | None, Any]]

generation = 0  # rises when a global is overwritten, which outdates functions loaded before
# A cluster's worker has its own `__main__`, and serves several drivers: each gets a stand-in.
guest: ContextVar[dict[str, Any] | None] = ContextVar("towline.script", default=None)
carriers.never_exported.add(guest)
_digests: dict[str, int] = {}
_pending: Table = {}
_loading: list[str] = []
_lock = threading.RLock()


def namespace() -> dict[str, Any]:
    return guest.get() or vars(sys.modules["__main__"])


def name_of(obj: Any) -> str | None:
    """The name under which `__main__` defines this function or class, if it still does."""
    name = getattr(obj, "__qualname__", None)
    if getattr(obj, "__module__", None) == "__main__" and namespace().get(name or "") is obj:
        return name
    return None


class CodeFacts:
    """What is needed to send a code object, worked out once."""

    def __init__(self, code: CodeType) -> None:
        import dis

        self.data = marshal.dumps(code)  # cloudpickle would drop the file name from tracebacks
        self.globals: dict[str, None] = {}
        self.assigned: set[str] = set()
        self.attributes: set[str] = set()
        for each in _nested(code):
            self.attributes.update(each.co_names)
            for instruction in dis.get_instructions(each):
                if instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                    self.assigned.add(instruction.argval)
                elif instruction.opname not in ("LOAD_GLOBAL", "LOAD_NAME"):
                    continue
                self.globals[instruction.argval] = None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


_facts: dict[int, tuple[weakref.ref[CodeType], CodeFacts]] = {}


def facts(code: CodeType) -> CodeFacts:
    key = id(code)  # equal code objects can come from different files
    if key not in _facts:
        _facts[key] = weakref.ref(code, lambda _: _facts.pop(key, None)), CodeFacts(code)
    return _facts[key][1]


def _submodules(module: ModuleType, attributes: set[str]) -> Iterator[str]:
    """Those that code reaches as `package.sub`, which importing the package may not bring."""
    for attribute in sorted(attributes):
        name = f"{module.__name__}.{attribute}"
        if sub := sys.modules.get(name):
            yield name
            if getattr(sub, "__name__", None) == name:
                yield from _submodules(sub, attributes)


def reduce_function(fn: FunctionType) -> tuple[Any, ...]:
    """Pickle a function of `__main__` by value, to run in the receiver's `__main__`."""
    known = facts(fn.__code__)
    cells = {}
    for index, cell in enumerate(fn.__closure__ or ()):
        try:
            cells[index] = cell.cell_contents
        except ValueError:  # not assigned yet
            pass
    used = [*map(fn.__globals__.get, known.globals), *cells.values()]
    modules = [value for value in used if type(value) is ModuleType]
    imports = [name for module in modules for name in _submodules(module, known.attributes)]
    names = "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"
    attributes = {name: getattr(fn, name) for name in (*names, "__dict__")}
    try:
        attributes["__annotations__"] = fn.__annotations__
    except NameError:  # evaluated lazily, and naming something that only type checkers import
        pass
    return _make_function, (known.data,), (attributes, cells, imports), None, None, _fill_function


def _make_function(data: bytes) -> FunctionType:
    code = marshal.loads(data)
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, namespace(), closure=cells)


def _fill_function(fn: Any, state: tuple[dict[str, Any], dict[int, Any], list[str]]) -> None:
    attributes, cells, imports = state
    for name, value in attributes.items():
        setattr(fn, name, value)
    for index, value in cells.items():
        fn.__closure__[index].cell_contents = value
    for name in imports:
        importlib.import_module(name)


def update(table: Table, loads: Callable[[bytes], Any]) -> None:
    global _loads
    with _lock:
        _loads = loads
        _pending.update(table)
        try:
            for name in table:
                _update_one(name)
        finally:
            _pending.clear()


_loads: Callable[[bytes], Any]


def _update_one(name: str) -> None:
    global generation
    if name not in _pending:
        return
    digest, data = _pending.pop(name)
    space = namespace()
    digests = space.setdefault("__digests__", {}) if guest.get() else _digests
    if digest is None:
        if data and name not in space:
            raise TowlineError(
                f"it uses the global {name!r}, which cannot be pickled ({data}); "
                "create that in the pool's initializer, or move it to an importable module"
            )
        return
    # A name that is here although it never came from the parent is the worker's own.
    if digests.get(name, digest if name in space else None) != digest:
        generation += name in space
        _loading.append(name)
        try:
            space[name] = _loads(data)
        except Exception:
            space.pop(name, None)
            digests.pop(name, None)
            raise
        finally:
            _loading.pop()
    digests[name] = digest


def lookup(name: str, version: object = None) -> Any:
    """The global `name`. `version` only makes the pickle differ when the definition does."""
    with _lock:
        _update_one(name)
    return namespace()[name]


def announce(cls: type) -> None:
    """Bind a class before its attributes are loaded, since they may refer back to it."""
    if _loading and _loading[-1] == cls.__name__:
        namespace()[cls.__name__] = cls
