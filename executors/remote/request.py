"""The parent's half of a call: packing what a worker needs, and unpacking its reply."""

from __future__ import annotations

import itertools
import os
import pickle
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from towline.executors.core.call import Call, name_of
from towline.executors.core.task import Deferred, Failure, describe_site
from towline.executors.process.channel import ANNOUNCE, FAILED, PLAIN
from towline.executors.remote import main_module, pickling, record_callbacks
from towline.executors.remote.forwarding import capture
from towline.executors.remote.pickling import Parcel, is_plain
from towline.guards.context.export import Exported, Exporter, is_immutable
from towline.guards.context.snapshot import Snapshot
from towline.guards.errors import TowlineError, describe, note
from towline.guards.profiler import records
from towline.guards.tasklocal import debug

exporter = Exporter(pickling.dumps)
_ABSENT = object()


class SharedFunction:
    """A loop's function, packed once and sent to each worker once."""

    _keys = itertools.count(1)

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.func = fn
        self.key = next(self._keys)
        self.parcel = pack_or_explain(fn, f"the function {name_of(fn)!r}")
        self.wire = self.parcel.wire()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)


class Order:
    """A call, ready to be written to any worker."""

    __slots__ = (
        "arguments",
        "brief",
        "crashes",
        "false_starts",
        "function",
        "landed",
        "mode",
        "parcel",
        "state",
    )

    def __init__(self, call: Call[Any], in_burst: bool) -> None:
        fn, args, kwargs = call._fn, call._args, call._kwargs
        self.crashes = self.false_starts = 0  # workers that died in it, and before it began
        self.landed = False  # it is in a helper's or a courier's hands
        self.mode = ANNOUNCE if call._options.from_start else 0
        self.brief = record_callbacks.brief(call) if records.ceiling else None
        self.function: bytes | SharedFunction | None
        self.function = fn if type(fn) is SharedFunction else _fixed_function(fn)
        self.parcel: Parcel | None = None
        # Fast path, which saves a pickler for each call: plain arguments ride in the frame.
        if self.function and not kwargs and all(map(is_plain, args)):
            self.arguments: list[Any] | bytes | Parcel = [*args]
        else:
            self.parcel = pack_call(None if self.function else fn, args, kwargs)
            self.arguments = self.parcel.wire()
        # Last, since packing the function is what reveals the variables that it closes over.
        self.state = state_wire(call._snapshot, in_burst)


def pack_or_explain(value: object, what: str, in_band: bool = False) -> Parcel:
    try:
        return pickling.pack(value, None, in_band)
    except Exception as error:
        raise TowlineError(
            f"{what} cannot be pickled for a worker process ({describe(error)}); "
            "pass plain data, make the object in the pool's initializer, or run on a thread"
        ) from error


def pack_call(
    fn: object, args: tuple[Any, ...], kwargs: dict[str, Any], in_band: bool = False
) -> Parcel:
    try:
        return pack_or_explain((fn, args, kwargs), "the function or an argument", in_band)
    except TowlineError as error:
        whole = error
    pack_or_explain(fn, f"the function {name_of(fn)!r}")  # to name the culprit
    for name, value in (*enumerate(args, 1), *kwargs.items()):
        pack_or_explain(value, f"argument {name!r}")
    raise whole


_fixed: dict[object, tuple[bytes, list[tuple[str, object]], list[tuple[Any, ...]]]] = {}


def _fixed_function(fn: Any) -> bytes | None:
    """The pickle of a function that holds nothing mutable, so that both sides may cache it."""
    if type(fn) not in (FunctionType, BuiltinFunctionType, type):
        return None
    if known := _fixed.get(fn):
        wire, values, functions = known
        if not values or _unchanged(values, functions):
            return wire
    if not _is_fixed(fn):
        return None
    try:
        parcel = pickling.pack(fn)
    except Exception:  # the plain path says why
        return None
    values = [(name, main_module.namespace().get(name, _ABSENT)) for name in parcel.globals]
    packed = parcel.wire()
    if not isinstance(packed, bytes) or not all(_is_fixed(value) for _, value in values):
        return None
    functions = [(f, f.__code__, f.__defaults__) for _, f in values if type(f) is FunctionType]
    if len(_fixed) > 256:
        _fixed.clear()
    _fixed[fn] = packed, values, functions
    return packed


