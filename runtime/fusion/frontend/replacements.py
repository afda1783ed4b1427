"""What a traced function calls in place of `np.zeros`, `math.exp`, `len` and their kind.

Each replacement takes the trace and the real function, and then the call's own arguments.
"""

from __future__ import annotations

import inspect
import math
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from towline.fusion.errors import FusionError
from towline.fusion.frontend import creation
from towline.fusion.frontend.ir import TYPES
from towline.fusion.frontend.proxies import Array, Proxy, has_proxies
from towline.fusion.frontend.recorder import plainly
from towline.fusion.frontend.routing import CONVERTERS, Router

_MATH = "sqrt exp expm1 log log2 log10 log1p pow sin cos tan tanh asin acos atan atan2 hypot erf"
_MATH += " fabs floor ceil radians degrees"
_OF_NUMBERS = [float, int, *[getattr(math, name) for name in _MATH.split()]]
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_DRAWS = "a fused function cannot draw random numbers, since a trace would repeat the same ones; "
_DRAWS += "draw them outside, and pass the array"


def find(trace: Router, fn: Any) -> Any:
    replacement = _REPLACED.get(id(fn))
    return partial(replacement, trace, fn) if replacement and trace.is_active else None


def refuse_random_state(trace: Router, value: Any) -> None:
    """A generator, or a method of one, as most of the functions of `np.random` are."""
    owner = getattr(value, "__self__", None) if inspect.isroutine(value) else value
    if isinstance(owner, _GENERATORS):
        trace.fail(FusionError(_DRAWS))


def _seeded(trace: Router, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if all(seed is None for seed in (*args, *kwargs.values())):
        trace.fail(FusionError(_DRAWS))
    return plainly(fn, args, kwargs, trace)


def _create(trace: Router, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not trace.is_active:
        return plainly(fn, args, kwargs, trace)
    own = getattr(trace.library, fn.__name__)
    return trace.record(fn.__name__, creation.FROM_SIZES[fn], own, args, kwargs, is_scalar=False)


def _convert(trace: Router, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return trace.function(fn, args, kwargs) if has_proxies(args[:1]) else fn(*args, **kwargs)


def _cast(trace: Router, fn: Any, /, *args: Any) -> Any:
    if len(args) == 1 and type(args[0]) is Array:
        return (args[0] if args[0].ndim else args[0][()]).astype(fn)
    return _of_numbers(trace, fn, *args)


def _of_numbers(trace: Router, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or any(type(arg) is Array for arg in args):
        return fn(*args, **kwargs)
    return trace.compute(fn, *args)


def _len(trace: Router, fn: Any, sized: Any, /) -> Any:
    return sized.shape[0] if type(sized) is Array and sized.ndim else len(sized)


def _type(trace: Router, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_proxy = len(args) == 1 and isinstance(args[0], Proxy)
    return args[0].__class__ if is_proxy else type(*args, **kwargs)


def _isinstance(trace: Router, fn: Any, value: Any, kind: Any, /) -> bool:
    return (
        issubclass(value.__class__, kind) if isinstance(value, Proxy) else isinstance(value, kind)
    )


def _hasattr(trace: Router, fn: Any, value: Any, name: str, /) -> bool:
    return hasattr(value.__class__ if isinstance(value, Proxy) else value, name)


def _range(trace: Router, fn: Any, /, *args: Any) -> Iterator[int]:
    return _turns(trace, range(*args))


def _turns(trace: Router, turns: range) -> Iterator[int]:
    """Of a `for` loop. The first few tell whether the whole of it is too long to trace."""
    before = trace.budget.spent()
    for done, turn in enumerate(turns):
        if done == 3 and (error := trace.budget.project(before, len(turns) / done)):
            trace.fail(error)
        yield turn


_REPLACED: dict[int, Any] = {
    **dict.fromkeys(map(id, creation.FROM_SIZES), _create),
    **dict.fromkeys(map(id, CONVERTERS), _convert),
    **dict.fromkeys([id(dtype.type) for dtype in TYPES], _cast),
    **dict.fromkeys(map(id, _OF_NUMBERS), _of_numbers),
    id(np.random.default_rng): _seeded,
    id(np.random.RandomState): _seeded,
    id(len): _len,
    id(type): _type,
    id(isinstance): _isinstance,
    id(hasattr): _hasattr,
    id(range): _range,
}
