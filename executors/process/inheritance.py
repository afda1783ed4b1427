"""Passing `multiprocessing`'s queues, locks, pipes and shared values to workers in `initargs`.

They are pickled as for a spawned child, and every worker inherits their descriptors. A semaphore of
the "fork" start method has no name by which a fresh interpreter could open it. So a worker asks the
application to operate it, and each thread of the worker is served by a thread of its own there.
That thread owns a lock on the other's behalf, which makes `RLock` and `Condition` work too.

What a worker puts in a `Queue` goes to the application's own buffer for that queue. A worker's
buffer would be lost when it exits or is killed, and might leave the queue locked for ever.
"""

from __future__ import annotations

import os
import pickle
import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing import connection, context, queues, reduction, resource_tracker, synchronize
from time import monotonic
from types import SimpleNamespace
from typing import Any

from towline.executors.core.background import start_thread
from towline.executors.process.system import sigpipe_blocked
from towline.executors.remote import pickler, pickling
from towline.executors.remote.forwarding import config
from towline.guards.context import tokens

# The modules whose reducers pass descriptors. Others, such as torch's, would change what is copied.
_REDUCERS = "multiprocessing.connection", "multiprocessing.heap", "multiprocessing.sharedctypes"
_POLL = 0.1  # seconds between looks at whether a worker that waits for a semaphore still lives


# In the application.


class Inheritance:
    """What a pool's workers inherit. `multiprocessing` takes it for the child's `Popen`."""

    def __init__(self) -> None:
        self.fds: list[int] = []  # copies, so that the user's own may be closed
        self._semaphores: list[Any] = []
        self._requests: int | None = None  # the workers' end of the socket for new connections

    def dumps(self, value: object) -> bytes:
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            with pickler.reducing(self._reduce):
                return pickling.dumps(value)
        except BaseException:
            self.close()
            raise
        finally:
            context.set_spawning_popen(None)

    def close(self) -> None:
        """The threads that serve semaphores end when the last worker has gone too."""
        while self.fds:
            os.close(self.fds.pop())

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(os.dup(fd))
        return self.fds[-1]

    @staticmethod
    def DupFd(fd: int) -> _Descriptor:
        return _Descriptor(fd)

    def _reduce(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, synchronize.SemLock) and (own := vars(value)["_semlock"]).name is None:
            self._semaphores.append(own)
            place = self._listen(), len(self._semaphores) - 1
            return _remote, (type(value), _RemoteSemaphore(*place, own.kind, own.maxvalue))
        if isinstance(value, queues.Queue):
            return _relaying, (type(value), value.__getstate__(), tokens.token_of(value))
        reducer = vars(reduction.ForkingPickler)["_extra_reducers"].get(type(value))
        if reducer and (reducer.__module__ in _REDUCERS or type(value) is socket.socket):
            return reducer(value)  # type: ignore[no-any-return]
        return None

    def _listen(self) -> int:
        if self._requests is None:
            ours, theirs = socket.socketpair()
            self.fds.append(theirs.detach())
            self._requests = self.fds[-1]
            start_thread("towline-semaphores", partial(_accept, ours, self._semaphores))
        return self._requests


def _accept(requests: socket.socket, semaphores: list[Any]) -> None:
    with requests:
        requests.settimeout(None)
        while fds := socket.recv_fds(requests, 1, 1)[1]:
            os.set_inheritable(fds[0], False)
            serve = partial(_serve, connection.Connection(fds[0]), semaphores)
            start_thread("towline-semaphore", serve)


def _serve(worker: Any, semaphores: list[Any]) -> None:
    with worker, sigpipe_blocked(), suppress(EOFError, OSError):
        while True:
            index, method, args = worker.recv()
            semaphore, result, error = semaphores[index], None, None
            try:
                call = partial(_acquire, worker, semaphore) if method == "acquire" else None
                result = (call or getattr(semaphore, method))(*args)
            except Exception as raised:
                error = raised
            try:
                worker.send((result, error))
            except OSError:
                if method == "acquire" and result:  # it has died without knowing
                    semaphore.release()
                raise


def _acquire(worker: Any, semaphore: Any, block: bool, timeout: float | None) -> bool:
    deadline = monotonic() + (0 if not block else float("inf") if timeout is None else timeout)
    while not semaphore.acquire(True, max(0, min(_POLL, deadline - monotonic()))):
        if monotonic() >= deadline or worker.poll():
            return False
    return True


class _Pickled:
    """Pickles as the object whose pickle it has."""

    def __init__(self, data: bytes) -> None:
        self._pickle = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickle,)


def _put(token: str, data: bytes) -> None:
    """The second half of `Queue.put`. The worker has already waited for room."""
    queue = tokens.find(token)
    fields = vars(queue)
    with fields["_notempty"]:
        if fields["_thread"] is None:
            vars(queues.Queue)["_start_thread"](queue)
        fields["_buffer"].append(_Pickled(data))
        fields["_notempty"].notify()


def _track(action: str, name: str, kind: str) -> None:
    getattr(resource_tracker, action)(name, kind)


# In a worker.


def share_resource_tracker() -> None:
    """The worker's own tracker would unlink, at its exit, the `SharedMemory` that it opened."""
    vars(sys.modules["multiprocessing.shared_memory"])["resource_tracker"] = SimpleNamespace(
        register=partial(config.post, _track, "register"),
        unregister=partial(config.post, _track, "unregister"),
    )


class _Descriptor:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    def detach(self) -> int:
        os.set_inheritable(self._fd, False)
        return self._fd


def _relaying(kind: type[Any], state: object, token: str) -> Any:
    def append(item: object) -> None:
        config.post(_put, token, bytes(reduction.ForkingPickler.dumps(item)))

    queue = object.__new__(kind)
    queue.__setstate__(state)
    vars(queue).update(_thread="the application's", _buffer=SimpleNamespace(append=append))
    os.register_at_fork(after_in_child=partial(queue.__setstate__, state))  # it has no channel
    return queue


_connections = threading.local()  # by the process and the socket that they were made through


class _RemoteSemaphore:
    """Has the methods of `_multiprocessing.SemLock`."""

    handle = name = None

    def __init__(self, requests: int, index: int, kind: int, maxvalue: int) -> None:
        self._requests, self._index, self.kind, self.maxvalue = requests, index, kind, maxvalue

    def _ask(self, method: str, *args: object) -> Any:
        own, key = vars(_connections), f"{os.getpid()} {self._requests}"
        # Taken out meanwhile, so that a connection which an error has left halfway is not reused.
        application = own.pop(key, None) or self._connect()
        application.send((self._index, method, args))
        result, error = application.recv()
        own[key] = application
        if error:
            raise error
        return result

    def _connect(self) -> Any:
        ours, theirs = connection.Pipe()
        with theirs, socket.socket(fileno=os.dup(self._requests)) as requests:
            socket.send_fds(requests, [b"."], [theirs.fileno()])
        return ours

    def acquire(self, block: bool = True, timeout: float | None = None) -> Any:
        return self._ask("acquire", block, timeout)

    def release(self, *exc_info: object) -> None:
        self._ask("release")

    __enter__, __exit__ = acquire, release

    def __getattr__(self, name: str) -> Any:
        if name not in ("_count", "_is_mine", "_get_value", "_is_zero"):
            raise AttributeError(name)
        return partial(self._ask, name)


def _remote(kind: type[Any], semaphore: _RemoteSemaphore) -> Any:
    made = object.__new__(kind)
    vars(made).update(_semlock=semaphore, _is_fork_ctx=True)
    made.acquire, made.release = semaphore.acquire, semaphore.release
    return made
