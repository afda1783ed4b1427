"""The messages between a process pool and its workers.

They are tuples of built-in values, so reading one is quick and runs no users' code. Users' values
are inside them, as a `Wire`. A *ticket* is the number under which one worker was sent one call, and
its permission to start that call: see `worker_handle`.
"""

from __future__ import annotations

from typing import Any, Final, Literal

# Where a large payload is: (segment, its size if it is new, the segments that the sender still
# has, the span of each part, each shared array's name and size)
Manifest = tuple[int, int, tuple[int, ...], list[tuple[int, int]], list[tuple[bytes, int]]]
Wire = bytes | Manifest

# To the worker.

RUN: Final = 0
SETUP: Final = 1
KEEP: Final = 2
FORGET: Final = 3
TRIM: Final = 4
TELL: Final = 5
EXIT: Final = 6
RELEASED: Final = 7  # in both directions
SETTINGS: Final = 15
TAKEN: Final = 18
FORK: Final = 22  # this and the next are for a template
REAP: Final = 23

# How a call is run, if it is not 0. The first is `True`.
TIMED: Final = 1  # the worker sends START_CLOCK
BATCH: Final = 2

_Function = bytes | int | None
ToWorker = (
    # ticket, function (or the key that it is kept under), the caller's state (unless it is that of
    # the last call), the changes to it, arguments, a mode, the `Recording` and the `Limits`
    tuple[Literal[0], int, _Function, bytes | None, list[Any], list[Any] | Wire, int, Any, Any]
    | tuple[
        Literal[1], dict[str, Any], bytes | None, bytes | None
    ]  # settings, preload, initializer
    | tuple[Literal[2], int, Wire]  # key, a function that many calls will use
    | tuple[Literal[3], int]  # key
    | tuple[Literal[4]]  # give back the segments of shared memory
    | tuple[Literal[5], bytes]  # a function and its arguments, to call between tasks
    | tuple[Literal[6]]
    | tuple[Literal[7], list[int]]  # segments that may be used again
    | tuple[Literal[15], dict[str, Any]]  # how the process-wide settings differ for later calls
    | tuple[Literal[18], int, int]  # a generator's ticket, and the items that its reader has taken
    | tuple[Literal[22], int]  # how many descriptors have been passed for the new worker
    | tuple[Literal[23], int]  # the id of a worker that has exited
)

# From the worker. A kind and a wire are an outcome, as `remote/reply.py` packs it.

REPLY: Final = 8
START_CLOCK: Final = 9
REPORT: Final = 10
EVENTS: Final = 11
READY: Final = 12
INIT_FAILED: Final = 13
LIMIT_REACHED: Final = 14
OUTDATED: Final = 16
EARLIER: Final = 17
ITEM: Final = 19
RING: Final = 20
WAKE_READER: Final = 21
ANSWER: Final = 24

FromWorker = (
    tuple[Literal[8], int, int, Any, float, float]  # ticket, kind, wire, start and end times
    | tuple[Literal[9], int]  # ticket
    | tuple[Literal[10], int, int, Any]  # ticket, and the kind and wire of one item of a loop
    | tuple[Literal[11], int, list[bytes]]  # the latest ticket, and the back channel's events
    | tuple[Literal[12]]
    | tuple[Literal[13], Any, str]  # the error that it cannot start for, packed and in words
    | tuple[Literal[14]]  # it has reached a limit, and takes no more calls
    | tuple[Literal[16], int]  # the ticket of a call that needs newer code than it has imported
    | tuple[Literal[17], int, bytes, float]  # before a batch's reply: ticket, journal, seconds
    | tuple[Literal[19], int, int, Any]  # ticket, and the kind and wire of a generator's item
    | tuple[Literal[20], int]  # ticket: its later items are in the ring whose descriptor was passed
    | tuple[Literal[21], int]  # ticket: its ring has items
    | tuple[Literal[24], int | str | None]  # a new worker's id or why not, or a worker's status
    | tuple[Literal[7], list[int]]
)

TICKET_BYTES = 8
FLAG_PAGE = 4096  # bytes that both processes map; a call's flag is at its ticket modulo this
