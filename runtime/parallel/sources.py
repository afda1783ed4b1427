"""Turning what a loop is given into a sequence that can be sliced.

An iterator is read to its end before its caller goes on, and on the caller's thread, since it may
be tied to a file that is about to be closed, or to a database connection. Where the caller awaits
the loop at once, a long one can still be read in turns with the event loop's other tasks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from time import monotonic
from typing import Any

from towline.executors.core.outcome import Site, is_awaited
from towline.executors.core.waiting import yield_to_loop
from towline.executors.loops.running import running_loop

_FIRST_TURN, _TURN = 0.03, 0.005  # seconds
_MOST_BETWEEN_LOOKS = 256  # items


def as_sequence(
    items: Iterable[Any], chunked: bool, site: Site, deadline: float | None
) -> tuple[Any, Iterator[Any] | None]:
    """The sequence, and the iterator if the rest of that is left to `read_rest`.

    Reading stops early at the `deadline`, where the loop times out.
    """
    if isinstance(items, list | tuple | range) or type(items).__name__ == "ndarray":
        return items, None
    sliceable = isinstance(items, Sized) and hasattr(items, "__getitem__")
    if chunked and sliceable and not isinstance(items, Mapping | deque):
        return items, None
    try:
        iterator = iter(items)
    except TypeError:
        hint = "; for an async source use towline.stream" if hasattr(items, "__aiter__") else ""
        raise TypeError(f"items must be iterable, not {type(items).__name__}{hint}") from None
    read: list[Any] = []
    # A collection is read with no turns, since other tasks may change it.
    if iterator is items and running_loop():
        if _read_for(_FIRST_TURN, iterator, read):
            return read, None
        if is_awaited(site):
            return read, iterator
    if deadline is None:
        read += iterator
    else:
        while monotonic() < deadline and not _read_for(_TURN, iterator, read):
            pass
    return read, None


async def read_rest(iterator: Iterator[Any], read: list[Any], deadline: float | None) -> None:
    while deadline is None or monotonic() < deadline:
        await yield_to_loop()
        if _read_for(_TURN, iterator, read):
            return


def _read_for(seconds: float, iterator: Iterator[Any], read: list[Any]) -> bool:
    """True if the iterator has ended."""
    deadline, count = monotonic() + seconds, 1
    while monotonic() < deadline:
        wanted = len(read) + count
        read += islice(iterator, count)
        if len(read) < wanted:
            return True
        count = min(2 * count, _MOST_BETWEEN_LOOKS)
    return False
