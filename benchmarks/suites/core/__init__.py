"""The core: `launch`, the loops and `stream`, on threads and processes."""

from suites.core import arrays, calls, footprint, large, loops, round_trips, tensors

MODULES = round_trips, calls, loops, tensors, arrays, large, footprint
ROWS = [row for module in MODULES for row in module.ROWS]
