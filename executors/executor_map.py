"""`Executor.map`, with Python 3.14's `buffersize` on every version."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any

from towline.executors.core.invoke import NO_KEYWORDS, run_to_end
from towline.executors.core.options import optional_count

Row = tuple[Any, ...]  # one call's arguments
Submit = Callable[[Row], Future[Any]]
Results = Generator[Any, None, None]


def in_order(
    submit: Submit, rows: Iterator[Row], timeout: float | None, buffersize: int | None
) -> Results:
    """Submit now, all rows or a buffer of them. Dropping the results unread cancels nothing."""
    buffersize = optional_count("buffersize", buffersize)
    deadline = None if timeout is None else monotonic() + timeout
    futures: deque[Future[Any]] = deque()
    try:
        futures.extend(submit(row) for row in islice(rows, buffersize))
    except BaseException:
        _cancel(futures)
        raise

    def results() -> Results:
        try:
            while futures:
                if buffersize:
                    futures.extend(submit(row) for row in islice(rows, 1))
                yield _take(futures, deadline)
        finally:
            _cancel(futures)

    return results()


def _take(futures: deque[Future[Any]], deadline: float | None) -> Any:
    """Apart from the generator, whose frame must not keep a result that it has yielded."""
    result = futures[0].result(None if deadline is None else deadline - monotonic())
    futures.popleft()
    return result


def _cancel(futures: deque[Future[Any]]) -> None:
    while futures:
        futures.pop().cancel()  # newest first, so that none moves up and starts


def in_chunks(
    submitter: Callable[[Callable[..., Any]], Submit],
    fn: Callable[..., Any],
    rows: Iterator[Row],
    chunksize: int,
    timeout: float | None,
    buffersize: int | None,
) -> Results:
    """The same with `chunksize` rows to a task. `buffersize` then counts chunks."""
    chunks = iter(lambda: tuple(islice(rows, chunksize)), ())
    return _flatten(in_order(submitter(partial(_run_chunk, fn)), chunks, timeout, buffersize))


def _run_chunk(fn: Callable[..., Any], *rows: Row) -> deque[Any]:
    return deque([run_to_end(fn, row, NO_KEYWORDS) for row in rows])


def _flatten(chunks: Results) -> Results:
    with closing(chunks):
        for chunk in chunks:
            while chunk:
                yield chunk.popleft()
