"""`ProcessPool`: its settings, and its answers to what `Pool` asks. The supervisor works."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any

from towline.executors.core.call import Call
from towline.executors.cpus import usable_cpus
from towline.executors.core.options import optional_count, seconds
from towline.executors.pool import Pool
from towline.executors.core.task import QUEUED
from towline.executors.process import policy
from towline.executors.process.channel import SETUP, Message
from towline.executors.process.child import Life
from towline.executors.process.supervisor import Supervisor
from towline.executors.remote import main_module, pickling
from towline.executors.remote.forwarding import capture
from towline.executors.remote.request import Order, SharedFunction, open_part
from towline.guards.context import back_channel
from towline.guards.errors import TowlineError, WorkerCrashed, describe

Environment = Mapping[str, str]


class ProcessPool(Pool):
    """Runs tasks in fresh interpreters, any one of which can die or be killed on its own."""

    _in_process = False
    _takes_reports = True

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
    ) -> None:
        self._kill_after = seconds("kill_after", kill_after)
        self._max_memory = optional_count("max_memory", max_memory)
        super().__init__(
            max_workers,
            usable_cpus(),
            max_queued,
            idle_timeout,
            max_tasks_per_worker,
            initializer,
            initargs,
        )
        # Now, because the supervisor's thread must not run users' code.
        self._env = [_checked(env(i) if callable(env) else env) for i in range(self._size)]

    def _reset(self) -> None:
        super()._reset()
        self._supervisor: Supervisor | None = None
        self._setup: Message = ()

    def _after_fork(self) -> None:
        if self._supervisor:
            self._supervisor.close_descriptors()  # or the workers would outlive the parent
        super()._after_fork()

    def _environment(self, index: int) -> Environment:
        given = {**os.environ, **self._env[index]}
        return given | policy.thread_limits(given, usable_cpus(), self._size)

    def _supervise(self) -> Supervisor:
        """Start the supervisor on first use."""
        try:
            initializer = self._init and pickling.dumps((self._init, self._init_args))
        except Exception as error:
            raise TowlineError(
                f"the initializer or its arguments cannot be pickled ({describe(error)})"
            ) from error
        settings = {
            "argv": sys.argv,
            "package": main_module.namespace().get("__package__"),
            "max_tasks": self._max_tasks,
            "max_memory": self._max_memory,
            "terms": capture.draw_up(copy_context()),
        }
        with self._lock:
            if self._supervisor is None:
                self._setup = SETUP, settings, initializer
                try:
                    supervisor = Supervisor(self)
                    supervisor.crew.warm = 1  # it boots while the first call is being packed
                    supervisor.thread.start()
                except (OSError, RuntimeError) as error:
                    text = f"pool {self._label!r} cannot start: {describe(error)}"
                    raise WorkerCrashed(text) from error
                self._supervisor = supervisor
            return self._supervisor

    def _enqueue(self, call: Call[Any]) -> None:
        try:
            supervisor = self._supervisor or self._supervise()
            if back_channel.before_launch:  # what workers are told must be ahead of this call
                back_channel.run_before_launch()
                supervisor.act(supervisor.run_requests, dispatch=False)
            call._ticket = Order(call, bool(self._queue))
        except BaseException as error:
            call._unsendable(error)
            return
        self._queue.add(call)
        dispatcher = supervisor.dispatcher
        if call._options.priority > 0:
            supervisor.act(dispatcher.recall_ahead, wait=False)
        elif dispatcher.idle:
            supervisor.act(None, wait=False)
        elif len(supervisor.workers) < self._size:
            supervisor.ring()

    def _kick(self) -> None:
        if self._supervisor:
            self._supervisor.ring()

    def _share(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        shared = SharedFunction(fn)
        weakref.finalize(shared, self._forget, shared.key).atexit = False
        return shared

    def _open_report(self, report: Any) -> Any:
        result, error = open_part(*report)
        return result if error is None else error

    def _forget(self, key: int) -> None:
        if supervisor := self._supervisor:
            supervisor.request(partial(supervisor.dispatcher.forget, key))

    def _interrupt(self, call: Call[Any]) -> None:
        if supervisor := self._supervisor:
            # Dispatching is left to the supervisor, as many cancellations tend to come together.
            action = partial(supervisor.dispatcher.interrupt, call, call._options.kill)
            supervisor.act(action, dispatch=False)

    def _signal(self, call: Call[Any]) -> None:
        if supervisor := self._supervisor:
            supervisor.act(partial(supervisor.dispatcher.signal, call))

    def _recall(self, call: Call[Any]) -> None:
        if (supervisor := self._supervisor) and call._state != QUEUED:

            def withdraw() -> None:
                supervisor.dispatcher.withdraw(call)
                call._cancel_if_queued()  # under the lock, before it can be sent again

            supervisor.act(withdraw, dispatch=False)

    def _expect_waiter(self, loop: Any) -> None:
        supervisor = self._supervisor
        if supervisor is None:
            return
        if supervisor.lock._is_owned():
            raise RuntimeError(
                "waiting here would deadlock: this signal handler or finalizer interrupted "
                "the same pool. Launch the task without waiting for it"
            )
        supervisor.switchboard.expect_waiter(loop)

    def _is_running(self, call: Call[Any]) -> bool:
        if call._state == QUEUED or self._supervisor is None:
            return False
        held = (list(worker.sent.copy().values()) for worker in self._supervisor.workers.copy())
        return not any(call in calls[1:] for calls in held)

    def _start(self) -> None:
        supervisor = self._supervisor or self._supervise()

        def warm() -> None:
            supervisor.crew.start_error, supervisor.crew.warm = None, self._size
            supervisor.review_at(0)

        def settled() -> bool:
            with supervisor.lock:
                starting = any(not worker.was_ready for worker in supervisor.workers)
                return bool(supervisor.crew.start_error) or not (supervisor.crew.warm or starting)

        supervisor.act(warm)
        __import__("cloudpickle")  # while the workers boot, or a first launch would stall its loop
        self._changed.block_until(settled)
        if supervisor.crew.start_error:
            raise supervisor.crew.start_error()

    def _stop_workers(self) -> None:
        if supervisor := self._supervisor:
            supervisor.request(partial(supervisor.review_at, 0))

    def _join(self, timeout: float | None) -> None:
        if supervisor := self._supervisor:
            supervisor.thread.join()  # it kills the workers that are slow to leave
            if back_channel.sender() is None:  # an errand would be waiting for itself
                deadline = None if timeout is None else monotonic() + timeout
                self._changed.block_until(lambda: not supervisor.crew.buried, deadline)

    def _worker_count(self) -> int:
        workers = self._supervisor.workers.copy() if self._supervisor else []
        return sum(worker.life is not Life.LEAVING for worker in workers)


def _checked(env: object) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env must be a mapping, or a function that returns one, not {env!r}")
    for name, value in (env or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"env must map strings to strings, but has {name!r}: {value!r}")
    return dict(env or {})
