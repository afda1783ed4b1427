"""`ProcessPool`, and the backend that packs its calls and passes them to the supervisor."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from towline.executors import inline_switch
from towline.executors.core.admission import CLOSED, PoolState
from towline.executors.core.backend import Activity, Backend, Batches
from towline.executors.core.call import Call
from towline.executors.core.cpus import usable_cpus
from towline.executors.core.options import optional_count, seconds
from towline.executors.core.outcome import deliverable
from towline.executors.loops.interface import EventLoop
from towline.executors.pool import Pool, WorkerSettings, pool_state
from towline.executors.process import batches, policy, system
from towline.executors.process.commands import Phase, ProcessRequest, WorkerState
from towline.executors.process.starter import Starter
from towline.executors.process.supervisor import Supervisor, error_for
from towline.executors.remote import process_state
from towline.executors.remote.payload import Payload
from towline.executors.remote.request import SharedFunction, finish_soon
from towline.executors.remote.small_values import SCALARS
from towline.guards.context import back_channel
from towline.guards.errors import WorkerCrashed, describe
from towline.guards.locks import is_held_here, new_lock
from towline.guards.settings import reloads

if TYPE_CHECKING:
    from towline.executors.core.stacks import Stack

Environment = Mapping[str, str]


class ProcessPool(Pool):
    """Runs tasks in fresh interpreters, any one of which can die or be killed on its own.

    Args:
        max_workers: The most processes. The default is the usable CPUs.
        max_queued: With this many more tasks unfinished, a launch raises `Overloaded`.
        idle_timeout: Seconds after which an idle worker exits, or `None` for never.
        max_tasks_per_worker: Tasks after which a worker is replaced.
        initializer: Called as `initializer(*initargs)` in each worker, before its first task.
        initargs: Its arguments. They may include `multiprocessing`'s queues, locks and values.
        kill_after: Seconds that a cancelled task gets before its worker is killed, or `None`.
        max_memory: Bytes in use at which a worker is replaced, after its current task.
        env: Further environment variables, or a function that gives them for a worker's index.
        preload: Called once, with no arguments, in a fresh *template* process. Workers are forked
            from that, so they start at once and share what it has loaded. An `env` function
            applies only after the fork.

    Raises:
        TypeError, ValueError: If an argument is of the wrong type or out of range.

    Example:
        >>> import os
        >>> with towline.ProcessPool(1, env={"COLOUR": "red"}) as pool:
        ...     towline.launch.options(on=pool)(os.getenv, "COLOUR").result()
        'red'
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        max_queued: int | None = None,
        idle_timeout: float | None = None,
        max_tasks_per_worker: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        kill_after: float | None = 0.5,
        max_memory: int | None = None,
        env: Environment | Callable[[int], Environment] | None = None,
        preload: Callable[[], object] | None = None,
    ) -> None:
        size = optional_count("max_workers", max_workers) or usable_cpus()
        backend = partial(
            ProcessBackend,
            settings=WorkerSettings(
                idle_timeout, max_tasks_per_worker, initializer, initargs, preload
            ),
            kill_after=seconds("kill_after", kill_after),
            max_memory=optional_count("max_memory", max_memory),
            envs=[_checked(env(index) if callable(env) else env) for index in range(size)],
            shared_env={} if callable(env) else _checked(env),
        )
        name, sized = type(self).__name__, max_workers is not None
        super().__init__(PoolState(name, backend, size, sized_by_user=sized, max_queued=max_queued))
        if inline_switch.is_on():
            from towline.executors.remote import inline

            inline.wrap(pool_state(self))


