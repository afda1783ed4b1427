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
from typing import Any, NamedTuple

import numpy as np

from towline.containers import leaves, map_leaves
from towline.fusion.analysis import gain
from towline.fusion.analysis.lowering import Lowering
from towline.fusion.analysis.partition import Stage, partition
from towline.fusion.execution.arguments import WrittenArguments
from towline.fusion.execution.batch import Batch
from towline.fusion.execution.binding import picker
from towline.fusion.execution.segment import Segments
from towline.fusion.frontend.ir import Kind, Mismatch, Value
from towline.fusion.frontend.tracing import Trace

Group = Value | list[Lowering]
NO_SLOT = -1


class Step(NamedTuple):
    """`values[slot] = fn(*operands(values))`. The slots in `done` can then be freed."""

    slot: int
    fn: Callable[..., Any]
    operands: Callable[[list[Any]], Sequence[Any]]
    done: Sequence[int] = ()
    note: str = ""


def _step(value: Value, slots: dict[Value, int], trace: Trace) -> Step:
    """One that Python or the arrays' own library computes."""
    fn, note = value.detail, ""
    if value.kind is Kind.LIBRARY:
        note = f"not fused: {value.name} runs through {trace.library.__name__}"
        note += f"\n  at {line}" if (line := trace.lines.get(value)) else ""
    elif value.kind is Kind.RESULT:
        ones = [axis for axis, extent in enumerate(value.shape) if extent is None]
        fn = partial(_result, trace.library, value.detail, value.dtype, len(value.shape), ones)
    return Step(slots[value], fn, picker([slots[operand] for operand in value.operands]), (), note)


def _result(library: Any, index: int, dtype: Any, rank: int, ones: list[int], results: Any) -> Any:
    array = library.asarray(results[index])
    if (
        array.dtype != dtype
        or array.ndim != rank
        or (ones and {array.shape[at] for at in ones} != {1})
    ):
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
        needs_kernel = any(operand.is_fusable for operand in stage.operands)
        if batch and (stage.kind is not Kind.HOST or needs_kernel):
            groups.append(batch)
            batch = []
        groups.append(stage)
    return [*groups, batch] if batch else groups


class Stages:
    """A batch's step has no slot of its own: its `fn`, the `Batch`, takes all the values."""

    def __init__(self, trace: Trace, written: WrittenArguments, segments: Segments) -> None:
        graph = trace.graph
        results = [leaf for leaf in leaves(trace.result) if type(leaf) is Value]
        stages, stored = partition(graph, results)
        slots: dict[Value, int] = defaultdict(itertools.count(len(trace.parameters)).__next__)
        slots.update(zip(trace.parameters, itertools.count()))
        sizes, numbers, rest = _by_frequency(stages, trace.parameters)
        self.sizes = [_step(value, slots, trace) for value in sizes]
        self.numbers = [_step(value, slots, trace) for value in numbers]
        steps, groups, alive = list[Step](), list[Group](), set(results)
        for group in reversed(_grouped(rest)):
            if isinstance(group, list):
                batch = Batch(group, alive, graph, stored, slots, segments)
                step, reads = (
                    Step(NO_SLOT, batch, lambda values: (values,)),
                    batch.reads,
                )
            elif group.name != "size" or group in alive:
                step, reads = _step(group, slots, trace), list(group.operands)
            else:
                continue
            done = [v for v in reads if v not in alive and v.kind not in (Kind.INPUT, Kind.HOST)]
            steps.append(step._replace(done=[slots[value] for value in done]))
            groups.append(group)
            alive.update(reads)
        self.each_call, groups = steps[::-1], groups[::-1]
        self.make_result = _result_maker(trace.result, slots)
        self.result_slot = slots[trace.result] if type(trace.result) is Value else None
        inputs = [value for value in graph.values if value.kind is Kind.INPUT]
        self.captured = {slots[value]: value.detail for value in inputs if value.detail is not None}
        self.slots = len(slots) + 1  # the last is `NO_SLOT`

        calls = [at for at, g in enumerate(groups) if type(g) is Value and g.kind is not Kind.ALIAS]
        writes = [at for at, group in enumerate(groups) if written.are_changed_by(_values(group))]
        # Before the first call, the arguments' sizes settle those of every array.
        self.first_call, self.first_write = min([*calls, len(groups)]), min([*writes, len(groups)])
        self.must_save = max([-1, *calls]) >= self.first_write  # a guard may fail after a write
        self.has_kernels = any(isinstance(group, list) for group in groups)
        saved = [trace.parameters[at] for at in written.places if self.must_save]
        # Sizes and indices seldom change between calls, so only floats are computed at each.
        floats = [value for value in numbers if isinstance(value.example, float | np.floating)]
        self.gain = gain.estimate(graph, [*floats, *groups], saved)


def _values(group: Group) -> list[Value]:
    return [kernel.outputs[0] for kernel in group] if isinstance(group, list) else [group]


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
