"""A stream's report: a row for each stage, and which of them is the bottleneck."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_HEAD = "stage", "on", "slots", "items", "errors", "busy", "queued", "starved", "blocked"
CONSUMER = "consumer"


class Row(NamedTuple):
    """The times are seconds for each of its slots."""

    name: str
    items: int
    on: str = ""
    slots: int = 1
    errors: int = 0
    busy: float = 0.0
    queued: float = 0.0
    blocked: float = 0.0
    held: float = 0.0
    cpu: float = 0.0  # the CPUs that its function has used on this process's threads, on average
    advice: str = ""  # what to change if it is the bottleneck

    def score(self) -> float:
        """Half of the time in a queue is put down to the work that has the workers."""
        return self.busy + self.held + self.queued / 2


def holds_gil(row: Row, cpus_used: float) -> bool:
    """Such a stage slows the others, which then look busier than it does."""
    return row.cpu > 0.8 and cpus_used < 1.25


def consumer_row(items: int, busy: float) -> Row:
    advice = "Move its work into a `map` stage"
    return Row(CONSUMER, items, busy=busy, advice=advice)


def render(rows: Sequence[Row], seconds: float, cpus_used: float) -> str:
    def share(time: float) -> str:
        return f"{min(max(time / seconds, 0), 1):.0%}" if seconds > 0 else "0%"

    table = [_HEAD]
    for row in rows:
        blocked = row.blocked + row.held
        starved = seconds - row.busy - row.queued - blocked
        shares = map(share, [row.busy, row.queued, starved, blocked])
        counts = (f"{count:,}" for count in (row.slots, row.items, row.errors))
        table.append((_shown(row.name), _shown(row.on), *counts, *shares))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if column < 2 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        for cells in table
    ]
    worst = max(rows, key=lambda row: (holds_gil(row, cpus_used), row.score()))
    name = "the consumer" if worst.name == CONSUMER else repr(worst.name)
    at_limit = max(worst.busy + worst.queued + worst.held, worst.cpu * seconds)
    extent = f"at its limit for {share(at_limit)} of {seconds:.3g} s"
    if at_limit > seconds / 2:
        lines += ["", f"The bottleneck is {name}: {extent}.", f"{worst.advice}."]
    else:
        lines += ["", f"There is no clear bottleneck. The nearest is {name}: {extent}."]
    lines += [
        f"Every item has failed in {row.name!r}." for row in rows if row.errors and not row.items
    ]
    return "\n".join(lines)


def _shown(name: str) -> str:
    return name if name.isprintable() else repr(name)
