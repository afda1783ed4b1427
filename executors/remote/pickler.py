"""`Pickler`: pickles what plain pickle cannot, and notes what the receiver will need besides."""

from __future__ import annotations

import copyreg
import functools
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType
from typing import Any

from towline.executors.remote import main_module, reducers
from towline.executors.remote.payload import Payload
from towline.executors.remote.reducers import Reduction
from towline.executors.remote.shared_values import SharedValue
from towline.guards.context import back_channel, libraries, references
from towline.guards.context.carriers import Captured

_INHERITED = {f"multiprocessing.{name}" for name in ("connection", "heap", "queues", "synchronize")}
_MEMOISED = type(functools.cache(int))

# Set once shared arrays exist. For an array inside one, it gives (that block, a reduction).
reduce_shared_view: Callable[[Any], tuple[Any, Reduction] | None] | None = None
# By the type of a handle on a shared value: it gives that value if it is here, and a reduction.
handles: dict[type, Callable[[Any], tuple[SharedValue | None, Reduction]]] = {}

Reducer = Callable[[Any], Reduction | None]


class _Extra(threading.local):
    reducer: Reducer | None = None


_extra = _Extra()


@contextmanager
def reducing(reducer: Reducer) -> Iterator[None]:
    """Ask `reducer` first about each object that this thread pickles. `None` means as usual."""
    outer, _extra.reducer = _extra.reducer, reducer
    try:
        yield
    finally:
        _extra.reducer = outer


class Needs:
    """What the pickles of one value and its globals have been found to refer to."""

    def __init__(self, script_globals: dict[str, Any] | None, state: Captured = ()) -> None:
        self.script_globals = script_globals or main_module.namespace()
        self.state = state  # the caller's, whose CUDA streams may still be writing the value
        self.globals: dict[str, None] = {}
        self.assigned: set[str] = set()  # the globals that its code assigns
        self.kept: list[Any] = []
        self.shared: list[SharedValue] = []
        self.blocks: list[Any] | None = None  # `None` if shared arrays are to be copied


class Pickler(pickle.Pickler):
    def __init__(
        self,
        payload: Payload,
        needs: Needs,
        in_band: bool,
        memory_reducers: dict[type, libraries.MemoryReducer],
        defining: str | None,
    ) -> None:
        """With `in_band`, large buffers are not set apart. The global `defining` goes by value."""
        super().__init__(payload, 5, buffer_callback=None if in_band else payload.keep_in_band)
        self._needs, self._script_globals = needs, needs.script_globals
        self._memory_reducers, self._defining = memory_reducers, defining
        self._ordinary: set[type] = set()  # their instances need none of this
        self._cloud: Any = None
        self._first = _extra.reducer

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if (reducer := self._first) and (reduction := reducer(obj)):
            return reduction
        if kind in self._ordinary or kind is BuiltinFunctionType:
            return NotImplemented
        if kind in libraries.reducers and (reduction := libraries.reducers[kind](obj)):
            return reduction
        if kind is FunctionType or kind is _MEMOISED or issubclass(kind, type):
            return self._definition(obj)
        if kind in handles:
            shared, reduction = handles[kind](obj)
            self._needs.shared += [shared] if shared else []
            return reduction
        if make := libraries.memory_reducers.get(kind):
            if make not in self._memory_reducers:
                self._memory_reducers[make] = make()
            if reduction := self._memory_reducers[make].reduce(obj):
                return reduction
        if issubclass(kind, BaseException) and kind not in copyreg.dispatch_table:
            return reducers.exception(obj)
        if kind is ContextVar or issubclass(kind, threading.local):
            return references.reduce(obj)
        if kind is object:  # a sentinel is only of use if it stays the same object
            name = next((k for k, v in self._script_globals.copy().items() if v is obj), None)
            return self._by_name(name) or NotImplemented
        if references.is_wrapper(obj):
            return reducers.variable_wrapper(obj)
        if (module := kind.__module__) == "numpy":
            return self._shared_view(obj) or NotImplemented
        if module == "cupy.cuda.stream":  # its handle would be copied, and crash the receiver
            raise TypeError(f"a CUDA {kind.__name__} belongs to the process that made it")
        if module in _INHERITED and not sys.modules["multiprocessing.context"].get_spawning_popen():
            raise TypeError(f"a {kind.__name__} can go to a worker only in the pool's initargs")
        if hasattr(kind, "__cuda_array_interface__"):
            from towline.guards.cuda import transfer

            return transfer.reduce(obj, self._needs.state)
        import cloudpickle

        if cloud := cloudpickle.Pickler.dispatch_table.get(kind):
            return cloud(obj)
        if not (make or kind in libraries.reducers or module in _INHERITED):
            self._ordinary.add(kind)
        return NotImplemented

    def _definition(self, obj: Any) -> Any:
        is_class = isinstance(obj, type)
        if is_class and back_channel.current() and (returning := reducers.returning_class(obj)):
            return returning
        if name := main_module.name_in(self._script_globals, obj):
            if named := self._by_name(name, reducers.token(obj) if is_class else None):
                return named
        elif is_importable(obj):
            if library := libraries.import_first.get(obj.__module__):
                return libraries.find_after, (library, obj.__module__, obj.__name__)
            return NotImplemented
        if type(obj) is _MEMOISED:
            return reducers.memoised(obj)
        if not is_class and obj.__globals__ is main_module.namespace():
            known = main_module.facts(obj.__code__)
            self._needs.globals.update(known.globals)
            self._needs.assigned.update(known.assigned)
            return main_module.reduce_function(obj)
        if self._cloud is None:
            import cloudpickle

            self._cloud = cloudpickle.Pickler(io.BytesIO(), 5)
        reduction = self._cloud.reducer_override(obj)
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        if not is_class:
            make, (code, *rest), *others = reduction
            return make, (_Code(code), *rest), *others
        self._needs.kept.append(obj)
        return reducers.class_by_value(obj, reduction)

    def _by_name(self, name: str | None, version: object = None) -> Reduction | None:
        if name is None or name == self._defining:
            return None
        self._needs.globals[name] = None
        return main_module.lookup, (name, version)

    def _shared_view(self, array: Any) -> Reduction | None:
        if reduce_shared_view is None or type(array).__name__ != "ndarray":
            return None
        blocks = self._needs.blocks
        if blocks is None or not (found := reduce_shared_view(array)):
            return None
        if found[0] not in blocks:
            blocks.append(found[0])
        return found[1]


class _Code:
    """Pickles as the code object itself, with the file name that tracebacks need."""

    def __init__(self, code: Any) -> None:
        self._marshalled = main_module.facts(code).data

    def __reduce__(self) -> tuple[Any, ...]:
        return marshal.loads, (self._marshalled,)


def is_importable(obj: Any) -> bool:
    name = getattr(obj, "__module__", None)
    if name in (None, "__main__") or name not in sys.modules:
        return False
    for root in getattr(sys.modules.get("cloudpickle"), "list_registry_pickle_by_value", list)():
        if f"{name}.".startswith(f"{root}."):
            return False
    found: object = sys.modules[name]
    for part in obj.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is obj
