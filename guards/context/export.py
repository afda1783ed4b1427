"""Turning a snapshot into bytes for another process, and deciding what stays behind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import Context, ContextVar
from functools import partial
from time import thread_time
from typing import Any, NamedTuple

from towline.guards.context import carriers, libraries, references, restore, tokens
from towline.guards.context.carriers import Carrier, Setter, UserCarrier
from towline.guards.context.restore import Entry
from towline.guards.context.retry import Failure
from towline.guards.context.snapshot import Snapshot, snapshot
from towline.guards.errors import describe, log

LIMIT = 64 * 1024
SMALL = 4096  # characters or bytes of text that need no pickle of their own
PLAIN = frozenset({type(None), bool, int, float, str, bytes})
ATOMS = PLAIN | {type(...), complex}
TOO_LARGE = f"its value is over {LIMIT // 1024} KiB"

# Pickles a value, or raises `OverflowError` as soon as it has passed the limit.
Dumps = Callable[[object, int], bytes]

Source = ContextVar[Any] | Carrier

_NAMES = frozenset({type(None), str, bytes, ContextVar})
_MOST_REMEMBERED = 4096
_NOT_FOUND = "no module or class has it as an attribute"
KEPT_LOCAL = "keep_local was called on it"
kept: set[object] = set()
_warned: set[str] = set()


class Decision(NamedTuple):
    """What becomes of one variable or carrier."""

    name: str
    entries: tuple[Entry, ...] = ()
    stays: str = ""  # why, if it does
    expected: bool = False  # it stays on purpose, so no warning is due
    takes_any_value: bool = False  # its one entry would do for another value in this one's place


def keep_local(var: ContextVar[Any] | str) -> None:
    """Keep a context variable or a carrier from ever leaving this process.

    Use it for secrets, and to silence the warning about a value that cannot be pickled. Tasks on
    threads still get the value. It also keeps a library's process-wide settings from being sent.
    With "environ", a worker has the environment that it started with, and no later change.

    Args:
        var: A `ContextVar`, an asgiref `Local`, or a name as `explain` or a warning shows it.

    Raises:
        TypeError: If `var` is none of those.
        ValueError: If nothing has that name.

    Example:
        >>> from contextvars import ContextVar
        >>> password = ContextVar("password")
        >>> towline.keep_local(password)
        >>> token = password.set("secret")
        >>> "password: keep_local was called on it" in towline.explain(on="process")
        True
        >>> password.reset(token)
    """
    if type(var).__module__ == "asgiref.local":
        var = getattr(vars(var)["_storage"], "_data", var)
    else:
        var = getattr(var, "context_var", var)
    if not isinstance(var, ContextVar | str):
        raise TypeError(f"keep_local needs a ContextVar or a carrier's name, not {var!r}")
    if isinstance(var, str) and var not in _known_names():
        raise ValueError(
            f"no carrier is named {var!r}; call register_state first, or pass the ContextVar itself"
        )
    kept.add(var)


def _known_names() -> set[str]:
    libraries.wake_for_export()
    context, captured = snapshot()
    variables = [(libraries.export_of(var, context) or var).name for var in context]
    return {*libraries.names, *_warned, *variables, *(carrier.name for carrier, _ in captured)}


def is_immutable(value: object) -> bool:
    if type(value) is tuple or type(value) is frozenset:
        return len(value) <= 64 and all(map(is_immutable, value))
    return type(value) in ATOMS


def warn_stays(name: str, reason: str) -> None:
    if name not in _warned and name not in kept and len(_warned) < 1024:
        _warned.add(name)
        log().warning(
            "%r stays behind when work goes to another process: %s. "
            "Pass what the task needs as an argument, or call towline.keep_local to silence this.",
            name,
            reason,
        )


class Exporter:
    """Exports values. Its caches are replaced entry by entry, so any thread may use it."""

    def __init__(self, dumps: Dumps) -> None:
        self._dumps = dumps
        # The last decision on each carrier and variable, with the immutable value that it was for,
        # or else the failure. A variable with a token is under that, so that it can be freed.
        self._decisions: dict[object, tuple[object, Decision]] = {}
        self._setters: dict[tuple[object, ...], bytes] = {}
        self._accessors: dict[Carrier, bytes | None] = {}
        self._kept_count = 0

    def judge(self, state: Snapshot) -> Iterator[Decision]:
        """What becomes of each value in `state`."""
        context, captured = state
        libraries.wake_for_export()
        sources: tuple[tuple[Any, Any], ...] = (*context.items(), *captured)
        for source, value in sources:
            if source not in carriers.never_exported:
                yield self.decide(source, value, context)

    def entries(self, source: Source, value: object, context: Context) -> tuple[Entry, ...]:
        """What is sent for one value. This warns if it stays behind."""
        decision = self.decide(source, value, context)
        if decision.stays and not decision.expected:
            warn_stays(decision.name, decision.stays)
        return decision.entries

    def decide(self, source: Source, value: object, context: Context) -> Decision:
        if self._kept_count != len(kept):
            self._decisions, self._kept_count = {}, len(kept)
        known = self._decisions.get(source) or self._decisions.get(tokens.existing(source))
        failure = known[0] if known and type(known[0]) is Failure else None
        if known and (known[0] is value or (failure and failure.still_holds(value))):
            return known[1]
        began = thread_time() if failure else None
        if isinstance(source, Carrier):
            decision = self._judge_carrier(source, value)
        else:
            decision = self._judge_variable(source, context)
        key = tokens.existing(source) or source
        if len(self._decisions) > _MOST_REMEMBERED:  # some programs make a variable per request
            self._decisions = {}
        if decision.stays is _NOT_FOUND or decision.expected:
            pass  # these are quick to decide again
        elif is_immutable(value):
            self._decisions[key] = value, decision
        elif decision.stays and not decision.entries:
            # The first attempt is not timed: it may have included a search of the modules.
            seconds = 0.0 if began is None else thread_time() - began
            self._decisions[key] = Failure(value, LIMIT, seconds, failure), decision
        elif failure:
            self._decisions.pop(key, None)
        return decision

    def _judge_variable(self, var: ContextVar[Any], context: Context) -> Decision:
        known = libraries.export_of(var, context)
        if var in kept or (known or var).name in kept:
            return Decision((known or var).name, stays=KEPT_LOCAL, expected=True)
        if known and known.stays:
            return Decision(known.name, stays=known.stays, expected=known.expected)
        if known:
            return self._pack(known.name, known.setters)
        location = references.locate(var)
        if location is None and not references.has_token(var):
            return Decision(var.name, stays=_NOT_FOUND)
        module = location[0] if location else "__main__"
        return self._pack(var.name, [(module, libraries.set_variable, (var, context[var]))])

    def _judge_carrier(self, carrier: Carrier, value: object) -> Decision:
        if carrier.name in kept:
            return Decision(carrier.name, stays=KEPT_LOCAL, expected=True)
        if (setters := carrier.setters(value)) is not None:
            decision = self._pack(carrier.name, setters)
            return decision._replace(stays=decision.stays or carrier.stays(value))
        arguments = carrier.name, self._accessors_of(carrier), carrier.exportable(value)
        return self._pack(carrier.name, [(carrier.module, restore.find_carrier, arguments)])

    def _accessors_of(self, carrier: Carrier) -> bytes | None:
        """A user's getter and setter, for a worker in which nothing registers them."""
        if isinstance(carrier, UserCarrier) and carrier not in self._accessors:
            try:
                self._accessors[carrier] = self._dumps(carrier, LIMIT)
            except Exception:  # importing its module may register it; if not, the worker warns
                self._accessors[carrier] = None
        return self._accessors.get(carrier)

    def _pack(self, name: str, setters: Sequence[Setter]) -> Decision:
        try:
            entries = tuple([(name, module, *self._split(*rest)) for module, *rest in setters])
        except OverflowError:
            return Decision(name, stays=TOO_LARGE)
        except Exception as error:
            return Decision(name, stays=f"it cannot be pickled ({describe(error)})")
        # The setter of such an entry replaces whatever an earlier one has set.
        is_simple = len(setters) == 1 and setters[0][1] in libraries.plain_setters
        return Decision(name, entries, takes_any_value=is_simple)

    def _split(self, function: Any, args: Any) -> tuple[bytes, tuple[Any, ...] | bytes]:
        """The setter with the arguments that name what it sets, which is pickled once; the rest."""
        names = args[:-1] if _NAMES.issuperset(map(type, args[:-1])) else ()
        key = function, *[tokens.existing(name) or name for name in names]
        if (setter := self._setters.get(key)) is None:
            if len(self._setters) > _MOST_REMEMBERED:
                self._setters = {}
            setter = self._setters[key] = self._dumps(partial(function, *names), LIMIT)
        rest = args[len(names) :]
        if len(rest) == 1 and _is_small_atom(rest[0]):
            return setter, rest
        return setter, self._dumps(rest, LIMIT + 512)  # an allowance for what is around the value


def _is_small_atom(value: Any) -> bool:
    return type(value) in PLAIN and not (type(value) in (str, bytes) and len(value) > SMALL)
