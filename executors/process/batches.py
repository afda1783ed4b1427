"""Batches: calls that run a stream's function on several items, with the help of the `journal`.

An item or an earlier result is either a plain value, or a tuple around its pickle.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from time import monotonic
from typing import Any

from towline.executors.core.current import Flag
from towline.executors.process import journal
from towline.executors.remote import reply
from towline.executors.remote.small_values import SCALARS, dumps_data, is_plain


def pack_item(item: object) -> tuple[object] | None:
    """`None` if it cannot be in a batch. It is pickled now, since its source may reuse it."""
    if is_plain(item):
        return (item,)
    return ((data,),) if (data := dumps_data(item)) else None


def unpack_item(packed: Any) -> Any:
    return pickle.loads(packed[0]) if type(packed) is tuple else packed


def open_result(result: Any) -> tuple[Any, BaseException | None]:
    return reply.unpack(*result) if type(result) is tuple else (result, None)


class Batch:
    """In a worker: the batch that it is running."""

    def __init__(
        self,
        journal_fd: int,
        ticket: int,
        flag: Flag,
        share: Callable[[Any], object],
        finish_item: Callable[[bool], object],
    ) -> None:
        """`finish_item` sends the application whatever an item has produced besides its result."""
        self._journal, self._ticket, self._flag = journal_fd, ticket, flag
        self._share, self._finish_item = share, finish_item
        self._entries: list[bytes] = []
        self._began = 0.0

    def run(self, items: list[Any], call: Callable[[Any], Any]) -> reply.Packed:
        """Returns or raises the outcome of the item after which it stops."""
        share, finish_item = self._share, self._finish_item
        fd, flag, entries, size = self._journal, self._flag, self._entries, 0
        self._began = monotonic()
        if len(items) > 1:
            journal.begin(fd, self._ticket)
        for item in items[:-1]:
            result = call(item if type(item) is not tuple else pickle.loads(item[0]))
            if type(result) in SCALARS:
                packed, entry = (reply.PLAIN, result), journal.entry(result)
            elif type((packed := reply.pack(result, share))[1]) is tuple:  # in shared memory
                return packed
            else:
                entry = journal.entry(packed[1] if packed[0] == reply.PLAIN else packed)
            if (size := size + len(entry)) > journal.MOST_BYTES:
                return packed
            finish_item(True)
            os.write(fd, entry)
            if flag[0]:
                return packed
            entries.append(entry)
        return reply.pack(call(unpack_item(items[-1])), share)

    def earlier(self) -> tuple[bytes, float]:
        """The results before the last, and the seconds that all the items have taken."""
        return b"".join(self._entries), self._began and monotonic() - self._began
