"""Running a process or cluster pool's calls on threads of this process, for tests.

A call is still packed and unpacked as for a worker, and each thread has a stand-in for `__main__`
of its own. Only mocks and `multiprocessing`'s objects in `initargs` are passed as they are.

A pool gets an `InlineBackend` around its own when it is first used inline, and keeps it. So other
pools pay nothing, and a call ends where it began.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from contextvars import Context
from functools import partial
from time import monotonic
from types import FunctionType
from typing import Any

from towline.executors import inline_switch
from towline.executors.core.admission import PoolState
from towline.executors.core.backend import Activity, Backend, Batches
from towline.executors.core.call import Call
from towline.executors.core.current import current
from towline.executors.core.invoke import NO_KEYWORDS, invoke
from towline.executors.core.outcome import deliverable
from towline.executors.core.queue import CallQueue
from towline.executors.core.stacks import Stack
from towline.executors.loops.interface import EventLoop
from towline.executors.pool import WorkerSettings
from towline.executors.remote import pickler, pickling, reply, runner
from towline.executors.remote.main_module import Script
from towline.executors.remote.payload import Payload
from towline.executors.remote.request import Request, SharedFunction, pack_initializer, pack_preload
from towline.executors.threads import ThreadBackend, ThreadWorker
from towline.guards.context import back_channel, tokens
from towline.guards.context.back_channel import BackChannel, Sender
from towline.guards.context.snapshot import Snapshot, fresh_copy, keep_initial


class InlineBackend(Backend):
    in_process = False

    def __init__(self, pool: PoolState, real: Backend) -> None:
        self.real = real
        settings = getattr(real, "settings", None) or WorkerSettings()
        self._threads = ThreadBackend(pool, CallQueue(), pool.size, settings, _InlineWorker)

    @property
    def on_cluster(self) -> bool:  # type: ignore[override]
        return self.real.on_cluster and not inline_switch.is_on()

    @property
    def takes_reports(self) -> bool:  # type: ignore[override]
        return self.real.takes_reports and not inline_switch.is_on()

    def share(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        if not inline_switch.is_on():
            return self.real.share(fn)
        with pickler.reducing(_keep_mock):
            return _InlineFunction(fn, in_band=True)

    def batches(self) -> Batches | None:
        return None if inline_switch.is_on() or back_channel.current() else self.real.batches()

    def submit(self, call: Call) -> None:
        if isinstance(call.fn, SharedFunction):  # a loop stays where it was launched
            is_inline = type(call.fn) is _InlineFunction
        else:
            is_inline = call.request is None and inline_switch.is_on()
        if not (is_inline or back_channel.current()):
            return self.real.submit(call)
        if not back_channel.current():  # else it is a subtask, which a worker runs on a thread
            try:
                call.request = request = _InlineRequest()
                with pickler.reducing(_keep_mock):
                    request.pack(call, self.real.exported(call.snapshot), None, in_band=True)
            except Exception as error:
                call.fail(deliverable(error))
                return
        self._threads.submit(call)

    def prepare_generator(self, call: Any) -> None:
        self.real.prepare_generator(call)

    def item_preparer(self, call: Call) -> Callable[[Any], Any] | None:
        return _pack_item if call.request else None

    def _is_real(self, call: Call) -> bool:
        return call.request is not None and type(call.request) is not _InlineRequest

    def resubmit(self, call: Call) -> None:
        (self.real if self._is_real(call) else self._threads).resubmit(call)

    def signal(self, call: Call) -> None:
        if self._is_real(call):
            self.real.signal(call)

    def recall(self, call: Call) -> None:
        if self._is_real(call):
            self.real.recall(call)

    def promote(self, call: Call) -> None:
        (self.real if self._is_real(call) else self._threads).promote(call)

    def wake(self) -> None:
        self._threads.wake()
        self.real.wake()

    def repair(self) -> None:
        self._threads.repair()
        self.real.repair()

    def running(self) -> Collection[Call]:
        return [*self._threads.running(), *self.real.running()]

    def activities(self) -> dict[Call, Activity]:
        return self._threads.activities() | self.real.activities()

    def stacks(self, deadline: float) -> dict[Call, tuple[str | None, Stack]]:
        return self._threads.stacks(deadline) | self.real.stacks(deadline)

    def worker_count(self) -> int:
        return self._threads.worker_count() + self.real.worker_count()

    def start(self) -> None:
        (self._threads if inline_switch.is_on() else self.real).start()

    def stop(self) -> None:
        self._threads.stop()
        self.real.stop()

    def join(self, timeout: float | None) -> None:
        self._threads.join(timeout)
        self.real.join(timeout)

    def retire_idle_workers(self) -> None:
        self.real.retire_idle_workers()

    def after_fork(self) -> None:
        self.real.after_fork()

    def expect_waiter(self, loop: EventLoop | None) -> bool:
        self.real.expect_waiter(loop)
        return False

    def check_blocking(self) -> None:
        if not inline_switch.is_on():
            self.real.check_blocking()

    def process_state(self) -> Any:
        return self.real.process_state()

    def exported(self, snapshot: Snapshot) -> Snapshot:
        return self.real.exported(snapshot)


def wrap(pool: PoolState) -> None:
    """Let `pool` run its calls inline whenever the switch is on."""
    if not (pool.backend.in_process or isinstance(pool.backend, InlineBackend)):
        pool.wrap_backend(partial(InlineBackend, pool))


class _InlineFunction(SharedFunction):
    pass


class _InlineRequest(Request):
    pass


def _keep_mock(value: Any) -> tuple[Any, ...] | None:
    kind: Any = getattr(sys.modules.get("unittest.mock"), "NonCallableMock", ())
    inner = vars(value).get("mock") if type(value) is FunctionType else value  # from `autospec`
    return (tokens.find, (tokens.token_of(value),)) if issubclass(type(inner), kind) else None


def _keep_inherited(value: Any) -> tuple[Any, ...] | None:
    kinds = [each.__module__.partition(".")[0] for each in type(value).__mro__]
    is_shared = "multiprocessing" in kinds or ("_ctypes" in kinds and hasattr(value, "_wrapper"))
    if is_shared and type(value).__weakrefoffset__:
        return tokens.find, (tokens.token_of(value),)
    return _keep_mock(value)


def _pack_item(item: object) -> object:
    from towline.executors.generators.buffer import Packed

    with pickler.reducing(_keep_mock):
        packed = reply.pack(item, _joined, in_band=True, what="item")
    return Packed(lambda _kept=item: reply.unpack(*packed, "item"), False)  # type: ignore[misc]


def _joined(wire: Any) -> Any:
    return wire.joined() if type(wire) is Payload else wire


class _InlineWorker(ThreadWorker):
    def __init__(self, backend: ThreadBackend) -> None:
        super().__init__(backend)
        self._script = Script({"__name__": "__main__"})
        self._sender = Sender(f"an inline worker of pool {backend.pool.name!r}")
        self._function: tuple[object, runner.Function | None] = None, None

    def _as_worker(self) -> tuple[BackChannel, Context]:
        channel, context = BackChannel(pickling.dumps), Context()
        channel.storage[Script] = self._script
        back_channel.connect_task(context, channel)
        return channel, context

    def _deliver(self, channel: BackChannel, inside: Context, callers: Context) -> None:
        inside.run(channel.collect, True)
        callers.run(self._sender.run, channel.take(), pickling.unpack)

    def prepare(self) -> None:
        settings = self.backend.settings
        if settings.preload:  # in each, since each has a `__main__` of its own
            self._call_packed(partial(pack_preload, settings))
        if settings.initializer:
            self._call_packed(partial(pack_initializer, settings))

    def _call_packed(self, pack: Callable[[], bytes]) -> None:
        with pickler.reducing(_keep_inherited):
            wire = pack()
        channel, context = self._as_worker()
        try:
            fn, args = context.run(pickling.unpack, wire)
            invoke(context, (), fn, args, NO_KEYWORDS)
        finally:
            self._deliver(channel, context, Context())
        keep_initial()

    def execute(self, call: Call) -> object:
        if call.request is None:
            return call.run()
        outer, current.job, call.started = current.job, call, monotonic()
        if call.options.from_start:
            call.start_clock()
        channel, context = self._as_worker()
        try:
            result, packed = context.run(self._run_request, call.request, channel)
        finally:
            current.job = outer
        self._deliver(channel, context, fresh_copy(call.snapshot)[0])
        result, error = reply.unpack(*packed)
        return result if error is None else call.failure(error)

    def _run_request(self, request: Request, channel: BackChannel) -> tuple[object, reply.Packed]:
        """The result is returned too, since its pickle may refer to what it holds."""
        connect = partial(back_channel.connect_task, channel=channel)
        try:
            parts = _joined(request.arguments), runner.CallerState(request.state), request.changes
            more = request.recording, request.limits, connect
            result = runner.run(self._function_of(request), *parts, *more)
            with pickler.reducing(_keep_mock):
                return result, reply.pack(result, _joined, in_band=True)
        except BaseException as error:
            with pickler.reducing(_keep_mock):
                return None, (reply.FAILED, reply.pack_error(deliverable(error)))

    def _function_of(self, request: Request) -> runner.Function | None:
        function = request.function
        if not isinstance(function, SharedFunction):
            return runner.Function(function) if function else None
        if self._function[0] != function.key:
            self._function = function.key, runner.Function(_joined(function.wire), of_loop=True)
        return self._function[1]

    def close(self) -> None:
        super().close()
        self._sender.exited()
