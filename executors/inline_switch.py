"""Whether the calls of process and cluster pools are to run on threads, for tests."""

from __future__ import annotations

import os

VARIABLE = "TOWLINE_INLINE"

blocks: list[object] = []  # one entry for each `inline` block that is open, on any thread


def is_on() -> bool:
    value = os.getenv(VARIABLE, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{VARIABLE} must be 1 or 0, not {value!r}")
    return value == "1" or bool(blocks)
