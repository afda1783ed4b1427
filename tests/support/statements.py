"""Random programs that slice, write in place and loop, on arguments that may share memory."""

import operator
import random

import numpy as np

TYPES = ["f8", "f8", "f4", "i8", "i4", "i2", "u2", "i1", "u1", "u4"]
# None of these depends on the sign of a zero or on the order of a sum, so results agree exactly.
BINARY = [np.add, np.subtract, np.multiply, np.minimum, np.maximum, np.less]
IN_PLACE = [operator.iadd, operator.isub, operator.imul]


def window(rng, size, length):
    """A slice of that length, with its bounds written in any of the ways that mean it."""
    steps = [s for s in (1, 1, 1, 1, 2, 3, -1, -2) if (length - 1) * abs(s) < size]
    step = rng.choice(steps)
    if not length:
        return slice(size + 3, None)
    low = rng.randint(0, size - 1 - (length - 1) * abs(step))
    high = low + (length - 1) * abs(step)
    first, end = (low, high + 1) if step > 0 else (high, low - 1)
    start = rng.choice([first, first - size])
    stop = rng.choice([end, end - size]) if 0 <= end < size else rng.choice([None, 99 * step])
    return slice(start, stop, step)


def part(rng, values, shape=None):
    """A function that takes a view of some value, which broadcasts to `shape` if that is given."""
    at = rng.choice([at for at, value in enumerate(values) if isinstance(value, np.ndarray)])
    flip, own = rng.random() < 0.15, values[at].shape
    own = own[::-1] if flip else own
    if shape is None:
        shape = [rng.choice([size, size, max(size - 2, 0), size // 2]) for size in own]
        shape = shape[rng.random() < 0.2 :]
    lengths = [None] * (len(own) - len(shape)) + list(shape)[max(len(shape) - len(own), 0) :]
    index = []
    for size, length in zip(own, lengths, strict=True):
        if length is None:
            index.append(rng.randrange(-size, size))
        else:
            index.append(window(rng, size, length if length <= size and rng.random() < 0.95 else 1))
    index = (*index, ...) if rng.random() < 0.5 else tuple(index)
    return lambda v: (v[at].T if flip else v[at])[index]


def expression(rng, values, shape, depth=2):
    if not depth or rng.random() < 0.2:
        number = rng.choice([lambda v: v[0], lambda v: 3])
        return part(rng, values, shape) if rng.random() < 0.85 else number
    a, b = (expression(rng, values, shape, depth - 1) for _ in "ab")
    fn, axis = rng.choice(BINARY), rng.choice([None, -1, 0])
    return rng.choice(
        [
            *[lambda v: fn(a(v), b(v))] * 6,
            lambda v: fn(a(v), np.max(b(v), axis, keepdims=True)),
            lambda v: fn(a(v), np.argmin(b(v), axis, keepdims=True)),
            lambda v: np.where(a(v) > 0, b(v), 1),
            lambda v: a(v) + np.arange(shape[-1], dtype="i2"),
        ]
    )


def statement(rng, values):
    """It changes some values, or returns a new one, or the arguments of `np.full`."""
    target = part(rng, values)
    whole = rng.randrange(1, len(values))
    target = rng.choice([target, target, lambda v: v[whole]])
    shape = np.shape(target(values))
    a, b = (expression(rng, values, shape) for _ in "ab")
    fn, update, dtype = rng.choice(BINARY), rng.choice(IN_PLACE), rng.choice(TYPES)
    make = rng.choice([np.zeros_like, np.ones_like, np.copy])

    def assign(v):
        target(v)[...] = small(a(v))

    def add_to(v):
        update(target(v), a(v))

    def mask(v):
        target(v)[target(v) > a(v)] = v[0]

    def out(v):
        fn(a(v), b(v), out=target(v))

    def some(v):
        np.add(a(v), 1, out=target(v), where=np.greater(b(v), 0))

    def sort(v):
        target(v).sort()

    def pick(v):
        target(v)[target(v) < 0] *= -1

    writes = [assign, assign, assign, add_to, add_to, add_to, mask, out, some]
    made = [
        *[lambda v: fn(a(v), b(v))] * 3,
        target,
        lambda v: make(target(v)),
        lambda v: target(v).copy(),
        lambda v: (target(v).shape, v[0], dtype),
        lambda v: target(v).reshape(-1),
        lambda v: fn(a(v), b(v)).reshape(2, -1),
        lambda v: target(v).ravel(),
    ]
    return rng.choice([*writes, *writes, *made, rng.choice([sort, pick])])


def small(x):
    """So that it has a defined value in every type."""
    return np.where((x > 0) & (x < 99), x, 7)


def arguments(seed, grow=0):
    """A number and three arrays, and the arrays that own their memory."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    shape = [rng.choice([4, 6, 9, 9, 38]) + grow for _ in range(rng.choice([1, 2, 2, 2, 3]))]
    shape[:-2] = [3 + grow] * len(shape[:-2])
    args, owners = [rng.choice([2, 5, np.int8(4)])], []
    for _ in range(3):
        if not owners or rng.random() < 0.7:
            owner = numbers.integers(-9, 10, [size + 1 for size in shape]).astype(rng.choice(TYPES))
            owners.append(np.asfortranarray(owner) if rng.random() < 0.15 else owner)
        ways = [slice(1, None), slice(-1), slice(-2, None, -1)]
        is_whole = rng.random() < 0.4
        args.append(owners[-1] if is_whole else owners[-1][*(rng.choice(ways) for _ in shape)])
    return args, owners


def run(steps, v):
    for step, times in steps:
        for _ in range(times):
            made = step(v)
        if made is not None:
            v.append(np.full(*made) if type(made) is tuple else made)
    return v


def case(seed):
    rng, steps = random.Random(f"program {seed}"), []

    def fn(k, x, y, z):
        return run(steps, [k, x, y, z])[4:][-3:]

    while len(steps) < 8:
        values = run(steps, arguments(seed)[0])
        try:
            steps.append((statement(rng, values), rng.choice([1, 1, 1, 3])))
        except (ValueError, IndexError):
            continue
        if isinstance(outcome(fn, seed)[0], type):
            steps.pop()
    return fn


def outcome(fn, seed, grow=0):
    """The results or the error's type, and then all the memory of the arguments."""
    args, owners = arguments(seed, grow)
    try:
        return fn(*args), owners
    except (ValueError, TypeError, IndexError, OverflowError, AttributeError) as error:
        return type(error), owners


def check(fused, seed):
    """At the size that it was written for, again, and at another, at which it may raise."""
    with np.errstate(all="ignore"):
        fn = case(seed)
        compiled = fused(fn)
        for grow in (0, 0, 1):
            (got, ours), (wanted, theirs) = (outcome(f, seed, grow) for f in (compiled, fn))
            if isinstance(wanted, type) or isinstance(got, type):
                assert got is wanted, f"seed {seed}"
                got = wanted = []
            for a, b in zip([*got, *ours], [*wanted, *theirs], strict=True):
                assert type(a) is type(b), f"seed {seed}"
                np.testing.assert_array_equal(a, b, err_msg=f"seed {seed}", strict=True)
                shared = [
                    [np.shares_memory(x, o) for o in all] for x, all in [(a, ours), (b, theirs)]
                ]
                assert shared[0] == shared[1], f"seed {seed}"
    return compiled
