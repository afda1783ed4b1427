"""`explain`: what of the current state would travel with a task."""

from __future__ import annotations

from typing import Any

from towline import pools
from towline.executors.pool import Pool
from towline.guards.context.carriers import Carrier, never_exported
from towline.guards.context.snapshot import snapshot

_PROCESS_WIDE = (
    "Settings of the whole process do not travel; set them in the pool's initializer: "
    "random seeds, globals of imported modules, monkey patches, the locale, the recursion limit, "
    "torch's default dtype and backend flags, and os.environ once a worker has started."
)


def explain(on: str | Pool = "process") -> str:
    """What would travel with a task launched here and now, what would stay, and why.

    Args:
        on: A pool or its name.

    Raises:
        ValueError: If no pool has that name.

    Example:
        >>> import contextvars, threading
        >>> _ = contextvars.ContextVar("guard").set(threading.Lock())
        >>> "guard: " in towline.explain("process").partition("Stays:")[2]
        True
    """
    backend = pools.pool_for(on).backend
    state = context, captured = snapshot()
    if backend.in_process:
        sources: list[Any] = [*(set(context) - never_exported), *(c for c, _ in captured)]
        travels = [s.name + (" (carrier)" if isinstance(s, Carrier) else "") for s in sources]
        return _section("Travels", travels) + "Nothing stays: a thread shares this process."
    from towline.executors.remote.request import exporter

    sent = backend.exported(state)
    verdicts = [verdict for _, verdict in exporter.judge(sent)]
    travels = [
        f"{v.name}: {sum(len(entry[2]) for entry in v.entries)} bytes, "
        f"set once the worker has imported {v.entries[0][1]}"
        for v in verdicts
        if v.entries
    ]
    stays = [f"{v.name}: {v.stays}" for v in verdicts if v.stays]
    left_out = set(context) - set(sent[0]) - never_exported
    stays += [f"{var.name}: it is not in the pool's `carry`" for var in left_out]
    (stays if backend.on_cluster else travels).append("sys.path and the working directory")
    return _section("Travels", travels) + _section("Stays", stays) + _PROCESS_WIDE


def _section(title: str, lines: list[str]) -> str:
    return f"{title}:\n" + "".join(f"  {line}\n" for line in sorted(lines) or ["nothing"])
