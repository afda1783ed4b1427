"""The core: `launch`, the loops and `stream`, on threads and processes."""

from suites.core import arrays, calls, footprint, loops, round_trips, tensors

ROWS = [
    row for module in (round_trips, calls, loops, tensors, arrays, footprint) for row in module.ROWS
]
