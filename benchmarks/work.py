"""The functions that workers run. Every worker imports this module, so it stays light."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

request_id: ContextVar[str] = ContextVar("request_id")
tenant: ContextVar[str] = ContextVar("tenant")
locale: ContextVar[str] = ContextVar("locale")
user_id: ContextVar[int] = ContextVar("user_id")
attempt: ContextVar[int] = ContextVar("attempt")

STATE: dict[ContextVar[Any], object] = {
    request_id: "req-5f3a9c",
    tenant: "acme",
    locale: "en-GB",
    user_id: 4711,
    attempt: 1,
}
FLOATS_A_PAGE = 512

_arrays: dict[int, Any] = {}
_tensors: dict[int, Any] = {}


def set_state() -> None:
    for variable, value in STATE.items():
        variable.set(value)


def read_state() -> list[object]:
    return [variable.get(None) for variable in STATE]


def increment(x: int) -> int:
    return x + 1


def square(x: int) -> int:
    return x * x


def look_up(table: Any, key: int) -> int:
    return int(table.get()[key])


def sum_all(array: Any) -> int:
    return int(array.get().sum())


def call_pickled(fn: bytes, *args: Any) -> Any:
    import pickle

    return pickle.loads(fn)(*args)


def echo(value: Any) -> Any:
    return value


def map_chunk(fn: Callable[[Any], Any], chunk: Sequence[Any]) -> list[Any]:
    return list(map(fn, chunk))


def burn(seconds: float) -> float:
    # CPU time, so that a worker that is kept off its core is not credited with the wait.
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return seconds


def visit(fn: Callable[[], object]) -> tuple[int, int]:
    """Run `fn` and name the worker, slowly enough that the next call needs another."""
    fn()
    time.sleep(0.02)
    return os.getpid(), threading.get_ident()


def wait_while_exists(path: str) -> None:
    while os.path.exists(path):
        time.sleep(0.005)


def sum_pages(array: Any) -> float:
    """Read from every page, so that a lazily mapped array pays for its page faults."""
    return float(array[::FLOATS_A_PAGE].sum())


def big_array(length: int) -> Any:
    """Made once in each process, so that only its journey is timed."""
    import numpy

    if length not in _arrays:
        _arrays[length] = numpy.arange(length, dtype="float64")
    return _arrays[length]


def renew_tensor(length: int) -> None:
    """A new one for each trial, since torch's reducers move a tensor to shared memory for good."""
    import torch

    _tensors[length] = torch.from_numpy(big_array(length)).clone()


def big_tensor(length: int) -> Any:
    return _tensors[length]


def census(path: str) -> dict[str, int] | None:
    """Count a file's syntax nodes by type, as the census example does."""
    import ast
    import warnings
    from collections import Counter

    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read())
    except (SyntaxError, ValueError):
        return None
    return dict(Counter(type(node).__name__ for node in ast.walk(tree)))
