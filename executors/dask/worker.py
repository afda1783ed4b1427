"""A task on a Dask worker, which it shares with other tasks and other clients.

So nothing of the process is changed for it. It has a back channel of its own, whose events are
returned with its result, and a stand-in for its client's `__main__`. `_lock` makes "has it
started?" and "do not start" one step.
"""

from __future__ import annotations

import functools
import mmap
import os
import pickle
import sys
import threading
from contextvars import Context, ContextVar, copy_context
from time import monotonic
from typing import Any, NamedTuple

from towline.executors.core.current import STOP, current
from towline.executors.core.outcome import deliverable
from towline.executors.core.stacks import Stack, stack_at
from towline.executors.dask import generators
from towline.executors.remote import forwarding, pickling, reply, runner, shared_values
from towline.executors.remote.main_module import Script, Table
from towline.executors.remote.memory_files import parts_of
from towline.guards.context import back_channel, carriers, libraries
from towline.guards.errors import TaskCancelled, TowlineError
from towline.guards.locks import new_lock

MISSING = -1  # a kind of report: this worker lacks the shared function, or the value with that key
PROCESS = os.urandom(8)  # Dask's workers may be threads of the application itself
_REMEMBERED, _MOST_SHARED, _MOST_CLIENTS = 10_000, 32, 16


class Message(NamedTuple):
    key: str
    client: str
    process: bytes
    keep: bool  # the result stays on the cluster
    function: bytes | tuple[str, bytes | None] | None  # a shared one has a name
    arguments: Any
    state: bytes
    changes: list[Any]
    recording: Any
    limits: Any


class Report(NamedTuple):
    kind: int
    wire: Any
    events: list[bytes]
    worker: str
    seconds: float
    items: generators.Items | None = None  # a generator's last


_lock = new_lock()
_flags: dict[str, bytearray] = {}  # of the running tasks
_threads: dict[str, int] = {}  # the same
_started: dict[str, bool] = {}  # lately: true if it began, false if it must not
_shared: dict[str, runner.Function] = {}
_scripts: dict[str, dict[Script, list[Table]]] = {}  # by client, with what running tasks rely on
_arriving: dict[tuple[str, bytes], mmap.mmap] = {}  # shared values, by client and key
_values: dict[tuple[str, bytes], mmap.mmap] = {}
_kept: ContextVar[tuple[Any, ...]] = ContextVar("towline.kept")
carriers.never_exported.add(_kept)


def _latest(table: dict[str, Any], key: str, value: Any, limit: int) -> Any:
    with _lock:
        table[key] = table.pop(key, value)
        if len(table) > limit:
            del table[next(iter(table))]
        return table[key]


# Called through `client.run`.


def signal(flags: dict[str, int]) -> list[str]:
    """Set these tasks' flags. Returns those that are to stop, but have started here."""
    with _lock:
        for key in flags.keys() & _flags.keys():
            _flags[key][0] = max(_flags[key][0], flags[key])
        stopped = [key for key, flag in flags.items() if flag == STOP]
        return [k for k in stopped if k in _flags or _latest(_started, k, False, _REMEMBERED)]


def stacks(keys: list[str]) -> dict[str, Stack]:
    """Those of the tasks that run here."""
    frames, threads = sys._current_frames(), _threads.copy()
    return {key: stack_at(frames.get(threads[key])) for key in keys if key in threads}


def share(name: str, wire: bytes) -> None:
    _latest(_shared, name, runner.Function(wire), _MOST_SHARED)


def receive(client: str, key: bytes, size: int, at: int, piece: bytes) -> bool:
    """A piece of a shared value. False if no more are wanted."""
    if at == 0 and (client, key) not in _values:
        _arriving[client, key] = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if (memory := _arriving.get((client, key))) is None:
        return False
    memory[at : at + len(piece)] = piece
    if at + len(piece) == size:
        _values[client, key] = _arriving.pop((client, key))
    return True


def forget(*names: Any) -> None:
    """Each is a loop's function, a shared value, or all that is a client's."""
    with _lock:
        for name in names:
            _shared.pop(name, None)
            _scripts.pop(name, None)
    unwanted = set(names)
    for table in _arriving, _values:
        for client, key in [pair for pair in table.copy() if not unwanted.isdisjoint(pair)]:
            table.pop((client, key), None)
            shared_values.forget(key)


