"""`Variants`: the programs for the calls of one pattern, and when to make no more of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from towline.fusion.execution.caches import VARIANTS
from towline.fusion.execution.plain import Plain, elements
from towline.fusion.execution.program import Program

_FEW_GUARDS = 24  # that a call may pay for, if it then runs unfused


class Variants:
    """The caller holds the function's lock."""

    def __init__(self) -> None:
        self.programs: list[Program] = []  # the newest first
        self._plain: Plain | None = None  # runs the calls that no program takes,
        self._plain_up_to = 0.0  # if their arrays have no more elements than this

    def plain_for(self, args: Sequence[Any]) -> Plain | None:
        plain = self._plain
        return (
            plain if plain and elements(args) <= self._plain_up_to and plain.applies(args) else None
        )

    def give_up(self, plain: Plain, args: Sequence[Any], growth: float = math.inf) -> Plain:
        """Trace no more, unless the arrays are over `growth` times as large as these."""
        self._plain, self._plain_up_to = plain, max(elements(args), 1) * growth
        return plain

    def add(self, program: Program, args: Sequence[Any]) -> Plain | None:
        """Keep a new program, unless calls are better run without trying its guards."""
        if not program.gains(args) and program.count_guards() > _FEW_GUARDS:
            return self.give_up(program.unfused, args, 4 if program.has_kernels else math.inf)
        self.programs.insert(0, program)
        if len(self.programs) <= VARIANTS:
            return None
        # A number may be new at every call, and each program would have to turn it away.
        self.programs = [each for each in self.programs[1:] if not each.takes_numbers]
        reason = f"it has needed over {VARIANTS} traces, for other values of its numbers or sizes"
        return self.give_up(replace(program.unfused, reason=reason, notes=()), args)
