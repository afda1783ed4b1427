"""Cutting a graph into stages: fused segments, and the library and Python calls between them."""

from __future__ import annotations

from collections.abc import Iterable

from towline.fusion.analysis.domain import Conflict, Lowering
from towline.fusion.frontend.ir import Kind, Value

Stage = list[Value]  # what it computes: several values only in a fused segment


def is_fused(value: Value) -> bool:
    """Whether a kernel makes it, if it has to be stored. A view of an array needs none."""
    while value.kind is Kind.VIEW:
        value = value.operands[0]
    return value.is_fusable


def _reads(outputs: Stage, stored: set[Value]) -> list[Value]:
    if not is_fused(outputs[0]):
        return list(outputs[0].operands)
    lowering = Lowering(outputs, stored)
    return [*lowering.arrays, *lowering.scalars]


def _stored(wanted: Iterable[Value]) -> set[Value]:
    """The values that get an array, or a Python number, of their own."""
    stored = set(wanted)
    seen, stack = set(stored), list(stored)
    while stack:
        value = stack.pop()
        for operand in value.operands:
            needs_array = value in stored and not is_fused(value)
            if needs_array or operand.is_too_deep or not operand.is_fusable:
                if operand not in stored:
                    seen.discard(operand)
                stored.add(operand)
            if operand not in seen:
                seen.add(operand)
                stack.append(operand)
    todo = sorted(stored, key=lambda value: value.index)
    while todo:
        try:
            _reads([todo[-1]], stored)
            todo.pop()
        except Conflict as conflict:
            stored.add(conflict.value)
            todo.append(conflict.value)
    return stored


def partition(wanted: Iterable[Value]) -> tuple[list[Stage], set[Value]]:
    stored = _stored(wanted)
    stages: list[Stage] = []
    reads: dict[Value, set[Value]] = {}
    last_host: list[Value] = []

    def ready_at(values: Iterable[Value]) -> int:
        needed = set(values)
        return max((at + 1 for at, stage in enumerate(stages) if needed & set(stage)), default=0)

    for value in sorted(stored, key=lambda value: value.index):
        if (not value.operands and value.detail is None) or value.kind is Kind.INPUT:
            continue
        own = reads[value] = set(_reads([value], stored))
        # Guards go early, so that they fail before any work. Numbers keep the function's order,
        # so that `2 ** n if n < 9 else 0` does not compute the power of a huge n.
        if value.kind is Kind.HOST:
            stages.insert(ready_at([*own, *last_host]), [value])
            last_host = [value]
            continue
        if value.kind is Kind.RESULT:
            stages.insert(ready_at(own), [value])
            continue
        for at in range(max(ready_at(own) - 1, 0), len(stages)) if is_fused(value) else ():
            stage = stages[at]
            # Together only if that saves reading something twice.
            shares = is_fused(stage[0]) and any(own & {other, *reads[other]} for other in stage)
            try:
                if shares and ready_at(_reads([*stage, value], stored)) <= at:
                    stage.append(value)
                    break
            except Conflict:  # they need different loops
                pass
        else:
            stages.append([value])
    return stages, stored
