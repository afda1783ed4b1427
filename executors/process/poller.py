"""Reading and writing a pool's channels without ever blocking, and deciding who reads them.

`expect_waiter` and `write_soon` are for any thread. The rest runs under the supervisor's lock.
"""

from __future__ import annotations

from functools import partial
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector
from time import monotonic
from typing import TYPE_CHECKING, Any

from towline.executors.core import waiting
from towline.executors.pool import CLOSED
from towline.executors.process.channel import Message
from towline.executors.process.child import Handle, Life
from towline.executors.process.loop_reader import TICK, Helm

if TYPE_CHECKING:
    from towline.executors.process.supervisor import Supervisor


class Switchboard:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._channels = DefaultSelector()  # apart, so that a loop can watch them too
        supervisor.selector.register(self._channels, EVENT_READ, self)
        self._connected: set[Handle] = set()
        self._on_hold: set[Handle] = set()
        self._helm: Helm | None = None
        self._helm_asked = False  # since the last tick

    # Who reads.

    def expect_waiter(self, loop: Any) -> None:
        helm = self._helm
        if loop is not None and helm is None:
            self._supervisor.act(partial(self._give_helm, loop), wait=False)
        elif helm is not None and helm.loop() is loop:
            self._helm_asked = True
        elif loop is None and helm is not None:  # the helm's loop may be what is about to block
            self._supervisor.request(self.take_helm)

    def _read_for_helm(self) -> None:
        self._helm_asked = True
        self._supervisor.act(self.read_replies)

    def _give_helm(self, loop: Any) -> None:
        supervisor = self._supervisor
        if not self._helm and supervisor.pool._phase != CLOSED and waiting.asyncio_loop() is loop:
            supervisor.review_at(monotonic() + TICK)
            try:
                self._helm = Helm(loop, self._channels.fileno(), self._read_for_helm)
            except (OSError, NotImplementedError):  # the supervisor goes on reading, as ever
                return
            supervisor.selector.unregister(self._channels)
            self._helm_asked = True

    def take_helm(self) -> None:
        if self._helm is not None:
            self._helm.leave()
            self._helm = None
            if self._channels not in self._supervisor.selector.get_map():
                self._supervisor.selector.register(self._channels, EVENT_READ, self)

    def review(self) -> None:
        if self._helm:
            self._supervisor.review_at(monotonic() + TICK)
            self.read_replies()
            if not self._helm_asked:
                self.take_helm()
            self._helm_asked = False

    # Which channels.

    def connect(self, worker: Handle) -> None:
        self._connected.add(worker)
        self._tune(worker)

    def disconnect(self, worker: Handle) -> None:
        self._connected.discard(worker)
        self._on_hold.discard(worker)
        self._tune(worker)

    def hold(self, worker: Handle) -> None:
        """Read no more from a worker until its errands have run, so that none pile up."""
        if worker not in self._on_hold:
            self._on_hold.add(worker)
            self._tune(worker)
            worker.courier.after(partial(self._supervisor.request, partial(self.resume, worker)))

    def resume(self, worker: Handle) -> None:
        if worker in self._on_hold:
            self._on_hold.remove(worker)
            self._tune(worker)

    def _tune(self, worker: Handle) -> None:
        channel, events = worker.channel, 0
        if worker in self._connected:
            events |= 0 if worker in self._on_hold else EVENT_READ
            events |= EVENT_WRITE if channel.unsent else 0
        if channel.socket not in self._channels.get_map():
            if events:
                self._channels.register(channel.socket, events, worker)
        elif events:
            self._channels.modify(channel.socket, events, worker)
        else:
            self._channels.unregister(channel.socket)

    # Traffic.

    def write(self, worker: Handle, messages: list[Message]) -> None:
        channel = worker.channel
        stuck = bool(channel.unsent)
        try:
            channel.send(messages)
        except OSError:  # it has died, and its burial will recover the calls
            return
        if channel.unsent and not stuck:
            self._tune(worker)

    def write_soon(self, worker: Handle, message: Message) -> None:
        self._supervisor.request(
            lambda: None if worker.life is Life.DEAD else self.write(worker, [message])
        )

    def read_replies(self) -> None:
        for key, mask in self._channels.select(0) if self._connected else ():
            if mask & EVENT_READ:
                self.read(key.data)
            else:
                self._flush(key.data)

    def read(self, worker: Handle) -> bool:
        """False if there was nothing to read."""
        supervisor = self._supervisor
        try:
            messages = worker.channel.receive()
            if messages is not None:
                supervisor.dispatcher.receive(worker, messages)
                return True
            self.disconnect(worker)
            supervisor.crew.let_go(worker)
        except BlockingIOError:
            pass
        except BaseException as error:
            # A part of what it said is lost, so nothing more that it says can be relied on.
            worker.fault = error
            worker.kill_group()
            self.disconnect(worker)
            supervisor.crew.let_go(worker)
            if not isinstance(error, Exception):
                raise
            supervisor.recover(error)
        return False

    def _flush(self, worker: Handle) -> None:
        try:
            worker.channel.flush()
        except ConnectionError:  # it has died
            worker.channel.unsent.clear()
        if not worker.channel.unsent:
            self._tune(worker)

    def close(self) -> None:
        self._channels.close()
