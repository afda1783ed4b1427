"""What a call must check about the arguments that a trace writes into, before it writes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from towline.fusion.execution.memory import check_no_overlap, check_writable
from towline.fusion.frontend.ir import Kind, Mismatch, Value
from towline.fusion.frontend.tracing import Trace


class WrittenArguments:
    def __init__(self, trace: Trace, args: Sequence[Any]) -> None:
        graph, self._may_share = trace.graph, trace.library.may_share_memory
        groups = {
            at: graph.group(v) for at, v in enumerate(trace.parameters) if v.kind is Kind.INPUT
        }
        targets = {write.target.base for write in graph.writes if write.target}
        self._graph = graph
        self._groups = set(map(graph.group, targets)) & set(groups.values())
        self.places = [at for at, group in groups.items() if group in self._groups]
        # An argument that only shares memory with a target may be read-only.
        through = {graph.group(target) for target in targets if target.kind is not Kind.INPUT}
        self._targets = [
            at for at in self.places if trace.parameters[at] in targets or groups[at] in through
        ]
        self._arrays, self._pairs = list(groups), []
        for one, other in itertools.combinations(groups, 2):
            if one in self.places or other in self.places:
                shared = self._may_share(args[one], args[other])
                if shared or groups[one] is not groups[other]:
                    self._pairs.append((one, other, shared))
        are_apart = not any(shared for _, _, shared in self._pairs)
        self._is_quick = are_apart and len(self._pairs) > 2 and trace.library is np

    def are_changed_by(self, values: Sequence[Value]) -> bool:
        return any(v.target and self._graph.group(v.target) in self._groups for v in values)

    def check_layout(self, args: Sequence[Any]) -> None:
        """Once for each size."""
        for at in self._targets:
            check_no_overlap(args[at])

    def check(self, args: Sequence[Any]) -> None:
        for at in self._targets:
            check_writable(args[at])
        if self._is_quick:  # saves comparing each pair: arrays that own their memory share none
            owners = {id(args[at]) for at in self._arrays if args[at].flags.owndata}
            if len(owners) == len(self._arrays):
                return
        for one, other, shared in self._pairs:
            if self._may_share(args[one], args[other]) != shared:
                raise Mismatch

    def save(self, args: Sequence[Any]) -> list[tuple[Any, Any]]:
        return [(args[at], args[at].copy("K")) for at in self._targets]
