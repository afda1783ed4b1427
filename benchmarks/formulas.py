"""Five workloads, written for each compiler in the way that suits it."""

import math
from functools import partial

import numpy as np

NAMES = ["polynomial", "gelu", "softmax", "layer-norm", "distance"]
A, B, EPS = 0.7978845608, 0.044715, 1e-5


def arguments(name, shape):
    rng = np.random.default_rng(0)
    rows = {"layer-norm": 2, "distance": 1}.get(name, 0)
    return [rng.standard_normal(size, "f4") for size in [shape, *[shape[1]] * rows]]


def written_for(xp):
    def polynomial(x):
        return ((0.5 * x + 1.5) * x - 2.0) * x + 0.25

    def gelu(x):
        return 0.5 * x * (1 + xp.tanh(A * (x + B * (x * x * x))))

    def softmax(x):
        e = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
        return e / e.sum(axis=-1, keepdims=True)

    def layer_norm(x, weight, bias):
        centred = x - x.mean(axis=-1, keepdims=True)
        variance = (centred * centred).mean(axis=-1, keepdims=True)
        return centred / xp.sqrt(variance + EPS) * weight + bias

    def distance(x, v):
        return xp.sqrt(((x - v) ** 2).sum(axis=-1))

    return dict(zip(NAMES, [polynomial, gelu, softmax, layer_norm, distance], strict=True))


def with_numexpr(name):
    """Its own reductions use one thread and are slower than NumPy's, so those are NumPy's."""
    import numexpr

    numbers = {"a": A, "b": B, "h": 0.5, "p": 1.5, "q": 0.25}
    constants = {key: np.float32(value) for key, value in numbers.items()}

    def run(text, out=None, **arrays):
        return numexpr.evaluate(text, {**constants, **arrays}, out=out)

    def softmax(x):
        e = run("exp(x - m)", x=x, m=x.max(-1, keepdims=True))
        return run("e / s", e, e=e, s=e.sum(-1, keepdims=True))

    def layer_norm(x, w, c):
        m = x.mean(-1, keepdims=True)
        out = run("(x - m) ** 2", x=x, m=m)
        s = np.sqrt(out.mean(-1, keepdims=True) + EPS)
        return run("(x - m) / s * w + c", out, x=x, m=m, s=s, w=w, c=c)

    return {
        "polynomial": lambda x: run("((h * x + p) * x - 2) * x + q", x=x),
        "gelu": lambda x: run("h * x * (1 + tanh(a * (x + b * x * x * x)))", x=x),
        "softmax": softmax,
        "layer-norm": layer_norm,
        "distance": lambda x, v: np.sqrt(run("(x - v) ** 2", x=x, v=v).sum(-1)),
    }[name]


def with_numba(name):
    """Loops by hand, in parallel, with fast maths. NumPy allocates: it asks for huge pages."""
    import numba

    f, jit = np.float32, numba.njit(parallel=True, fastmath=True, error_model="numpy")

    def polynomial(out, x):
        for i in numba.prange(len(x)):
            for j in range(x.shape[1]):
                out[i, j] = ((f(0.5) * x[i, j] + f(1.5)) * x[i, j] - f(2)) * x[i, j] + f(0.25)

    def gelu(out, x):
        for i in numba.prange(len(x)):
            for j in range(x.shape[1]):
                v = x[i, j]
                out[i, j] = f(0.5) * v * (f(1) + math.tanh(f(A) * (v + f(B) * v * v * v)))

    def softmax(out, x):
        for i in numba.prange(len(x)):
            most, total = x[i].max(), f(0)
            for j in range(x.shape[1]):
                out[i, j] = math.exp(x[i, j] - most)
                total += out[i, j]
            for j in range(x.shape[1]):
                out[i, j] /= total

    def layer_norm(out, x, weight, bias):
        n = x.shape[1]
        for i in numba.prange(len(x)):
            total, squares = f(0), f(0)
            for j in range(n):
                total += x[i, j]
            mean = total / f(n)
            for j in range(n):
                squares += (x[i, j] - mean) * (x[i, j] - mean)
            scale = f(1) / math.sqrt(squares / f(n) + f(EPS))
            for j in range(n):
                out[i, j] = (x[i, j] - mean) * scale * weight[j] + bias[j]

    def distance(out, x, v):
        for i in numba.prange(len(x)):
            total = f(0)
            for j in range(x.shape[1]):
                total += (x[i, j] - v[j]) * (x[i, j] - v[j])
            out[i] = math.sqrt(total)

    kernel = jit([polynomial, gelu, softmax, layer_norm, distance][NAMES.index(name)])

    def call(x, *others):
        kernel(out := np.empty(len(x) if name == "distance" else x.shape, f), x, *others)
        return out

    return call


def peers(name, args):
    """Each has its own kind of array already, so no conversion is timed."""
    import jax
    import torch

    jitted, on_jax = jax.jit(written_for(jax.numpy)[name]), list(map(jax.device_put, args))
    compiled = torch.compile(written_for(torch)[name], dynamic=False)
    return {
        "NumPy": partial(written_for(np)[name], *args),
        "numexpr": partial(with_numexpr(name), *args),
        "numba": partial(with_numba(name), *args),
        "jax.jit": lambda: jitted(*on_jax).block_until_ready(),
        "torch.compile": partial(compiled, *map(torch.from_numpy, args)),
    }
