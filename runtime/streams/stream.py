"""`stream`, and the `Stream` that it and `launch.iter` return."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Coroutine, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload

from towline.executors.core.finalizers import Finalized, do_nothing
from towline.executors.core.invoke import name_of
from towline.executors.core.options import check_callable
from towline.executors.core.state import RUNNING
from towline.parallel.options import Plan, StreamOptions
from towline.streams.generator_reader import GeneratorReader
from towline.streams.map_reader import MapReader
from towline.streams.pipeline import Pipeline, PipelineReader
from towline.streams.reader import Reader
from towline.streams.sources import GeneratorSource, IterableSource, Source
from towline.streams.stages import BatchStage, MapStage, Stage, UnbatchStage
from towline.streams.task import StreamTask

T = TypeVar("T")
R = TypeVar("R")
_NOT_ENTERED = (
    "use `with stream(...) as items:` or `with launch.iter(...) as items:`, "
    "so that the work is stopped"
)


class Stream(Finalized, Generic[T]):
    """Items that come from workers. Its `with` or `async with` block starts and stops the work.

    `map`, `batch` and `unbatch` each give a stream with one more stage: a pipeline. Enter only the
    last of them.
    """

    _reader: Reader[T] | None = None

    def __init__(self, source: Source, *stages: Stage) -> None:
        self._source, self._stages = source, stages

    @overload
    def map(
        self,
        fn: Callable[[T], Coroutine[Any, Any, R]],
        *,
        ordered: bool = ...,
        window: int | None = ...,
        **options: Unpack[StreamOptions],
    ) -> Stream[R]: ...

    @overload
    def map(
        self,
        fn: Callable[[T], R],
        *,
        ordered: bool = ...,
        window: int | None = ...,
        **options: Unpack[StreamOptions],
    ) -> Stream[R]: ...

    def map(
        self,
        fn: Callable[[T], Any],
        *,
        ordered: bool = True,
        window: int | None = None,
        **options: Unpack[StreamOptions],
    ) -> Stream[Any]:
        """Add a stage that calls `fn` on each item, under the state of this moment.

        Args:
            fn: A function or an `async def`.
            ordered, window, **options: As for `stream`. None is inherited from earlier stages.

        Raises:
            TypeError, ValueError: If an option is unknown or out of range.
            RuntimeError: If this stream has been entered.

        Example:
            >>> with towline.stream(str.strip, [" a", "bc "]).map(len) as lengths:
            ...     list(lengths)
            [1, 2]
        """
        check_callable(fn)
        plan = Plan(options, StreamOptions, name_of(fn))
        return self._then(MapStage(StreamTask(plan, fn, ordered, window)))

    def batch(self, size: int, max_wait: float | None = None) -> Stream[list[T]]:
        """Add a stage that gathers items into lists.

        Args:
            size: The items in a list. The last may have fewer.
            max_wait: Seconds after a list's first item, from when it may go on with fewer.

        Raises:
            TypeError, ValueError: If an argument is of the wrong type or out of range.
            RuntimeError: If this stream has been entered.

        Example:
            >>> with towline.stream(abs, range(5)).batch(2) as batches:
            ...     list(batches)
            [[0, 1], [2, 3], [4]]
        """
        return self._then(BatchStage(size, max_wait))

    def unbatch(self) -> Stream[Any]:
        """Add a stage that gives the items of each list, tuple, array or tensor.

        The stage before it may also be a generator function, which its worker runs to the end.

        Raises:
            RuntimeError: If this stream has been entered. The iteration raises `TypeError` at a
                string, a mapping, a data frame, or something that has no length.

        Example:
            >>> with towline.stream(str.split, ["a b", "", "c"]).unbatch() as words:
            ...     list(words)
            ['a', 'b', 'c']
        """
        return self._then(UnbatchStage())

    def _then(self, stage: Stage) -> Stream[Any]:
        if self._source.is_used:
            raise RuntimeError(
                "stages cannot be added to a stream that has been entered; add them before `with`, "
                "or give it to `stream(fn, it)` as the source"
            )
        return Stream(self._source, *self._stages, stage)

    def report(self) -> str:
        """A table of how each stage has spent its time, which names the bottleneck.

        Any thread may ask for it, during the block or after it.

        Raises:
            RuntimeError: If this stream has not been entered.

        Example:
            >>> with towline.stream(abs, range(9)).batch(2) as batches:
            ...     _ = list(batches)
            >>> batches.report().split()[:4]
            ['stage', 'on', 'slots', 'items']
        """
        if self._reader is None:
            raise RuntimeError("there is nothing to report until this stream has been entered")
        return self._reader.report([self._source, *self._stages])

    def _open(self, is_async: bool) -> Self:
        source, stages = self._source, self._stages
        if source.is_used:
            raise RuntimeError(
                "a stream can be entered only once, and only one of the streams that share a "
                "source; make a new one"
            )
        reader: Reader[T]
        if isinstance(source, IterableSource):
            source.prepare(is_async, stages)
        if isinstance(source, GeneratorSource) and not stages:
            reader = GeneratorReader(source)
        elif isinstance(source, IterableSource) and len(stages) == 1:
            reader = MapReader(source, source.after)
        else:
            reader = PipelineReader(Pipeline(source, stages))
        source.is_used = True
        self.on_drop = partial(_cancel_if_running, reader)  # Ctrl-C can prevent `__exit__`
        self._reader = reader  # first, since a stage may ask for a report as soon as it starts
        try:
            reader.start(is_async)
        except BaseException:
            self._reader = None
            raise
        return self

    def _close(self) -> Reader[T]:
        reader = iter(self)
        reader.stop()
        self.on_drop = do_nothing
        return reader

    def __enter__(self) -> Self:
        return self._open(False)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close().block_until_stopped(isinstance(error, KeyboardInterrupt))

    async def __aenter__(self) -> Self:
        return self._open(True)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._close().wait_stopped(not isinstance(error, Exception | GeneratorExit | None))

    def __iter__(self) -> Reader[T]:
        """The reader itself, which saves a call for each item."""
        if self._reader is None:
            raise RuntimeError(_NOT_ENTERED)
        return self._reader

    __aiter__ = __iter__

    if TYPE_CHECKING:

        def __next__(self) -> T: ...
        async def __anext__(self) -> T: ...

    else:  # methods would show in the traceback of an item's error
        __next__ = property(lambda self: iter(self).__next__)
        __anext__ = property(lambda self: iter(self).__anext__)


def _cancel_if_running(reader: Reader[Any]) -> None:
    if reader.task and reader.task.phase <= RUNNING:
        reader.task.cancel()


@overload
def stream(
    fn: Callable[[Any], Coroutine[Any, Any, T]],
    source: Iterable[Any] | AsyncIterable[Any],
    *,
    ordered: bool = ...,
    window: int | None = ...,
    **options: Unpack[StreamOptions],
) -> Stream[T]: ...


@overload
def stream(
    fn: Callable[[Any], T],
    source: Iterable[Any] | AsyncIterable[Any],
    *,
    ordered: bool = ...,
    window: int | None = ...,
    **options: Unpack[StreamOptions],
) -> Stream[T]: ...


def stream(
    fn: Callable[[Any], Any],
    source: Iterable[Any] | AsyncIterable[Any],
    *,
    ordered: bool = True,
    window: int | None = None,
    **options: Unpack[StreamOptions],
) -> Stream[Any]:
    """`fn(item)` for each item, reading at most `window` items ahead of the consumer.

    Use it in a `with` or `async with` block, whose end stops the work, and iterate over it there.
    Its `map`, `batch` and `unbatch` add stages, and `report` says which one is the slowest.

    Args:
        fn: A function or an `async def`.
        source: An iterable, an async iterable or a stream that has been entered. It may never end.
        ordered: If false, results come as they are ready.
        window: The most items that have been read and not yet consumed. The default is 64, or
            `concurrency` if that is given and larger.
        **options: As for `parallel_map`, except `grain` and `chunked`, and:
            on_error: What an item's error does. "raise" ends the stream. "skip" leaves the item
                out, and so does a function `(item, error)`, which is called first.

    Raises:
        TypeError, ValueError: If an option is unknown or out of range. An item's error is raised
            by the iteration, in that item's place.

    Example:
        >>> import itertools
        >>> with towline.stream(abs, itertools.count(-2)) as results:
        ...     list(itertools.islice(results, 4))
        [2, 1, 0, 1]
    """
    check_callable(fn)
    plan = Plan(options, StreamOptions, name_of(fn))
    first = IterableSource(source, plan.site)
    return Stream(first, MapStage(StreamTask(plan, fn, ordered, window)))