class ProcessBackend(Backend):
    in_process = False
    takes_reports = True

    def __init__(
        self,
        pool: PoolState,
        settings: WorkerSettings,
        kill_after: float | None,
        max_memory: int | None,
        envs: list[dict[str, str]],
        shared_env: dict[str, str],
    ) -> None:
        self._pool, self.settings, self._envs = pool, settings, (envs, shared_env)
        self._kill_after, self._max_memory = kill_after, max_memory
        self._starting, self._dumping = new_lock(), new_lock()
        self.supervisor: Supervisor | None = None

    def _supervise(self) -> Supervisor:
        """Start the supervisor, on first use."""
        pool, settings = self._pool, self.settings
        reloads.watch()
        starter = Starter(pool.name, settings, self._max_memory, *self._envs)
        limits = pool.name, pool.size, settings.idle_timeout, self._kill_after, starter.polls
        with self._starting:
            if self.supervisor:  # another thread was first
                starter.close()
                return self.supervisor
            try:
                system.check_interpreter()
                self.supervisor = Supervisor(pool, policy.Limits(*limits), starter)
                self.supervisor.start()
            except (OSError, RuntimeError) as error:
                self.supervisor = None
                starter.close()
                raise WorkerCrashed(
                    f"pool {pool.name!r} cannot start: {describe(error)}"
                ) from error
            return self.supervisor

    def submit(self, call: Call) -> None:
        queue, request = self._pool.queue, ProcessRequest()
        try:
            supervisor = self.supervisor or self._supervise()
            scheduler = supervisor.scheduler
            if back_channel.before_launch:  # what workers are told must be ahead of this call
                back_channel.run_before_launch()
                supervisor.run_event(supervisor.run_posted, dispatch=False)
            # Behind other calls, there is no hurry to send this one.
            is_next = scheduler.idle and not queue.has_entries()
            if is_next and call.created > scheduler.asleep_from:
                supervisor.run_event(scheduler.expect_call, wait=False)
            try:
                folder = (os.getcwdb if is_next else _getcwd_in_burst)()
            except FileNotFoundError:
                folder = None
            request.pack(call, call.snapshot, folder, in_band=False, may_defer=True)
        except Exception as error:
            call.fail(deliverable(error))
            return
        call.request = request
        if is_next and supervisor.send_at_once(call):
            return
        queue.add(call)
        if type(request.arguments) is Payload and request.arguments.is_deferred():
            finish_soon(request.arguments)
        if call.options.priority > 0:
            supervisor.run_event(scheduler.outranked, wait=False)
        elif scheduler.idle and not supervisor.poller.is_woken:  # else it is about to dispatch
            supervisor.run_event(None, wait=False)
        elif len(scheduler.workers) < self._pool.size:
            supervisor.post(None)

    def prepare_generator(self, call: Any) -> None:
        from towline.executors.process.generators.source import ProcessSource

        call.source = ProcessSource(call.options.window, usable_cpus() > 1)

    def resubmit(self, call: Call) -> None:
        if request := call.request:  # or it has just been cancelled
            request.ending = False
            self._pool.queue.put_back([call])
            self.wake()

    def wake(self) -> None:
        if self.supervisor:
            self.supervisor.post(None)

    def repair(self) -> None:
        if self.supervisor:
            self.supervisor.start()
        self.wake()

    def share(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        shared = SharedFunction(fn, may_defer=True)
        weakref.finalize(shared, self._forget, shared.key).atexit = False
        return shared

    def batches(self) -> Batches | None:
        # Those limits are checked between calls.
        return None if self.settings.max_tasks or self._max_memory else _Batches(self)

    process_state = staticmethod(process_state.current)

    def _forget(self, key: int) -> None:
        if supervisor := self.supervisor:
            supervisor.post(partial(supervisor.scheduler.forget, key))

    def signal(self, call: Call) -> None:
        if supervisor := self.supervisor:
            # Dispatching is left to the supervisor, as many cancellations tend to come together.
            supervisor.run_event(partial(supervisor.scheduler.flag_changed, call), dispatch=False)

    def recall(self, call: Call) -> None:
        if (supervisor := self.supervisor) and not is_held_here(supervisor.lock):
            supervisor.run_event(partial(supervisor.scheduler.withdraw, call), dispatch=False)

    def expect_waiter(self, loop: EventLoop | None) -> bool:
        return self.supervisor is not None and self.supervisor.expect_waiter(loop)

    def poll(self, call: Call) -> None:
        if self.supervisor:
            self.supervisor.poll(call)

    def check_blocking(self) -> None:
        if self.supervisor and is_held_here(self.supervisor.lock):
            raise RuntimeError(
                "waiting here would deadlock: this signal handler or finalizer interrupted "
                "the same pool. Launch the task without waiting for it"
            )

    def _workers(self) -> list[WorkerState]:
        return self.supervisor.scheduler.workers.copy() if self.supervisor else []

    def running(self) -> list[Call]:
        return [*self._at_work()]

    def _at_work(self) -> dict[Call, WorkerState]:
        firsts = ((next(iter(w.sent.copy().values()), w.loading), w) for w in self._workers())
        return {call: worker for call, worker in firsts if call}

    def activities(self) -> dict[Call, Activity]:
        return {
            call: Activity(f"process {w.handle.process.pid}", w.progress if w.sent else 0.0)
            for call, w in self._at_work().items()
        }

    def stacks(self, deadline: float) -> dict[Call, tuple[str | None, Stack]]:
        from towline.executors.process import stack_requests

        if not (supervisor := self.supervisor):
            return {}
        with self._dumping, ExitStack() as copies:
            with supervisor.lock:  # so that no descriptor is closed meanwhile
                handles = {call: worker.handle for call, worker in self._at_work().items()}
                files = {each.process.pid: os.dup(each.stack_file) for each in handles.values()}
            for fd in files.values():
                copies.callback(os.close, fd)
            found = stack_requests.request(files, deadline)
        return {call: (None, found[handle.process.pid]) for call, handle in handles.items()}

    def worker_count(self) -> int:
        return sum(worker.phase is not Phase.LEAVING for worker in self._workers())

    def start(self) -> None:
        supervisor = self.supervisor or self._supervise()
        scheduler = supervisor.scheduler

        def is_warm() -> bool:
            with supervisor.lock:
                return scheduler.is_warm()

        supervisor.run_event(partial(scheduler.warm_up, self._pool.size))
        __import__("cloudpickle")  # while the workers boot, or a first launch would stall its loop
        self._pool.changed.block_until(is_warm)
        if scheduler.start_problem:
            raise error_for(scheduler.start_problem)

    def stop(self) -> None:
        self.wake()  # the supervisor sees that the pool has closed

    def join(self, timeout: float | None) -> None:
        if supervisor := self.supervisor:
            supervisor.join()
            if back_channel.sender() is None:  # an event would be waiting for itself
                deadline = None if timeout is None else monotonic() + timeout
                self._pool.changed.block_until(lambda: not supervisor.dead_with_events, deadline)

    def retire_idle_workers(self) -> None:
        if (supervisor := self.supervisor) and self._pool.phase != CLOSED:
            supervisor.run_event(supervisor.scheduler.retire_idle)
            self._pool.changed.block_until(lambda: self.worker_count() == len(self._workers()))

    def after_fork(self) -> None:
        supervisor, self.supervisor = self.supervisor, None
        if supervisor:
            supervisor.after_fork()


class _Batches(Batches):
    def __init__(self, backend: ProcessBackend) -> None:
        self._backend = backend

    sent_as_is = SCALARS
    pack = staticmethod(batches.pack_item)
    unpack = staticmethod(batches.unpack_item)
    open = staticmethod(batches.open_result)

    def split(self, call: Call, then: Callable[[list[Any]], object]) -> None:
        call.split()
        if supervisor := self._backend.supervisor:
            supervisor.run_event(partial(supervisor.receiver.split, call, then))


def _load_getcwd() -> bytes | None:
    """Not for the first calls, which the import would slow."""
    global _getcwd_in_burst
    if next(_bursts) == _CALLS_BEFORE_IMPORT:  # only once, even if a signal handler launches
        from towline.executors.process import libc

        _getcwd_in_burst = libc.working_directory
    return os.getcwdb()


_getcwd_in_burst: Callable[[], bytes | None] = _load_getcwd
_bursts, _CALLS_BEFORE_IMPORT = itertools.count(), 8


def _checked(env: object) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env must be a mapping, or a function that returns one, not {env!r}")
    for name, value in (env or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"env must map strings to strings, but has {name!r}: {value!r}")
    return dict(env or {})
