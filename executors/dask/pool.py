"""`DaskPool`: a `dask.distributed` cluster as one more pool.

    launcher: pack, queue --> client's loop: submit, await --> background: events, unpack, end

Calls wait here until the cluster has a thread for them, because Dask cannot say atomically whether
a task has started. Only the client's loop touches Dask and changes `_submitted`.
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

from towline.executors import inline_switch
from towline.executors.core import background
from towline.executors.core.admission import PoolState, all_pools
from towline.executors.core.backend import Backend
from towline.executors.core.call import Call, Part
from towline.executors.core.current import STOP
from towline.executors.core.outcome import deliverable
from towline.executors.core.stacks import Stack
from towline.executors.core.state import DONE
from towline.executors.core.timers import Timer
from towline.executors.dask import worker
from towline.executors.dask.delivery import Deliveries, in_background
from towline.executors.dask.relay import Relay
from towline.executors.dask.request import DaskFunction, DaskRequest, Remote, unique_key
from towline.executors.generators.call import GeneratorCall
from towline.executors.pool import Pool, pool_state
from towline.executors.remote import pickling, process_state, reply
from towline.guards.context.back_channel import Sender
from towline.guards.context.snapshot import Snapshot, fresh_copy
from towline.guards.errors import TowlineError, WorkerCrashed, describe, log
from towline.guards.tasklocal import variables
from towline.guards.tasklocal.running import asyncio_loop

_POLL = 0.25  # seconds between looks at the cluster, while there is work
_SHORT = 0.02  # seconds of a task for which the round trip matters
_AHEAD = 16
_EXIT_PATIENCE = 30.0


class DaskPool(Pool):
    """Runs tasks on a Dask cluster, whose workers must have towline installed.

    Args:
        client: A running `dask.distributed.Client`, sync or async. It stays yours to close.
        carry: The only context variables that go to the cluster. By default all do.
        max_queued: With this many more tasks unfinished, a launch raises `Overloaded`.

    Raises:
        TypeError: If `client` is not a client, or `carry` does not list context variables.
        ValueError: If the client is not running.

    Example:
        >>> from dask.distributed import Client
        >>> with Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        ...     with towline.DaskPool(client) as pool:
        ...         towline.launch.options(on=pool)(pow, 2, 5).result()
        32
    """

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
        listed = None if carry is None else [getattr(v, "context_var", v) for v in carry]
        if not all(isinstance(var, ContextVar) for var in listed or ()):
            raise TypeError(f"carry must list ContextVars, not {listed!r}")
        once = [
            client.scheduler_info()
        ]  # a forked child finds it gone, and leaves the client alone
        super().__init__(
            PoolState(
                type(self).__name__,
                lambda pool: DaskBackend(pool, client, listed, once.pop() if once else None),
                1,
                max_queued=max_queued,
            )
        )
        _register_for_exit()
        if inline_switch.is_on():
            from towline.executors.remote import inline

            inline.wrap(pool_state(self))


def window(threads: int, backlog: int, seconds: float) -> int:
    """How many calls Dask may have. Many short ones are sent ahead, to hide the round trip."""
    return threads * _AHEAD if seconds < _SHORT and backlog > 4 * threads else threads


def _kind(call: Call) -> object:
    return call.name(), call.site


def _drain_at_exit() -> None:
    """Before Python stops the executors that Dask needs, which is earlier than `atexit`."""
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        deadline = monotonic() + _EXIT_PATIENCE
        for pool in list(all_pools):
            backend = getattr(pool.backend, "real", pool.backend)  # if it has been used inline
            if isinstance(backend, DaskBackend) and backend.is_connected():
                pool.changed.block_until(pool.is_empty, deadline)


@functools.cache
def _register_for_exit() -> None:
    # After Dask has been imported, since the last to register runs first.
    threading._register_atexit(_drain_at_exit)  # type: ignore[attr-defined]


class DaskBackend(Backend):
    in_process = False
    on_cluster = True

    def __init__(
        self,
        pool: PoolState,
        client: Any,
        carry: list[ContextVar[Any]] | None,
        info: dict[str, Any] | None,
    ) -> None:
        self._pool, self._client, self._carry = pool, client, carry
        self._loop: Any = info and client.loop.asyncio_loop
        self._name = unique_key()
        self._workers = 0
        self._submitted: dict[Call, DaskRequest] = {}
        self._flags: dict[str, int] = {}  # still to be sent
        self._spent: list[Any] = []  # futures to drop along with the next submission
        self._senders: dict[str, Sender] = {}
        self._spawned: set[asyncio.Task[None]] = set()
        self._seconds: dict[object, float] = {}  # that each function has lately taken
        self._deliveries = Deliveries(client, self._name, self._spawn, self._forget)
        self._to_forget: list[str | bytes] = []
        self._next_poll = 0.0
        if info:
            self._resize(info)

    def _resize(self, info: dict[str, Any]) -> None:
        self._pool.size, self._workers = max(info["total_threads"], 1), info["n_workers"]

    # On any thread.

    def is_connected(self) -> bool:
        return bool(self._loop and self._loop.is_running())

    def worker_count(self) -> int:
        return self._workers

    def running(self) -> dict[Call, DaskRequest]:
        return self._submitted.copy()

    def stacks(self, deadline: float) -> dict[Call, tuple[str | None, Stack]]:
        calls = {request.key: call for call, request in self._submitted.copy().items()}
        if not (calls and self.is_connected()):
            return {}
        asking = self._on_every_worker(worker.stacks, [*calls])
        future = asyncio.run_coroutine_threadsafe(asking, self._loop)
        try:
            answers = future.result(max(deadline - monotonic(), 0))
        except TimeoutError:
            future.cancel()
            return {}
        return dict.fromkeys(calls.values(), (None, "Dask has not started it")) | {
            calls[key]: (f"Dask worker {address}", stack)
            for address, found in answers.items()
            for key, stack in found.items()
        }

    def exported(self, snapshot: Snapshot) -> Snapshot:
        if self._carry is None:
            return snapshot
        context = Context()
        for var in (*self._carry, variables.keys, variables.device):
            if var in snapshot[0]:
                context.run(var.set, snapshot[0][var])
        return context, snapshot[1]

    process_state = staticmethod(process_state.current)

    def share(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        shared = DaskFunction(fn)
        weakref.finalize(shared, self._forget, shared.name).atexit = False
        return shared

    def _forget(self, name: str | bytes) -> None:
        self._on_loop(partial(self._forget_soon, name))

    def submit(self, call: Call) -> None:
        try:
            request = call.request = call.request or DaskRequest()
            request.pack_for_cluster(call, self.exported(call.snapshot))
        except Exception as error:
            call.fail(deliverable(error))
            return
        self._pool.queue.add(call)
        self.wake()

    def resubmit(self, call: Call) -> None:
        self._pool.queue.put_back([call])
        self.wake()

    def wake(self) -> None:
        if not self._on_loop(self._dispatch):
            for call in self._pool.calls():
                background.submit(partial(call.fail, self._lost()))
        elif monotonic() >= self._next_poll:
            Timer(_POLL, self._poll)
            self._next_poll = monotonic() + 4 * _POLL  # by then, that one is taken for lost

    def _poll(self) -> None:
        """Not on the client's loop, which may be what has gone."""
        self._next_poll = 0.0
        if self._pool.counts.unfinished:
            self._on_loop(lambda: self._spawn(self._count_threads()))
            self.wake()

    def _on_loop(self, action: Callable[[], object]) -> bool:
        if not self._loop or self.is_disconnected():
            return False
        try:
            self._loop.call_soon_threadsafe(action, context=Context())
        except RuntimeError:  # it has closed
            return False
        return True

    def is_disconnected(self) -> bool:
        return not self._loop or self._client.status != "running"

    def _lost(self, cause: BaseException | None = None) -> WorkerCrashed:
        detail = {
            "connecting": "the scheduler cannot be reached",
            "running": describe(cause) if cause else "its loop has stopped",
        }.get(self._client.status, "the client has been closed")
        detail = detail if self._loop else "a forked process cannot use its parent's client"
        text = f"pool {self._pool.name!r} has lost this task on the cluster: {detail}"
        error = WorkerCrashed(text)
        error.__cause__ = cause
        return error

    def signal(self, call: Call) -> None:
        self._on_loop(partial(self._note_flag, call))

    def check_blocking(self) -> None:
        if self._loop and asyncio_loop() is self._loop:
            raise RuntimeError("an async Dask client needs this loop to run: await the task")

    def stop(self) -> None:
        self._forget(self._name)
        for address in self._senders.copy():
            if sender := self._senders.pop(address, None):
                background.call_unless_service(sender.exited)

    # On the client's loop.

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(work)
        self._spawned.add(task)
        task.add_done_callback(self._spawned.discard)
        return task

    def _forget_soon(self, name: str | bytes) -> None:
        self._to_forget.append(name)
        if len(self._to_forget) == 1:
            self._spawn(self._tell_workers_to_forget())

    async def _tell_workers_to_forget(self) -> None:
        """One request at a time, since each takes a connection to every worker."""
        while names := self._to_forget.copy():
            await self._on_every_worker(worker.forget, *names)
            del self._to_forget[: len(names)]

    async def _on_every_worker(self, fn: Callable[..., Any], *args: object) -> dict[str, Any]:
        try:
            return dict(await self._client.run(fn, *args, on_error="ignore"))
        except Exception as error:  # the scheduler has gone, and `_poll` will fail the calls
            log().debug("the cluster could not be reached: %s", describe(error))
            return {}

    async def _count_threads(self) -> None:
        before = self._pool.size
        try:
            self._resize(await self._client.scheduler.identity(n_workers=0))
        except Exception:  # as above
            return
        for group in self._pool.groups.copy() if self._pool.size > before else ():
            background.submit(group.pool_grew)
        self._dispatch()

    def _dispatch(self) -> None:
        # An adaptive cluster grows only for the tasks that it sees.
        adaptive = getattr(self._client.cluster, "_adaptive", None) is not None
        queue, size, submitted = self._pool.queue, self._pool.size, self._submitted
        while adaptive or len(submitted) < window(size, len(queue), 0):
            backlog, call = len(queue), queue.pop()
            if call is None:
                return
            seconds = _SHORT if call.options.from_start else self._seconds.get(_kind(call), _SHORT)
            is_full = not adaptive and len(submitted) >= window(size, backlog, seconds)
            if is_full or call in submitted:  # a retry waits for `_returned`, which dispatches
                queue.put_back([call])
                return
            if (request := call.request) and call.claim():
                submitted[call] = request
                request.waiter = self._spawn(self._run(call, request))
                request.waiter.add_done_callback(partial(self._returned, call))
            else:  # dropping it here could run a finalizer
                background.submit([call].clear)

    async def _run(self, call: Call, request: DaskRequest) -> None:
        client = self._client
        call.started = monotonic()
        if call.options.from_start:
            call.start_clock()
        if not request.is_finished():
            await in_background(request.finish)
        for remote in request.needs:
            if remote.future is None:
                remote.future = client.submit(worker.hold, remote.wire, pure=False)
                remote.wire = b""
        message = pickle.dumps(tuple(request.message(self._name)))
        needs = [remote.future for remote in request.needs]
        options: dict[str, Any] = {"pure": False, "priority": call.options.priority}
        self._spent.clear()
        relay = Relay(client, call, request.key) if isinstance(call, GeneratorCall) else None
        while True:
            wanted = future = client.submit(worker.perform, message, *needs, **options)
            if request.keep:
                wanted = client.submit(operator.getitem, future, 0, **options)
            answer = await (relay.until(wanted) if relay else wanted)
            report = worker.Report(*(answer if request.keep else answer[0]))
            if relay and report.items:
                relay.deliver(report.items)
            if report.kind != worker.MISSING:
                break
            if report.wire:
                await self._deliveries.value(report.wire, report.worker)
            else:
                assert isinstance(request.function, DaskFunction)
                await self._deliveries.function(request.function, report.worker)
            options.update(workers=[report.worker], allow_other_workers=True)
        # Dropping a future sends a message, after which Dask holds back the next for 10 ms.
        if not self._spent:
            asyncio.get_running_loop().call_later(_POLL, self._spent.clear)
        self._spent.append(wanted)
        if len(self._seconds) > 256:
            self._seconds.clear()
        self._seconds[_kind(call)] = max(report.seconds, 0.8 * self._seconds.get(_kind(call), 0))
        background.submit(
            partial(self._finish, call, report, Remote(future) if request.keep else None)
        )

    def _returned(self, call: Call, waiter: asyncio.Task[None]) -> None:
        self._submitted.pop(call).waiter = None
        if waiter.cancelled() and call.flag[0] == STOP:  # by `_send_flags`
            background.submit(partial(call.end, None))
        elif waiter.cancelled() or waiter.exception():
            cause = None if waiter.cancelled() else waiter.exception()
            # One of ours is from the part of the call's pickling that was put off.
            error = cause if isinstance(cause, TowlineError) else self._lost(cause)
            background.submit(partial(call.fail if error is cause else call.lose, error))
        self._dispatch()

    def _note_flag(self, call: Call) -> None:
        if request := self._submitted.get(call):
            if not self._flags:  # one message for all that change together
                self._spawn(self._send_flags())
            self._flags[request.key] = call.flag[0]

    async def _send_flags(self) -> None:
        flags, self._flags = self._flags, {}
        answers = await self._on_every_worker(worker.signal, flags)
        begun = {key for keys in answers.values() for key in keys}
        for request in self._submitted.values():
            if flags.get(request.key) == STOP and request.key not in begun:
                request.waiter.cancel()  # which drops the future, and so Dask's task

    # On a background thread.

    def _finish(self, call: Call, report: worker.Report, remote: Remote | None) -> None:
        context = fresh_copy(call.snapshot)[0]
        if call.phase == DONE:  # it has been given up for lost
            return
        if isinstance(call, Part):
            call.seconds = report.seconds
        sender = self._senders.setdefault(report.worker, Sender(f"Dask worker {report.worker}"))
        context.run(sender.run, report.events, pickling.unpack)
        if report.kind != reply.PLAIN and report.wire is None:
            call.end(remote)
            return
        result, error = reply.unpack(report.kind, report.wire)
        call.end(result if error is None else call.failure(error))
