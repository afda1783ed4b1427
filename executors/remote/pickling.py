"""Pickling values for another process, together with the globals of the script that they use."""

from __future__ import annotations

import copyreg
import functools
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from towline.executors.remote import main_module, reducers
from towline.executors.remote.main_module import Table
from towline.guards.context import back_channel, libraries, references
from towline.guards.context.carriers import Captured
from towline.guards.errors import describe

LARGE = 256 * 1024  # from here on, shared memory is quicker than the socket
_FRAME = 64 * 1024  # a pickler writes whenever it has this much
_WITH_TABLE = b"T"  # no pickle starts with this
SCALARS = frozenset({type(None), bool, int, float})
_INHERITED = {f"multiprocessing.{name}" for name in ("connection", "heap", "queues", "synchronize")}
_MEMOISED = type(functools.cache(int))

# Set once shared arrays exist. For an array inside one, it gives (that block, a reduction).
reduce_shared_view: Callable[[Any], tuple[Any, tuple[Any, ...]] | None] | None = None


Reducer = Callable[[Any], tuple[Any, ...] | None]


class _Extra(threading.local):
    reducer: Reducer | None = None


_extra = _Extra()


@contextmanager
def reducing(reducer: Reducer) -> Iterator[None]:
    """Ask `reducer` first about each object that this thread pickles. `None` means as usual."""
    outer, _extra.reducer = _extra.reducer, reducer
    try:
        yield
    finally:
        _extra.reducer = outer


def is_plain(value: object) -> bool:
    """Whether `value` can go in a message as it is: small, immutable, and free of users' code."""
    if type(value) in SCALARS:
        return True
    return (type(value) is str or type(value) is bytes) and len(value) < _FRAME


class _NotData(Exception):
    pass


class _DataPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        raise _NotData


class _SmallFile:
    data = b""

    def write(self, piece: Any) -> None:
        if type(piece) is not bytes or len(self.data) + len(piece) >= LARGE:
            raise _NotData
        self.data += piece


_spare_picklers: list[tuple[_SmallFile, _DataPickler]] = []
_MOST_REUSED = 1024  # bytes


def dumps_data(value: object) -> bytes | None:
    """The pickle of a small value of built-in types alone, or `None` for any other.

    This fast path saves most of the cost of `pack`, and unpickling its result runs no users' code.
    """
    try:
        file, pickler = spare = _spare_picklers.pop()  # making one costs as much as using it
    except IndexError:
        file, pickler = spare = (file := _SmallFile()), _DataPickler(file, 5)
    try:
        pickler.dump(value)
    except Exception:  # if it cannot be pickled at all, `pack` says why
        return None
    data, file.data = file.data, b""
    pickler.clear_memo()
    if len(data) < _MOST_REUSED:  # its table never shrinks, and would be slow to clear
        _spare_picklers.append(spare)
    return data


class Payload:
    """A pickle in pieces, with the large buffers and shared arrays that it refers to."""

    __slots__ = (
        "assigned",
        "blocks",
        "buffers",
        "classes",
        "globals",
        "in_band",
        "limit",
        "pieces",
        "script_globals",
        "size",
        "state",
    )

    def __init__(
        self, limit: int | None, in_band: bool, script_globals: dict[str, Any], state: Captured = ()
    ) -> None:
        self.script_globals, self.state = script_globals, state
        self.in_band = in_band  # large buffers are not set apart
        self.pieces: list[Any] = []
        self.size = 0
        self.limit = limit
        self.buffers: list[memoryview] = []
        self.blocks: list[Any] = []
        self.classes: list[type] = []  # kept alive, as the reply may refer to them
        self.globals: dict[str, None] = {}
        self.assigned: set[str] = set()

    def write(self, piece: Any) -> None:
        if type(piece) is pickle.PickleBuffer:
            piece = piece.raw()
        self.size += len(piece)
        if self.limit is not None and self.size > self.limit:
            raise OverflowError(f"more than {self.limit} bytes")
        self.pieces.append(piece)

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= LARGE:
            self.buffers.append(view)
        return view.nbytes < LARGE

    def wire(self) -> bytes | Payload:
        """Plain bytes, unless it has to go through shared memory."""
        return self if self.size >= LARGE or self.buffers or self.blocks else b"".join(self.pieces)


