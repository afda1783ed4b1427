"""Exporting a snapshot as a *baseline*, which many launches share, and the changes from it.

A server sets a few variables for each request, and leaves the others alone. So the baseline is
pickled once and sent to a worker once, and a launch pays only for what differs from it.

Any thread may export. A race between two costs at most a further baseline.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from itertools import compress, count
from operator import is_not
from typing import Any

from towline.guards.context import carriers, export, libraries
from towline.guards.context.export import PLAIN, Exporter, Source, is_immutable
from towline.guards.context.restore import Entry
from towline.guards.context.snapshot import Snapshot

_MOST_BASELINES = 16  # one for each set of variables that is in use
_FEW = 4  # changes that are never worth a new baseline
_NO_VALUE = object()
_TEXT = str, bytes

# What a launch does about a value that is not the baseline's, unless its rule is the start of an
# entry (which takes any small atom) or a function (which tells whether the value is equal).
_IGNORE = "ignore"
_EXPORT = "export"  # the baseline has no entry for it
_RENEW = "renew"
Rule = str | tuple[str, str, bytes] | Callable[[Any], bool]


class Baseline:
    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self.values: list[object] = []  # only immutable ones, so that no other is kept alive
        self.rules: list[Rule] = []
        self.entries: list[Entry] = []
        self.kept_count = len(export.kept)
        self.changes_left = 1000 + 8 * len(sources)  # which cost about as much as a new baseline
        self.memo: Any = None, b""  # for whoever sends it


class Baselines:
    def __init__(self, exporter: Exporter) -> None:
        self._exporter = exporter
        self._last = Baseline([])
        self._by_sources: dict[tuple[Source, ...], Baseline] = {}

    def export(self, state: Snapshot) -> tuple[Baseline, list[Entry]]:
        """A baseline, and the entries that are to be set after its own."""
        context, captured = state
        sources: list[Source] = [*context]
        values = [*context.values()]
        for carrier, value in captured:
            sources.append(carrier)
            values.append(value)
        baseline = self._last
        if sources != baseline.sources or baseline.kept_count != len(export.kept):
            baseline = self._find(sources, values, context)
        while True:
            changes: list[Entry] = []
            replaced, rules = 0, baseline.rules
            for index in compress(count(), map(is_not, values, baseline.values)):
                rule, value = rules[index], values[index]
                if type(rule) is tuple:
                    kind = type(value)
                    if kind not in PLAIN or (kind in _TEXT and len(value) > export.SMALL):
                        break
                    changes.append((*rule, (value,)))
                    replaced += 1
                elif rule is _EXPORT:
                    changes += self._exporter.entries(sources[index], value, context)
                elif rule is not _IGNORE and not (callable(rule) and rule(value)):
                    break
            else:
                if replaced > _FEW:
                    baseline.changes_left -= replaced
                    if baseline.changes_left < 0:
                        self._renew(sources, values, context, None)  # for the next launch
                return baseline, changes
            apart = [at == index or rule is _EXPORT for at, rule in enumerate(rules)]
            baseline = self._renew(sources, values, context, apart)

    def _find(self, sources: list[Source], values: list[object], context: Context) -> Baseline:
        known = self._by_sources.get(tuple(sources))
        if known is None or known.kept_count != len(export.kept):
            return self._renew(sources, values, context, None)
        self._last = known
        return known

    def _renew(
        self,
        sources: list[Source],
        values: list[object],
        context: Context,
        apart: list[bool] | None,
    ) -> Baseline:
        """`apart` marks the sources that are left out, since they change in some costlier way."""
        baseline = Baseline(sources)
        for index, (source, value) in enumerate(zip(sources, values, strict=True)):
            rule: Rule = _EXPORT
            if source in carriers.never_exported:
                rule = _IGNORE
            elif not (apart and apart[index]):
                rule = self._include(baseline, source, value, context)
            is_kept = rule is _RENEW or type(rule) is tuple
            baseline.values.append(value if is_kept else _NO_VALUE)
            baseline.rules.append(rule)
        if len(self._by_sources) >= _MOST_BASELINES:
            self._by_sources = {}
        self._last = self._by_sources[tuple(sources)] = baseline
        return baseline

    def _include(self, baseline: Baseline, source: Source, value: object, context: Context) -> Rule:
        make_test = libraries.equality_tests.get(source)
        if not (make_test or is_immutable(value)):
            return _EXPORT
        decision = self._exporter.decide(source, value, context)
        if decision.stays and not decision.expected:  # a later launch may find that it can go
            return _EXPORT
        baseline.entries += decision.entries
        if make_test:
            return make_test(value)
        return decision.entries[0][:3] if decision.takes_any_value else _RENEW
