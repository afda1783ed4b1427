"""`isolate()` around one whole awaitable, at a fraction of the cost, for the middleware.

The guard has to allow for other guards around it. Where there are none, it is enough to open a
step for the first stretch of the work, and to leave whichever step the work ends in.
"""

from __future__ import annotations

from collections.abc import Awaitable, Generator
from types import coroutine
from typing import Any

from towline.guards.context.carriers import Settable
from towline.guards.context.snapshot import active_carriers
from towline.guards.tasklocal import stepping
from towline.guards.tasklocal.guard import isolate
from towline.guards.tasklocal.stepping import EVERYTHING, Step, stepped
from towline.guards.tasklocal.variables import held


def isolated(work: Awaitable[None], home: Any) -> Awaitable[None]:
    """The first use on a loop takes the plain way, which hooks the loop."""
    if getattr(home, "_towline_hooked", False) and not (held.get() or stepping._thread.step):
        return _quickly(work.__await__())
    return stepped(_plainly(work))


async def _plainly(work: Awaitable[None]) -> None:
    with isolate():
        await work


@coroutine
def _quickly(work: Generator[Any, Any, None]) -> Generator[Any, Any, None]:
    values: dict[Settable, Any] = {EVERYTHING: None}
    active = active_carriers()
    for carrier in active:
        if isinstance(carrier, Settable):
            values[carrier] = carrier.capture()
    token = held.set(values)
    try:
        first = Step(None)
        first.base, first.known = values.copy(), active
        try:
            awaited = work.send(None)
        finally:
            if len(first.base) == 1 and active_carriers() is active:  # nothing to put back
                first.base.clear()
            first.close()
        while True:
            try:
                yield awaited
            except BaseException as error:
                awaited = work.throw(error)
            else:
                return (yield from work)
    except StopIteration:
        pass
    finally:
        try:
            held.reset(token)
        except ValueError:  # a dropped coroutine is being closed by some other task or thread
            pass
        else:
            if last := stepping._thread.step:
                last.leave(save=False)
