"""How a process worker fetches a shared value: it posts an event, and waits for a descriptor.

The answer comes over a socket of its own, since a worker reads its channel only between tasks.
"""

from __future__ import annotations

import mmap
import os
import socket
from functools import partial
from typing import Any

from towline.executors.process import libc, system
from towline.executors.remote import shared_values
from towline.executors.remote.memory_files import parts_of
from towline.guards.context import back_channel
from towline.guards.errors import TowlineError, describe

_ANSWER = 1024  # bytes: the key, and why there is no descriptor


def fetch(answers: Any, key: bytes) -> list[memoryview]:
    """In the worker, on one thread at a time."""
    channel = back_channel.current()
    assert channel
    channel.post(_answer, key, now=True)
    while True:
        data, fds, _, _ = socket.recv_fds(answers, _ANSWER, 1)
        if not data:
            raise ConnectionError("the application has gone")
        if data.startswith(key):
            break
        for fd in fds:  # for an earlier request, whose wait was interrupted
            os.close(fd)
    if not fds:
        reason = data[len(key) :].rstrip().decode(errors="replace")
        raise TowlineError(reason or "too many open files; raise the limit with `ulimit -n`")
    try:
        return parts_of(libc.Mapping(fds[0], os.fstat(fds[0]).st_size, mmap.MAP_PRIVATE).view())
    finally:
        os.close(fds[0])


def _forget_holder(sender: object) -> None:
    for value in shared_values.live():
        value.holders.pop(sender, None)


def _answer(key: bytes) -> None:
    """In the application."""
    sender: Any = back_channel.sender()
    fds, reason = [], ""
    try:
        value = shared_values.find(key)
        fds.append(value.open())
        value.holders[sender] = partial(sender.tell, shared_values.forget)
        sender.on_exit(_forget_holder)
    except BaseException as error:  # whatever it is, the worker is waiting
        reason = str(error) if type(error) is TowlineError else describe(error)
    data = (key + reason.encode(errors="replace"))[:_ANSWER].ljust(_ANSWER)
    try:
        sender.answer(partial(system.send_fds, data=data, fds=fds))
    finally:
        for fd in fds:
            os.close(fd)
