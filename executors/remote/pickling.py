"""Packing values into parcels for another process, and unpacking them."""

from __future__ import annotations

import copyreg
import functools
import io
import marshal
import pickle
import sys
import threading
from contextvars import ContextVar
from types import FunctionType
from typing import TYPE_CHECKING, Any

from towline.executors.remote import main_module, reducers
from towline.guards.context import references
from towline.guards.errors import describe

if TYPE_CHECKING:
    from towline.executors.process.arrays import Block
    from towline.executors.process.shared_memory import Cargo

LARGE = 256 * 1024  # from here on, shared memory is quicker than the socket
_WITH_TABLE = b"T"  # no pickle starts with this
_SCALARS = frozenset({type(None), bool, int, float})
_MEMOISED = type(functools.cache(int))

in_worker = False  # a worker sends no globals: the parent's `__main__` is the original


def is_away() -> bool:
    """Whether this is a task's code, in a worker process or on a cluster."""
    return in_worker or main_module.guest.get() is not None


def is_plain(value: object) -> bool:
    """Whether `value` can ride in a frame as it is: small, immutable, and free of users' code."""
    if type(value) in _SCALARS:
        return True
    return (type(value) is str or type(value) is bytes) and len(value) < 4096


class Parcel:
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
        "size",
    )

    def __init__(self, limit: int | None = None, in_band: bool = False) -> None:
        self.in_band = in_band  # large buffers are not set apart
        self.pieces: list[Any] = []
        self.size = 0
        self.limit = limit
        self.buffers: list[memoryview] = []
        self.blocks: list[Block] = []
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

    def wire(self) -> bytes | Parcel:
        """Plain bytes, unless it has to go as cargo."""
        return self if self.size >= LARGE or self.buffers or self.blocks else b"".join(self.pieces)


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any, parcel: Parcel, defining: str | None = None) -> None:
        whole = file is parcel and parcel.limit is None and not parcel.in_band
        super().__init__(file, 5, buffer_callback=parcel.keep_in_band if whole else None)
        self._parcel = parcel
        self._defining = defining  # this global goes by value; every other goes by name
        self._cloud: Any = None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is FunctionType or kind is _MEMOISED or issubclass(kind, type):
            return self._definition(obj)
        if issubclass(kind, BaseException) and kind not in copyreg.dispatch_table:
            return reducers.exception(obj)
        if kind is ContextVar or issubclass(kind, threading.local):
            return references.reduce(obj)
        if kind is object:  # a sentinel is only of use if it stays the same object
            name = next((k for k, v in main_module.namespace().copy().items() if v is obj), None)
            return self._by_name(name) or NotImplemented
        if references.is_wrapper(obj):
            return reducers.variable_wrapper(obj)
        if kind.__module__ == "numpy":
            return self._shared_view(obj) or NotImplemented
        if kind.__name__ == "builtin_function_or_method":
            return NotImplemented
        import cloudpickle

        reducer = cloudpickle.Pickler.dispatch_table.get(kind)
        return reducer(obj) if reducer else NotImplemented

    def _definition(self, obj: Any) -> Any:
        is_class = isinstance(obj, type)
        if is_class and is_away() and (returning := reducers.returning_class(obj)):
            return returning
        if name := main_module.name_of(obj):
            if named := self._by_name(name, reducers.token(obj) if is_class else None):
                return named
        elif is_importable(obj):
            return NotImplemented
        if type(obj) is _MEMOISED:
            return reducers.memoised(obj)
        if not is_class and obj.__globals__ is main_module.namespace():
            known = main_module.facts(obj.__code__)
            self._parcel.globals.update(known.globals)
            self._parcel.assigned.update(known.assigned)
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
        self._parcel.classes.append(obj)
        return reducers.class_by_value(obj, reduction)

    def _by_name(self, name: str | None, version: object = None) -> tuple[Any, ...] | None:
        if name is None or name == self._defining:
            return None
        self._parcel.globals[name] = None
        return main_module.lookup, (name, version)

    def _shared_view(self, array: Any) -> tuple[Any, ...] | None:
        shared = sys.modules.get("towline.executors.process.arrays")
        if shared is None or not shared.blocks or type(array).__name__ != "ndarray":
            return None
        found = shared.reduce(array) if self._parcel.limit is None else None
        if found and found[0] not in self._parcel.blocks:
            self._parcel.blocks.append(found[0])
        return found[1] if found else None


class _Code:
    """Pickles as the code object itself, with the file name that tracebacks need."""

    def __init__(self, code: Any) -> None:
        self._data = main_module.facts(code).data

    def __reduce__(self) -> tuple[Any, ...]:
        return marshal.loads, (self._data,)


def is_importable(obj: Any) -> bool:
    name = getattr(obj, "__module__", None)
    if name in (None, "__main__") or name not in sys.modules:
        return False
    cloud = sys.modules.get("cloudpickle")
    for root in cloud.list_registry_pickle_by_value() if cloud else ():
        if f"{name}.".startswith(f"{root}."):
            return False
    found: object = sys.modules[name]
    for part in obj.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is obj


def pack(value: object, limit: int | None = None, in_band: bool = False) -> Parcel:
    parcel = Parcel(limit, in_band)
    _Pickler(parcel, parcel).dump(value)
    if parcel.globals and not is_away():
        table = pickle.dumps(_table(parcel), 5)
        body, parcel.pieces = parcel.pieces, []
        parcel.limit = None if limit is None else 16 * limit  # definitions are not the value
        parcel.write(_WITH_TABLE + len(table).to_bytes(8))
        parcel.write(table)
        parcel.pieces += body
    return parcel


def _table(parcel: Parcel) -> main_module.Table:
    table: main_module.Table = {}
    space = main_module.namespace()
    while todo := [name for name in parcel.globals if name not in table and name in space]:
        for name in todo:
            file = io.BytesIO()
            try:
                _Pickler(file, parcel, name).dump(space[name])
                data = file.getvalue()
                table[name] = hash(data), data
            except Exception as error:
                table[name] = None, describe(error)
    for name in parcel.assigned & table.keys():
        if table[name][0] is None:  # the code makes its own
            table[name] = None, ""
    return table


def dumps(value: object, limit: int | None = None) -> bytes:
    """One string of bytes, with shared arrays copied. `OverflowError` once past `limit`."""
    return b"".join(pack(value, sys.maxsize // 16 if limit is None else limit).pieces)


def pack_error(error: BaseException) -> tuple[str, str, bytes | str]:
    import traceback

    data: bytes | str
    try:
        data = dumps(error)
    except Exception as cause:
        data = describe(cause)
    return describe(error), "".join(traceback.format_exception(error)), data


def unpack(wire: bytes | Cargo) -> Any:
    if type(wire) is bytes:
        return pickle.loads(_take_table(wire) if wire[0] == _WITH_TABLE[0] else wire)
    from towline.executors.process.shared_memory import Reader

    assert not isinstance(wire, bytes)
    if wire.error:
        raise wire.error
    data, *buffers = wire.parts
    file = Reader(_take_table(data) if data[0] == _WITH_TABLE[0] else data)
    return pickle.load(file, buffers=buffers)


def _take_table(wire: bytes | memoryview) -> memoryview:
    view = memoryview(wire)
    end = 9 + int.from_bytes(view[1:9])
    main_module.update(pickle.loads(view[9:end]), pickle.loads)
    return view[end:]
