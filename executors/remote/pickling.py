"""Packing values for another process, together with the globals of the script that they use.

A packed value is its pickle. If it uses globals, `_WITH_TABLE`, a length and a table come first.
"""

from __future__ import annotations

import io
import operator
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from time import thread_time
from typing import Any, NamedTuple

from towline.executors.remote import main_module
from towline.executors.remote.main_module import Table
from towline.executors.remote.payload import Mapped, OverBudget, Payload
from towline.executors.remote.pickler import Needs, Pickler
from towline.guards.context import back_channel
from towline.guards.context.carriers import Captured
from towline.guards.errors import describe

_WITH_TABLE = b"T"  # no pickle starts with this
_BUDGET = 4  # writes of 64 KiB, which take a few milliseconds
_LEAST_SHARED = 1024  # bytes from which a shared value's buffer is not part of its pickle

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Packer:
    """Packs one value.

    Args:
        limit: Bytes past which it raises `OverflowError`. With one, all is in a single pickle.
        in_band: Large buffers are not set apart for shared memory.
        script_globals: An earlier copy of `__main__`'s globals, to send in their place.
        state: The caller's, whose CUDA streams may still be writing the value.
        defer: On an event loop, this wraps the slow part, which is left to `Payload.finish`.
    """

    def __init__(
        self,
        limit: int | None = None,
        in_band: bool = False,
        script_globals: dict[str, Any] | None = None,
        state: Captured = (),
        defer: Callable[[Callable[[], None]], Callable[[], object]] | None = None,
    ) -> None:
        self.payload, self.needs = Payload(), Needs(script_globals, state)
        self.payload.limit, self.payload.kept = limit, self.needs.kept
        if limit is None:
            self.needs.blocks = self.payload.blocks
        self._in_band, self._defer = in_band or limit is not None, defer
        self._table: Table = {}

    def pack(self, value: object) -> Payload:
        self._dump(self.payload, value, self._in_band)
        return self._conclude()

    def pack_call(self, fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
        """The function is always pickled now, since a loop may be about to change its closure."""
        payload = self.payload
        payload.writes_left = _BUDGET if self._defer else -1
        try:
            self._dump(payload, (fn, args, kwargs), self._in_band)
        except OverBudget:
            payload.writes_left = -1
            memo = self._dump(payload, _Function(fn), self._in_band).memo.copy()
            copies = _shallow_copies(args, kwargs)
            return self._conclude(partial(self._dump_arguments, (args, kwargs), copies, memo))
        payload.writes_left = -1
        return self._conclude()

    def _dump_arguments(self, given: Arguments, copies: Arguments, memo: Any) -> None:
        """The copies are for a caller that has gone on to reuse its list, dict or set."""
        payload = self.payload
        before = payload.mark()
        if _are_unchanged(given, copies):
            try:
                self._dump(payload, given, self._in_band, memo)
            except Exception:
                if _are_unchanged(given, copies):
                    raise
            if _are_unchanged(given, copies):
                return
        payload.rewind(before)
        self._dump(payload, copies, self._in_band, memo)

    def _dump(
        self,
        payload: Payload,
        value: object,
        in_band: bool,
        memo: Any = None,
        defining: str | None = None,
    ) -> Pickler:
        before, reducers = payload.mark(), dict[Any, Any]()
        for is_first in True, False:
            pickler = Pickler(payload, self.needs, in_band, reducers, defining)
            if memo:
                pickler.memo = memo
            try:
                pickler.dump(value)
            except BaseException:
                payload.rewind(before)
                raise
            if not (is_first and reducers and sum(r.must_repeat() for r in reducers.values())):
                break
            payload.rewind(before)
        payload.checks += [reducer.check for reducer in reducers.values()]
        return pickler

    def _conclude(self, dump_rest: Callable[[], None] | None = None) -> Payload:
        needs = self.needs
        if not (dump_rest or needs.globals or needs.shared):
            return self.payload
        self._extend_table()
        if self._defer and (dump_rest or not all(each.is_packed() for each in needs.shared)):
            needs.script_globals = needs.script_globals.copy()
            self.payload.defer(self._defer(partial(self._finish, dump_rest)))
        else:
            self._finish(None)
        return self.payload

    def _finish(self, dump_rest: Callable[[], None] | None) -> None:
        payload, needs = self.payload, self.needs
        if dump_rest:
            dump_rest()
            self._extend_table()
        # A task is to see the globals that a shared value's code uses as of its own launch.
        for shared in needs.shared if payload.limit is None else ():
            shared.pack(needs.script_globals)
            needs.globals |= shared.globals
            self._extend_table()
        needs.kept += needs.shared
        table = self._table
        for name in needs.assigned & table.keys():
            if table[name][0] is None:  # the code makes its own
                table[name] = None, ""
        if table or dump_rest:
            data = pickle.dumps(table, 5)
            body, payload.pieces = payload.pieces, []
            payload.limit = payload.limit and 16 * payload.limit  # definitions are not the value
            payload.write(_WITH_TABLE + len(data).to_bytes(8))
            payload.write(data)
            payload.pieces += body

    def _extend_table(self) -> None:
        if back_channel.current():  # the application's `__main__` is the original
            return
        table, space = self._table, self.needs.script_globals
        while todo := [name for name in self.needs.globals if name not in table]:
            for name in todo:
                try:
                    table[name] = self._entry(name) if name in space else main_module.UNBOUND
                except Exception as error:
                    table[name] = None, describe(error)
        if large_globals := sys.modules.get(f"{__package__}.large_globals"):
            large_globals.drop_stale(main_module.namespace(), table)

    def _entry(self, name: str) -> tuple[int, Any]:
        began, own, value = thread_time(), Payload(), self.needs.script_globals[name]
        is_inside = self.payload.limit is not None
        self._dump(own, value, is_inside, defining=name)
        if is_inside or not own.is_large():
            return hash(data := own.joined()), data
        from towline.executors.remote import large_globals

        shared, is_unchanged = large_globals.share(name, value, own)
        if is_unchanged:
            large_globals.warn_if_slow(name, thread_time() - began)
        self.needs.kept.append(shared)
        return hash(shared.key), (shared.key,)

    def pack_shared(self, value: object) -> Payload:
        """For `unpack_shared`. It has its own copy of any shared array."""
        self.payload.least_apart, self.needs.blocks = _LEAST_SHARED, None
        return self.pack(value)


class _Function(NamedTuple):
    """A call's function. A second pickle follows with the arguments, and may refer to the first."""

    fn: object


_COPIED = list, dict, set, deque, defaultdict, OrderedDict, Counter


def _shallow_copies(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    copies = {id(v): _copy(v) for v in (*args, *kwargs.values()) if type(v) in _COPIED}
    positional = tuple([copies.get(id(value), value) for value in args])
    return positional, {name: copies.get(id(value), value) for name, value in kwargs.items()}


def _copy(collection: Any) -> Any:
    copy = collection.copy()
    if hasattr(copy, "__dict__"):  # a state dict, for one, has attributes
        vars(copy).update(vars(collection))
    return copy


def _are_unchanged(given: Arguments, copies: Arguments) -> bool:
    pairs = zip((*given[0], *given[1].values()), (*copies[0], *copies[1].values()), strict=True)
    try:
        return all(value is copy or _has_same_items(value, copy) for value, copy in pairs)
    except RuntimeError:  # it is being changed just now
        return False


def _has_same_items(value: Any, copy: Any) -> bool:
    if type(value) is set:
        return bool(value == copy)
    if len(value) != len(copy) or not all(map(operator.is_, value, copy)):
        return False
    return not isinstance(value, dict) or all(map(operator.is_, value.values(), copy.values()))


def pack(value: object, in_band: bool = False) -> Payload:
    return Packer(None, in_band).pack(value)


def dumps(value: object, limit: int | None = None) -> bytes:
    """One string of bytes, with shared arrays copied. `OverflowError` once past `limit`."""
    return b"".join(Packer(sys.maxsize // 16 if limit is None else limit).pack(value).pieces)


def table_of(wire: bytes) -> Table:
    return _split(memoryview(wire))[0]


def unpack(wire: bytes | Mapped) -> Any:
    return unpack_with_table(wire)[0]


def unpack_with_table(wire: bytes | Mapped) -> tuple[Any, Table]:
    """The value, and the globals that it came with, which are now in force."""
    if isinstance(wire, bytes):
        if wire[0] != _WITH_TABLE[0]:
            return pickle.loads(wire), {}
        table, body = _split(memoryview(wire))
        file, buffers = io.BytesIO(wire), None
        file.seek(len(wire) - len(body))
    elif wire.error:
        raise wire.error
    else:
        table, body = _split(wire.parts[0])
        file, buffers = wire.open_file(body), wire.parts[1:]
    if table:
        main_module.current().update(table)
    unpickler = pickle.Unpickler(file, buffers=buffers)
    value = unpickler.load()
    return (value.fn, *unpickler.load()) if type(value) is _Function else value, table


def unpack_shared(parts: list[memoryview]) -> Any:
    """Its globals are older than the running task's, so they only fill the gaps in those."""
    table, body = _split(parts[0])
    main_module.current().add_missing(table)
    return pickle.loads(body, buffers=parts[1:])


def _split(view: memoryview) -> tuple[Table, memoryview]:
    if view[0] != _WITH_TABLE[0]:
        return {}, view
    end = 9 + int.from_bytes(view[1:9])
    return pickle.loads(view[9:end]), view[end:]
