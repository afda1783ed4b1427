"""`Request`: a call, packed in the application for a worker in another process."""

from __future__ import annotations

import itertools
import os
import pickle
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

from towline.executors.core import background
from towline.executors.core.call import Call
from towline.executors.core.current import current_scope
from towline.executors.core.invoke import name_of
from towline.executors.core.serial import Serial
from towline.executors.loops.interface import Action
from towline.executors.loops.running import running_loop
from towline.executors.pool import WorkerSettings
from towline.executors.remote import (
    fixed_functions,
    limits,
    pickling,
    process_state,
    record_callbacks,
)
from towline.executors.remote.fixed_functions import KINDS, self_contained
from towline.executors.remote.forwarding import capture, output
from towline.executors.remote.limits import Limits
from towline.executors.remote.payload import OverBudget, Payload
from towline.executors.remote.record_callbacks import Recording
from towline.executors.remote.small_values import SCALARS, dumps_data, is_plain
from towline.guards.context import libraries
from towline.guards.context.baselines import Baselines
from towline.guards.context.export import Exporter
from towline.guards.context.snapshot import Snapshot, run_under, snapshot
from towline.guards.errors import TowlineError, describe
from towline.guards.profiler import records
from towline.guards.settings.sending import Version

_SMALL_WRITES = 6  # of 64 KiB, and two for a table of globals

exporter = Exporter(pickling.dumps)
_baselines = Baselines(exporter)


def pack_initializer(
    settings: WorkerSettings, dumps: Callable[[object], bytes] = pickling.dumps
) -> bytes:
    """The pickle of a pool's initializer and its arguments."""
    call = settings.initializer, settings.initargs
    return _pack_setup("the initializer or its arguments", call, dumps)


def pack_preload(settings: WorkerSettings) -> bytes:
    """The same for its `preload`."""
    return _pack_setup("the preload function", (settings.preload, ()), pickling.dumps)


def _pack_setup(what: str, call: object, dumps: Callable[[object], bytes]) -> bytes:
    libraries.wake_for_export()  # some integrations know how to pickle their library's objects
    try:
        return dumps(call)
    except Exception as error:
        raise TowlineError(f"{what} cannot be pickled ({describe(error)})") from error


class SharedFunction:
    """A loop's function, packed once and sent to each worker once."""

    _keys = itertools.count(1)

    def __init__(self, fn: Callable[..., Any], in_band: bool = False, may_defer: bool = False):
        self.func = fn
        self.key = next(self._keys)
        what = f"the function {name_of(fn)!r}"
        defer = _under(snapshot(), partial(_explained, what)) if may_defer else None
        packer = pickling.Packer(None, in_band, defer=defer)
        self.payload: Payload = _explained(what, partial(packer.pack, fn))
        self.wire = self.payload.wire()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)


