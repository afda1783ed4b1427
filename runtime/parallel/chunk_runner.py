"""Running one chunk of a loop, on a worker. Process workers import this, so it stays light."""

from __future__ import annotations

import functools
import gc
import operator
from collections.abc import Callable, Sequence
from time import perf_counter
from types import CoroutineType
from typing import Any

from towline.executors.core.current import STOP, Flag, current
from towline.executors.core.invoke import resolved
from towline.executors.core.outcome import deliverable
from towline.guards.errors import note

_LONG = 256  # items


class ChunkRunner:
    """Calls a loop's function on a slice, and returns (items done, seconds, values).

    The values are a list: the results, or the one value they combine to, or nothing.
    """

    def __init__(
        self,
        func: Callable[[Any], Any],
        combine: Callable[[Any, Any], Any] | None,
        *,
        keep: bool,
        whole: bool,
        catch: bool,
        report: bool,
    ) -> None:
        self.func = func
        self.combine = combine
        self.keep = keep  # the results are wanted
        self.whole = whole  # the function takes the slice itself
        self.catch = catch  # errors take their results' places
        self.report = report  # each result is sent at once, so that a crash costs only one item

    def __call__(self, items: Sequence[Any], start: int) -> tuple[int, float, list[Any]]:
        began = perf_counter()
        job = current.job
        assert job is not None
        values: list[Any] = []
        if self.whole:
            where = f"items {start} to {start + len(items) - 1}"
            values.append(self._one(items, where))
        elif self.catch:
            for index, item in enumerate(items, start):
                if job.flag[0] == STOP or (job.flag[0] and values):
                    break
                values.append(self._one(item, index))
        else:
            values = self._each(items, start, job.flag)
        done = len(items) if self.whole else len(values)
        if self.report or not (self.keep or self.catch):
            values = []
        elif self.combine and values:
            values = [self._fold(self.combine, values, start)]
        return done, perf_counter() - began, values

    def _each(self, items: Sequence[Any], start: int, flag: Flag) -> list[Any]:
        """The flag never goes back to zero, so the items that are done come first."""
        fn = self.func
        rest = iter(items if isinstance(items, list | tuple | range) else list(items))
        index = None
        try:
            values = [fn(next(rest))]  # whatever the flag says, so that a chunk is never empty
            if len(items) < _LONG or gc.is_tracked(values[0]):
                values[0] = resolved(values[0])
                values += [
                    value if type(value) is not CoroutineType else resolved(value)
                    for item in rest
                    if not flag[0]
                    for value in [fn(item)]
                ]
                return values
            # Fast path for results such as numbers, which saves 15 ns each: look for coroutines
            # only at the end, and only if some result refers to other objects.
            first, values = values[0], [fn(item) for item in rest if not flag[0]]
            values.insert(0, first)
            for index in range(len(values)) if gc.get_referents(*values) else ():
                values[index] = resolved(values[index])
            return values
        except BaseException as error:
            index = len(items) - 1 - operator.length_hint(rest) if index is None else index
            raise _located(error, start + index, items[index])  # noqa: B904

    def _one(self, item: object, where: int | str) -> object:
        result: tuple[object, BaseException | None]
        try:
            result = resolved(self.func(item)), None
        except BaseException as error:
            result = None, _located(error, where, item)
            if not self.catch:
                raise result[1]  # noqa: B904
        if self.report and current.job and (report := current.job.report):
            report(result[0] if self.keep else None, result[1])
        if result[1] is not None:
            return result[1]
        return result[0] if self.keep else None

    @staticmethod
    def _fold(combine: Callable[[Any, Any], Any], values: list[Any], start: int) -> Any:
        try:
            return functools.reduce(combine, values)
        except Exception as error:
            note(
                error, f"While combining the results of items {start} to {start + len(values) - 1}"
            )
            raise


def note_item(error: BaseException, where: int | str, item: object = ...) -> None:
    """Say in a note which item failed."""
    import reprlib

    if isinstance(where, str):
        note(error, f"On {where}")
        return
    short = reprlib.Repr()
    short.maxstring = short.maxother = 120
    note(error, f"On item {where}" + ("" if item is ... else f": {short.repr(item)}"))


def _located(error: BaseException, where: int | str, item: object) -> BaseException:
    error = deliverable(error)
    note_item(error, where, item)
    return error
