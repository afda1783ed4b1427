"""The core: `launch`, the loops and `stream`, on threads and processes."""

from suites.core import arrays, calls, footprint, loops

ROWS = [*calls.ROWS, *loops.ROWS, *arrays.ROWS, *footprint.ROWS]
