"""Settling what a dead worker owed, and what the supervisor itself has dropped.

Everything here runs under the supervisor's lock.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from towline.executors.core import background
from towline.executors.core.call import Call
from towline.executors.pool import CLOSED
from towline.executors.core.task import DONE, QUEUED, RUNNING
from towline.executors.process import policy
from towline.executors.process.child import Handle, Life, no_fork
from towline.executors.remote.request import Order
from towline.guards.errors import WorkerCrashed, describe, log

if TYPE_CHECKING:
    from towline.executors.process.supervisor import Supervisor


def bury(supervisor: Supervisor, worker: Handle) -> None:
    crew, pool = supervisor.crew, supervisor.pool
    worker.kill_group()  # its children, while the zombie still holds the group's number
    worker.process.wait()
    while not worker.fault and supervisor.switchboard.read(worker):
        pass  # what it wrote before it died
    crew.let_go(worker)
    supervisor.switchboard.disconnect(worker)
    if worker.exit_fd is not None:
        supervisor.selector.unregister(worker.exit_fd)
    worker.life = Life.DEAD
    with no_fork:
        supervisor.workers.remove(worker)
        try:
            cause = worker.cause_of_death()
            unstarted, started = worker.recall(), list(worker.sent.values())
        finally:
            worker.close()
    worker.sent.clear()
    supervisor.review_at(0)
    crew.warm += bool(started)
    if unstarted and not started and worker.process.returncode:
        # Perhaps it died of reading this call, which must not go round for ever.
        order: Order = unstarted[0]._ticket
        order.false_starts += 1
        if order.false_starts >= policy.TRIES:
            _lose(worker, unstarted.pop(0), cause)
    supervisor.dispatcher.requeue(unstarted)
    for call in started:
        if _try_again(call):
            supervisor.dispatcher.requeue([call])
        else:
            _lose(worker, call, cause)
    if not worker.was_ready and pool._phase != CLOSED:
        crew.died_starting(cause)

    def laid_to_rest() -> None:
        crew.buried.discard(worker)
        pool._changed.notify()

    crew.buried.add(worker)
    worker.courier.dismiss(laid_to_rest)


def _try_again(call: Call[Any]) -> bool:
    order: Order = call._ticket
    # A chunk that has reported some of its items is left to its loop, which keeps those.
    if order.crashes >= call._options.retries or call._reports:
        return False
    order.crashes += 1
    if call._options.from_start and call._timer:
        call._timer.cancel()  # each attempt has the whole of `item_timeout`
    return True


def _lose(worker: Handle, call: Call[Any], cause: str) -> None:
    order: Order = call._ticket
    if call._state != RUNNING:
        worker.courier.after(partial(call._end, None))
    else:
        attempts = f" on each of {order.crashes + 1} attempts" if order.crashes else ""
        error = WorkerCrashed(f"task {call._name()!r} was lost{attempts}: {cause}")
        error.__cause__ = worker.fault
        worker.courier.after(partial(call._fail, error))
    order.landed = True


def audit(supervisor: Supervisor, error: BaseException) -> None:
    """After a step was cut short: end the calls that nobody holds, and find the idle workers."""
    pool, idle = supervisor.pool, supervisor.dispatcher.idle
    held = {call for worker in supervisor.workers for call in worker.sent.values()}
    for call in pool._calls.copy():
        order = call._ticket
        if call._state in (QUEUED, DONE) or call in held or not order or order.landed:
            continue
        lost = WorkerCrashed(
            f"task {call._name()!r} was lost in this process, which could not pass it on or take "
            f"in its result: {describe(error)}"
        )
        lost.__cause__ = error
        call._fail(lost)
    for worker in supervisor.workers:
        if worker.life is Life.SERVING and not worker.sent and worker not in idle:
            idle.append(worker)
    supervisor.review_at(0)
    if isinstance(error, Exception):
        text = "the supervisor of pool %r failed, and has recovered"
        background.errands.do(lambda: log().error(text, pool._label, exc_info=error))
