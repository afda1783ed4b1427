"""Waiting for a pool's descriptors, on the supervisor's thread or on a waiter's event loop.

A loop that awaits a task reads the replies itself, which saves waking a thread for each. The loop
may block or close, so it has a deadline for as long as a worker is busy. Each read puts the
deadline off, and when it passes the supervisor reads instead. So a reply is at most `PATIENCE`
late. While all workers are idle the loop keeps its place for `LEASE`, ready for the next call.

`wake` is for any thread, and `wait` for the supervisor's. The rest needs the supervisor's lock.
"""

from __future__ import annotations

import _socket
import math
import os
import select
import weakref
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector
from typing import TYPE_CHECKING, Any

from towline.executors.loops.interface import Action, EventLoop
from towline.executors.process.commands import WorkerState

if TYPE_CHECKING:
    from towline.executors.process.libc import Alarm

PATIENCE = 0.004  # seconds
LEASE = 1.0  # seconds


class Poller:
    def __init__(self) -> None:
        self._channels = DefaultSelector()  # apart, so that a loop can watch them
        self._all = DefaultSelector()
        self._wakes, self._waker = _socket.socketpair()
        self.is_woken = False
        self._all.register(self._wakes, EVENT_READ)
        self._all.register(self._channels, EVENT_READ)
        self.reader: LoopReader | None = None
        self.alarm: Alarm | None = None  # it ends a `wait` later, without waking that thread now

    def add_alarm(self, alarm: Alarm) -> None:
        self._all.register(alarm.fd, EVENT_READ)
        self.alarm = alarm

    def wake(self) -> None:
        if not self.is_woken:
            try:
                self.is_woken = True
                self._waker.send(b".")
            except OSError:  # the pool has closed
                pass
            except BaseException:
                self.is_woken = False
                raise

    def wait(self, seconds: float) -> list[WorkerState]:
        """Until there is something to do. Returns the workers that have exited."""
        events = self._all.select(None if seconds == math.inf else min(max(seconds, 0), 86400))
        for key, _ in events:
            if key.fileobj is self._wakes:
                self._wakes.recv(4096)
                self.is_woken = False
            elif self.alarm and key.fd == self.alarm.fd:
                self.alarm.silence()
        return [key.data for key, _ in events if key.data]

    def watch_exit(self, worker: WorkerState, wanted: bool) -> None:
        if (fd := worker.handle.exit_fd) is not None:
            self._all.register(fd, EVENT_READ, worker) if wanted else self._all.unregister(fd)

    def watch_channel(self, worker: WorkerState) -> None:
        """Bring what is watched into line with the handle's state."""
        handle, events = worker.handle, 0
        if handle.connected:
            events = (0 if handle.on_hold else EVENT_READ) | (
                EVENT_WRITE if handle.channel.unsent else 0
            )
        if handle.channel.socket in self._channels.get_map():
            self._channels.unregister(handle.channel.socket)
        if events:
            self._channels.register(handle.channel.socket, events, worker)

    def ready_channels(self) -> list[tuple[Any, int]]:
        return self._channels.select(0)

    def hand_to(self, loop: EventLoop, read: Action) -> None:
        """On the loop's thread: have it call `read` when a channel is ready."""
        reader = LoopReader(loop, self._channels.fileno(), read)
        if reader.remove:
            self.reader = reader
            self._all.unregister(self._channels)

    def take_back(self) -> None:
        if reader := self.reader:
            if self._channels not in self._all.get_map():
                self._all.register(self._channels, EVENT_READ)
            self.reader = None
            if not reader.loop.call_soon(reader.stop):
                reader.close()

    def close(self) -> None:
        for each in self._all, self._channels, self._waker, self._wakes:  # no SIGPIPE
            each.close()
        alarm, self.alarm = self.alarm, None  # a forked child closes this again
        if alarm:
            alarm.close()


class LoopReader:
    def __init__(self, loop: EventLoop, channels: int, read: Action) -> None:
        self.loop = loop
        self.deadline = 0.0  # while a worker is busy
        self.lease_ends = 0.0  # while none is
        # A copy, since the pool may close its own while the loop still watches that number.
        fd = os.dup(channels)
        self.close = weakref.finalize(self, os.close, fd)
        ready = select.poll()
        ready.register(fd, select.POLLIN)
        self.poll, self.poll_until = ready.poll, 0.0
        self.remove = loop.add_reader(fd, read)

    def stop(self) -> None:
        if self.remove and self.close.alive:
            self.remove()
            self.close()
