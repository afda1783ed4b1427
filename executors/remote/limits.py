"""A call's deadline and its scope, in a worker.

The subtasks of a call that belongs to a scope must not outlive that scope. So in the worker they
join a scope of the call's own, whose end comes before the reply.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import Context
from time import monotonic
from typing import Any

from towline.executors.core import scopes
from towline.executors.core.call import Call
from towline.executors.core.current import STOP, current, current_scope
from towline.executors.core.outcome import deliverable
from towline.executors.core.scopes import LazyScope
from towline.executors.remote import reply
from towline.executors.remote.forwarding import config

Limits = tuple[float, float, bool]  # the deadline, the `item_timeout`, and "it is in a scope"


# In the application.


def of(call: Call) -> Limits | None:
    scope, options = call.snapshot[0].get(current_scope), call.options
    while scope and not scope.is_open:
        scope = scope.outer
    deadline = scopes.nearest_deadline(scope, call)
    each = options.timeout if options.from_start and options.timeout is not None else math.inf
    return (deadline, each, bool(scope)) if scope or min(deadline, each) < math.inf else None


def _take_in(packed: reply.PackedError) -> None:
    scopes.hand_over([reply.unpack_error(packed)], current_scope.get())


# In a worker.


def apply(limits: Limits, context: Context) -> LazyScope | None:
    """Returns the scope to `end` after the call, if it has one."""
    deadline, each, is_in_scope = limits
    job: Any = current.job
    if not isinstance(job, Call):  # an inline worker's job knows its deadline
        job.ends_at = deadline if each == math.inf else min(deadline, monotonic() + each)
    if not is_in_scope:
        return None
    context.run(current_scope.set, scope := LazyScope(deadline))
    return scope


def call_in(scope: LazyScope, fn: Callable[[Any], Any], item: Any) -> Any:
    """For a batch's items, each of which has a new context."""
    current_scope.set(scope)
    return fn(item)


def end(scope: LazyScope) -> None:
    if not scope.is_used:
        scope.is_open = False
        return
    job = current.job
    assert job
    unfollow = job.when_stopped(scope.stop)
    scope.block_until_ended()
    unfollow()
    scope.close()
    scope.is_stopping |= job.flag[0] == STOP
    for error in scope.take_errors():
        config.post(_take_in, reply.pack_error(deliverable(error)))
