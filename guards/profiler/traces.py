"""Laying out a profile's events: as a trace in the JSON format that Perfetto reads, or a table."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Any, NamedTuple

_SPARE_TRACKS = 1 << 30  # their ids start here, above any thread's


class Event(NamedTuple):
    name: str
    kind: str
    pid: int
    thread_id: int
    thread_name: str
    began: float  # on the monotonic clock, which a machine's processes share
    ended: float
    error: str | None
    launch: tuple[int, int, str, float] | None  # pid, thread id, thread name, time


def _layers(events: list[Event]) -> list[int]:
    """Sort one thread's events, given outermost first, into layers in which they nest.

    A viewer needs that of a track, and the tasks of an event loop overlap in any way.
    """
    stacks: list[list[float]] = []  # for each layer, the ends of its open events
    chosen = []
    for event in events:
        for layer, ends in enumerate(stacks):  # noqa: B007
            while ends and ends[-1] <= event.began:
                ends.pop()
            if not ends or event.ended <= ends[-1]:
                break
        else:
            layer = len(stacks)
            stacks.append([])
        stacks[layer].append(event.ended)
        chosen.append(layer)
    return chosen


def trace(events: list[Event], own_pid: int) -> dict[str, Any]:
    zero = min((e.launch[3] if e.launch else e.began for e in events), default=0.0)

    def micros(time: float) -> float:
        return round((time - zero) * 1e6, 3)

    by_thread: dict[tuple[int, int], list[Event]] = defaultdict(list)
    for event in sorted(events, key=lambda event: (event.began, -event.ended)):
        by_thread[event.pid, event.thread_id].append(event)
    names: dict[tuple[int, int], str] = {}
    spare: dict[object, int] = defaultdict(itertools.count(_SPARE_TRACKS).__next__)
    arrows = itertools.count(1)
    rows: list[dict[str, Any]] = []
    for (pid, thread), own in by_thread.items():
        for event, layer in zip(own, _layers(own), strict=True):
            track = spare[pid, thread, layer] if layer else thread
            names[pid, track] = event.thread_name + (f" ({layer + 1})" if layer else "")
            start = {"pid": pid, "tid": track, "ts": micros(event.began)}
            length = round(micros(event.ended) - start["ts"], 3)
            row = {"ph": "X", "name": event.name, "cat": event.kind, **start, "dur": length}
            rows.append({**row, "args": {"error": event.error}} if event.error else row)
            if event.launch:
                names.setdefault(event.launch[:2], event.launch[2])
                launcher, launcher_thread, _, time = event.launch
                source = {"pid": launcher, "tid": launcher_thread, "ts": micros(time)}
                rows += _arrow(next(arrows), event, source, start)
    labels = [
        _label("process_name", pid, 0, "application" if pid == own_pid else f"worker {pid}")
        for pid in sorted({pid for pid, _ in names})
    ]
    labels += [_label("thread_name", pid, track, name) for (pid, track), name in names.items()]
    return {"traceEvents": labels + rows, "displayTimeUnit": "ms"}


def _label(kind: str, pid: int, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "tid": track, "args": {"name": name}}


def _arrow(
    number: int, event: Event, source: dict[str, Any], target: dict[str, Any]
) -> list[dict[str, Any]]:
    flow = {"name": "launch", "cat": "launch", "id": number}
    return [
        # An arrow has to start from a slice.
        {"ph": "X", "name": f"launch {event.name}", "cat": "launch", **source, "dur": 0.001},
        {"ph": "s", **flow, **source},
        {"ph": "f", "bp": "e", **flow, **target},
    ]


def table(events: list[Event]) -> str:
    lengths: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event in events:
        lengths[event.name, event.kind].append((event.ended - event.began) * 1e3)
    rows = [("name", "kind", "calls", "total ms", "mean ms", "max ms")]
    for (name, kind), times in sorted(lengths.items(), key=lambda item: -sum(item[1])):
        total = sum(times)
        shown = name if name.isprintable() else repr(name)
        figures = f"{total:,.3f}", f"{total / len(times):,.3f}", f"{max(times):,.3f}"
        rows.append((shown, kind, f"{len(times):,}", *figures))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < 2 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