class Mapped:
    """A large payload as its receiver has it, in shared memory. Or why it could not be mapped."""

    def __init__(self, open_file: Callable[[memoryview], Any]) -> None:
        self.open_file = open_file
        self.parts: list[memoryview] = []  # the pickle, then its buffers
        self.blocks: list[Any] = []
        self.error: OSError | None = None


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any, payload: Payload, defining: str | None = None) -> None:
        whole = file is payload and payload.limit is None and not payload.in_band
        super().__init__(file, 5, buffer_callback=payload.keep_in_band if whole else None)
        self._payload, self._script_globals = payload, payload.script_globals
        self._defining = defining  # this global goes by value; every other goes by name
        self._cloud: Any = None
        self._first = _extra.reducer

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if (reducer := self._first) and (reduction := reducer(obj)):
            return reduction
        if kind in libraries.reducers and (reduction := libraries.reducers[kind](obj)):
            return reduction
        if kind is FunctionType or kind is _MEMOISED or issubclass(kind, type):
            return self._definition(obj)
        if issubclass(kind, BaseException) and kind not in copyreg.dispatch_table:
            return reducers.exception(obj)
        if kind is ContextVar or issubclass(kind, threading.local):
            return references.reduce(obj)
        if kind is object:  # a sentinel is only of use if it stays the same object
            name = next((k for k, v in self._script_globals.copy().items() if v is obj), None)
            return self._by_name(name) or NotImplemented
        if references.is_wrapper(obj):
            return reducers.variable_wrapper(obj)
        if (module := kind.__module__) == "numpy":
            return self._shared_view(obj) or NotImplemented
        if module == "cupy.cuda.stream":  # its handle would be copied, and crash the receiver
            raise TypeError(f"a CUDA {kind.__name__} belongs to the process that made it")
        if module in _INHERITED and not sys.modules["multiprocessing.context"].get_spawning_popen():
            raise TypeError(f"a {kind.__name__} can go to a worker only in the pool's initargs")
        if kind.__name__ == "builtin_function_or_method":
            return NotImplemented
        if hasattr(kind, "__cuda_array_interface__"):
            from towline.guards.cuda import transfer

            return transfer.reduce(obj, self._payload.state)
        import cloudpickle

        cloud = cloudpickle.Pickler.dispatch_table.get(kind)
        return cloud(obj) if cloud else NotImplemented

    def _definition(self, obj: Any) -> Any:
        is_class = isinstance(obj, type)
        if is_class and back_channel.current() and (returning := reducers.returning_class(obj)):
            return returning
        if name := main_module.name_in(self._script_globals, obj):
            if named := self._by_name(name, reducers.token(obj) if is_class else None):
                return named
        elif is_importable(obj):
            return NotImplemented
        if type(obj) is _MEMOISED:
            return reducers.memoised(obj)
        if not is_class and obj.__globals__ is main_module.namespace():
            known = main_module.facts(obj.__code__)
            self._payload.globals.update(known.globals)
            self._payload.assigned.update(known.assigned)
            return main_module.reduce_function(obj)
        if self._cloud is None:
            import cloudpickle

            self._cloud = cloudpickle.Pickler(io.BytesIO(), 5)
        reduction = self._cloud.reducer_override(obj)
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        if not is_class:
            make, (code, *rest), *others = reduction
            return make, (_Code(code), *rest), *others
        self._payload.classes.append(obj)
        return reducers.class_by_value(obj, reduction)

    def _by_name(self, name: str | None, version: object = None) -> tuple[Any, ...] | None:
        if name is None or name == self._defining:
            return None
        self._payload.globals[name] = None
        return main_module.lookup, (name, version)

    def _shared_view(self, array: Any) -> tuple[Any, ...] | None:
        if reduce_shared_view is None or type(array).__name__ != "ndarray":
            return None
        found = reduce_shared_view(array) if self._payload.limit is None else None
        if found and found[0] not in self._payload.blocks:
            self._payload.blocks.append(found[0])
        return found[1] if found else None


