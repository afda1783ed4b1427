"""`GeneratorCall`: a call whose items go to a reader while it runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from towline.executors.core.call import Call, CallPool
from towline.executors.core.current import STOP
from towline.executors.core.options import Options
from towline.executors.core.outcome import Site
from towline.executors.core.state import RUNNING
from towline.executors.core.timers import Timer
from towline.executors.core.waiting import Signal
from towline.executors.generators.buffer import Buffer, Source
from towline.executors.generators.producer import Outlet, Producer
from towline.guards.context.snapshot import Snapshot

GRACE = 5.0  # seconds in which a cancelled generator can reach its next `yield`, and close


class GeneratorCall(Call):
    needs_reader = True

    def __init__(
        self,
        pool: CallPool,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        snapshot: Snapshot,
        options: Options,
        site: Site,
    ) -> None:
        super().__init__(pool, Producer(fn, options.window), args, kwargs, snapshot, options, site)
        self.flag = flag = bytearray(1)
        self.changed = Signal(self)  # items have come, or the call is done
        self.buffer = Buffer(options.window, self.changed, lambda: flag[0] == STOP)
        self.source: Source = self.buffer  # see `Backend.prepare_generator`
        self._grace: Timer | None = None
        self.subscribe(self.changed.notify)

    def open_outlet(self) -> Outlet:
        """On a thread of this process, which is about to run the generator."""
        self.source = self.buffer
        return _LocalOutlet(self)

    def note_item(self) -> None:
        """The reader may have seen an item, so the call must never run again."""
        self.reports = (None,)

    def grace(self) -> float:
        return GRACE

    def cancel(self) -> bool:
        """A generator stops at its next `yield`, so at first its worker is spared."""
        if self.phase <= RUNNING and not self._grace:
            self._grace = Timer(self.grace(), partial(self._end_grace, self.options.wait))
            self.options = self.options.replace(kill=False, wait=True)
        return super().cancel()

    def _end_grace(self, waits: bool) -> None:
        self.allow_kill()
        if not waits:
            self.abandon()

    def interrupt(self) -> None:
        super().interrupt()
        self.buffer.room.notify()

    def retire(self) -> object:
        if self._grace:
            self._grace.cancel()
        self.changed.task = None  # a cycle would keep the items alive
        return super().retire()


class _LocalOutlet(Outlet):
    def __init__(self, call: GeneratorCall) -> None:
        self._call, self._buffer = call, call.buffer
        self._prepare = call.pool.backend.item_preparer(call)

    def put(self, item: Any) -> bool:
        item = self._prepare(item) if self._prepare else item
        if not self._call.reports:
            self._call.note_item()
        return self._buffer.put(item)

    def wait(self) -> bool:
        return self._buffer.wait()

    async def wait_async(self) -> bool:
        return await self._buffer.wait_async()
