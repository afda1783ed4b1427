"""`Program`: one trace, and the running of its stages.

A call that a guard turns away must leave its arguments as they were. So most guards run before any
stage. If one has to come after a write, the argument is saved first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from towline.fusion.execution.arguments import WrittenArguments
from towline.fusion.execution.batch import Batch
from towline.fusion.execution.plain import Plain, elements
from towline.fusion.execution.segment import Segments
from towline.fusion.execution.stages import NO_SLOT, Stages, Step
from towline.fusion.frontend.ir import Mismatch
from towline.fusion.frontend.tracing import Trace

Run = Callable[..., Any]  # takes the arguments, and for `explain` a list of notes
_SETS_OF_NUMBERS = 8  # that each size remembers
_MOST_WASTED = 8  # calls that a late guard turns away, before the share of such calls counts


def _check_all(steps: Sequence[Step], values: list[Any]) -> None:
    try:
        for slot, fn, operands, _, _ in steps:
            values[slot] = fn(*operands(values))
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
        notes: list[str] = []
        for step in stages.each_call:
            notes += step.fn.summaries() if isinstance(step.fn, Batch) else [step.note]
        reason = "its library's calls and views leave too little to fuse, for arrays of this size"
        self.unfused = replace(
            plain,
            reason=reason if stages.has_kernels else "it has no operation that could be fused",
            line=next(iter(trace.lines.values()), plain.line),
            notes=list(dict.fromkeys(filter(None, notes))),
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
        by_numbers: dict[object, Run | None] = {}

        def prepare(args: Sequence[Any]) -> Run:
            values = [*args, *known]
            try:
                _check_all(stages.numbers, values)
            except Mismatch:
                return _mismatch
            return self.unfused if is_plain else self._runner(values, len(args))

        def run(args: Sequence[Any], notes: list[str] | None = None) -> Any:
            key = tuple([args[at] or repr(args[at]) for at in places])  # 0.0 equals -0.0
            if ready := by_numbers.get(key):
                return ready(args, notes)
            if key in by_numbers:  # at their second call, since many numbers come only once
                by_numbers[key] = ready = prepare(args)
                return ready(args, notes)
            if len(by_numbers) >= _SETS_OF_NUMBERS:
                by_numbers.clear()
            by_numbers[key], values = None, [*args, *known]
            _check_all(stages.numbers, values)
            if is_plain:
                return self.unfused(args, notes)
            return self._run_steps(stages.each_call, args, values, notes)

        return run if places else prepare(args)

    def _runner(self, values: list[Any], count: int) -> Run:
        """For one set of sizes and numbers."""
        stages, known, steps = self._stages, values[count:], self._stages.each_call
        check = self._written.check if self._written.places else None
        if not self._is_gpu:  # on a GPU, a batch also depends on its arrays' addresses
            early = [
                step._replace(fn=step.fn.bound_once()) if isinstance(step.fn, Batch) else step
                for step in steps[: stages.first_call]
            ]
            steps = [*early, *steps[stages.first_call :]]

        def run(args: Sequence[Any], notes: list[str] | None = None) -> Any:
            return self._run_steps(steps, args, [*args, *known], notes)

        batch = stages.each_call[0].fn if len(steps) == 1 else None
        if not isinstance(batch, Batch) or self._is_gpu or self._checks:
            return run
        arrays, gives_one = len(batch.input_slots), batch.output_slots == [stages.result_slot]
        takes_args = arrays <= count and batch.input_slots == list(range(arrays))
        if not takes_args or (batch.output_slots and not gives_one):
            return run
        # Fast path for one batch of the arguments, which saves the list of values.
        bound, table = batch.prepare(values, values[:arrays])

        def run_batch(args: Sequence[Any], notes: list[str] | None = None) -> Any:
            if notes is not None:
                return run(args, notes)
            if check:
                check(args)
            made = bound(args[:arrays], table)
            return made[0] if gives_one else stages.make_result([*args, *known])

        return run_batch

    def _noting(self, notes: list[str]) -> Iterator[Step]:
        for step in self._stages.each_call:
            notes += [step.note] if step.note else []
            yield step._replace(fn=partial(step.fn, notes=notes)) if step.slot == NO_SLOT else step

    def _run_steps(
        self, steps: Iterable[Step], args: Sequence[Any], values: list[Any], notes: Any
    ) -> Any:
        if self._wasted > _MOST_WASTED and self._wasted > self._calls // 10:
            reason = "the shapes or the errors of its library's calls change with the data"
            return replace(self.unfused, reason=reason, notes=())(args, notes)
        stages, finished = self._stages, 0
        if notes is not None:
            steps = self._noting(notes)
        if self._written.places:
            self._written.check(args)
        for check in self._checks:
            check()
        for slot, on_this_device in self._constants:
            values[slot] = on_this_device()
        saved = self._written.save(args) if stages.must_save else ()
        self._calls += 1
        try:
            for slot, fn, operands, done, _ in steps:
                values[slot] = fn(*operands(values))
                finished += 1
                for slot in done:
                    values[slot] = None
        except Exception as error:  # the function might have caught it, or never have come here
            # A batch checks and allocates before it writes, so one that fails has written nothing.
            if finished > stages.first_write and not stages.must_save:
                assert not isinstance(error, Mismatch), "only a call can change a shape"
                raise
            for array, contents in saved:
                array[...] = contents
            self._wasted += 1
            if isinstance(error, Mismatch):
                raise
            raise Mismatch from error
        return stages.make_result(values)