class _Code:
    """Pickles as the code object itself, with the file name that tracebacks need."""

    def __init__(self, code: Any) -> None:
        self._marshalled = main_module.facts(code).data

    def __reduce__(self) -> tuple[Any, ...]:
        return marshal.loads, (self._marshalled,)


def is_importable(obj: Any) -> bool:
    name = getattr(obj, "__module__", None)
    if name in (None, "__main__") or name not in sys.modules:
        return False
    for root in getattr(sys.modules.get("cloudpickle"), "list_registry_pickle_by_value", list)():
        if f"{name}.".startswith(f"{root}."):
            return False
    found: object = sys.modules[name]
    for part in obj.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is obj


def pack(
    value: object,
    limit: int | None = None,
    in_band: bool = False,
    script_globals: dict[str, Any] | None = None,
    state: Captured = (),
) -> Payload:
    """`script_globals` is an earlier copy of `__main__`'s globals, to send in their place.

    `state` is the caller's, whose CUDA streams may still be writing the value.
    """
    payload = Payload(limit, in_band, script_globals or main_module.namespace(), state)
    _Pickler(payload, payload).dump(value)
    # A worker sends no globals, since the application's `__main__` is the original.
    if payload.globals and not back_channel.current():
        table = pickle.dumps(_table(payload), 5)
        body, payload.pieces = payload.pieces, []
        payload.limit = None if limit is None else 16 * limit  # definitions are not the value
        payload.write(_WITH_TABLE + len(table).to_bytes(8))
        payload.write(table)
        payload.pieces += body
    return payload


def _table(payload: Payload) -> Table:
    table: Table = {}
    space = payload.script_globals
    while todo := [name for name in payload.globals if name not in table and name in space]:
        for name in todo:
            file = io.BytesIO()
            try:
                _Pickler(file, payload, name).dump(space[name])
                data = file.getvalue()
                table[name] = hash(data), data
            except Exception as error:
                table[name] = None, describe(error)
    for name in payload.assigned & table.keys():
        if table[name][0] is None:  # the code makes its own
            table[name] = None, ""
    return dict.fromkeys(payload.globals, main_module.UNBOUND) | table


def dumps(value: object, limit: int | None = None) -> bytes:
    """One string of bytes, with shared arrays copied. `OverflowError` once past `limit`."""
    return b"".join(pack(value, sys.maxsize // 16 if limit is None else limit).pieces)


def table_of(wire: bytes | Mapped) -> Table:
    return _split(wire)[0]


def unpack(wire: bytes | Mapped) -> Any:
    if type(wire) is bytes and wire[0] != _WITH_TABLE[0]:
        return pickle.loads(wire)
    return unpack_with_table(wire)[0]


def unpack_with_table(wire: bytes | Mapped) -> tuple[Any, Table]:
    """The value, and the globals that it came with, which are now in force."""
    if type(wire) is bytes and wire[0] != _WITH_TABLE[0]:
        return pickle.loads(wire), {}
    table, body = _split(wire)
    if table:
        main_module.current().update(table)
    if isinstance(wire, bytes):
        return pickle.loads(body), table
    return pickle.load(wire.open_file(body), buffers=wire.parts[1:]), table


def _split(wire: bytes | Mapped) -> tuple[Table, memoryview]:
    if isinstance(wire, Mapped) and wire.error:
        raise wire.error
    view = memoryview(wire) if isinstance(wire, bytes) else wire.parts[0]
    if view[0] != _WITH_TABLE[0]:
        return {}, view
    end = 9 + int.from_bytes(view[1:9])
    return pickle.loads(view[9:end]), view[end:]
