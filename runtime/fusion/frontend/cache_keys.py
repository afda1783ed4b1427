"""Cache keys: two arguments have equal keys only if a function could not tell them apart.

Neither `==` nor `repr` will do. `2 == 2.0` and `0.0 == -0.0`, a class may leave fields out of both,
and a `repr` may hold an address that is later reused. So a key copies the type and the contents of
everything that an argument refers to. Classes and modules are globals, and count only by identity.
"""

from __future__ import annotations

import _thread
import copyreg
import hashlib
import logging
import struct
import weakref
from enum import Enum
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from towline.fusion.errors import UnsupportedArgument
from towline.fusion.frontend.calls import is_array
from towline.fusion.frontend.proxies import Proxy
from towline.kernels import Operator
from towline.kernels.arrays import arrays_in, mask_of

Seen = dict[int, tuple[int, object]]  # by id: its number, and itself, so that the id is not reused

_OWN_KEY = frozenset({int, str, type(None)})
_CODE = type, ModuleType, np.ufunc, Operator, type(np.sum), type(...)
# Loggers and locks change all the time, and no result depends on their state.
_BY_IDENTITY = *_CODE, CodeType, logging.Logger, _thread.LockType, _thread.RLock
_MOST_OBJECTS = 10_000
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # bits of `type.__flags__`
_bits = struct.Struct("d").pack


def key_of(arg: Any) -> object:
    """A number's value is left out of its key, since it is passed to the kernel."""
    kind: Any = type(arg)
    if kind is float or kind is int or isinstance(arg, np.number):
        return kind
    if kind is bool or kind in _OWN_KEY:
        return kind, arg
    if kind is tuple and _OWN_KEY.issuperset(map(type, arg)):
        return kind, *arg
    if kind is FunctionType:
        return fingerprint(arg)
    if is_array(arg):
        return arg.shape, arg.strides, arg.dtype, kind
    if issubclass(kind, Proxy) or is_other_array(arg):
        return kind
    if issubclass(kind, (tuple, list)):
        refused = bool(arrays_in(arg))
    elif kind.__hash__ is None or kind.__hash__ is object.__hash__:
        refused = not issubclass(kind, _CODE)
    else:
        refused = bool(mask_of((arg,)))
    if refused:
        raise UnsupportedArgument(
            "a fused function takes NumPy or CuPy arrays, one to a parameter, numbers, and "
            f"immutable settings, not a {kind.__module__}.{kind.__qualname__} like this; "
            "pass the arrays and numbers that it would supply"
        )
    return fingerprint(arg)


def is_other_array(value: object) -> bool:
    """Whether it is an array that no kernel can take, such as a Series or a tensor."""
    kind = type(value)
    is_like = hasattr(kind, "__array__") and not issubclass(kind, (Proxy, np.generic))
    return is_like and not is_array(value) and kind.__name__ != "MaskedArray"


def is_constant(value: object) -> bool:
    """Whether it is of a simple kind that cannot change."""
    return value is None or isinstance(value, (int, float, str, np.number, np.dtype, *_CODE))


def fingerprint(value: object) -> object:
    """A hashable copy of `value`. If some of it cannot be read, the copy equals no other."""
    try:
        return _copy(value, {})
    except Exception:  # from `__reduce_ex__`, or because it is too deep or too large
        return object()


def _copy(value: Any, seen: Seen) -> object:
    kind: Any = type(value)
    if kind in _OWN_KEY:
        return value
    if kind is float:
        return kind, _bits(value)
    if kind is tuple or kind is list or kind is set or kind is frozenset:
        return kind, *[each if type(each) in _OWN_KEY else _copy(each, seen) for each in value]
    if kind is dict or kind is MappingProxyType:
        return kind, _copy((*value, *value.values()), seen)
    if kind is bool or issubclass(kind, _BY_IDENTITY):
        return kind, value
    if kind is bytes:
        return kind, len(value), value if len(value) < 1024 else hashlib.sha256(value).digest()
    if id(value) in seen:
        return "seen", seen[id(value)][0]
    if len(seen) > _MOST_OBJECTS:
        raise ValueError("too many objects to compare at each call")
    seen[id(value)] = len(seen), value
    has_identity = kind.__eq__ is object.__eq__ and kind.__hash__ is not None
    return kind, value if has_identity else None, _copy(_contents(value), seen)


def _contents(value: Any) -> object:
    kind: Any = type(value)
    if kind is FunctionType:
        cells = [_cell_contents(cell) for cell in value.__closure__] if value.__closure__ else None
        defaults = value.__defaults__, value.__kwdefaults__
        return value.__code__, cells, *defaults, value.__dict__ or None
    if kind is MethodType:
        return value.__func__, value.__self__
    if issubclass(kind, weakref.ref):
        return value()
    if issubclass(kind, Proxy):
        raise TypeError("a traced value has no contents")
    in_python = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    if in_python and kind.__new__ is object.__new__:
        return object.__getstate__(value)  # its dict and slots, whatever the class leaves out
    if issubclass(kind, Enum):
        return [v for name, v in vars(value).items() if name == "_value_" or name[-1] != "_"]
    if issubclass(kind, np.dtype) and value.isbuiltin == 1:
        return None
    if issubclass(kind, tuple) and hasattr(kind, "_asdict"):  # a named tuple
        return *value, getattr(value, "__dict__", None)
    # What is held in C can be read only as pickle reads it.
    reducer: Any = copyreg.dispatch_table.get(kind)
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # the name of a global
        return id(value)
    items = [list(iterator or ()) for iterator in reduced[3:5]]
    return reduced[:3], items, object.__getstate__(value) if in_python else None


def _cell_contents(cell: Any) -> object:
    try:
        return (cell.cell_contents,)
    except ValueError:  # the variable has no value yet
        return None
