"""A fused function never reuses a trace for settings that would give another answer."""

import collections
import dataclasses
import enum
import functools
import logging
import math
import random
import threading
import types
from decimal import Decimal

import numpy as np
import pytest

import towline
from towline import fuse

X = np.array([200, 1], "u1")
Pair = collections.namedtuple("Pair", "k other")
# Several of these are equal to one another, or have the same hash or text.
VALUES = [True, 1, 1.0, np.float32(1), 2, 2.0, np.int64(2), 0, False, 0.0, -0.0, math.nan, 3]


@dataclasses.dataclass(frozen=True)
class Frozen:
    k: object


@dataclasses.dataclass(frozen=True)
class Hidden:
    k: object = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass
class Mutable:
    k: object


class Plain:
    def __init__(self, k):
        self.k = k

    def get(self):
        return self.k


class Slotted:
    __slots__ = ("k",)
    __init__ = Plain.__init__


class AlwaysEqual(Plain):
    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0

    def __getstate__(self):
        return None


def closure(k):
    return lambda: k


def first(k, *rest):
    return k


def field(setting):
    return setting.k


def call(setting):
    return setting()


def member(setting):
    return next(iter(setting))


def nested(make, read):
    return lambda k: [(make(k),)], lambda setting: read(setting[0][0])


def assert_same(got, expected):
    assert (got.dtype, got.tobytes()) == (expected.dtype, expected.tobytes()), (got, expected)


def scaled_by(read):
    return lambda x, setting: x * read(setting)


# How to put a value into a setting, and how to get it out again.
SETTINGS = {
    "tuple": (lambda k: (k,), member),
    "list": (lambda k: [k], member),
    "frozenset": (lambda k: frozenset([k]), member),
    "named tuple": (lambda k: Pair(k, 0), field),
    "frozen dataclass": (Frozen, field),
    "field that is not compared": (Hidden, field),
    "object with __eq__": (AlwaysEqual, field),
    "enum": (lambda k: enum.Enum("Choice", {"ONLY": k}).ONLY, lambda setting: setting.value),
    "closure": (closure, call),
    "default argument": (lambda k: lambda k=k: k, call),
    "bound method": (lambda k: Plain(k).get, call),
    "nested closure": nested(closure, call),
    "nested dict": nested(lambda k: {"k": k}, lambda setting: setting["k"]),
    "nested dict key": nested(lambda k: {k: 0}, member),
    "nested set": nested(lambda k: {k}, member),
    "nested deque": nested(lambda k: collections.deque([k]), member),
    "nested partial": nested(lambda k: functools.partial(first, k), call),
    "nested object": nested(Plain, field),
    "nested slots": nested(Slotted, field),
    "nested dataclass": nested(Mutable, field),
    "nested namespace": nested(lambda k: types.SimpleNamespace(k=k), field),
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_fresh_settings_give_the_plain_functions_answer(kind):
    make, read = SETTINGS[kind]
    plain = scaled_by(read)
    fused = fuse(plain)
    for k in random.Random(kind).sample(VALUES * 2, 2 * len(VALUES)):
        assert_same(fused(X, make(k)), plain(X, make(k)))


def changing_settings():
    """Each is (setting, how to read its value, how to change it)."""
    for make in (Plain, Slotted, Mutable, AlwaysEqual):
        box = make(0)
        yield [box], lambda setting: setting[0].k, functools.partial(setattr, box, "k")
    box, table, array = Plain(0), {"k": 0}, np.zeros(2000)
    change = functools.partial(setattr, box, "k")
    yield box.get, call, change
    yield Frozen(box), lambda setting: setting.k.k, change
    yield (functools.partial(field, box),), lambda setting: setting[0](), change
    yield enum.Enum("Choice", {"ONLY": box}).ONLY, lambda setting: setting.value.k, change
    yield table.get, lambda setting: setting("k"), lambda k: table.update(k=k)
    yield lambda: array[:2], call, array.fill
    cell, default = closure(0), lambda k=0: k
    yield cell, call, functools.partial(setattr, cell.__closure__[0], "cell_contents")
    yield default, call, lambda k: setattr(default, "__defaults__", (k,))


@pytest.mark.parametrize("index", range(len(list(changing_settings()))))
def test_a_setting_that_changes_between_calls_is_noticed(index):
    setting, read, change = list(changing_settings())[index]
    plain = scaled_by(read)
    fused = fuse(plain)
    for k in random.Random(index).choices(VALUES, k=20):
        change(k)
        assert_same(fused(X, setting), plain(X, setting))
    assert fused.cache_info().traces <= len(VALUES)


def test_the_fused_functions_own_default_argument_may_change():
    factors = [2]
    fused = fuse(lambda x, factors=factors: x * factors[0])
    assert fused(X).tolist() == [144, 2]
    factors[0] = 2.0
    assert fused(X).tolist() == [400, 2]


def test_equal_settings_share_a_trace():
    lock, log = threading.Lock(), logging.getLogger("test")
    steady = closure((lock, log))
    makers = [lambda: Frozen(2.5), lambda: [Mutable(math.nan)], lambda: Decimal("1.0")]
    makers += [lambda: Pair(np.dtype("f4"), np.float32(2)), lambda: steady, lambda: np.exp]
    for make in makers:
        fused = fuse(lambda x, setting: x + 1)
        assert [fused(X, make()).tolist() for _ in range(3)] == [[201, 2]] * 3
        assert fused.cache_info().traces == 1


def test_an_object_that_the_trace_keeps_cannot_go_stale():
    fused, kept = fuse(lambda x, settings: (x + 1, settings[0])), Mutable(2)
    fused(X, [kept])
    kept.k = 3
    assert fused(X, [Mutable(2)])[1] == Mutable(2)


def test_a_setting_that_the_call_changes_is_traced_each_time_with_a_warning():
    def fn(x, ring):
        ring.reverse()
        return x * ring[0]

    fused, ring = fuse(fn), [1, 0]
    with pytest.warns(RuntimeWarning, match="traced and compiled again at every call"):
        assert [fused(X, ring)[0] for _ in range(4)] == [0, 200, 0, 200]


def test_a_setting_that_cannot_be_read_is_traced_each_time_with_a_warning():
    fused, numbers = fuse(lambda x, source: x + next(source[0])), (n for n in range(9))
    with pytest.warns(RuntimeWarning, match="state cannot be read") as caught:
        assert [fused(X, [numbers])[0] for _ in range(4)] == [200, 201, 202, 203]
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("setting", [{"k": 1}, {1}, Plain(1), functools.partial(first, 1), (X,)])
def test_a_refused_argument_is_a_fusion_error_and_a_type_error(setting):
    with pytest.raises(towline.FusionError, match="immutable settings") as caught:
        fuse(lambda x, setting: x)(X, setting)
    assert isinstance(caught.value, TypeError)


def test_fusion_error_loads_no_numpy(script):
    script("""
        import sys, towline

        assert issubclass(towline.FusionError, towline.TowlineError) and "numpy" not in sys.modules
    """)
