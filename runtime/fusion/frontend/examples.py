"""The contents that the traced arrays would have had in the call that is traced.

A library's call has to be made during the trace, to learn its results' types and ranks. So each
operation is also queued as NumPy would run it, and the queue is run only when such a call comes.
It never changes an argument: a write goes to a copy.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from towline.containers import map_leaves
from towline.fusion.frontend import views
from towline.fusion.frontend.proxies import Array, Memory, Number


class _Step(NamedTuple):
    memory: Memory  # that it makes or changes
    is_write: bool
    fn: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]


def read_only(array: Any) -> Any:
    if isinstance(array, np.ndarray):  # CuPy's arrays have no such flag
        array = array.view()
        array.flags.writeable = False
    return array


def _protected(array: Any) -> Any:
    return read_only(array) if isinstance(array, np.ndarray) else array.copy("K")


class Examples:
    def __init__(self, library: Any) -> None:
        self._library = library
        self._queue: deque[_Step] = deque()

    def give(self, memory: Memory, array: Any) -> None:
        """An argument, or an array that was captured."""
        self._queue.append(_Step(memory, False, lambda: _protected(array), (), {}))

    def queue(self, memory: Memory, is_write: bool, fn: Any, args: Any, kwargs: Any) -> None:
        self._queue.append(_Step(memory, is_write, fn, args, kwargs))

    def catch_up(self) -> None:
        with np.errstate(all="ignore"):
            while self._queue:
                memory, is_write, fn, args, kwargs = self._queue.popleft()
                if is_write:
                    self.make_writable(memory)
                args, kwargs = map_leaves((args, kwargs), self.of)
                made = fn(*args, **kwargs)
                if not is_write:
                    memory.example = self._library.asarray(made)

    def make_writable(self, memory: Memory) -> None:
        if isinstance(memory.example, np.ndarray) and not memory.example.flags.writeable:
            memory.example = memory.example.copy("K")

    def of(self, leaf: Any) -> Any:
        """What a proxy stands for, as far as the queue has been run."""
        if type(leaf) is not Array:
            return leaf.example if type(leaf) is Number else leaf
        array = leaf.memory.example
        if leaf.part:
            array = views.apply(array, views.example_recipe(leaf.part))
        return array[()] if leaf.is_scalar else array

    def keep_only_known(self) -> None:
        """A trace that has ended must not keep the arguments."""
        self._queue = deque(step for step in self._queue if step.memory.is_known)
