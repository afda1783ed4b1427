"""`Values`: what one run has computed, and which of its nodes are ready.

Whichever thread finishes a node readies its followers, with single operations on lists and no lock.
"""

from __future__ import annotations

from typing import Any

from towline.graph.schedule import Schedule


class Values:
    def __init__(self, schedule: Schedule, inputs: dict[str, Any]) -> None:
        self.schedule = schedule
        self.of: list[Any] = [None] * len(
            schedule.nodes
        )  # by position, for as long as it is needed
        self.ready = schedule.roots.copy()  # a stack
        self.moved = True  # a node has finished since this was last cleared
        self._waits, self._readers = schedule.countdowns()
        for index in reversed(schedule.inputs):
            self.finish(index, inputs[schedule.nodes[index].name])
        self.ready.sort(reverse=True)

    def finish(self, index: int, value: object) -> None:
        schedule, values = self.schedule, self.of
        if schedule.kept[index]:
            values[index] = value
        for other in schedule.reads[index]:
            readers = self._readers[other]
            if readers is None or readers.pop():
                values[other] = None
        for other in schedule.followers[index]:
            waits = self._waits[other]
            if waits is None or waits.pop():
                self.ready.append(other)
        self.moved = True

    def arguments(self, index: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values, position = self.of, self.schedule.position
        return self.schedule.nodes[index].arguments(lambda other: values[position[other]])
