"""`DaskPool`: a `dask.distributed` cluster as one more pool.

    launcher: pack, queue --> client's loop: submit, await --> helper: errands, unpack, finish

Calls wait here until the cluster has a thread for them, because Dask cannot say atomically whether
a task has started. Only the client's loop touches Dask and `_flying`.
"""

from __future__ import annotations

import asyncio
import functools
import operator
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable
from contextvars import Context, ContextVar
from functools import partial
from time import monotonic
from typing import Any

from towline.executors.core.background import errands
from towline.executors.core.call import Call
from towline.executors.core.current import STOP, here
from towline.executors.pool import Pool, everywhere
from towline.executors.core.task import RUNNING
from towline.executors.core.timers import after
from towline.executors.dask import worker
from towline.executors.dask.submission import SMALL, Remote, Shared, Ticket
from towline.executors.remote import pickling, request
from towline.guards.context import back_channel
from towline.guards.context.snapshot import Snapshot, fresh_copy
from towline.guards.errors import WorkerCrashed, describe, log

_LOOK = 0.25  # seconds between looks at the cluster, while there is work
_SHORT = 0.02  # seconds of a task for which the round trip matters
_AHEAD = 16
_EXIT_PATIENCE = 30.0


def window(threads: int, backlog: int, seconds: float) -> int:
    """How many calls Dask may have. A crowd of short ones is sent ahead, to hide the round trip."""
    return threads * _AHEAD if seconds < _SHORT and backlog > 4 * threads else threads


def _kind(call: Call[Any]) -> object:
    return call._name(), call._site


def _drain_at_exit() -> None:
    """Before Python stops the executors that Dask needs, which is earlier than `atexit`."""
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        deadline = monotonic() + _EXIT_PATIENCE
        for pool in list(everywhere):
            if isinstance(pool, DaskPool) and pool._loop and pool._loop.is_running():
                pool._changed.block_until(pool._is_empty, deadline)


@functools.cache
def _register_for_exit() -> None:
    # After Dask has been imported, since the last to register runs first.
    threading._register_atexit(_drain_at_exit)  # type: ignore[attr-defined]


class _Worker(back_channel.Sender):
    def tell(self, fn: Callable[..., object], /, *args: Any) -> None:
        pass  # a Dask worker keeps nothing of a task's that it would have to be told to drop


