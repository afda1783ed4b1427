"""How to pickle what plain pickle gets wrong: exceptions, and classes that cannot be imported."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any

from towline.executors.remote import main_module

Reduction = tuple[Any, ...]

_tokens: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
_received: weakref.WeakSet[type] = weakref.WeakSet()


def token(cls: type) -> bytes:
    key = _tokens.setdefault(cls, os.urandom(8))
    main_module.current().classes[key] = cls
    return key


def returning_class(cls: type) -> Reduction | None:
    """A class that came from the application goes back as a token, and is the original again."""
    return (_known_class, (_tokens[cls],)) if cls in _received else None


def _known_class(key: bytes) -> type:
    return main_module.current().classes[key]


def class_by_value(cls: type, reduction: Reduction) -> Reduction:
    """Wrap cloudpickle's reduction, so that the receiver makes the class only once."""
    make, args, (members, slots), *rest = reduction
    # `copyreg` adds the first as a cache, which would look like a change to the class.
    unwanted = ["__slotnames__"]
    if "_registry_var_descriptors" in members:  # contextvars-extras makes these for each subclass
        unwanted += ["_registry_var_allocate_lock", "__setattr__"]
    members = {name: value for name, value in members.items() if name not in unwanted}
    return _make_class, (token(cls), make, args), (members, slots), *rest


def _make_class(key: bytes, make: Callable[..., type], args: tuple[Any, ...]) -> type:
    script = main_module.current()
    cls = script.classes.get(key)
    if cls is None:
        if script.stand_in:  # without cloudpickle's own id, which would give another script's class
            args = *args[:-2], None, args[-1]
        cls = script.classes[key] = make(*args)
        _tokens[cls] = key
        _received.add(cls)
    script.announce(cls)
    return cls


def variable_wrapper(wrapper: Any) -> Reduction:
    """contextvars-extras' wrappers hold closures over their variable; build them afresh."""
    args = wrapper.name, wrapper.default, wrapper.deferred_default, wrapper.context_var
    return type(wrapper), args


def memoised(fn: Any) -> Reduction:
    return _memoise, (fn.__wrapped__, fn.cache_parameters())


def _memoise(fn: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def exception(error: BaseException) -> Reduction:
    """Pickle an exception with its traceback and chain, whatever its constructor takes."""
    import tblib

    cls: Any = type(error)
    reduction: Any = error.__reduce_ex__(5)
    make, args, state = (*reduction, None)[:3]
    native = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    if cls.__reduce__ is native.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__:
        make, args = _make_exception, (cls, native, args)
    slots = {
        name: getattr(error, name)
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and hasattr(error, name)
    }
    slots.update(__cause__=error.__cause__, __context__=error.__context__)
    slots.update(__suppress_context__=error.__suppress_context__)
    if hasattr(error, "__notes__"):
        slots["__notes__"] = error.__notes__
    frames, traceback = [], error.__traceback__
    if traceback:  # flat, since a `RecursionError`'s would be too deep to pickle
        link = tblib.Traceback(traceback)
        while link:
            frames.append(link)
            link.tb_next, link = None, link.tb_next
    return make, args, (state, slots, frames), None, None, _fill_exception


def copy_exception(error: BaseException) -> BaseException:
    """A shallow copy with notes of its own, or `error` itself if it cannot be copied."""
    try:
        make, args, (state, slots, _), *_ = exception(error)
        copy: BaseException = make(*args)
        _fill_exception(copy, (state, slots, []))
        if "__notes__" in slots:
            vars(copy)["__notes__"] = list(slots["__notes__"])
    except Exception:
        return error
    return BaseException.with_traceback(copy, error.__traceback__)


def _make_exception(cls: Any, native: Any, args: tuple[Any, ...]) -> Any:
    # The class's own constructor is skipped: `args` are what it passed up, not what it took.
    error = native.__new__(cls, *args)
    native.__init__(error, *args)
    return error


def _fill_exception(error: Any, parts: tuple[Any, dict[str, Any], list[Any]]) -> None:
    state, slots, frames = parts
    if state is not None and type(error).__setstate__ is not BaseException.__setstate__:
        error.__setstate__(state)
    elif state:
        slots = {**state, **slots}
    for name, value in slots.items():
        object.__setattr__(error, name, value)
    for frame, following in itertools.pairwise(frames):
        frame.tb_next = following
    if frames:
        BaseException.with_traceback(error, frames[0].as_traceback())
