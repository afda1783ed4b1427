"""`scope`: a block that no work outlives. And `time_left`."""

from __future__ import annotations

import math
from contextlib import suppress
from contextvars import Token
from time import monotonic
from typing import Any, Literal, Self

from towline.executors.core import scopes, waiting
from towline.executors.core.current import current, current_scope
from towline.executors.core.options import seconds
from towline.executors.core.outcome import note_also
from towline.executors.core.scopes import ScopeState
from towline.executors.core.timers import Timer
from towline.executors.loops.interface import Action, EventLoop, Interruption
from towline.executors.loops.running import running_loop
from towline.guards.errors import TaskCancelled, note

_MOST_NOTES = 20


class Scope:
    """What `scope` returns."""

    _state: ScopeState | None = None
    _token: Token[Any]
    _loop: EventLoop | None = None
    _interruption: Interruption | None = None

    def __init__(self, timeout: float | None) -> None:
        self._timeout = seconds("timeout", timeout)
        self._reasons: list[Literal["timeout", "cancel"]] = []  # the first one counts
        self._undos: list[Action] = []

    def cancel(self) -> None:
        """Cancel the scope's work and interrupt its block, which then ends with no error.

        Any thread may call this, at any time. After the block's end it does nothing.
        """
        self._stop("cancel")

    def _stop(self, reason: Literal["timeout", "cancel"]) -> None:
        self._reasons.append(reason)
        if (state := self._state) and state.is_open:
            state.stop(self._interrupt)

    def _interrupt(self) -> None:
        if self._loop and (interruption := self._interruption):
            self._loop.call_soon(interruption.request)

    # Entering.

    def __enter__(self) -> Self:
        return self._enter(None)

    async def __aenter__(self) -> Self:
        return self._enter(waiting.require_loop())

    def _enter(self, loop: EventLoop | None) -> Self:
        if self._state:
            raise RuntimeError("a scope can be entered only once; make a new one")
        timeout, job = self._timeout, current.job
        self._loop, self._interruption = loop, loop.interruption() if loop else None
        deadline = math.inf if timeout is None else monotonic() + timeout
        state = self._state = ScopeState(deadline, current_scope.get(), job)
        self._token = current_scope.set(state)
        if job:
            self._undos.append(job.when_stopped(state.stop))
        if self._reasons or timeout == 0:
            self._stop("timeout")
        elif timeout:
            self._undos.append(Timer(timeout, lambda: self._stop("timeout")).cancel)
        return self

    # Leaving.

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> bool:
        state, error = self._end_body(raised)
        while state.is_open:
            try:
                state.block_until_ended()
            except BaseException as later:
                if state.is_stopping and not isinstance(later, Exception):  # a second Ctrl-C
                    state.close()
                error = _replaced(state, error, later)
                state.stop()
        return self._finish(state, raised, error)

    async def __aexit__(self, kind: object, raised: BaseException | None, _: object) -> bool:
        state, error = self._end_body(raised)
        shield = error is not None and self._is_cancellation(error)
        while state.is_open and running_loop():  # else its coroutine has been dropped
            try:
                await state.wait_until_ended(shield)
            except BaseException as later:
                if shield or isinstance(later, GeneratorExit):
                    state.close()
                shield, error = True, _replaced(state, error, later)
                state.stop()
        return self._finish(state, raised, error)

    def _end_body(self, error: BaseException | None) -> tuple[ScopeState, BaseException | None]:
        """Returns the body's error, without what the scope's own stop has caused."""
        state = self._state
        assert state
        with suppress(ValueError):  # a generator is being closed by some other task
            current_scope.reset(self._token)
        if self._interruption:
            error, self._interruption = self._interruption.close(error), None
        self._check_clock(state)
        if self._reasons and isinstance(error, BaseExceptionGroup):
            error = error.split(TaskCancelled)[1] if error.subgroup(TaskCancelled) else error
        elif self._reasons and isinstance(error, TaskCancelled):
            error = None
        state.end_body()
        if error is not None:
            state.stop()
        return state, error

    def _check_clock(self, state: ScopeState) -> None:
        """The timer may be late, and work that goes by `time_left` is not."""
        if not self._reasons and monotonic() >= state.deadline:
            self._stop("timeout")

    def _is_cancellation(self, error: BaseException) -> bool:
        loop = running_loop()
        return loop is not None and loop.is_cancellation(error)

    def _finish(
        self, state: ScopeState, raised: BaseException | None, error: BaseException | None
    ) -> bool:
        state.close()
        self._check_clock(state)
        while self._undos:
            self._undos.pop()()
        unseen = [each for each in state.take_errors() if each is not error]
        if error is None and self._reasons[:1] == ["timeout"]:
            error = TimeoutError(
                f"the scope did not finish within its timeout of {self._timeout} s"
            )
        elif error is None and state.is_stopping and not self._reasons:
            error = TaskCancelled("the task or scope around this scope was cancelled")
        if error is None and unseen:
            text = "tasks of a scope failed, and nobody looked at their errors"
            raise BaseExceptionGroup(text, unseen) from None
        if error is None:
            return True
        if isinstance(error, TaskCancelled | GeneratorExit) or self._is_cancellation(error):
            scopes.hand_over(unseen, state.outer)  # nobody would read its notes
        else:
            _add_notes(error, unseen)
        if error is raised:
            return False
        try:
            raise error
        finally:
            del error  # its traceback leads back here


def _replaced(
    state: ScopeState, first: BaseException | None, later: BaseException
) -> BaseException:
    """The error to raise, when the wait at the block's end has been cut short by `later`."""
    if first is not None and isinstance(later, Exception):
        return first
    if isinstance(first, Exception):
        scopes.hand_over([first], state)
    return later


def _add_notes(error: BaseException, unseen: list[BaseException]) -> None:
    for each in unseen[:_MOST_NOTES]:
        note_also(error, each)
    if rest := unseen[_MOST_NOTES:]:
        note(error, f"The other {len(rest)} errors are in the log")
        scopes.hand_over(rest, None)


def scope(*, timeout: float | None = None) -> Scope:
    """A `with` or `async with` block that no work outlives.

    Every launch, loop, stream and graph run inside it belongs to it, and so does all that those
    launch. The block's end waits for them. An error in the block, the timeout, `cancel()` or the
    cancellation of the task around it cancels them first. A task that fails cancels no other.

    Args:
        timeout: Seconds for the block and all its work.

    Returns:
        An object to enter, once. It has a `cancel()` method.

    Raises:
        TimeoutError: At the block's end, if the time ran out.
        ExceptionGroup: At the block's end, with the tasks' errors that nobody has looked at. If
            the block raises an error of its own, they are notes on that instead.
        TypeError, ValueError: If `timeout` is not zero or more seconds.

    Example:
        >>> lengths = []
        >>> with towline.scope(timeout=30):
        ...     for word in ["a", "bc"]:
        ...         _ = towline.launch(lengths.append, len(word))
        >>> sorted(lengths)
        [1, 2]
    """
    return Scope(timeout)


def time_left() -> float | None:
    """Seconds until the nearest deadline of the scopes and tasks around this code, in any worker.

    Returns:
        `None` if there is no deadline, and 0 once it has passed.

    Example:
        >>> with towline.scope(timeout=30):
        ...     0 < towline.launch(towline.time_left).result() <= 30
        True
    """
    deadline = scopes.nearest_deadline(current_scope.get(), current.job)
    return None if deadline == math.inf else max(deadline - monotonic(), 0.0)
