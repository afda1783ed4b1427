"""Giving each forked worker random sequences of its own.

A generator that `preload` has made with a seed keeps it, since the workers may rely on agreeing.
"""

from __future__ import annotations

import functools
import gc
import random
import sys
import weakref
from typing import Any

_unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
_unseeded_bits: list[Any] = []  # NumPy's
_LEAST_DRAWN = 2**96  # NumPy draws 128 bits for a generator that is given no seed


def watch() -> None:
    """Before `preload`. Afterwards a `Random` cannot tell whether it was given a seed."""
    seed = random.Random.seed

    @functools.wraps(seed)
    def noting_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        _unseeded.add(self) if a is None else _unseeded.discard(self)
        seed(self, a, version)

    random.Random.seed = noting_seed  # type: ignore[method-assign]


def find() -> None:
    """After `preload`."""
    if kind := getattr(sys.modules.get("numpy.random"), "BitGenerator", None):
        for each in gc.get_objects():
            entropy = getattr(each.seed_seq, "entropy", 0) if issubclass(type(each), kind) else 0
            if isinstance(entropy, int) and entropy > _LEAST_DRAWN:
                _unseeded_bits.append(each)


def renew() -> None:
    """In a new worker. `random`'s own functions are seeded by the fork itself."""
    for generator in list(_unseeded):
        generator.seed()
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
        for bits in _unseeded_bits:
            fresh = type(bits)()
            bits.__init__(fresh.seed_seq)  # so that `spawn` differs too
    if default := getattr(sys.modules.get("torch"), "default_generator", None):
        default.seed()
