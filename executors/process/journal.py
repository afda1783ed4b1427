"""The journal: a file in which a worker keeps the results of the batch that it is running.

A *batch* is one call that runs a function on several items of a stream. Its results come back with
its reply, but each is also written here before the next item starts. So the application can read
them if a later item is slow or crashes the worker. A write to this file wakes nobody.

The worker writes a result and then looks at its call's flag. The application sets the flag and then
reads. So if it reads n results, no item after the next one will ever start.
"""

from __future__ import annotations

import fcntl
import os
import pickle
from typing import Any

from towline.executors.remote.memory_files import memory_file

MOST_BYTES = 64 * 1024  # of results, after which a batch ends early
_HEADER = 8  # bytes: the batch's ticket


def create() -> int:
    fd = memory_file(1)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)  # so a reader sees all of a write, or none
    os.ftruncate(fd, 0)
    return fd


def begin(fd: int, ticket: int) -> None:
    os.ftruncate(fd, 0)
    os.write(fd, ticket.to_bytes(_HEADER))


def entry(value: object) -> bytes:
    """For a built-in value. It is the instructions of a pickle, which put it on the stack."""
    return pickle.dumps(value, 3)[2:-1]


def read(fd: int, ticket: int) -> bytes:
    """The entries of a batch. They are the whole truth only if its reply has yet to be sent."""
    data = os.pread(fd, os.fstat(fd).st_size, 0)
    return data[_HEADER:] if data[:_HEADER] == ticket.to_bytes(_HEADER) else b""


def values(entries: bytes) -> list[Any]:
    found: list[Any] = pickle.loads(pickle.MARK + entries + pickle.LIST + pickle.STOP)
    return found
