"""Running one chunk of a loop, on a worker. Process workers import this, so it stays light."""

from __future__ import annotations

import functools
import gc
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from time import perf_counter
from types import CoroutineType
from typing import Any

from towline.executors.core.current import STOP, Job, current
from towline.executors.core.invoke import resolved
from towline.executors.core.outcome import deliverable
from towline.guards.errors import note

_LONG = 256  # items
_BLOCK = 8192  # items whose copies and results stay in the processor's cache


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
        # On threads, the loop's own list. Filling it saves two passes over results gone cold.
        self.results: list[Any] | None = None

    def __call__(
        self, items: Sequence[Any], start: int, stop: int | None = None
    ) -> tuple[int, float, list[Any]]:
        """With `stop`, `items` are all the loop's, and not a slice."""
        began = perf_counter()
        job = current.job
        assert job is not None
        values: list[Any] = []
        if self.whole:
            where = f"items {start} to {start + len(items) - 1}"
            values, done = [self._one(items, where)], len(items)
        elif self.catch:
            for index, item in enumerate(items, start):
                if job.flag[0] == STOP or (job.flag[0] and values):
                    break
                values.append(self._one(item, index))
            done = len(values)
        else:
            span, done = range(len(items)) if stop is None else range(start, stop), 0
            for block in self._blocks(items, span, start - span.start, job):
                if self.results is not None:
                    self.results[start + done : start + done + len(block)] = block
                elif self.keep:
                    values += block
                done += len(block)
        if self.report or not (self.keep or self.catch):
            values = []
        elif self.combine and values:
            values = [self._fold(self.combine, values, start)]
        return done, perf_counter() - began, values

    def _blocks(
        self, items: Sequence[Any], span: range, offset: int, job: Job
    ) -> Iterator[list[Any]]:
        """Results, until the flag is set. The first item runs anyway, so no chunk is empty."""
        fn, flag = self.func, job.flag
        is_flagged: object = False
        is_quick = False

        def note_flag() -> None:
            nonlocal is_flagged
            is_flagged = True

        for start, stop in pairwise([span.start, *span[1::_BLOCK], span.stop]):
            block = items[start:stop]
            rest = iter(block if isinstance(block, list | tuple | range) else list(block))
            index = None
            try:
                if start == span.start:
                    first = fn(next(rest))
                    is_quick = len(span) >= _LONG and not gc.is_tracked(first)
                    done = [resolved(first)]
                elif is_quick:
                    # Fast path for results such as numbers, which saves a third: a quicker test of
                    # the flag, and a look for coroutines only if some result refers to objects.
                    done = [fn(item) for item in rest if not is_flagged]
                    for index in range(len(done)) if gc.get_referents(*done) else ():
                        done[index] = resolved(done[index])
                else:
                    done = [
                        value if type(value) is not CoroutineType else resolved(value)
                        for item in rest
                        if not flag[0]
                        for value in [fn(item)]
                    ]
            except BaseException as error:
                index = len(block) - 1 - operator.length_hint(rest) if index is None else index
                raise _located(error, offset + start + index, block[index])  # noqa: B904
            if is_quick and start == span.start:
                is_flagged = _watch_flag(job, note_flag)
            yield done
            if flag[0]:
                return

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


class AsyncChunkRunner(ChunkRunner):
    """For `on="loop"`, where a chunk is one item, unless the function takes the slice itself."""

    async def __call__(  # type: ignore[override]
        self, items: Sequence[Any], start: int
    ) -> tuple[int, float, list[Any]]:
        began, item = perf_counter(), items if self.whole else items[0]
        try:
            result = await self.func(item)
            values = [result] if self.keep else []
        except Exception as error:
            where = f"items {start} to {start + len(items) - 1}" if self.whole else start
            values = [_located(error, where, item)]
            if not self.catch:
                raise values.pop()  # noqa: B904
        return len(items), perf_counter() - began, values


def _watch_flag(job: Any, on_flag: Callable[[], None]) -> object:
    """Have `on_flag` called when the flag is set, or else give an object that is true from then."""
    if hasattr(job, "on_flag"):
        job.on_flag = on_flag
        return False
    from ctypes import c_bool

    return c_bool.from_buffer(job.flag)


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
