"""`explain`: what of the current state would travel with a task."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator

from towline import pools
from towline.executors.core.backend import Backend
from towline.executors.pool import Pool
from towline.guards import integrations
from towline.guards.context import export, libraries, references
from towline.guards.context.carriers import never_exported
from towline.guards.context.snapshot import Snapshot, snapshot

Line = tuple[bool, str, str]  # whether it travels, its name, and how or why not

_NO_CARRIER = "Thread-locals with no carrier stay too; give one a carrier with register_state."
_SHARED = "A thread shares the process's own settings."
_NEVER_SENT = (
    "Random generators' states, globals of imported modules, monkey patches and open connections "
    "are never sent; set them up in the pool's initializer."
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
    libraries.wake_for_export()
    if backend.in_process:
        lines, ending = sorted(_to_thread(snapshot())), _SHARED
    else:
        lines, ending = sorted(_to_process(snapshot(), backend)), _NEVER_SENT
        lines += sorted(_settings(backend))  # last, since most are the same in every program
    lines += [
        (False, *rest) for module, rest in integrations.NO_CARRIER.items() if module in sys.modules
    ]
    sections = [
        _section(
            title, [f"{name}: {text}" for goes, name, text in lines if name and goes == wanted]
        )
        for title, wanted in (("Travels", True), ("Stays", False))
    ]
    return f"{''.join(sections)}{_NO_CARRIER}\n{ending}"


def _to_thread(state: Snapshot) -> Iterator[Line]:
    context, captured = state
    for var in set(context) - never_exported:
        known = libraries.export_of(var, context)
        if known and not known.reaches_threads:
            yield False, known.name, known.stays
        elif known:
            yield True, known.name, "a context variable"
        else:
            location = references.locate(var)
            yield True, var.name, "a context variable" + (f" of {location[0]}" if location else "")
    for carrier, _ in captured:
        yield True, carrier.name, "a thread-local with a carrier"


def _to_process(state: Snapshot, backend: Backend) -> Iterator[Line]:
    from towline.executors.remote.request import exporter

    sent = backend.exported(state)
    for decision in exporter.judge(sent):
        if entries := decision.entries:
            size = sum(len(pickle.dumps(entry[2:])) for entry in entries)
            yield True, decision.name, f"{size} bytes{_once_imported(entries[0][1])}"
        if decision.stays:
            yield False, decision.name, decision.stays
    for var in set(state[0]) - set(sent[0]) - never_exported:
        known = libraries.export_of(var, state[0])
        yield False, known.name if known else var.name, "it is not in the pool's `carry`"


def _settings(backend: Backend) -> Iterator[Line]:
    from towline.executors.remote.forwarding import output
    from towline.executors.remote.process_state import settings_packer
    from towline.guards.settings import of_process, sending

    shared = "a Dask worker is shared, so it keeps its own"
    packed = settings_packer.packed()
    for name, settings in of_process.active.items():
        if backend.on_cluster or name not in packed:
            yield False, name, shared if backend.on_cluster else export.KEPT_LOCAL
        elif packed[name].table or settings.summary:
            what = settings.summary or "settings of the whole process"
            yield True, name, what + _once_imported(settings.module)
            for key, reason in packed[name].stays.items():
                yield False, sending.label(name, key), reason
    place = "sys.path and the working directory"
    yield (False, place, shared) if backend.on_cluster else (True, place, "as they are now")
    yield True, "log levels and warning filters", "the records and warnings come back"
    if output.replaced_streams():
        yield True, "sys.stdout and sys.stderr", "what the task prints comes back to those replaced"


def _once_imported(module: str) -> str:
    is_there = module in ("__main__", "os") or module.startswith("_")
    return "" if is_there else f", set once the worker has imported {module}"


def _section(title: str, lines: list[str]) -> str:
    return f"{title}:\n" + "".join(f"  {line}\n" for line in dict.fromkeys(lines) or ["nothing"])
