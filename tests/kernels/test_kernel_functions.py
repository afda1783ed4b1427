"""`KernelFunction`'s entry points, and symbolic sizes."""

import operator
import random

import numpy as np
import pytest

from towline.kernels import (
    DispatchError,
    DispatchKey,
    DispatchKeySet,
    KernelFunction,
    MetaArray,
    SymInt,
    define_op,
)

KEYS = DispatchKeySet([DispatchKey.CPU])


@define_op
def plain(a, b): ...


@define_op
def sized(a: "SymInt | None", b: list[SymInt]): ...


def boxed(op, keys, stack):
    stack[-2:] = [("boxed", *stack[-2:])]


def unboxed(a, b):
    return "unboxed", a, b


def symbolic(a: SymInt | None, b: list[SymInt]):
    return "symbolic", a, b


@pytest.mark.parametrize(
    ("op", "entries", "taken"),
    [
        (sized, "boxed unboxed sym_unboxed", "symbolic"),
        (sized, "boxed unboxed", "unboxed"),
        (sized, "boxed", "boxed"),
        (plain, "boxed unboxed sym_unboxed", "unboxed"),
        (plain, "boxed sym_unboxed", "boxed"),
        (plain, "sym_unboxed", "symbolic"),
    ],
)
def test_call_takes_the_best_entry_and_call_boxed_works_on_all(op, entries, taken):
    functions = {"boxed": boxed, "unboxed": unboxed, "sym_unboxed": symbolic}
    kernel = KernelFunction(**{name: functions[name] for name in entries.split()})
    assert kernel.call(op, KEYS, 1, [2]) == (taken, 1, [2])
    stack = ["below", 1, [2]]
    kernel.call_boxed(op, KEYS, stack)
    assert stack == ["below", ("boxed" if "boxed" in entries.split() else taken, 1, [2])]


def test_a_plain_kernel_gets_ints_and_a_symbolic_one_symbols():
    n = SymInt("n", 4)
    _, a, b = KernelFunction.from_unboxed(unboxed).call(sized, KEYS, n, [n + 1, 7])
    assert [(type(x), x) for x in (a, *b)] == [(int, 4), (int, 5), (int, 7)]
    assert KernelFunction.from_unboxed(unboxed).call(sized, KEYS, None, [])[1] is None
    assert KernelFunction.from_unboxed(symbolic).call(sized, KEYS, n, [])[1] is n
    with pytest.raises(DispatchError, match="the size m has no value"):
        KernelFunction.from_unboxed(unboxed).call(sized, KEYS, 1, [SymInt("m")])


class Counting:
    calls = 0

    def __call__(self, op, stack):
        self.calls += 1
        stack[-2:] = [self.calls]


def test_the_makers_and_their_predicates():
    def flags(kernel):
        tests = ("is_valid", "is_valid_unboxed", "is_valid_sym_unboxed", "is_fallthrough")
        return [int(getattr(kernel, name)()) for name in tests]

    assert flags(KernelFunction()) == [0, 0, 0, 0]
    assert flags(KernelFunction.from_boxed(boxed)) == [1, 0, 0, 0]
    assert flags(KernelFunction.from_unboxed(lambda a, b: a)) == [1, 1, 0, 0]
    assert flags(KernelFunction.from_unboxed(symbolic)) == [1, 0, 1, 0]
    assert flags(KernelFunction.fallthrough()) == [1, 0, 0, 1]
    stateful = KernelFunction.from_boxed(Counting())
    assert [stateful.call(plain, KEYS, 0, 0) for _ in range(2)] == [1, 2]
    assert KernelFunction.from_unboxed(np.add).call(plain, KEYS, 1, 2) == 3


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (KernelFunction(), "empty KernelFunction"),
        (KernelFunction.ambiguous_autograd_other(), "register a kernel for .*AutogradOther"),
        (KernelFunction.named_not_supported(), "'plain' does not handle labelled arrays"),
        (KernelFunction.from_boxed(lambda op, stack: None), "left 2 values on the stack"),
    ],
)
def test_kernels_explain_their_refusals(kernel, message):
    with pytest.raises((DispatchError, TypeError), match=message):
        kernel.call(plain, KEYS, 1, 2)


async def awaited(a, b): ...


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (None, "must be callable"),
        (KernelFunction(), "cannot be registered"),
        (lambda a: a, r"does not fit operator plain\(a, b\): it takes \(a\)"),
        (lambda b, a: a, "in another order"),
        (np.negative, "it has 1 inputs"),
        (awaited, "plain function"),
    ],
)
def test_a_kernel_that_does_not_fit_is_refused_at_registration(kernel, message):
    with pytest.raises(TypeError, match=message):
        plain.impl(DispatchKey.CPU, kernel)
    with pytest.raises(TypeError, match="a boxed kernel must take"):
        KernelFunction.from_boxed(lambda stack: None)


def test_cupys_kernels_are_unboxed_kernels():
    cupy = pytest.importorskip("cupy")
    with plain.impl(DispatchKey.CUDA, cupy.ElementwiseKernel("T a, T b", "T c", "c = a + b")):
        assert "(unboxed)" in plain.table()
    with pytest.raises(TypeError, match="it has 1 inputs"):
        plain.impl(DispatchKey.CUDA, cupy.ElementwiseKernel("T a", "T c", "c = a"))
    with pytest.raises(TypeError, match="needs a grid"):
        plain.impl(DispatchKey.CUDA, cupy.RawKernel("", "k"))


def test_the_return_annotation_says_how_many_results_are_pushed():
    @define_op
    def pair(a, *, b=1) -> tuple[int, int]: ...

    @define_op
    def effect(a) -> None: ...

    stack = [7, 2]
    KernelFunction.from_unboxed(lambda a, *, b: divmod(a, b)).call_boxed(pair, KEYS, stack)
    assert stack == [3, 1]
    KernelFunction.from_unboxed(lambda a: None).call_boxed(effect, KEYS, stack)
    assert stack == [3]


def test_symbolic_sizes_have_one_normal_form():
    n, m = SymInt("n"), SymInt("m")
    assert (n + 1) * (n - 1) == n * n - 1 and n + n == 2 * n and hash(n + m) == hash(m + n)
    assert 6 * n * m // (2 * m) == 3 * n and (4 * n) % 2 == 0 and n - n == 0
    assert n != m and n != 3 and n + 1 > n
    assert str(MetaArray(("n", 2 * m - 1, (n + 1) // 2, 3), "f4")) == (
        "MetaArray((n, 2*m - 1, ((n + 1)//2), 3), float32)"
    )
    with pytest.raises(DispatchError, match="has no value"):
        _ = n < 3


def test_symbolic_arithmetic_agrees_with_ints():
    rng = random.Random(5)
    for _ in range(300):
        pairs = [(SymInt(name, v), v) for name in "ab" if (v := rng.randint(1, 9))] + [(3, 3)]
        for _ in range(5):
            (x, i), (y, j) = rng.choice(pairs), rng.choice(pairs)
            op = getattr(operator, rng.choice(["add", "sub", "mul", "floordiv", "mod"]))
            if j:
                pairs.append((op(x, y), op(i, j)))
                assert int(pairs[-1][0]) == pairs[-1][1]
