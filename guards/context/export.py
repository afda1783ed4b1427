"""Turning a snapshot into bytes for another process, and deciding what stays behind."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar
from typing import Any, NamedTuple

from towline.guards.context import carriers, libraries, references, restore
from towline.guards.context.carriers import Carrier, Recipe, UserCarrier
from towline.guards.context.restore import Entry
from towline.guards.context.snapshot import Snapshot
from towline.guards.errors import describe, log

LIMIT = 64 * 1024
ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes})
TOO_LARGE = f"its value is over {LIMIT // 1024} KiB"

# Pickles a value, or raises `OverflowError` as soon as it has passed the limit.
Dumps = Callable[[object, int], bytes]

_BUILT_IN = ("torch.grad_mode", "torch.autocast_and_default_device", "cuda.device")
_kept: set[object] = set()
_warned: set[str] = set()


class Verdict(NamedTuple):
    """What becomes of one variable or carrier."""

    name: str
    entries: tuple[Entry, ...] = ()
    stays: str = ""  # why, if it does
    expected: bool = False  # it stays on purpose, so no warning is due


class Exported(NamedTuple):
    entries: tuple[Entry, ...]
    immutable: bool  # so the receiver may unpickle it once for many tasks


def keep_local(var: ContextVar[Any] | str) -> None:
    """Keep a context variable, or a carrier given by name, from ever leaving this process."""
    var = getattr(var, "context_var", var)
    if not isinstance(var, ContextVar | str):
        raise TypeError(f"keep_local needs a ContextVar or a carrier's name, not {var!r}")
    if isinstance(var, str) and var not in _BUILT_IN and not carriers.named(var):
        raise ValueError(
            f"no carrier is named {var!r}; call register_state first, or pass the ContextVar itself"
        )
    _kept.add(var)


def is_immutable(value: object) -> bool:
    if type(value) is tuple or type(value) is frozenset:
        return len(value) <= 64 and all(map(is_immutable, value))
    return type(value) in ATOMS


def warn_stays(name: str, reason: str) -> None:
    if name not in _warned and len(_warned) < 1024:
        _warned.add(name)
        log().warning(
            "%r stays behind when work goes to another process: %s. "
            "Pass what the task needs as an argument, or call towline.keep_local to silence this.",
            name,
            reason,
        )


def _remember(value: object) -> Callable[[], object]:
    """A reference to compare later values with, weak where the type allows it."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class Exporter:
    """Exports snapshots. Its caches are replaced entry by entry, so any thread may use it."""

    def __init__(self, dumps: Dumps) -> None:
        self._dumps = dumps
        # The last verdict on each variable, if it holds for as long as the value is that object.
        self._verdicts: dict[object, tuple[Callable[[], object], Verdict]] = {}
        self._accessors: dict[Carrier, bytes | None] = {}
        self._last: tuple[object, carriers.Captured, Exported] | None = None
        self._rules = 0, 0

    def export(self, state: Snapshot) -> Exported:
        context, captured = state
        if self._rules != (rules := (len(_kept), references.twin_count())):
            self._verdicts, self._last, self._rules = {}, None, rules
        # Fast path, which saves a pass over the variables: copies of an unchanged context share
        # one immutable mapping, and that is the only thing they refer to.
        mapping = gc.get_referents(context)[-1]
        last = self._last
        if last and last[0] is mapping and (last[1] is captured or _same(last[1], captured)):
            return last[2]
        entries: list[Entry] = []
        reusable = immutable = True
        for value, verdict in self.judge(state):
            entries += verdict.entries
            if verdict.stays and not verdict.expected:
                warn_stays(verdict.name, verdict.stays)
            if not is_immutable(value):
                reusable = False
                immutable = immutable and not verdict.entries
        exported = Exported(tuple(entries), immutable)
        self._last = (mapping, captured, exported) if reusable else None
        return exported

    def judge(self, state: Snapshot) -> Iterator[tuple[object, Verdict]]:
        context, captured = state
        sources: tuple[tuple[Any, Any], ...] = (*context.items(), *captured)
        for source, value in sources:
            if source in carriers.never_exported:
                continue
            known = self._verdicts.get(source)
            if known and known[0]() is value and value is not None:
                yield value, known[1]
                continue
            if isinstance(source, Carrier):
                verdict = self._judge_carrier(source, value)
            else:
                verdict = self._judge_variable(source, context)
            if verdict.stays or is_immutable(value):
                if len(self._verdicts) > 1024:  # some programs make a variable per request
                    self._verdicts = {}
                self._verdicts[source] = _remember(value), verdict
            yield value, verdict

    def _judge_variable(self, var: ContextVar[Any], context: Context) -> Verdict:
        if var in _kept:
            return Verdict(var.name, stays="keep_local was called on it", expected=True)
        if context[var] is None and any(var is bound for bound, _ in carriers.rewritten):
            return Verdict(var.name, stays="it describes the caller's thread", expected=True)
        recipes = libraries.recipes(var, context)
        if recipes is not None:
            return self._pack(var.name, recipes)
        address = references.address_of(var)
        if address is None and not references.has_twin(var):
            return Verdict(var.name, stays="no module or class has it as an attribute")
        module = address[0] if address else "__main__"
        return self._pack(var.name, [(module, restore.set_variable, (var, context[var]))])

    def _judge_carrier(self, carrier: Carrier, value: object) -> Verdict:
        if carrier.name in _kept:
            return Verdict(carrier.name, stays="keep_local was called on it", expected=True)
        if (recipes := carrier.recipes(value)) is not None:
            return self._pack(carrier.name, recipes)
        arguments = carrier.name, carrier.portable(value), self._accessors_of(carrier)
        return self._pack(carrier.name, [(carrier.module, restore.find_carrier, arguments)])

    def _accessors_of(self, carrier: Carrier) -> bytes | None:
        """A user's getter and setter, for a worker in which nothing registers them."""
        if isinstance(carrier, UserCarrier) and carrier not in self._accessors:
            try:
                self._accessors[carrier] = self._dumps(carrier, LIMIT)
            except Exception:  # importing its module may register it; if not, the worker warns
                self._accessors[carrier] = None
        return self._accessors.get(carrier)

    def _pack(self, name: str, recipes: list[Recipe]) -> Verdict:
        try:
            # The allowance is for the recipe around the value.
            packed = [(name, r[0], self._dumps(r[1:], LIMIT + 512)) for r in recipes]
        except OverflowError:
            return Verdict(name, stays=TOO_LARGE)
        except Exception as error:
            return Verdict(name, stays=f"it cannot be pickled ({describe(error)})")
        return Verdict(name, tuple(packed))


def _same(a: carriers.Captured, b: carriers.Captured) -> bool:
    if len(a) != len(b):
        return False
    for index, (carrier, value) in enumerate(a):
        if carrier is not b[index][0] or value is not b[index][1]:
            return False
    return True
