"""Running one batch, on a worker. Process workers import this, so it stays light."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from towline.executors import inline_switch
from towline.executors.core.invoke import name_of, resolved
from towline.executors.remote.small_values import is_plain
from towline.guards.errors import TowlineError, describe


class WrongResults(TowlineError, ValueError):
    pass


class Pickled(NamedTuple):
    """An item or a result that travels apart, so that it can fail only its own call."""

    wire: Any


class BatchRunner:
    def __init__(self, func: Callable[[list[Any]], Any], is_remote: bool) -> None:
        self.func, self._is_remote = func, is_remote

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchRunner, (picklable(self.func), self._is_remote)

    def __call__(self, items: list[Any]) -> Any:
        """One result or error for each item."""
        unreadable = _unpickle(items) if self._is_remote else {}
        given = [item for index, item in enumerate(items) if index not in unreadable]
        count = len(given)  # now, since the function may change its list
        results = self._checked(resolved(self.func(given)), count) if count else []
        if unreadable:
            results = list(results)
            for index, error in unreadable.items():
                results.insert(index, error)
        if self._is_remote and isinstance(results, list | tuple):
            return [*map(_packed, results)]
        return results

    def _checked(self, results: Any, count: int) -> Any:
        """An array or a tensor stays whole, which saves pickling each row."""
        what = f"the batched function {name_of(self.func)!r} returned"
        remedy = "it must return a list with one result for each item, in order"
        is_sequence = hasattr(results, "__len__") and hasattr(results, "__getitem__")
        is_sequence = is_sequence and getattr(results, "ndim", 1) > 0
        is_table = hasattr(results, "columns")  # its iteration would not give its rows
        if not is_sequence or is_table or isinstance(results, str | bytes | Mapping):
            raise WrongResults(f"{what} {type(results).__name__}; {remedy}")
        if len(results) != count:
            raise WrongResults(
                f"{what} the wrong length: {len(results)} results for {count} items; {remedy}"
            )
        return results


def _unpickle(items: list[Any]) -> dict[int, BaseException]:
    """In place. Returns the errors, by position."""
    from towline.executors.remote import runner

    errors: dict[int, BaseException] = {}
    for index, item in enumerate(items):
        if type(item) is Pickled:
            try:
                items[index] = runner.unpack_quietly(item.wire)[0]
            except Exception as error:
                text = f"the argument cannot be unpickled in the worker: {describe(error)}"
                errors[index] = TowlineError(text)
                errors[index].__cause__ = error
    return errors


def _packed(result: object) -> object:
    from towline.executors.remote import reply

    if not isinstance(result, BaseException):
        if is_plain(result) or inline_switch.is_on():  # whose own pickling keeps mocks
            return result
        try:
            kind, wire = reply.pack(result, lambda payload: None)
            return result if wire is None else Pickled((kind, wire))  # large, for shared memory
        except TowlineError as error:
            result = error
    return Pickled((reply.FAILED, reply.pack_error(result)))


def picklable(fn: Any) -> Any:
    """`fn`, or a reference to it if its module has it only under decorators.

    Otherwise it would go by value, with copies of its module's globals in place of the worker's.
    """
    module, path = getattr(fn, "__module__", None), getattr(fn, "__qualname__", "")
    if module == "__main__" or module not in sys.modules:
        return fn
    found, depth = getattr(sys.modules[module], path, None), 0
    while found is not fn and found is not None and depth < 32:
        found, depth = getattr(found, "__wrapped__", None), depth + 1
    return _Reference(module, path, depth) if found is fn and depth else fn


class _Reference:
    def __init__(self, *location: Any) -> None:
        self._location = location

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrap, self._location


def _unwrap(module: str, name: str, depth: int) -> Any:
    found = getattr(importlib.import_module(module), name)
    for _ in range(depth):
        found = found.__wrapped__
    return found
