"""`ProcessSettings`: a table of settings that a library keeps for the whole process.

Threads share them, so only process workers need them sent. `sending` notices changes in the
application, and `receiving` makes them in a worker. `active` is replaced whole, so readers take no
lock.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from towline.guards.locks import new_lock

Table = dict[Any, Any]  # by a key of built-in types
Accessor = tuple[Callable[[], Any], Callable[[Any], object]]  # a getter and a setter


class ProcessSettings:
    name: str
    module: str  # a worker applies the table once it has imported this
    summary = ""  # for `explain`, if the name does not say what they are
    has_fixed_keys = True  # so a key that the worker's library does not have is ignored
    is_inherited = False  # a worker starts with the application's table

    def read(self) -> Any:
        """The settings in any form."""
        raise NotImplementedError

    def probes(self) -> list[Callable[[], Any]]:
        """Each launch compares their values with a copy, to notice a change. They must be quick."""
        return [self.read]

    def table(self, raw: Any) -> Table:
        """What `read` gave, as one value for each key."""
        return dict(raw)

    def write(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def remove(self, key: Any) -> None:
        """The application no longer has this key."""

    def before_tasks(self) -> None:
        """In a worker: its initializer has run, and the next task's table has been written."""

    def variables(self, key: Any) -> Sequence[str]:
        """The environment variables that give a key its value. A pool's `env` has the last word."""
        return ()


class Accessors(ProcessSettings):
    """Settings that each have a getter and a setter."""

    def __init__(
        self,
        name: str,
        module: str,
        accessors: Mapping[str, Accessor],
        variables: Mapping[str, Sequence[str]] | None = None,
        probes: list[Callable[[], Any]] | None = None,
    ) -> None:
        """`probes` are needed only if they are quicker than the getters."""
        self.name, self.module = name, module
        self._accessors, self._variables = accessors, variables or {}
        self._getters = [getter for getter, _ in accessors.values()]
        self._probes = probes or self._getters

    def read(self) -> list[Any]:
        return [*map(operator.call, self._getters)]

    def probes(self) -> list[Callable[[], Any]]:
        return self._probes

    def table(self, raw: list[Any]) -> Table:
        return dict(zip(self._accessors, raw, strict=True))

    def write(self, key: str, value: Any) -> None:
        self._accessors[key][1](value)

    def variables(self, key: str) -> Sequence[str]:
        return self._variables.get(key, ())


def attribute(owner: object, name: str) -> Accessor:
    getattr(owner, name)  # fails now, if the library has dropped it
    return partial(getattr, owner, name), partial(setattr, owner, name)


def reader(owner: object, *paths: str) -> Callable[[], Any]:
    """A probe that reads attributes with no call of Python code."""
    probe = partial(operator.attrgetter(*paths), owner)
    probe()  # fails now, if the library has dropped one
    return probe


def flatten(nested: Mapping[Any, Any], path: tuple[Any, ...] = ()) -> Table:
    """The leaves of nested dictionaries, by their paths."""
    table: Table = {}
    for key, value in nested.items():
        if type(value) is dict and value:
            table |= flatten(value, (*path, key))
        else:
            table[*path, key] = value
    return table


def copied(value: Any) -> Any:
    """`value` with new dictionaries, lists and sets, so that a change in place shows against it."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.copy().items()}
    if type(value) in (list, tuple):
        return type(value)([copied(item) for item in value])
    return value.copy() if type(value) is set else value


def are_equal(a: object, b: object) -> bool:
    try:
        return a is b or bool(a == b)
    except Exception:  # as arrays do
        return False


active: dict[str, ProcessSettings] = {}
_lock = new_lock()


def activate(settings: ProcessSettings) -> None:
    """Add `settings`, in place of any others of their name."""
    global active
    with _lock:
        active = {**active, settings.name: settings}
