"""`Request`: a call, packed in the application for a worker in another process."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from towline.executors.core.call import Call
from towline.executors.core.invoke import name_of
from towline.executors.pool import WorkerSettings
from towline.executors.remote import main_module, pickling, process_state, record_callbacks
from towline.executors.remote.forwarding import capture, output
from towline.executors.remote.pickling import SCALARS, Payload, is_plain
from towline.executors.remote.record_callbacks import Recording
from towline.guards.context import libraries
from towline.guards.context.baselines import Baselines
from towline.guards.context.export import Exporter, is_immutable
from towline.guards.context.snapshot import Snapshot
from towline.guards.errors import TowlineError, describe
from towline.guards.profiler import records
from towline.guards.settings.reloads import reloads
from towline.guards.settings.sending import Version

exporter = Exporter(pickling.dumps)
_baselines = Baselines(exporter)
Globals = dict[str, Any]
_ABSENT = object()
_UNSET: ContextVar[None] = ContextVar("unset")
_FUNCTIONS = frozenset({FunctionType, BuiltinFunctionType, type})


def pack_initializer(
    settings: WorkerSettings, dumps: Callable[[object], bytes] = pickling.dumps
) -> bytes:
    """The pickle of a pool's initializer and its arguments."""
    libraries.wake_for_export()  # some integrations know how to pickle their library's objects
    try:
        return dumps((settings.initializer, settings.initargs))
    except Exception as error:
        text = f"the initializer or its arguments cannot be pickled ({describe(error)})"
        raise TowlineError(text) from error


class SharedFunction:
    """A loop's function, packed once and sent to each worker once."""

    _keys = itertools.count(1)

    def __init__(self, fn: Callable[..., Any], in_band: bool = False) -> None:
        self.func = fn
        self.key = next(self._keys)
        self.payload = _pack(fn, f"the function {name_of(fn)!r}", in_band)
        self.wire = self.payload.wire()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)


class Request:
    """`runner.run` takes its parts. Each backend adds what it has to remember of the call."""

    arguments: list[Any] | bytes | Payload
    classes: list[type] | None = None  # kept alive, as the reply may refer to them
    recording: Recording | None = None
    is_data = False  # its function is cached and its arguments are built-in, so no finalizer is due

    def pack(self, call: Call, state: Snapshot, folder: bytes | None, in_band: bool) -> None:
        """With `in_band`, large buffers are not set apart for shared memory."""
        # First, since it activates the integrations that know how to pickle their objects.
        settings, streams, path, config = now = process_state.current()
        if call.process_state or capture.scoped_filters:
            settings, streams, _, _ = then = call.process_state or now
            if then is not now or call.snapshot[0].get(capture.scoped_filters or _UNSET):
                config = capture.pack(call.snapshot[0], streams)
        self.settings: Version = settings
        fn, args = call.fn, call.args
        function: SharedFunction | bytes | None
        # Fast paths, which save a check of the script and a pickler for each call.
        if not (type(fn) in _FUNCTIONS and (function := _self_contained.get(fn))):
            shared = isinstance(fn, SharedFunction)
            function = fn if shared else _fixed_function(fn, call.script_globals)  # type: ignore[assignment]
        self.function = function
        are_plain = SCALARS.issuperset(map(type, args)) or all(map(is_plain, args))
        if function and are_plain and not call.kwargs:
            self.arguments, self.is_data = [*args], type(function) is bytes
        elif function and (data := pickling.dumps_data((None, args, call.kwargs))):
            self.arguments, self.is_data = data, type(function) is bytes
        else:
            payload = _pack_call(None if function else fn, call, in_band)
            self.arguments, self.classes = payload.wire(), payload.classes
        if records.ceiling and (callbacks := record_callbacks.pack(call.snapshot[0])):
            self.recording = call.name(), call.launched_at, callbacks
        # Last, since packing the function is what reveals the variables that it closes over.
        baseline, self.changes = _baselines.export(state)
        rest, self.state = baseline.memo
        if rest != (path, folder, config):
            self.state = pickle.dumps((baseline.entries, path, folder, config), 5)
            baseline.memo = (path, folder, config), self.state
        if streams:
            output.direct_to(call.snapshot[0], streams)


def _pack(value: object, what: str, in_band: bool, call: Call | None = None) -> Payload:
    try:
        if call is None:
            return pickling.pack(value, None, in_band)
        return pickling.pack(value, None, in_band, call.script_globals, call.snapshot[1])
    except Exception as error:
        remedy = "; pass plain data, make the object in the pool's initializer, or run on a thread"
        text = f"{what} cannot be pickled for a worker process ({describe(error)})"
        raise TowlineError(text if "initargs" in text else text + remedy) from error


def _pack_call(fn: object, call: Call, in_band: bool) -> Payload:
    args, kwargs = call.args, call.kwargs
    try:
        return _pack((fn, args, kwargs), "the function or an argument", in_band, call)
    except TowlineError as error:
        whole = error
    _pack(fn, f"the function {name_of(fn)!r}", in_band, call)  # to name the culprit
    for name, value in (*enumerate(args, 1), *kwargs.items()):
        _pack(value, f"argument {name!r}", in_band, call)
    raise whole


_fixed: dict[object, tuple[bytes, list[tuple[str, object]], list[tuple[Any, ...]]]] = {}
_self_contained: dict[object, bytes] = {}  # those of them that use nothing of the script
reloads.observers += _fixed.clear, _self_contained.clear  # an old name now means a new function


def _fixed_function(fn: Any, space: Globals | None) -> bytes | None:
    """The pickle of a function that holds nothing mutable, so that both sides may cache it."""
    if type(fn) not in _FUNCTIONS:
        return None
    if known := _fixed.get(fn):
        wire, values, functions = known
        if _unchanged(space or main_module.namespace(), values, functions):
            return wire
    if not _is_fixed(fn):
        return None
    try:
        payload = pickling.pack(fn, script_globals=space)
    except Exception:  # the plain path says why
        return None
    values = [(name, payload.script_globals.get(name, _ABSENT)) for name in payload.globals]
    packed = payload.wire()
    if not isinstance(packed, bytes) or not all(_is_fixed(value) for _, value in values):
        return None
    functions = [(f, f.__code__, f.__defaults__) for _, f in values if type(f) is FunctionType]
    if len(_fixed) > 256:
        _fixed.clear()
        _self_contained.clear()
    _fixed[fn] = packed, values, functions
    if not values:
        _self_contained[fn] = packed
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


def _unchanged(
    space: Globals, values: list[tuple[str, object]], functions: list[tuple[Any, ...]]
) -> bool:
    for name, value in values:
        if space.get(name, _ABSENT) is not value:
            return False
    for fn, code, defaults in functions:
        if fn.__code__ is not code or fn.__defaults__ is not defaults or fn.__dict__:
            return False
    return True