def _is_fixed(value: Any) -> bool:
    kind = type(value)
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType | None)
    if kind is FunctionType and value.__globals__ is main_module.namespace():
        extras = value.__closure__ or value.__dict__ or value.__kwdefaults__
        return not extras and is_immutable(value.__defaults__)
    if kind is FunctionType or isinstance(value, type):
        return pickling.is_importable(value)
    return value is _ABSENT or kind in (ModuleType, ContextVar) or is_immutable(value)


def _unchanged(values: list[tuple[str, object]], functions: list[tuple[Any, ...]]) -> bool:
    get = main_module.namespace().get
    for name, value in values:
        if get(name, _ABSENT) is not value:
            return False
    for fn, code, defaults in functions:
        if fn.__code__ is not code or fn.__defaults__ is not defaults or fn.__dict__:
            return False
    return True


_last_state: tuple[Exported | None, list[str], bytes | None, bytes, bytes]
_last_state = None, [], None, b"", b""


_quick_getcwd: list[Callable[[], bytes | None]] = []


def _working_directory(in_burst: bool) -> bytes | None:
    """`None` if it has been deleted."""
    if in_burst and not _quick_getcwd:
        # First, since a signal handler that launches must not enter this import a second time.
        _quick_getcwd.append(partial(_working_directory, False))
        from towline.executors.process import libc  # not earlier: it would slow the first call

        _quick_getcwd[0] = getattr(libc, "working_directory", _quick_getcwd[0])
    try:
        return _quick_getcwd[0]() if in_burst else os.getcwdb()
    except FileNotFoundError:
        return None


def state_wire(state: Snapshot, in_burst: bool) -> bytes:
    """The caller's state, `sys.path`, working directory, log levels and warning filters."""
    global _last_state
    exported = exporter.export(state)
    folder = _working_directory(in_burst)
    drawn = capture.draw_up(state[0])
    last = _last_state
    same = (exported is last[0] or exported == last[0]) and sys.path == last[1]
    if same and folder == last[2] and drawn is last[3]:
        return last[4]
    wire = pickle.dumps((*exported, [p for p in sys.path if isinstance(p, str)], folder, drawn), 5)
    _last_state = exported, sys.path.copy(), folder, drawn, wire
    return wire


def open_part(kind: int, wire: Any) -> tuple[Any, BaseException | None]:
    """What a worker sent as (result, None) or (None, error)."""
    if kind == PLAIN:
        return wire, None
    if kind == FAILED:
        return None, open_error(wire)
    try:
        return pickling.unpack(wire), None
    except Exception as cause:
        problem = "taken from shared memory" if getattr(wire, "error", None) else "unpickled"
        error = TowlineError(f"the task's result cannot be {problem} ({describe(cause)})")
        error.__cause__ = cause
        return None, error


def open_error(wire: tuple[str, str, bytes | str]) -> BaseException:
    summary, traceback, data = wire
    try:
        if isinstance(data, bytes):
            error: BaseException = pickling.unpack(data)
            return error
        problem = f"pickled ({data})"
    except Exception as cause:
        problem = f"unpickled ({describe(cause)})"
    error = TowlineError(f"the task raised an exception that cannot be {problem}: {summary}")
    note(error, f"In the worker:\n{traceback}")
    return error


class Reply(Deferred):
    """A pickled result or error. Whoever first asks for it unpickles it."""

    __slots__ = ("_info", "_keep", "_kind", "_lock", "_origin", "_value", "_wire")

    def __init__(self, call: Call[Any], kind: int, wire: Any) -> None:
        self._kind, self._wire = kind, wire
        self._origin = call._options.name or call._fn, call._site
        order = call._ticket
        self._keep = order.parcel and order.parcel.classes
        self._lock = threading.RLock()
        self._value: object = self
        self._info = debug.info_in(call._snapshot[0])

    def open(self) -> object:
        with self._lock:
            if self._value is self:
                value, error = open_part(self._kind, self._wire)
                if error is not None:
                    name, site = self._origin
                    name = name if isinstance(name, str) else name_of(name)
                    note(error, f"Task {name!r} was launched at {describe_site(site)}")
                    debug.add_note(error, self._info)
                    value = Failure(error)
                self._value, self._wire, self._keep = value, None, None
            return self._value
