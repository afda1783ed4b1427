"""What the scheduler knows of workers and calls, and the commands that it gives the supervisor."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from towline.executors.core.call import Call
from towline.executors.process.protocol import ToWorker
from towline.executors.remote.request import Request, SharedFunction
from towline.guards.settings.sending import Version

_NO_SETTINGS: Version = {}


class Phase(enum.Enum):
    STARTING = enum.auto()
    SERVING = enum.auto()
    LOADING = enum.auto()  # reserved, while a large call is copied into shared memory
    CANCELLING = enum.auto()  # its call was cancelled: it gets no other until that one ends
    LEAVING = enum.auto()  # the last phase, which ends with its death


class WorkerState:
    def __init__(self, index: int) -> None:
        self.index = index
        self.phase = Phase.STARTING
        self.was_ready = False
        self.start_seconds = 0.0  # from its process's start until it was ready
        self.sent: dict[int, Call] = {}  # by ticket, oldest first
        self.last_ticket = 0
        self.loading: Call | None = None
        self.functions: set[int] = set()  # the keys of the shared functions that it has
        self.settings = _NO_SETTINGS  # the process-wide ones that it was last sent
        self.state: bytes | None = None  # the caller's state that it was last sent
        self.progress = 0.0  # when it last replied, or stopped being idle
        self.stalled = False  # in a long call, so nothing more is sent ahead to it
        self.kill_at: float | None = None
        self.trim_at: float | None = None
        self.handle: Any = None  # the supervisor's own record of the process


class ProcessRequest(Request):
    settings = _NO_SETTINGS
    deaths_before_start = 0  # workers that died just before it would have begun
    ending = False  # its outcome is known, and is on its way to the call


class Start(NamedTuple):
    """Start the process. Answered by `spawned` or `spawn_failed`."""

    worker: WorkerState


class Send(NamedTuple):
    """Issue the tickets, and write the messages."""

    worker: WorkerState
    tickets: list[int]
    messages: list[ToWorker]


class Load(NamedTuple):
    """Copy a call's large parts into shared memory. Answered by `loaded`."""

    worker: WorkerState
    request: ProcessRequest
    function: SharedFunction | None


class Recall(NamedTuple):
    """Take back the tickets that the worker has not used. Answered by `recalled`, at once."""

    worker: WorkerState
    withdrawn: Call | None = None


class Flag(NamedTuple):
    worker: WorkerState
    ticket: int
    value: int


class Trim(NamedTuple):
    """Give back an idle worker's shared memory."""

    worker: WorkerState


class Kill(NamedTuple):
    worker: WorkerState


class Problem(NamedTuple):
    """An error that is yet to be made, since unpickling its cause may run users' code."""

    kind: type[Exception]
    text: str
    cause: Any = None  # an exception, or a worker's packed one


class End(NamedTuple):
    """End a call that will get no reply, after the events that its worker has sent."""

    worker: WorkerState | None
    call: Call
    problem: Problem | None  # `None` for a call that was stopped, and so has its outcome


class Lose(NamedTuple):
    """The same, for a call that had started when its worker died. It may be retried."""

    worker: WorkerState
    call: Call
    problem: Problem


class Log(NamedTuple):
    problem: Problem


class Warn(NamedTuple):
    text: str


class Drop(NamedTuple):
    """Let go of finished calls, on a thread that may run their arguments' finalizers."""

    garbage: list[object]


Command = Start | Send | Load | Recall | Flag | Trim | Kill | End | Lose | Log | Warn | Drop
