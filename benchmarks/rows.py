"""What a suite declares: rows, their contenders and their targets. Lower is always better."""

import importlib
import pkgutil
import statistics
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

import suites

OURS = "towline"


@dataclass(frozen=True)
class Sample:
    value: float  # In the row's unit.
    stall_ms: float | None = None


@dataclass(frozen=True)
class Bench:
    """What a row's set-up is given. `stack` unwinds when the row ends."""

    quick: bool
    stack: AsyncExitStack

    def size(self, full: int) -> int:
        return max(1, full // 10) if self.quick else full


Trial = Callable[[], Awaitable[Sample]]
Contenders = dict[str, Trial]


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    unit: str
    contenders: Callable[[Bench], Awaitable[Contenders]]
    targets: tuple["Target", ...]
    yardsticks: tuple[str, ...] = ()  # Contenders that are not peers, such as a serial run.
    loop: str = "asyncio"
    once: bool = False  # One round and no warm-up, for a long or a deterministic measurement.
    seconds: float = 2.0  # For which the contenders take turns.


@dataclass(frozen=True)
class Result:
    row: Row
    samples: dict[str, list[Sample]]

    def median(self, name: str) -> float:
        return statistics.median(sample.value for sample in self.samples[name])

    def spread(self, name: str) -> float:
        """Half the interquartile range, as a fraction of the median."""
        values = [sample.value for sample in self.samples[name]]
        if len(values) < 2 or not self.median(name):
            return 0.0
        low, middle, high = statistics.quantiles(values, method="inclusive")
        return (high - low) / 2 / middle

    def worst_stall(self, name: str) -> float | None:
        return max((s.stall_ms for s in self.samples[name] if s.stall_ms is not None), default=None)

    def best_peer(self) -> str | None:
        peers = [name for name in self.samples if name not in (OURS, *self.row.yardsticks)]
        return min(peers, key=self.median, default=None)

    def ratio(self, than: str | None = None) -> float | None:
        """How many times better towline is than a contender, by default the best peer."""
        other = than or self.best_peer()
        if other is None or not self.median(OURS):
            return None
        return self.median(other) / self.median(OURS)


@dataclass(frozen=True)
class Target:
    text: str
    figure: Callable[[Result], float | None]
    holds: Callable[[float], bool]
    than: str | None = None  # The contender that it names, if any.


def faster(times: float, than: str | None = None) -> Target:
    text = f"≥ {times:.3g} times as fast as {than or 'the best peer'}"
    return Target(text, lambda result: result.ratio(than), lambda got: got >= times, than)


def within(times: float, of: str) -> Target:
    return Target(
        f"≤ {times:.3g} times as long as {of}",
        lambda result: result.median(OURS) / result.median(of),
        lambda got: got <= times,
        of,
    )


def under(limit: float, unit: str) -> Target:
    return Target(f"< {limit:g} {unit}", lambda result: result.median(OURS), lambda x: x < limit)


def stall_under(ms: float) -> Target:
    return Target(f"stall < {ms:g} ms", lambda result: result.worst_stall(OURS), lambda x: x < ms)


def on_both_loops(*rows: Row) -> list[Row]:
    return [
        replace(row, name=f"{row.name}/{loop}", loop=loop)
        for row in rows
        for loop in ("asyncio", "uvloop")
    ]


def suite_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(suites.__path__)]


def load_suite(suite: str) -> dict[str, Row]:
    return {row.name: row for row in importlib.import_module(f"suites.{suite}").ROWS}
