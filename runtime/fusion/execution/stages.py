"""A trace's stages, arranged to run over a list of values.

sizes       host values that follow from the arguments' shapes     once for each size
numbers     those that also need its numbers                       once for each set of numbers
each_call   batches of kernels, library calls, and their guards    at every call
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from towline.containers import leaves, map_leaves
from towline.fusion.analysis import gain
from towline.fusion.analysis.lowering import Lowering
from towline.fusion.analysis.partition import Stage, partition
from towline.fusion.execution.arguments import WrittenArguments
from towline.fusion.execution.batch import Batch
from towline.fusion.execution.segment import Segments
from towline.fusion.frontend.ir import Kind, Mismatch, Value
from towline.fusion.frontend.tracing import Trace

Group = Value | list[Lowering]


class Step:
    """A value that Python or the arrays' own library computes."""

    def __init__(self, value: Value, slots: dict[Value, int], library: Any) -> None:
        self._slot, self._operands = slots[value], [slots[operand] for operand in value.operands]
        self._fn, self.note = value.detail, ""
        if value.kind is Kind.LIBRARY:
            self.note = f"not fused: {value.name} runs through {library.__name__}"
        if value.kind is Kind.RESULT:
            ones = [axis for axis, extent in enumerate(value.shape) if extent is None]
            self._fn = partial(
                _result, library, value.detail, (value.dtype, len(value.shape)), ones
            )

    def __call__(self, values: list[Any], notes: list[str] | None = None) -> None:
        if notes is not None and self.note:
            notes.append(self.note)
        values[self._slot] = self._fn(*[values[slot] for slot in self._operands])


def _result(library: Any, index: int, kind: object, ones: list[int], results: list[Any]) -> Any:
    array = library.asarray(results[index])
    if (array.dtype, array.ndim) != kind or (ones and {array.shape[at] for at in ones} != {1}):
        raise Mismatch
    return array


class _Slot(int):
    """The place of a value in a result."""


def _result_maker(result: Any, slots: dict[Value, int]) -> Callable[[Any], Any]:
    if type(result) is Value:
        slot = slots[result]
        return lambda values: values[slot]
    if type(result) is tuple and all(type(member) is Value for member in result):
        places = [slots[member] for member in result]
        return lambda values: tuple([values[slot] for slot in places])
    if result is None:
        return lambda values: None
    model = map_leaves(result, lambda leaf: _Slot(slots[leaf]) if type(leaf) is Value else leaf)
    return lambda values: map_leaves(
        model, lambda x: values[x] if type(x) is _Slot else x, fresh=True
    )


def _grouped(stages: Sequence[Stage]) -> list[Group]:
    """A host value needs no kernel's result, so it does not end a batch: it goes before it."""
    groups: list[Group] = []
    batch: list[Lowering] = []
    for stage in stages:
        if isinstance(stage, Lowering):
            batch.append(stage)
            continue
        if batch and not (
            stage.kind is Kind.HOST and all(not o.is_fusable for o in stage.operands)
        ):
            groups.append(batch)
            batch = []
        groups.append(stage)
    return [*groups, batch] if batch else groups


class Stages:
    def __init__(self, trace: Trace, written: WrittenArguments, segments: Segments) -> None:
        graph, library = trace.graph, trace.library
        results = [leaf for leaf in leaves(trace.result) if type(leaf) is Value]
        stages, stored = partition(graph, results)
        slots: dict[Value, int] = defaultdict(itertools.count(len(trace.parameters)).__next__)
        slots.update(zip(trace.parameters, itertools.count()))
        sizes, numbers, rest = _by_frequency(stages, trace.parameters)
        self.sizes = [Step(value, slots, library) for value in sizes]
        self.numbers = [Step(value, slots, library) for value in numbers]
        self.each_call: list[tuple[Batch | Step, list[int]]] = []  # each, and what is then freed
        groups, alive = list[Group](), set(results)
        for group in reversed(_grouped(rest)):
            stage: Batch | Step
            if isinstance(group, list):
                stage = Batch(group, alive, graph, stored, slots, segments)
                reads = [*stage.inputs, *stage.hosts]
            elif group.name != "size" or group in alive:
                stage, reads = Step(group, slots, library), list(group.operands)
                stage.note += f"\n  at {line}" if (line := trace.lines.get(group)) else ""
            else:
                continue
            done = [
                slots[v] for v in reads if v not in alive and v.kind not in (Kind.INPUT, Kind.HOST)
            ]
            self.each_call.append((stage, done))
            groups.append(group)
            alive.update(reads)
        self.each_call.reverse()
        groups.reverse()
        self.make_result = _result_maker(trace.result, slots)
        self.result_slot = slots[trace.result] if type(trace.result) is Value else None
        self.captured = {
            slots[v]: v.detail
            for v in graph.values
            if v.kind is Kind.INPUT and v.detail is not None
        }
        self.slots = len(slots)

        def writes(group: Group) -> bool:
            values = [kernel.outputs[0] for kernel in group] if isinstance(group, list) else [group]
            return any(v.target and graph.group(v.target) in written.groups for v in values)

        self.first_write = next(
            (at for at, group in enumerate(groups) if writes(group)), len(groups)
        )
        # Whether a guard may fail after an argument has been changed.
        self.must_save = any(
            type(g) is Value and g.kind is not Kind.ALIAS for g in groups[self.first_write :]
        )
        batches = [group for group in groups if isinstance(group, list)]
        self.has_kernels = bool(batches)
        saved = [trace.parameters[at] for at in written.places if self.must_save]
        timed: list[Any] = [
            *numbers,
            *(g for g in groups if type(g) is Value),
            *itertools.chain(*batches),
        ]
        self.gain = gain.estimate(graph, timed, len(batches), saved)


def _by_frequency(
    stages: Sequence[Stage], parameters: list[Value]
) -> tuple[list[Value], list[Value], list[Stage]]:
    found: tuple[list[Value], list[Value], list[Stage]] = [], [], []
    levels = {value: int(value.kind is Kind.HOST) for value in parameters}
    for stage in stages:
        if isinstance(stage, Lowering) or stage.kind not in (Kind.HOST, Kind.INPUT):
            found[2].append(stage)
        elif stage.kind is Kind.INPUT:
            levels[stage] = 0
        elif stage not in levels:
            levels[stage] = max([levels.get(operand, 2) for operand in stage.operands], default=0)
            found[levels[stage]].append(stage)
    return found