class DaskPool(Pool):
    """Runs tasks on the cluster of `client`, which stays yours to close.

    If `carry` is given, it lists the only context variables that go there.
    """

    _in_process = False
    _is_remote = True

    def __init__(
        self,
        client: Any,
        *,
        carry: Iterable[ContextVar[Any]] | None = None,
        max_queued: int | None = None,
    ) -> None:
        if not hasattr(client, "scheduler_info") or not hasattr(client, "submit"):
            raise TypeError(f"DaskPool needs a dask.distributed.Client, not {client!r}")
        if client.status != "running":
            raise ValueError(f"the client is {client.status}; connect it first, or await it")
        if not isinstance(carry, Iterable | None):
            raise TypeError(f"carry must list ContextVars, as in carry=[var], not {carry!r}")
        self._carry = None if carry is None else [getattr(v, "context_var", v) for v in carry]
        if not all(isinstance(var, ContextVar) for var in self._carry or ()):
            raise TypeError(f"carry must list ContextVars, not {self._carry!r}")
        self._client, self._loop = client, client.loop.asyncio_loop
        self._id = Ticket().key
        self._workers = 0
        super().__init__(1, 1, max_queued)
        self._resize(client.scheduler_info())
        _register_for_exit()

    def _reset(self) -> None:
        super()._reset()
        self._flying: dict[Call[Any], Ticket] = {}
        self._flags: dict[str, int] = {}  # still to be sent
        self._spent: list[Any] = []  # futures to drop along with the next submission
        self._senders: dict[str, _Worker] = {}
        self._background: set[asyncio.Task[None]] = set()
        self._seconds: dict[object, float] = {}  # that each function has lately taken
        self._watching = False

    def _after_fork(self) -> None:
        super()._after_fork()
        self._loop = None  # its thread and its connections are the parent's

    def _resize(self, info: dict[str, Any]) -> None:
        self._size, self._workers = max(info["total_threads"], 1), info["n_workers"]

    def _worker_count(self) -> int:
        return self._workers

    def _outgoing(self, state: Snapshot) -> Snapshot:
        if self._carry is None:
            return state
        from towline.guards.tasklocal import variables

        context = Context()
        for var in (*self._carry, variables.keys, variables.device):
            if var in state[0]:
                context.run(var.set, state[0][var])
        return context, state[1]

    def _share(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        shared = Shared(fn)
        weakref.finalize(shared, self._forget, shared.key).atexit = False
        return shared

    def _forget(self, key: str) -> None:
        self._on_loop(lambda: self._spawn(self._everywhere(worker.forget, key)))

    def _keeper(self) -> Ticket:
        """The ticket of a call whose result stays on the cluster."""
        return Ticket(keep=True)

    def _upload(self, value: object) -> object:
        """A stand-in for an argument of many calls, so that it is sent only once."""
        if isinstance(value, Remote) or pickling.is_plain(value):
            return value
        wire = pickling.dumps(value)
        return Remote(wire=wire) if len(wire) > SMALL else value

    # On any thread.

    def _enqueue(self, call: Call[Any]) -> None:
        try:
            ticket = call._ticket = call._ticket or Ticket()
            ticket.pack(call, self._outgoing(call._snapshot))
        except BaseException as error:
            call._unsendable(error)
            return
        self._queue.add(call)
        self._kick()

    def _kick(self) -> None:
        if not self._on_loop(self._dispatch):
            self._fail_all()
        elif not self._watching:
            self._watching = True
            after(_LOOK, self._watch)

    def _on_loop(self, action: Callable[[], object]) -> bool:
        if self._loop is None or self._client.status != "running":
            return False
        try:
            self._loop.call_soon_threadsafe(action, context=Context())
        except RuntimeError:  # it has closed
            return False
        return True

    def _watch(self) -> None:
        """On the timers' thread, since the client's loop may be what has gone."""
        self._watching = False
        if self._calls:
            self._on_loop(lambda: self._spawn(self._count_threads()))
            self._kick()

    def _lost(self, cause: BaseException | None = None) -> WorkerCrashed:
        states = {
            "connecting": "the scheduler cannot be reached",
            "running": "its loop has stopped",
        }
        detail = states.get(self._client.status, "the client has been closed")
        if cause and self._client.status == "running":
            detail = describe(cause)
        detail = detail if self._loop else "a forked process cannot use its parent's client"
        error = WorkerCrashed(f"pool {self._label!r} has lost this task on the cluster: {detail}")
        error.__cause__ = cause
        return error

    def _fail_all(self) -> None:
        for call in self._calls.copy():
            call._claim()
            errands.do(partial(call._fail, self._lost()))

    def _signal(self, call: Call[Any]) -> None:
        self._on_loop(partial(self._raise_flag, call))

    _interrupt = _signal

    def _expect_waiter(self, loop: Any) -> None:
        if here.blocked:
            self._check_blocking()

    def _check_blocking(self) -> None:
        if self._loop and asyncio._get_running_loop() is self._loop:
            raise RuntimeError("an async Dask client needs this loop to run: await the task")

    def _stop_workers(self) -> None:
        self._forget(self._id)
        while self._senders:
            self._senders.popitem()[1].exited()

    # On the client's loop.

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def _everywhere(self, fn: Callable[..., Any], *args: object) -> dict[str, Any]:
        try:
            return dict(await self._client.run(fn, *args, on_error="ignore"))
        except Exception as error:  # the scheduler has gone, and `_watch` will fail the calls
            log().debug("the cluster could not be reached: %s", describe(error))
            return {}

    async def _count_threads(self) -> None:
        before = self._size
        try:
            self._resize(await self._client.scheduler.identity(n_workers=0))
        except Exception:  # as above
            return
        for group in self._groups.copy() if self._size > before else ():
            if group._state == RUNNING:
                errands.do(group._nudge)
        self._dispatch()

    def _dispatch(self) -> None:
        # An adaptive cluster grows only for the tasks that it sees.
        adaptive = getattr(self._client.cluster, "_adaptive", None) is not None
        while adaptive or len(self._flying) < window(self._size, len(self._queue), 0):
            backlog, call = len(self._queue), self._queue.take()
            if call is None:
                return
            seconds = _SHORT if call._options.from_start else self._seconds.get(_kind(call), _SHORT)
            if not adaptive and len(self._flying) >= window(self._size, backlog, seconds):
                if call._unclaim():
                    self._queue.put_back([call])
                return
            if ticket := call._ticket:
                self._flying[call] = ticket
                ticket.waiter = self._spawn(self._fly(call, ticket))
                ticket.waiter.add_done_callback(partial(self._landed, call))

    async def _fly(self, call: Call[Any], ticket: Ticket) -> None:
        client, shared = self._client, ticket.shared
        call._started = monotonic()
        if call._options.from_start:
            call._start_clock()
        for remote in ticket.needs:
            if remote.future is None:
                remote.future = client.submit(worker.hold, remote.wire, pure=False)
                remote.wire = b""
        function = shared and (shared.key, shared.wire if len(shared.wire) <= SMALL else None)
        order = ticket.key, self._id, worker.PROCESS, ticket.keep, function, *ticket.call
        needs, where = [remote.future for remote in ticket.needs], None
        self._spent.clear()
        while True:
            options: dict[str, Any] = {"pure": False, "priority": call._options.priority}
            if where:
                options.update(workers=[where], allow_other_workers=True)
            future = client.submit(worker.perform, pickle.dumps(order), *needs, **options)
            wanted = (
                client.submit(operator.getitem, future, 0, **options) if ticket.keep else future
            )
            outcome = await wanted
            report = worker.Report(*(outcome if ticket.keep else outcome[0]))
            if report.kind != worker.MISSING:
                break
            assert shared is not None
            await self._deliver(shared, where := report.worker)
        # Dropping a future sends a message, after which Dask holds back the next for 10 ms.
        if not self._spent:
            asyncio.get_running_loop().call_later(_LOOK, self._spent.clear)
        self._spent.append(wanted)
        if len(self._seconds) > 256:
            self._seconds.clear()
        self._seconds[_kind(call)] = max(report.seconds, 0.8 * self._seconds.get(_kind(call), 0))
        errands.do(partial(self._finish, call, report, Remote(future) if ticket.keep else None))

    async def _deliver(self, shared: Shared, address: str) -> None:
        if address not in shared.deliveries:
            sending = self._client.run(
                worker.share, shared.key, shared.wire, workers=[address], on_error="ignore"
            )
            shared.deliveries[address] = task = self._spawn(sending)
            task.add_done_callback(lambda _: shared.deliveries.pop(address))
        await asyncio.shield(shared.deliveries[address])

    def _landed(self, call: Call[Any], waiter: asyncio.Task[None]) -> None:
        self._flying.pop(call).waiter = None
        if waiter.cancelled():  # by `_send_flags`, or along with the client
            stopped = call._flag[0] == STOP
            errands.do(partial(call._end, None) if stopped else partial(call._fail, self._lost()))
        elif error := waiter.exception():
            errands.do(partial(call._fail, self._lost(error)))
        self._dispatch()

    def _raise_flag(self, call: Call[Any]) -> None:
        if ticket := self._flying.get(call):
            if not self._flags:  # one message for all that are raised together
                self._spawn(self._send_flags())
            self._flags[ticket.key] = call._flag[0]

    async def _send_flags(self) -> None:
        flags, self._flags = self._flags, {}
        answers = await self._everywhere(worker.signal, flags)
        begun = {key for keys in answers.values() for key in keys}
        for ticket in self._flying.values():
            if flags.get(ticket.key) == STOP and ticket.key not in begun:
                ticket.waiter.cancel()  # which drops the future, and so Dask's task

    # On a helper's thread.

    def _finish(self, call: Call[Any], report: worker.Report, remote: Remote | None) -> None:
        if call._snapshot[0] is None:  # it has been given up for lost
            return
        sender = self._senders.setdefault(report.worker, _Worker(f"Dask worker {report.worker}"))
        context = fresh_copy(call._snapshot)[0]
        context.run(sender.run, report.errands, pickling.unpack)
        if report.wire is None:
            call._end(remote)
            return
        result, error = request.open_part(report.kind, report.wire)
        call._end(result if error is None else call._failure(error))
