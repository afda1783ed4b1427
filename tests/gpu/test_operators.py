"""The dispatcher and fused kernels, on real arrays of several devices."""

import numpy as np
import pytest
import stand_in
from support.cuda import kit

from towline import CUDAGuard, TaskGraph, fuse, include_keys, launch
from towline.kernels import DispatchError, DispatchKey, define_op

pytestmark = pytest.mark.gpu
needs_fusion = pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="old NumPy")


def test_the_first_call_of_a_process_runs_on_its_arrays_device(script, real_gpus):
    script(f"""
        import pytest
        from support import cuda
        from towline.kernels import DispatchError, DispatchKey, define_op

        gpu, cells = cuda.kit({real_gpus.name!r}), []
        for index in (1, 0):
            gpu.set(index)
            cells.append(gpu.cell())
        op = define_op(lambda arrays: ...)
        op.impl(DispatchKey.CUDA, lambda arrays: gpu.current())
        assert (op(cells[:1]), gpu.current()) == (1, 0)
        with pytest.raises(DispatchError, match="cuda:0 and cuda:1"):
            op(cells)
    """)


def test_a_missing_cuda_kernel_can_run_on_the_cpu(real_gpus):
    op = define_op(lambda x: ...)
    op.impl(DispatchKey.CPU, lambda x: x + 1)
    with CUDAGuard(1):
        cell = real_gpus.cell(4)
    with pytest.raises(DispatchError, match="no CUDA kernel"):
        op(cell)
    with include_keys(DispatchKey.CopyToCPU):
        result = op(cell)
    assert type(result) is type(cell) and real_gpus.device_of(result) == 1
    assert result.item() == 5


def test_a_graph_brings_a_numpy_array_to_a_device(real_gpus):
    op = define_op(lambda x: ...)
    op.impl(DispatchKey.CUDA, lambda x: x)
    graph = TaskGraph()
    made = graph.run(graph.options(device=1)(op, np.arange(4)[::-1])).result()
    assert "cuda:1" in str(made.device) or made.device.id == 1
    assert made.tolist() == [3, 2, 1, 0]


@needs_fusion
@pytest.mark.stand_in
def test_the_first_fused_call_of_a_process_runs_on_its_arrays_device(script):
    kit("cupy", 2)
    script("""
        import cupy, pytest, stand_in, towline
        from towline.kernels import DispatchError

        add = towline.fuse(lambda a, b: a + 2 * b)
        with cupy.cuda.Device(1):
            there = cupy.ones(8)
        here = cupy.ones(8)
        assert add(there, there).device.id == stand_in.last_kernel()[0] == 1
        with pytest.raises(DispatchError, match="cuda:0 and cuda:1"):
            add(here, there)
    """)


@needs_fusion
@pytest.mark.stand_in
def test_each_device_gets_a_whole_copy_of_a_captured_array(monkeypatch):
    from towline.fusion.execution.cuda import Kernel

    gpu, weights, seen = kit("cupy", 2), np.arange(1, 9), []
    scaled, real_launch = fuse(lambda x: x * weights), Kernel.__call__

    def spy(self, grid, block, args, shared_mem):
        arrays = [arg for arg in args if isinstance(arg, gpu.cupy.ndarray)]
        with gpu.stream():  # one that waits for nothing
            seen.append(([a.device.id for a in arrays], weights.tolist() in map(contents, arrays)))
        real_launch(self, grid, block, args, shared_mem)

    def contents(array):
        return array.get().tolist()

    monkeypatch.setattr(Kernel, "__call__", spy)
    for index in (0, 1, 1, 0):
        with CUDAGuard(index), gpu.stream():
            x = gpu.cupy.zeros(8, "int64")
            gpu.slowly_add(x, 1)  # so that an upload on this stream is late
            launch.options(on="cuda")(scaled, x).result() if seen else scaled(x)
    assert seen == [([index] * 3, True) for index in (0, 1, 1, 0)]


@needs_fusion
@pytest.mark.stand_in
def test_every_kind_of_schedule_compiles_and_is_within_a_devices_limits():
    from support import workloads

    gpu = kit("cupy")
    for name, (fn, args) in workloads.CASES.items():
        with gpu.stream():
            fuse(fn)(*[gpu.cupy.asarray(a) if isinstance(a, np.ndarray) else a for a in args])
            assert stand_in.last_kernel() == (0, gpu.handle()), name


@needs_fusion
@pytest.mark.stand_in
def test_a_simulation_makes_its_arrays_on_the_device_and_launches_on_the_current_stream():
    from support import workloads

    gpu = kit("cupy")
    for fn in workloads.SIMULATIONS:
        with gpu.stream():
            fused = fuse(fn, strict=True)
            fused(gpu.cupy.ones((40, 70)), 3)
            assert stand_in.last_kernel() == (0, gpu.handle())
        assert fused.cache_info().compilations


def many_means(x):
    return [x - np.mean(x * (n + 1), axis=-1, keepdims=True) for n in range(18)]


@needs_fusion
@pytest.mark.parametrize("length", [11_264, 11_265, 5_632])
def test_many_reductions_of_a_long_row_fit_a_blocks_shared_memory(length):
    cupy = kit("cupy").cupy
    x = np.random.default_rng(0).random((4, length), "f4")
    total = fuse(lambda x: sum(many_means(x)))(cupy.asarray(x))
    assert total.shape == x.shape
    if not stand_in.IS_ON:
        np.testing.assert_allclose(total.get(), sum(many_means(x)), 1e-4)


@needs_fusion
def test_cupy_passes_nvrtc_no_option_that_flushes_subnormal_numbers(monkeypatch):
    cupy = kit("cupy").cupy
    x, given = cupy.asarray(np.full(8, 1e-39, "f4")), []
    real_compile = cupy.cuda.compiler.nvrtc.compileProgram

    def spy(program, options):
        given.extend(options)
        real_compile(program, options)

    monkeypatch.setattr(cupy.cuda.compiler.nvrtc, "compileProgram", spy)
    got = fuse(lambda x: x * 0.75 + x)(x)
    assert [option for option in given if "ftz" in option] == ["--ftz=false"]
    if not stand_in.IS_ON:
        np.testing.assert_array_equal(got.get(), x.get() * np.float32(0.75) + x.get())