class Request:
    """`runner.run` takes its parts. Each backend adds what it has to remember of the call."""

    arguments: list[Any] | bytes | Payload
    kept: object = None  # the classes and shared values to which the worker may refer
    recording: Recording | None = None
    limits: Limits | None = None
    is_data = False  # its function is cached and its arguments are built-in, so no finalizer is due

    def pack(
        self,
        call: Call,
        state: Snapshot,
        folder: bytes | None,
        in_band: bool,
        may_defer: bool = False,
    ) -> None:
        """With `in_band`, large buffers are not set apart for shared memory.

        With `may_defer`, an event loop leaves slow work to `Payload.finish`.
        """
        # First, since it activates the integrations that know how to pickle their objects.
        settings, streams, path, config = now = process_state.current()
        if call.process_state or capture.scoped_filters:
            settings, streams, _, _ = then = call.process_state or now
            scoped = capture.scoped_filters
            if then is not now or (scoped and call.snapshot[0].get(scoped)):
                config = capture.pack(call.snapshot[0], streams)
        self.settings: Version = settings
        fn, args = call.fn, call.args
        function: SharedFunction | bytes | None
        # Fast paths, which save a check of the script and a pickler for each call.
        if not (type(fn) in KINDS and (function := self_contained.get(fn))):
            if isinstance(fn, SharedFunction):
                function = fn
            else:
                function, self.kept = fixed_functions.find(fn, call.script_globals)
        self.function = function
        are_plain = SCALARS.issuperset(map(type, args)) or all(map(is_plain, args))
        if function and are_plain and not call.kwargs:
            self.arguments, self.is_data = [*args], type(function) is bytes and not self.kept
        elif function and (data := dumps_data((None, args, call.kwargs))):
            self.arguments, self.is_data = data, type(function) is bytes and not self.kept
        else:
            payload = _pack_call(None if function else fn, call, in_band, may_defer)
            self.arguments, self.kept = payload.wire(), (self.kept, payload.kept)
        if records.ceiling and (callbacks := record_callbacks.pack(call.snapshot[0])):
            self.recording = call.name(), call.launched_at, callbacks
        is_limited = call.options.timeout is not None or call.parent or call.group_deadline < inf
        if is_limited or current_scope in call.snapshot[0]:
            self.limits = limits.of(call)
        # Last, since packing the function is what reveals the variables that it closes over.
        baseline, self.changes = _baselines.export(state)
        rest, self.state = baseline.memo
        if rest != (path, folder, config):
            self.state = pickle.dumps((baseline.entries, path, folder, config), 5)
            baseline.memo = (path, folder, config), self.state
        if streams:
            output.direct_to(call.snapshot[0], streams)


def pack_if_small(value: object, state: Snapshot) -> tuple[bytes, object] | None:
    """An argument's own pickle, and what that refers to. `None` if it is plain, or large."""
    if is_plain(value):
        return None
    if data := dumps_data(value):
        return data, None
    libraries.wake_for_export()
    packer = pickling.Packer(state=state[1], defer=lambda rest: rest)
    packer.payload.writes_left = _SMALL_WRITES
    try:
        wire = _explained("the argument", partial(packer.pack, value)).wire()
    except OverBudget:
        return None
    packer.payload.discard()
    return (wire, packer.payload.kept) if type(wire) is bytes else None


def _pack_call(fn: object, call: Call, in_band: bool, may_defer: bool) -> Payload:
    args, kwargs = call.args, call.kwargs
    explain = partial(_explained_call, fn, args, kwargs)
    defer = _under(call.snapshot, explain) if may_defer else None
    packer = pickling.Packer(None, in_band, call.script_globals, call.snapshot[1], defer)
    payload: Payload = explain(partial(packer.pack_call, fn, args, kwargs))
    return payload


def _under(state: Snapshot, run: Callable[[Action], Any]) -> Callable[[Action], Action] | None:
    """`Packer`'s `defer`, if this is an event loop. Pickling is to see the caller's state."""
    return partial(partial, run_under, state, run) if running_loop() else None


def _explained(what: str, pack: Action) -> Any:
    try:
        return pack()
    except TowlineError:
        raise
    except Exception as error:
        remedy = "; pass plain data, make the object in the pool's initializer, or run on a thread"
        text = f"{what} cannot be pickled for a worker process ({describe(error)})"
        raise TowlineError(text if "initargs" in text else text + remedy) from error


def _explained_call(fn: object, args: tuple[Any, ...], kwargs: dict[str, Any], pack: Action) -> Any:
    try:
        return _explained("the function or an argument", pack)
    except TowlineError as error:
        whole = error
    _explained(f"the function {name_of(fn)!r}", partial(pickling.dumps, fn))  # to name the culprit
    for name, value in (*enumerate(args, 1), *kwargs.items()):
        _explained(f"argument {name!r}", partial(pickling.dumps, value))
    raise whole


_finishing = Serial()  # one at a time, or many would fight for the GIL
os.register_at_fork(after_in_child=_finishing.actions.clear)


def finish_soon(payload: Payload) -> None:
    """Without waiting for a worker to come free, so that the arguments are read early."""
    reference = weakref.ref(payload)

    def finish() -> None:
        if waiting := reference():  # else its call has been cancelled
            with suppress(Exception):  # its call fails when it is sent
                waiting.finish()

    _finishing.actions.append(finish)
    background.submit(_finishing.run)
