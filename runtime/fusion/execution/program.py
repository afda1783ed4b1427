"""`Program`: one trace, and the running of its stages.

A call that a guard turns away must leave its arguments as they were. So most guards run before any
stage. If one has to come after a write, the argument is saved first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from towline.fusion.errors import FusionError
from towline.fusion.execution.arguments import WrittenArguments
from towline.fusion.execution.batch import Batch
from towline.fusion.execution.plain import Plain, elements
from towline.fusion.execution.segment import Segments
from towline.fusion.execution.stages import Stages, Step
from towline.fusion.frontend.ir import Mismatch
from towline.fusion.frontend.tracing import Trace

Run = Callable[..., Any]  # takes the arguments, and for `explain` a list of notes
_SETS_OF_NUMBERS = 8  # that each size remembers
_MOST_WASTED = 8  # calls that a late guard turns away, before the share of such calls counts


def _check_all(steps: Sequence[Step], values: list[Any]) -> None:
    try:
        for step in steps:
            step(values)
    except Exception:  # the function might have caught it, or never have come here
        raise Mismatch from None


def _mismatch(args: Sequence[Any], notes: object = None) -> Any:
    raise Mismatch


class Program:
    """`plain` is the function itself."""

    def __init__(self, trace: Trace, args: Sequence[Any], segments: Segments, plain: Plain) -> None:
        self._written = WrittenArguments(trace, args)
        self._stages = stages = Stages(trace, self._written, segments)
        self._checks, self._is_gpu = trace.checks, segments.backend.target.is_gpu
        self._numbers = [
            at for at, value in enumerate(trace.parameters) if value.example is not None
        ]
        self.takes_numbers, self.has_kernels = bool(self._numbers), stages.has_kernels
        self._elements = max(elements(args), 1)
        self._blank = [stages.captured.get(slot) for slot in range(len(args), stages.slots)]
        self._constants: list[tuple[int, Callable[[], Any]]] = []  # those that depend on the device
        if on_any_device := segments.backend.constant:
            self._constants = [
                (slot, on_any_device(array)) for slot, array in stages.captured.items()
            ]
        self._calls = self._wasted = 0
        notes = [
            stage.note for stage, _ in stages.each_call if isinstance(stage, Step) and stage.note
        ]
        reason = "its library's calls and views leave too little to fuse, for arrays of this size"
        self.unfused = replace(
            plain,
            reason=reason if stages.has_kernels else "it has no operation that could be fused",
            line=next(iter(trace.lines.values()), plain.line),
            notes=[] if stages.has_kernels else notes,
        )

    def gains(self, args: Sequence[Any]) -> bool:
        stages, growth = self._stages, max(elements(args), 1) / self._elements
        return stages.has_kernels and (self._is_gpu or stages.gain.is_enough(growth))

    def count_guards(self) -> int:
        return len(self._stages.sizes) + len(self._stages.numbers)

    def for_sizes(self, args: Sequence[Any], may_be_plain: bool = True) -> Run:
        """What runs the calls whose arrays have these shapes and strides."""
        stages, places = self._stages, self._numbers
        known = [*args, *self._blank]
        _check_all(stages.sizes, known)
        self._written.check_layout(args)
        del known[: len(args)]
        is_plain = may_be_plain and not self.gains(args)
        by_numbers: dict[object, Run] = {}

        def prepare(args: Sequence[Any]) -> Run:
            values = [*args, *known]
            try:
                _check_all(stages.numbers, values)
            except Mismatch:
                return _mismatch
            return self.unfused if is_plain else self._runner(values, len(args))

        def run(args: Sequence[Any], notes: list[str] | None = None) -> Any:
            key = tuple([args[at] or repr(args[at]) for at in places])  # 0.0 equals -0.0
            if (ready := by_numbers.get(key)) is None:
                if len(by_numbers) >= _SETS_OF_NUMBERS:
                    by_numbers.clear()
                ready = by_numbers[key] = prepare(args)
            return ready(args, notes)

        return run if places else prepare(args)

    def _runner(self, values: list[Any], count: int) -> Run:
        stages, known = self._stages, values[count:]
        check = self._written.check if self._written.places else None

        def run(args: Sequence[Any], notes: list[str] | None = None) -> Any:
            if check:
                check(args)
            return self._run_stages([*args, *known], args, notes)

        batch = stages.each_call[0][0] if len(stages.each_call) == 1 else None
        if not isinstance(batch, Batch) or self._is_gpu or self._checks:
            return run
        # Fast path for one batch, which saves finding its commands and its scalars at each call.
        inputs, outputs = batch.input_slots, batch.output_slots
        bound, table = batch.prepare(values, [values[slot] for slot in inputs])
        takes_args, gives_one = inputs == list(range(count)), outputs == [stages.result_slot]

        def run_batch(args: Sequence[Any], notes: list[str] | None = None) -> Any:
            if notes is not None:
                return run(args, notes)
            if check:
                check(args)
            if takes_args and gives_one:
                return bound(args, table)[0]
            values = [*args, *known]
            for slot, array in zip(
                outputs, bound([values[slot] for slot in inputs], table), strict=True
            ):
                values[slot] = array
            return stages.make_result(values)

        return run_batch

    def _run_stages(self, values: list[Any], args: Sequence[Any], notes: list[str] | None) -> Any:
        if self._wasted > _MOST_WASTED and self._wasted > self._calls // 10:
            reason = "the shapes or the errors of its library's calls change with the data"
            return replace(self.unfused, reason=reason)(args, notes)
        stages, at = self._stages, 0
        for check in self._checks:
            check()
        for slot, on_this_device in self._constants:
            values[slot] = on_this_device()
        saved = self._written.save(args) if stages.must_save else ()
        self._calls += 1
        try:
            for stage, done in stages.each_call:
                stage(values, notes)
                at += 1
                for slot in done:
                    values[slot] = None
        except Exception as error:  # the function might have caught it, or never have come here
            if at > stages.first_write and not stages.must_save:
                raise FusionError("a fused call failed after it had changed an argument") from error
            for array, contents in saved:
                array[...] = contents
            self._wasted += 1
            raise Mismatch from (None if isinstance(error, Mismatch) else error)
        return stages.make_result(values)
