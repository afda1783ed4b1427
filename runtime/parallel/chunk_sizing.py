"""How a loop's items are cut into chunks, and a stream's into batches."""

from __future__ import annotations

LONG = 4096  # items
_GROWTH = 16
_BATCH_SECONDS = 0.001
_MOST_SENT = 16384  # items; more numbers and their results would overflow an allocator arena


def target_seconds(in_process: bool, on_cluster: bool) -> float:
    """Long enough to hide the cost of sending a chunk, but short enough to give others a turn."""
    return 0.25 if on_cluster else 0.01 if in_process else 0.025


def chunk_size(
    last_size: int, last_seconds: float, left: int, workers: int, target: float, in_process: bool
) -> int:
    """The next chunk's size, from the last one's cost. Sizes shrink as the end draws near."""
    cost = max(last_seconds, 1e-9) / last_size
    even_share = left // (2 * workers)
    worth_sending = int(target / (4 if last_size >= LONG else 16) / cost)
    size = min(int(target / cost), last_size * _GROWTH, max(even_share, worth_sending))
    return max(size if in_process else min(size, _MOST_SENT), 1)


def batch_size(last_size: int, last_seconds: float, largest: int) -> int:
    """A stream's next batch is short enough that no consumer would notice waiting for its end."""
    return max(min(int(_BATCH_SECONDS * last_size / last_seconds), last_size * _GROWTH, largest), 1)
