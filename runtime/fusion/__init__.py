"""How array code becomes one kernel.

    trace      `tracing`, `operations`   the user's function -> a graph of `ir` values
    segment    `segmenting`, `domain`    the graph -> segments, each one nest of loops
    analyse    `analysis`, `summary`     a segment -> facts that hold for every size
    schedule   `schedulers`, `halves`    the facts and the sizes -> heuristics
    emit       `llvm_*`, `cuda_emit`     a nest and its heuristics -> source
    run        `segment`, `cpu`, `cuda`  compile it, cache it, launch it

`fused` is the public face, and `program` runs one trace's steps in order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from towline.guards.errors import TowlineError

if TYPE_CHECKING:
    from towline.fusion.fused import Fused


def fuse(fn: Callable[..., Any]) -> Fused:
    """Compile a function of plain NumPy code into as few kernels as it can be."""
    try:
        from towline.fusion.fused import Fused
    except ModuleNotFoundError as error:
        raise TowlineError(f"fuse needs {error.name}: install towline[fusion]") from error
    return Fused(fn)
