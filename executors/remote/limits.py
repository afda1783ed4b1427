"""A call's deadline and its scope, in a worker.

The subtasks of a call that belongs to a scope must not outlive that scope. So in the worker they
join a scope of the call's own, whose end comes before the reply.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from towline.executors.core import scopes
from towline.executors.core.call import Call
from towline.executors.core.current import STOP, current, current_scope
from towline.executors.core.outcome import deliverable
from towline.executors.core.scopes import ScopeState
from towline.executors.remote import reply
from towline.executors.remote.forwarding import config

Limits = tuple[float, float, bool]  # the deadline, the `item_timeout`, and "it is in a scope"


# In the application.


def of(call: Call) -> Limits | None:
    scope, options = (
        next(scopes.open_scopes(call.snapshot[0].get(current_scope)), None),
        call.options,
    )
    deadline = scopes.nearest_deadline(scope, call)
    each = options.timeout if options.from_start and options.timeout is not None else math.inf
    return (deadline, each, bool(scope)) if scope or min(deadline, each) < math.inf else None


def _take_in(packed: reply.PackedError) -> None:
    scopes.hand_over([reply.unpack_error(packed)], current_scope.get())


# In a worker.


def apply(limits: Limits, fn: Callable[..., Any]) -> tuple[Callable[..., Any], ScopeState | None]:
    """Returns what to call in place of `fn`, and the scope to `end` afterwards."""
    deadline, each, is_in_scope = limits
    job: Any = current.job
    if not isinstance(job, Call):  # an inline worker's job knows its deadline
        job.ends_at = min(deadline, monotonic() + each)
    if not is_in_scope:
        return fn, None
    scope = ScopeState(deadline, None, None)
    return partial(_call_in, scope, fn), scope


def _call_in(scope: ScopeState, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    current_scope.set(scope)
    return fn(*args, **kwargs)


def end(scope: ScopeState) -> None:
    job = current.job
    scope.end_body()
    if not scope.close_if_empty():
        assert job
        unfollow = job.when_stopped(scope.stop)
        scope.block_until_ended()
        unfollow()
    scope.close()
    scope.is_stopping |= bool(job and job.flag[0] == STOP)
    for error in scope.take_errors():
        config.post(_take_in, reply.pack_error(deliverable(error)))
