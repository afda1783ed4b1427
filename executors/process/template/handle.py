"""In the application: a pool's template process, and the workers that are forked from it.

The supervisor never waits for a template: background threads call these methods, and they block.
Each template has a thread that reads its channel. A request and its answer are under one lock.
"""

from __future__ import annotations

import os
import select
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any

from towline.executors.core import background
from towline.executors.core.state import NO_SNAPSHOT
from towline.executors.core.timers import Timer
from towline.executors.process import policy, protocol, system
from towline.executors.process.protocol import ToWorker
from towline.executors.process.worker_handle import Start, WorkerHandle, no_fork
from towline.executors.remote import reply
from towline.guards.errors import WorkerCrashed, describe, log
from towline.guards.locks import new_event, new_lock

_PATIENCE = 10.0  # seconds for an answer, after which a template is taken to hang, and is killed
_POLL = 0.25  # seconds between looks at a process, where its exit cannot be waited for

Plan = Callable[[], tuple[Start, list[ToWorker]]]  # how to start a template, and its first messages


class Template:
    """One template process."""

    def __init__(
        self, start: Start, messages: list[ToWorker], code: object, on_death: Callable[..., object]
    ) -> None:
        self.code = code  # which reloads it has seen
        self.settled, self.gone = new_event(), new_event()  # it is ready, or never will be
        self.is_ready = self.is_dismissed = self.has_forked = False
        self.problem: WorkerCrashed | None = None  # if `preload` has failed
        self.death = ""  # how it has ended
        self.workers: set[int] = set()
        self._asking, self._writing = new_lock(), new_lock()
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self.handle = WorkerHandle(start, lambda wire: self._send((protocol.TELL, wire)))
        self.handle.channel.socket.setblocking(True)
        background.start_thread("towline-template", partial(self._run, messages, on_death))

    def _send(self, *messages: Any) -> None:
        with self._writing, suppress(OSError):  # it has died, which its thread will find
            self.handle.channel.send([*messages])

    def ask(self, message: ToWorker, fds: Sequence[int] = ()) -> Any:
        """Raises `ConnectionError` if the template has died."""
        with self._asking:
            answer = None
            if self.is_ready:
                if fds:
                    self.handle.channel.segments().send_descriptors(fds)
                self._send(message)
                try:
                    answer = self._answers.get(timeout=_PATIENCE)
                except Empty:
                    self.handle.fault = TimeoutError(f"it gave no answer in {_PATIENCE:.0f} s")
            if answer is None:
                self.kill()
                raise ConnectionError("the pool's template process has died")
            return answer[0]

    def fork(self, fds: Sequence[int]) -> Forked:
        answer = self.ask((protocol.FORK, len(fds)), fds)
        if isinstance(answer, str):
            raise OSError(answer)
        self.workers.add(answer)
        self.has_forked = True
        return Forked(self, answer)

    def kill(self) -> None:
        """Its workers have sessions of their own, and so live on."""
        self.is_ready = False
        self.handle.kill_group() if self.has_forked else self.handle.kill()

    def dismiss(self) -> None:
        """It exits once it has reaped its last worker."""
        self.is_dismissed = True
        if not self.is_ready:
            self.kill()
        elif not self.workers:
            self._send((protocol.EXIT,))

    # Its thread.

    def _run(self, messages: list[ToWorker], on_death: Callable[[Template], object]) -> None:
        handle = self.handle
        try:
            self._send(*messages)
            self._read_to_end()
        except Exception as error:
            handle.fault = error
        was_ready, self.is_ready = self.is_ready, False
        self._answers.put(None)
        deadline = monotonic() + policy.EXIT_GRACE  # its channel closes before its files do
        while (
            not (handle.fault or system.has_exited(handle.process.pid)) and monotonic() < deadline
        ):
            sleep(0.005)
        handle.reap()
        self.death = handle.cause_of_death().replace("worker process", "template process", 1)
        with self._asking, self._writing:
            handle.close()
        for action in handle.events.exited, self.settled.set, self.gone.set:
            self._after_events(action)
        if (was_ready or self.has_forked) and not self.is_dismissed:
            background.submit(partial(on_death, self))

    def _read_to_end(self) -> None:
        handle, ready = self.handle, select.poll()
        socket, exit_fd = handle.channel.socket.fileno(), handle.exit_fd
        for fd in socket, *([] if exit_fd is None else [exit_fd]):
            ready.register(fd, select.POLLIN)
        while True:
            events = dict(ready.poll(None if exit_fd is not None else _POLL * 1000))
            if socket in events:
                if (messages := handle.channel.receive()) is None:
                    return
                for message in messages:
                    self._take(message)
            elif events or system.has_exited(handle.process.pid):
                return

    def _take(self, message: Any) -> None:
        if message[0] == protocol.ANSWER:
            self._answers.put(message[1:])
        elif message[0] == protocol.EVENTS:
            self._after_events(partial(self.handle.events.run_under, NO_SNAPSHOT, message[2]))
        elif message[0] == protocol.READY:
            self.is_ready = True
            self._after_events(self.settled.set)
        elif message[0] == protocol.INIT_FAILED:
            self._after_events(partial(self._failed, *message[1:]))

    def _failed(self, error: reply.PackedError, reason: str) -> None:
        self.problem = WorkerCrashed(reason)
        self.problem.__cause__ = reply.unpack_error(error)
        self.settled.set()
        Timer(policy.EXIT_GRACE, self.kill)  # a thread that it has started may keep it alive

    def _after_events(self, action: Callable[[], object]) -> None:
        serial = self.handle.events.serial
        serial.actions.append(action)
        background.submit(serial.run)