class _Missing(BaseException):
    """The task cannot be unpickled until its client has sent the value with this key."""


def _fetch(client: str, has_started: list[bool], key: bytes) -> list[memoryview]:
    if memory := _values.get((client, key)):
        return parts_of(memoryview(memory))
    if not has_started:
        raise _Missing(key)
    raise TowlineError("a broadcast is not on this Dask worker; give the task it as an argument")


# Called as Dask's tasks.


def perform(wire: bytes, *kept: tuple[Any, Any]) -> tuple[tuple[Any, ...], Any]:
    """Returns the report, and the outcome apart from it if that is to stay on the cluster."""
    from distributed import get_worker

    began, message, address = monotonic(), Message(*pickle.loads(wire)), get_worker().address
    function = runner.Function(message.function) if type(message.function) is bytes else None
    if type(message.function) is tuple:
        name, data = message.function
        if data:
            share(name, data)
        if (function := _shared.get(name)) is None:
            return (MISSING, None, [], address, 0.0), None
    channel = back_channel.BackChannel(pickling.dumps)
    has_started: list[bool] = []
    channel.storage[shared_values.Fetch] = functools.partial(_fetch, message.client, has_started)
    channel.storage[back_channel.OPEN_OUTLET] = functools.partial(
        generators.DaskOutlet, message.key
    )
    ambient = copy_context()  # Dask's own, which `get_worker` reads

    def furnish(context: Context) -> Context:
        for var in [var for var in ambient if context.get(var) is None]:
            context.run(var.set, ambient[var])
        back_channel.connect_task(context, channel)
        return context

    def start(context: Context) -> None:
        furnish(context)
        has_started.append(True)

    wires = function and function.wire, message.arguments
    table = {k: v for w in wires if type(w) is bytes for k, v in pickling.table_of(w).items()}
    context, flag = furnish(Context()), bytearray(1)
    context.run(_kept.set, kept)
    with _lock:
        _install(message.process != PROCESS)
        wanted = _latest(_started, message.key, True, _REMEMBERED)
        _flags[message.key], current.job = flag, runner.Job(flag)
        _threads[message.key] = threading.get_ident()
        channel.storage[Script], in_use = _script_for(message.client, table)
    try:
        if not wanted:
            raise TaskCancelled("this task was cancelled before it started")
        state = runner.CallerState(message.state)
        if message.process != PROCESS:
            forwarding.put_in_force(channel, state.config)
        limits = message.limits and (began + message.limits[0], *message.limits[1:])
        parts = function, message.arguments, state, message.changes, message.recording, limits
        value = context.run(runner.run, *parts, start)
        libraries.wake()  # for the pickling of what the task has imported
        libraries.wake_for_export()
        kind, result = context.run(reply.pack, value)
    except _Missing as missing:
        return (MISSING, missing.args[0], [], address, 0.0), None
    except BaseException as error:
        kind, result = reply.FAILED, context.run(reply.pack_error, deliverable(error))
    finally:
        current.job = None
        items = generators.close(message.key)
        with _lock:
            in_use.remove(table)
            if _flags.get(message.key) is flag:
                del _flags[message.key], _threads[message.key]
    context.run(channel.collect, True)
    stays = message.keep and kind in (reply.PICKLED, reply.DATA)
    report = kind, None if stays else result, channel.take(), address, monotonic() - began, items
    return report, result if stays else None


def hold(wire: bytes) -> tuple[None, bytes]:
    """A value that the client has sent, in the form of a result that stayed."""
    return None, wire


def kept_value(index: int) -> Any:
    return pickling.unpack(_kept.get()[index][1])


@functools.cache
def _install(in_another_process: bool) -> None:
    runner.restorer.install()
    if in_another_process:
        forwarding.install()


def _script_for(client: str, table: Table) -> tuple[Script, list[Table]]:
    """Tasks that run at once share a `__main__` only if they agree about its globals."""
    scripts: dict[Script, list[Table]] = _latest(_scripts, client, {}, _MOST_CLIENTS)

    def agrees(other: Table) -> bool:
        return all(other.get(name, value) == value for name, value in table.items())

    found = (script for script, in_use in scripts.items() if all(map(agrees, in_use)))
    script = next(found, None) or Script({"__name__": "__main__"})
    scripts.setdefault(script, []).append(table)
    return script, scripts[script]
