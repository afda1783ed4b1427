"""Background threads, for the work that a service thread must not do itself.

Any action may block for ever, as it may run users' code, so the number of threads has no limit. The
first few start at once. Beyond them, threads are added only while no action is being taken. There
is no lock, and `submit` may be repeated or interrupted at any point.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextvars import Context
from queue import Empty, SimpleQueue
from time import monotonic, sleep

from towline.executors.core.current import SERVICE, WORKER, current
from towline.executors.loops.interface import Action
from towline.guards.errors import log

_EAGER = 8  # threads that start without delay
_LOOKS, _PAUSE = 10, 0.001  # how often, and how many seconds apart, to look for progress
_IDLE_TIMEOUT = 2.0


def start_thread(name: str, main: Action) -> threading.Thread:
    """Raises `RuntimeError` only if there are no more threads, or the interpreter is exiting."""
    # A daemon, so that a hung task cannot keep the interpreter from exiting. The empty context is
    # for builds whose threads inherit their starter's.
    thread = threading.Thread(None, Context().run, name, (main,), daemon=True)
    handling = sys.exception()
    try:
        thread.start()
    except RuntimeError as error:
        # Ctrl-C while `start` waits for the thread can come out as "release unlocked lock".
        if error.__context__ is None or error.__context__ is handling:
            raise
        raise error.__context__ from None
    return thread


class Threads:
    def __init__(self, name: str) -> None:
        self._name = f"towline-{name}"
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._actions: SimpleQueue[list[Action]] = SimpleQueue()
        self._unfinished: set[int] = set()
        self._threads: set[int] = set()
        self._idle: set[int] = set()
        self._taken = 0
        self._watch_permit = [None]  # at most one thread watches

    def submit(self, action: Action) -> None:
        # Boxed, so that the thread which runs the action also drops it, and what it holds.
        box = [action]
        del action
        try:
            self._unfinished.add(id(box))
            self._actions.put(box)
        except BaseException:
            self._unfinished.discard(id(box))
            raise
        self._grow()

    def _grow(self) -> None:
        if self._actions.qsize() <= len(self._idle):
            return
        if len(self._threads) < _EAGER:
            self._start(self._serve)
        elif self._watch_permit:
            self._start(self._watch)

    def _start(self, target: Action) -> None:
        try:
            start_thread(self._name, target)
        except RuntimeError:  # out of threads, or the interpreter is exiting
            while not self._idle and self._run_next(0):  # here is better than never
                pass

    def _watch(self) -> None:
        while not self._actions.empty():
            try:
                self._watch_permit.pop()
            except IndexError:
                return
            if self._all_are_blocked():
                for _ in range(min(self._actions.qsize(), len(self._threads) + 1)):
                    if self._idle:
                        break
                    self._start(self._serve)
            self._watch_permit.append(None)

    def _all_are_blocked(self) -> bool:
        """One long pause could not tell: the threads may have spent it waiting for the GIL.

        More threads would then slow them all, and so lead to more. Each look gives them a turn.
        """
        taken = self._taken
        for _ in range(_LOOKS + len(self._threads) // 2):  # many threads also wait for each other
            sleep(_PAUSE)
            if self._idle or taken != self._taken:
                return False
        return True

    def _serve(self) -> None:
        current.role = WORKER
        self._threads.add(threading.get_ident())
        while self._run_next(_IDLE_TIMEOUT):
            pass
        self._threads.discard(threading.get_ident())
        self._grow()  # an action that came just now counted on this thread

    def _run_next(self, timeout: float) -> bool:
        try:
            self._idle.add(threading.get_ident())
            box = self._actions.get(timeout=timeout)
        except Empty:
            return False
        finally:
            self._idle.discard(threading.get_ident())
        self._taken += 1
        if timeout:
            self._grow()  # as above
        try:
            Context().run(box.pop())
        except BaseException:
            log().exception("background work failed")
        self._unfinished.discard(id(box))
        return True

    def join(self, deadline: float) -> None:
        """At exit: wait until all that was submitted has run."""
        while self._unfinished and monotonic() < deadline:
            sleep(0.001)


_own = Threads("background")
callbacks = Threads("callbacks")  # apart, so that slow done callbacks delay nothing else
submit = _own.submit


def call_unless_service(action: Action) -> None:
    """Call `action`, which may run users' code: here, or in the background if that is forbidden."""
    if current.role == SERVICE:
        submit(action)
    else:
        action()


def once(action: Callable[[], object]) -> Action:
    """A function that calls `action` the first time, and then does nothing."""
    box = [action]

    def call() -> None:
        try:
            first = box.pop()
        except IndexError:
            return
        first()

    return call


def join(timeout: float) -> None:
    deadline = monotonic() + timeout
    _own.join(deadline)
    callbacks.join(deadline)
