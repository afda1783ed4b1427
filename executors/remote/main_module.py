"""The user's script in a worker: one lasting namespace, brought up to date name by name.

A payload carries a table of the globals that its code refers to, each pickled apart. Every task
puts its own table in force before it runs. A worker takes a value only if it differs from the last
one that it was sent, so whatever an initializer or a task assigned there stays.
"""

from __future__ import annotations

import builtins
import importlib
import marshal
import pickle
import sys
import weakref
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from towline.executors.remote import shared_values
from towline.guards.context import back_channel
from towline.guards.errors import TowlineError
from towline.guards.locks import is_held_here, new_lock

# name: (digest, pickle), or (digest, (key,)) for a shared value, or (None, why it cannot be
# pickled, or "" if that does not matter)
Table = dict[str, tuple[int | None, Any]]
UNBOUND = None, None  # the script has no such global


class Script:
    """This process's `__main__`, or a stand-in for a client's on a worker that several share."""

    def __init__(self, stand_in: dict[str, Any] | None = None) -> None:
        # C code that imports, such as `strptime`, looks for the built-ins in its caller's globals.
        self.stand_in = stand_in and {**stand_in, "__builtins__": builtins}
        self.classes: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
        self._digests: dict[str, int] = {}
        self._pending: Table = {}
        self._loading: list[str] = []
        self._holding: dict[str, set[bytes]] = {}  # the keys of the handles in each global
        self._lock = new_lock()
        _scripts.add(self)

    def values(self, table: Table) -> dict[str, tuple[int, Any]]:
        """The globals of `table` as they are now, for `update` to go back to."""
        space, digests = namespace(), self._digests
        return {n: (digests[n], space[n]) for n in table if n in space and n in digests}

    def update(self, table: Table, earlier: dict[str, tuple[int, Any]] | None = None) -> None:
        digests = self._digests
        for name, (digest, data) in table.items():
            if digests.get(name) != digest or (digest is None and data):
                break
        else:
            return
        with self._lock:
            for name, (digest, value) in (earlier or {}).items():
                if table.get(name, UNBOUND)[0] == digest != digests.get(name):
                    namespace()[name], digests[name] = value, digest
            self._pending.update(table)
            try:
                for name in table:
                    self.load(name)
            finally:
                self._pending.clear()

    def load(self, name: str) -> None:
        """Take this global now if `update` has yet to, since another may be made from it."""
        with self._lock:
            if name not in self._pending:
                return
            digest, data = self._pending.pop(name)
            space, digests = namespace(), self._digests
            if data is None and digests.pop(name, None) is not None:
                space.pop(name, None)
            if digest is None:
                if data and name not in space:
                    raise TowlineError(
                        f"it uses the global {name!r}, which cannot be pickled ({data}); "
                        "create that in the pool's initializer, or move it to an importable module"
                    )
                return
            # A name that is here although it was never sent is the worker's own.
            if digests.get(name, digest if name in space else None) != digest:
                digests.pop(name, None)
                self._loading.append(name)
                self._holding[name] = set()
                try:
                    space[name] = pickle.loads(data) if type(data) is bytes else self._fetch(*data)
                except BaseException:
                    space.pop(name, None)
                    raise
                finally:
                    self._loading.pop()
            digests[name] = digest

    def _fetch(self, key: bytes) -> Any:
        body, *buffers = shared_values.fetch(key)
        return pickle.loads(body, buffers=map(bytearray, buffers))  # this script's own to change

    def add_missing(self, table: Table) -> None:
        self.update({name: entry for name, entry in table.items() if name not in self._digests})

    def note_use(self, key: bytes) -> None:
        """A handle on this shared value is being unpickled."""
        if is_held_here(self._lock) and self._loading:
            self._holding.setdefault(self._loading[-1], set()).add(key)

    def forget(self, key: bytes) -> None:
        """The application has let go of a shared value, so no global of its holds that now."""
        for name, keys in self._holding.copy().items():
            if key in keys:
                self._holding.pop(name, None)
                self._digests.pop(name, None)
                (self.stand_in or vars(sys.modules["__main__"])).pop(name, None)

    def announce(self, cls: type) -> None:
        """Bind a class before its attributes are loaded, since they may refer back to it."""
        if self._loading and self._loading[-1] == cls.__name__:
            namespace()[cls.__name__] = cls


_scripts: weakref.WeakSet[Script] = weakref.WeakSet()
_own = Script()


def _forget(key: bytes) -> None:
    for script in [*_scripts]:
        script.forget(key)


shared_values.on_forget.append(_forget)


def current() -> Script:
    channel = back_channel.current() if back_channel.any_per_task else None
    return channel.storage.get(Script, _own) if channel else _own


def namespace() -> dict[str, Any]:
    stand_in = current().stand_in if back_channel.any_per_task else None
    return stand_in or vars(sys.modules["__main__"])


def lookup(name: str, version: object = None) -> Any:
    """The global `name`. `version` only makes the pickle differ when the definition does."""
    current().load(name)
    return namespace()[name]


def name_in(script_globals: dict[str, Any], obj: Any) -> str | None:
    """The name under which the script defines this function or class, if it still does."""
    name = getattr(obj, "__qualname__", None)
    if getattr(obj, "__module__", None) == "__main__" and script_globals.get(name or "") is obj:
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
