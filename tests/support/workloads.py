"""Functions to fuse."""

import numpy as np

import towline


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def layer_norm(x, weight, bias, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


def distance(x, v):
    return np.sqrt(((x - v) ** 2).sum(1))


def heat(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        u[1:-1, 1:-1] *= 0.5


def drift(u, steps):
    field = np.zeros(u.shape)
    for step in range(steps):
        field[:, 0] = np.linspace(0, step + 1, len(u))
        field = 0.5 * (field + np.roll(field, 1, axis=1))
    u -= field


SIMULATIONS = [heat, drift]


def every_function(x, y):
    unary = [np.sign, np.rint, np.trunc, np.arcsin, np.arccos, np.arctan, np.expm1, np.log2]
    return [*(fn(x) for fn in unary), np.hypot(x, y), np.arctan2(x, y), x.prod(), x.argmax()]


def every_integer_function(x, y):
    return [x << y, x >> y, *divmod(x, y), x // 7, x % 7, x // 4, x % 4, np.sign(x), x * y, -x]


def random(*shape, dtype="f4"):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


# Between them, every scheduler and every way that one can go.
CASES = {
    "pointwise": (gelu, [random(1000)]),
    "ragged": (gelu, [random(1003)[1:]]),
    "broadcast": (lambda x, a, b: x * a + b, [random(9, 260), random(260), random(9, 1)]),
    "transposed": (lambda x, y: x + y.T, [random(70, 300), random(300, 70)]),
    "short rows": (distance, [random(300, 3), random(3)]),
    "long rows": (distance, [random(3, 2000), random(2000)]),
    "columns": (lambda x: (x.max(0), x.mean(0)), [random(37, 1500)]),
    "two loops": (lambda x: x.sum((0, 2)), [random(5, 6, 70, dtype="f8")]),
    "split rows": (lambda x, s: (x.min(), (x * x).mean() * s), [random(1201, 1001), random()]),
    "split columns": (lambda x, v: np.abs(x).sum(0) * v, [random(40_003, 24), random(24)]),
    "softmax": (softmax, [random(11, 1100)]),
    "softmax of short rows": (softmax, [random(20, 3, 12)]),
    "softmax of columns": (softmax, [random(40, 50), 0]),
    "softmax of strided planes": (softmax, [random(3, 10, 60)[:, ::2, ::3], (1, 2)]),
    "softmax of rows too long to keep": (softmax, [random(2, 40_000)]),
    "layer norm": (layer_norm, [random(5, 520), random(520), random(520)]),
    "standardise": (lambda x: (x - x.mean()) / x.std(ddof=1), [random(30, 40)]),
}

fused_softmax = towline.fuse(softmax)


@towline.fuse
def doubled(x):
    return 2 * x


def check_case(fused, name, send=lambda x: x, fetch=lambda x: x):
    fn, args = CASES[name]
    got = fused(fn)(*[send(arg) if isinstance(arg, np.ndarray) else arg for arg in args])
    exact = fn(*[arg.astype("f8") if isinstance(arg, np.ndarray) else arg for arg in args])
    for mine, theirs in zip(
        *[r if isinstance(r, tuple) else [r] for r in (got, exact)], strict=True
    ):
        np.testing.assert_allclose(fetch(mine), theirs, 3e-6, 1e-6 * np.abs(theirs).max())