class Forked:
    """A forked worker's process. Only its parent, the template, can learn how it has ended."""

    def __init__(self, template: Template, pid: int) -> None:
        self._template, self.pid = template, pid
        self.returncode: int | None = None
        self.is_reaping = self.is_reaped = False

    def poll(self) -> object:
        """Not `None` if the supervisor has a death to see to."""
        return (self.is_reaped or (not self.is_reaping and system.has_exited(self.pid))) or None

    def fetch_status(self) -> None:
        template = self._template
        try:
            self.returncode = template.ask((protocol.REAP, self.pid))
        except ConnectionError:
            with suppress(ChildProcessError):  # an application that is process 1 adopts orphans
                self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        finally:
            self.is_reaped = True
            template.workers.discard(self.pid)
            if template.is_dismissed:
                template.dismiss()


class Templates:
    """Keeps a template running for one pool."""

    def __init__(self, name: str, plan: Plan) -> None:
        self._name, self._plan = name, plan
        self._lock = new_lock()
        self._current: Template | None = None
        self._alive: list[Template] = []
        self._is_closed = False
        self._restarts = 0  # in a row, with no fork in between

    def ready(self, code: object) -> Template:
        """A template that has run `preload` with this code. Raises `WorkerCrashed`."""
        for _ in range(policy.TRIES):
            template = self._start(code)
            template.settled.wait()
            if template.problem:
                raise template.problem
            if template.is_ready:
                return template
            template.gone.wait()
        raise WorkerCrashed(template.death)

    def _start(self, code: object) -> Template:
        with self._lock:
            if self._is_closed:
                raise WorkerCrashed("it has been shut down")
            last = self._current
            if last and last.code == code and (last.is_ready or not last.settled.is_set()):
                return last
            if last:
                last.dismiss()
            plan, alive = self._plan(), [each for each in self._alive if not each.gone.is_set()]
            with no_fork:
                self._current = Template(*plan, code, self._died)
                self._alive = [*alive, self._current]
            return self._current

    def _died(self, template: Template) -> None:
        """Start the next at once, so that it is ready by the time that a worker is needed."""
        self._restarts = 1 if template.has_forked else self._restarts + 1
        if self._is_closed or self._restarts > policy.TRIES:
            return
        log().warning("pool %r runs its preload again, since %s", self._name, template.death)
        try:
            self.ready(template.code)
        except Exception as error:
            if not self._is_closed:
                log().error("pool %r cannot start its template: %s", self._name, describe(error))

    def cancel_start(self) -> None:
        """The pool has closed."""
        with self._lock:
            self._is_closed = True
        for template in self._alive:
            template.dismiss()

    def close(self) -> None:
        """The last worker has gone. This waits for the templates' exit handlers."""
        self.cancel_start()
        deadline = monotonic() + policy.EXIT_GRACE
        for template in self._alive:
            if not template.gone.wait(max(deadline - monotonic(), 0)):
                template.kill()
                template.gone.wait(policy.EXIT_GRACE)

    def after_fork(self) -> None:
        """In a forked child of the application."""
        for template in self._alive:
            template.handle.disown()
        self._alive, self._is_closed = [], True
