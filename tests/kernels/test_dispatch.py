"""Keys, resolution, fallbacks and registration."""

import itertools
import pickle
import threading

import numpy as np
import pytest
from support import operators, work

import towline
from towline import CUDAGuard, exclude_keys, include_keys
from towline.kernels import (
    DispatchError,
    DispatchKey,
    KernelFunction,
    MetaArray,
    define_op,
    register_array_type,
    register_fallback,
)

K = DispatchKey
SPARSE, LOGGING = K.define("Sparse", backend=True), K.define("Logging")
X = np.ones(3)


def naming(*names):
    """An operator whose kernels return their keys' names."""

    @define_op
    def op(x, y=None): ...

    for name in names:
        op.impl(getattr(K, name), lambda x, y, name=name: name)
    return op


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_the_back_end_follows_the_arguments(sim, torch):
    op = naming("CPU", "CUDA", "Meta")
    cases = [X, torch.ones(1), 1.0, sim.array(), [{"x": sim.array()}], MetaArray([1])]
    assert [op(x) for x in cases] == ["CPU"] * 3 + ["CUDA"] * 2 + ["Meta"]
    assert op(y=torch.ones(1, device="meta"), x=X) == "Meta"
    assert op(sim.array(), np.array(2.0)) == "CUDA"
    with include_keys(K.CUDA):
        assert op(1) == "CUDA"
    with pytest.raises(TypeError, match=r"operator op\(x, y=None\): missing"):
        op()


def test_a_cuda_kernel_runs_on_its_arguments_device(gpus):
    op = naming()
    op.impl(K.CUDA, lambda x, y: gpus.current())
    with CUDAGuard(1):
        cell = gpus.cell()
    assert (op(cell), gpus.current()) == (1, 0)


def test_errors_name_the_operator_the_keys_and_what_is_registered(sim):
    op, here = naming("CPU", "Meta"), sim.array()
    with CUDAGuard(1):
        there = sim.array()
    tail = r"keys are \{CUDA.*\}, and it has kernels for CPU, Meta"
    for args, problem in [
        ((here,), "'op' has no CUDA kernel"),
        ((here, X), "'op' got arrays on the CPU and cuda:0"),
        ((here, [there]), "'op' got arrays on cuda:0 and cuda:1"),
    ]:
        with pytest.raises(DispatchError, match=f"{problem}.*{tail}"):
            op(*args)
    with exclude_keys(K.CPU), pytest.raises(DispatchError, match="is excluded"):
        op(X)
    with include_keys("Nonesuch"), pytest.raises(DispatchError, match="no key that a call"):
        op(X)


def expected_source(key, have):
    """The rules, as the manual words them."""
    backends = {"AutogradCPU": {"CPU"}, "AutogradOther": {"Sparse", "Meta"}}.get(key)
    if key in have:
        return "kernel"
    if backends is None:
        return "Composite" if "Composite" in have else "missing"
    if "Composite" in have and not backends & have:
        return "Composite"
    if "Composite" in have and key == "AutogradOther":
        return "ambiguous"
    return "Autograd" if "Autograd" in have else "default"


def test_every_combination_of_registrations_resolves_by_the_rules():
    names = ["CPU", "Sparse", "AutogradCPU", "AutogradOther", "Autograd", "Composite"]
    for size in range(len(names) + 1):
        for have in itertools.combinations(names, size):
            table = {row.split()[0]: row.split()[1] for row in naming(*have).table().split("\n")}
            for key in names[:4]:
                assert table[key] == expected_source(key, set(have)), (key, have)


def test_autograd_keys_need_grad_mode_and_a_tensor_that_requires_it(torch):
    class Odd(torch.Tensor):
        pass

    wanting = torch.ones(1, requires_grad=True)
    odd = torch.ones(1).as_subclass(Odd).requires_grad_()
    op = naming("CPU", "Autograd")
    assert (op(wanting), op(wanting.detach())) == ("Autograd", "CPU")
    with towline.no_grad():
        assert op(wanting) == "CPU"
    with register_array_type(Odd, SPARSE):
        op = naming("Composite", "Sparse")
        with pytest.raises(DispatchError, match="neither is chosen"):
            op(odd)
        op.impl(K.AutogradOther, lambda x, y: "settled")
        assert (op(odd), op(odd.detach()), op(wanting)) == ("settled", "Sparse", "Composite")


def test_a_backward_joins_torchs_autograd(torch):
    @define_op
    def weighted(a: float, xs, y): ...

    @weighted.impl(K.CPU)
    def _(a, xs, y):
        return torch.from_numpy(a * xs[0].numpy() * xs[1].numpy() + y.numpy())

    @weighted.backward
    def _(grad, a, xs, y):
        return None, [a * grad * xs[1], a * grad * xs[0]], grad

    @define_op
    def twice(x): ...

    twice.impl(K.Composite, lambda x: weighted(2.0, [x, x], x))
    x, y, z = (torch.rand(3, dtype=torch.float64, requires_grad=True) for _ in range(3))
    assert torch.autograd.gradcheck(lambda x, y, z: weighted(3.0, [x, y], z), (x, y, z))
    assert torch.autograd.gradcheck(twice, (x,))
    with pytest.raises(TypeError, match=r"must take \(grad, a, xs, y\)"):
        weighted.backward(lambda grad: grad)


