"""Fast paths for small values of built-in types, which most arguments and results are.

They save most of the cost of `pickling.pack`, and reading them runs none of the users' code.
"""

from __future__ import annotations

import pickle
from typing import Any

from towline.executors.remote.payload import LARGE

SCALARS = frozenset({type(None), bool, int, float})
_LONGEST_TEXT = 64 * 1024
_MOST_REUSED = 1024  # bytes; a pickler's table never shrinks, and a large one is slow to clear


def is_plain(value: object) -> bool:
    """Whether `value` can go in a message as it is: small, immutable, and free of users' code."""
    if type(value) in SCALARS:
        return True
    return (type(value) is str or type(value) is bytes) and len(value) < _LONGEST_TEXT


class _NotData(Exception):
    pass


class _DataPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        raise _NotData


class _SmallFile:
    data = b""

    def write(self, piece: Any) -> None:
        if type(piece) is not bytes or len(self.data) + len(piece) >= LARGE:
            raise _NotData
        self.data += piece


_spare: list[tuple[_SmallFile, _DataPickler]] = []  # making one costs as much as using it


def dumps_data(value: object) -> bytes | None:
    """The pickle of a small value of built-in types alone, or `None` for any other."""
    try:
        file, pickler = pair = _spare.pop()
    except IndexError:
        file = _SmallFile()
        file, pickler = pair = file, _DataPickler(file, 5)
    try:
        pickler.dump(value)
    except Exception:  # if it cannot be pickled at all, `pickling.pack` says why
        return None
    data, file.data = file.data, b""
    if len(data) < _MOST_REUSED:
        pickler.clear_memo()
        _spare.append(pair)
    return data
