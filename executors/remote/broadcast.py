"""`broadcast`: a large value that is packed once, and unpacked once in each worker."""

from __future__ import annotations

import gc
import os
import sys
import weakref
from pickle import PickleBuffer
from typing import Any, Generic, TypeVar

from towline.executors.core.finalizers import when_dropped
from towline.executors.remote import main_module, pickler, pickling, shared_values
from towline.executors.remote.memory_files import file_of
from towline.executors.remote.payload import LARGE
from towline.executors.remote.shared_values import SharedValue
from towline.guards.context import back_channel, libraries
from towline.guards.context.snapshot import call_with
from towline.guards.errors import TowlineError, describe
from towline.guards.locks import new_lock
from towline.guards.tasklocal import grad_mode

T = TypeVar("T", covariant=True)
V = TypeVar("V")


def broadcast(value: V) -> Broadcast[V]:
    """A handle on a large value that many tasks read, so that no launch has to send the value.

    It is packed when a process or cluster pool first needs it, and never on an event loop. All the
    workers of a process pool share one copy of its arrays and tensors. It is freed everywhere when
    the last handle, and the last view of it, have gone.

    Args:
        value: Anything that can be pickled. Do not change it afterwards. In other processes its
            NumPy arrays are read-only, and a write to a tensor is seen only by that worker.

    Raises:
        TowlineError: Not here, but from a task that needs the value, if it cannot be pickled.

    Example:
        >>> table = towline.broadcast({n: n * n for n in range(100_000)})
        >>> towline.parallel_map(lambda n: table.get()[n], [3, 4], on="process").result()
        [9, 16]
    """
    return Broadcast(_Original(value))


class Broadcast(Generic[T]):
    """What `broadcast` returns. A task can have it as an argument, in a closure or as a global.

    Example:
        >>> words = towline.broadcast(["a", "b"])
        >>> towline.launch.options(on="process")(lambda w: w.get()[1], words).result()
        'b'
    """

    def __init__(self, source: _Original | _Received) -> None:
        self._source = source

    def get(self) -> T:
        """The value: on threads the object itself, and in another process that worker's copy.

        Raises:
            TowlineError: If it cannot be unpickled in this worker.
        """
        return self._source.get()  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return broadcast, (self.get(),)  # for picklers other than ours, which may write to a file

    def __repr__(self) -> str:
        return f"<towline.Broadcast {self._source.key.hex()[:8]}>"


def _reduce(handle: Broadcast[Any]) -> tuple[SharedValue | None, tuple[Any, ...]]:
    source = handle._source
    if not isinstance(source, _Original):
        return None, (_handle, (source.key,))
    if back_channel.current():  # the application cannot fetch from a worker
        return None, handle.__reduce__()
    return source, (_handle, (source.key,))


pickler.handles[Broadcast] = _reduce


class _Original(SharedValue):
    def __init__(self, value: object) -> None:
        super().__init__()
        self._value = value
        # Its file, or if it is small the parts of that: a process has only so many descriptors.
        self._packed: int | list[list[memoryview]] | None = None
        self._problem = ""  # why it cannot be pickled
        self._lock = new_lock()
        self._is_packing = False

    def get(self) -> Any:
        return self._value

    def is_packed(self) -> bool:
        return self._packed is not None

    def pack(self, script_globals: dict[str, Any] | None = None) -> None:
        with self._lock:
            # It may hold its own handle.
            if self._packed is None and not (self._problem or self._is_packing):
                self.globals, self._is_packing = {}, True
                try:
                    self._write(script_globals)
                finally:
                    self._is_packing = False
        if self._problem:
            raise TowlineError(f"the value of a broadcast cannot be pickled ({self._problem})")

    def _write(self, script_globals: dict[str, Any] | None) -> None:
        libraries.wake_for_export()
        packer = pickling.Packer(script_globals=script_globals)
        try:
            with pickler.reducing(_read_only):
                payload = packer.pack_shared(self._value)
        except Exception as error:
            self._problem = describe(error)
            return
        parts = payload.parts()
        self.kept = [each for each in payload.kept if each is not self]
        self.globals = packer.needs.globals
        if sum(piece.nbytes for part in parts for piece in part) < LARGE:
            self._packed = [[memoryview(b"".join(part))] for part in parts]
        else:
            when_dropped(self, os.close, file := _file_of(parts))
            self._packed = file

    def open(self) -> int:
        self.pack()
        assert self._packed is not None
        return os.dup(self._packed) if isinstance(self._packed, int) else _file_of(self._packed)


def _file_of(parts: list[list[memoryview]]) -> int:
    try:
        return file_of(parts)
    except OSError as error:
        raise TowlineError(
            f"the value of a broadcast cannot be put in shared memory ({describe(error)}); "
            "drop the handles that you no longer need, or put several values in one broadcast"
        ) from error


def _read_only(array: Any) -> tuple[Any, ...] | None:
    """NumPy would copy some arrays into the pickle, and let a worker write to any."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(array) is not numpy.ndarray:
        return None
    if array.dtype.hasobject or not array.nbytes:
        make, args, state = array.__reduce__()
        return make, args, state, None, None, _fill_read_only
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    memory = PickleBuffer(array.ravel(order).view("uint8"))
    return _read_only_array, (memory, array.dtype, array.shape, order)


def _read_only_array(memory: Any, dtype: Any, shape: Any, order: Any) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, memoryview(memory).toreadonly(), order=order)


def _fill_read_only(array: Any, state: Any) -> None:
    array.__setstate__(state)
    array.flags.writeable = False


class _Received:
    """In a worker: the packed value, and what each copy of the script has made of it."""

    def __init__(self, key: bytes) -> None:
        self.key, self.parts = key, shared_values.fetch(key)
        self._values: weakref.WeakKeyDictionary[main_module.Script, Any]
        self._values = weakref.WeakKeyDictionary()
        self._lock = new_lock()

    def get(self) -> Any:
        script = main_module.current()
        if script not in self._values:
            with self._lock:
                if script not in self._values:
                    self._values[script] = self._unpack()
        return self._values[script]

    def _unpack(self) -> Any:
        try:
            # Tensors that are made in inference mode could never be used outside it.
            usual = ((grad_mode.mode, grad_mode.GRAD),)
            return call_with(usual, pickling.unpack_shared, self.parts)
        except Exception as error:
            text = f"the value of a broadcast cannot be unpickled in the worker ({describe(error)})"
            raise TowlineError(text) from error


_received: dict[bytes, Broadcast[Any]] = {}


def _forget(key: bytes) -> None:
    received = getattr(_received.pop(key, None), "_source", None)
    if isinstance(received, _Received) and sum(map(len, received.parts)) >= LARGE:
        memory = weakref.ref(received.parts[0].obj)
        del received
        # A cycle may be all that holds it. The collector counts objects, not bytes, so would wait.
        if memory() is not None:
            gc.collect()


shared_values.on_forget.append(_forget)


def _handle(key: bytes) -> Broadcast[Any]:
    if not back_channel.current():  # a task has returned it
        original = shared_values.find(key)
        assert isinstance(original, _Original)
        return Broadcast(original)
    main_module.current().note_use(key)
    return _received.get(key) or _received.setdefault(key, Broadcast(_Received(key)))