def test_labelled_arrays_are_refused_unless_the_operator_handles_them():
    labelled = pytest.importorskip("xarray").DataArray(X, dims="time")
    op = naming("CPU")
    for value in (labelled, labelled.to_dataset(name="v")):
        with pytest.raises(DispatchError, match="does not handle labelled arrays"):
            op(value)
    with op.impl(K.Named, KernelFunction.fallthrough()):
        assert op(labelled) == "CPU"
    assert naming("Named")(labelled) == "Named"


def test_users_add_back_ends_array_types_and_fallbacks():
    class Matrix:
        pass

    calls = []

    def log(op, keys, stack):
        calls.append((op.name, list(keys)))
        op.redispatch_boxed(keys.below(), stack)

    op = naming("CPU", "Sparse")
    assert op(Matrix()) == "CPU"
    with register_array_type(Matrix, SPARSE), register_fallback(LOGGING, log):
        assert op(X, Matrix()) == "Sparse" and not calls
        with include_keys(LOGGING):
            assert op(Matrix()) == "Sparse"
            with exclude_keys(LOGGING):
                op(X)
    assert op(Matrix()) == "CPU" and calls == [("op", [LOGGING, SPARSE])]
    assert pickle.loads(pickle.dumps(SPARSE)) is K.define("Sparse", backend=True) is K.Sparse
    with pytest.raises(ValueError, match="choose another name"):
        K.define("CPU")
    with pytest.raises(TypeError, match="must be a boxed kernel"):
        register_fallback(LOGGING, KernelFunction.from_unboxed(abs))


@define_op
def outer(x): ...


outer.impl(K.Composite, lambda x: operators.scale(operators.scale(x, np.inf), 0.0) + 1)


def test_the_nan_check_names_the_first_operator_and_travels(pool):
    with np.errstate(invalid="ignore"):
        assert np.isnan(work.call(pool, outer, X)).all()
        with include_keys(K.NaNCheck):
            with pytest.raises(FloatingPointError, match="'scale' made a NaN"):
                work.call(pool, outer, X)
            assert np.isnan(work.call(pool, outer, X * np.nan)).all()


def test_kernels_are_records_unless_that_key_is_excluded():
    heard = []
    with towline.add_callback(lambda r: heard.append((r.kind, r.name)), local=True):
        outer(np.ones(0))
        with exclude_keys(K.Profile):
            outer(np.ones(0))
    assert heard == [("operator", "outer"), ("operator", "scale"), ("operator", "scale")]


def test_the_copy_to_the_cpu_is_opt_in_and_only_for_a_missing_kernel(sim):
    with CUDAGuard(2):
        array = sim.array(X)
    with include_keys(K.CopyToCPU):
        result = operators.scale(array, 3)
        assert naming("CPU", "CUDA")(array) == "CUDA"
    assert (result.device_id, result.get().tolist(), sim.current()) == (2, [3, 3, 3], 0)
    with pytest.raises(DispatchError, match=r"include_keys\(DispatchKey.CopyToCPU\)"):
        operators.scale(array)


def test_removing_a_registration_brings_the_earlier_one_back_even_during_calls():
    op, seen, stop = naming("CPU"), set(), threading.Event()

    def call():
        while not stop.is_set():
            seen.add(op(X))

    callers = [towline.launch(call) for _ in range(2)]
    try:
        for _ in range(300):
            handle = op.impl(K.CPU, lambda x, y: "newer")
            assert op(X) == "newer"
            handle.remove()
            assert op(X) == "CPU"
    finally:
        stop.set()
    assert [task.result() for task in callers] == [None, None] and seen <= {"CPU", "newer"}


def test_an_operator_takes_its_later_registrations_to_a_worker(pool):
    assert work.call(pool, operators.scale, 3) == 6
    with operators.scale.impl(K.CPU, lambda x, factor: "replaced"):
        assert work.call(pool, operators.scale, 3) == "replaced"
        assert work.call(pool, operators.scale_within, 3) == "replaced"
    assert {work.call(pool, operators.scale_within, 3) for _ in range(6)} == {6}
    assert work.call(pool, naming("CPU"), X) == "CPU"


def test_a_scripts_operators_keys_and_fallbacks_work_in_a_process(script):
    script("""
        from towline import include_keys, launch
        from towline.kernels import DispatchKey, define_op, register_fallback

        Negate = DispatchKey.define("Negate")

        def negate(op, keys, stack):
            op.redispatch_boxed(keys.below(), stack)
            stack[-1] *= -1

        register_fallback(Negate, negate)

        @define_op
        def factorial(n): ...

        @factorial.impl(DispatchKey.CPU)
        def _(n):
            return n * factorial(n - 1) if n else 1

        there = launch.options(on="process")
        assert there(factorial, 4).result() == there(lambda: factorial(4)).result() == 24
        with include_keys(Negate):
            assert there(factorial, 0).result() == -1
    """)


def test_a_fallback_leaves_the_result_as_the_kernel_made_it():
    @define_op
    def svd(x) -> tuple[object, object, object]: ...

    svd.impl(K.CPU, lambda x: np.linalg.svd(x))
    with towline.profile(), include_keys(K.NaNCheck):
        assert svd(np.eye(2)).S.tolist() == [1, 1]
