"""The generated CUDA C: compiled by NVRTC, emulated on the CPU, and run on a GPU."""

import ctypes
import importlib.util
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import expressions, statements, workloads
from support.cuda import real_cupy
from support.cuda_on_cpu import Emulated, emulated

from towline import fuse, launch
from towline.fusion.execution.caches import CacheState
from towline.fusion.execution.cuda import OPTIONS
from towline.fusion.execution.engine import Engine

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
SEEDS = range(40)


@pytest.fixture(scope="module")
def nvrtc():
    """`nvrtc(source)` compiles it for a real device, which needs no driver."""
    package = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cuda_nvrtc")
    if not package:
        pytest.skip("nvidia-cuda-nvrtc-cu12 is not installed")
    folder = Path(package.submodule_search_locations[0], "lib")
    ctypes.CDLL(next(folder.glob("libnvrtc-builtins.so.*")), ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(folder / "libnvrtc.so.12")

    def compile(source):
        program, size = ctypes.c_void_p(), ctypes.c_size_t()
        library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, None, None)
        flags = [flag.encode() for flag in (*OPTIONS, "--gpu-architecture=sm_80")]
        status = library.nvrtcCompileProgram(
            program, len(flags), (ctypes.c_char_p * len(flags))(*flags)
        )
        library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
        library.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
        library.nvrtcGetPTXSize(program, ctypes.byref(size))
        library.nvrtcGetPTX(program, ptx := ctypes.create_string_buffer(size.value))
        library.nvrtcDestroyProgram(ctypes.byref(program))
        assert status == 0, log.value.decode() + source
        return ptx.value.decode()

    return compile


class OnlyCompiling(Emulated):
    def compile(self, source, domain):
        self.sources.append(source)
        return lambda *args, **kwargs: None


def sources_of(fn, args):
    backend = OnlyCompiling()
    with np.errstate(all="ignore"):
        Engine(fn, lambda: backend, CacheState())(*args)
    return backend.sources


def test_nvrtc_compiles_every_generated_kernel(nvrtc):
    programs = [*workloads.CASES.values(), *map(expressions.case, SEEDS)]
    sources = {source for fn, args in programs for source in sources_of(fn, args)}
    assert len(sources) > 50 and all(".entry kernel" in nvrtc(source) for source in sources)


def test_softmax_reads_its_input_once_by_vector_loads_and_reduces_by_shuffles(nvrtc):
    (source,) = sources_of(workloads.softmax, [workloads.random(64, 4096)])
    assert source.count("*)(q0)") == 1
    assert all(word in nvrtc(source) for word in ("ld.global.nc.v4.f32", "shfl.sync", ".shared"))


def test_arithmetic_keeps_subnormal_numbers(nvrtc):
    """`gpu/test_operators.py` checks that CuPy adds nothing to these options that undoes it."""
    (source,) = sources_of(lambda x: x * 0.75 + x, [workloads.random(64, 64)])
    ptx = nvrtc(source)
    assert "mul.rn.f32" in ptx and ".ftz" not in ptx


@needs_compiler
@pytest.mark.parametrize("name", workloads.CASES)
def test_every_kind_of_schedule_is_right_when_emulated(name):
    workloads.check_case(emulated, name)


@needs_compiler
def test_random_programs_agree_with_numpy_when_emulated():
    for seed in SEEDS[:15]:
        expressions.check(emulated, seed)


@needs_compiler
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_that_write_agree_with_numpy_when_emulated(seed):
    statements.check(emulated, seed)


def test_nvrtc_compiles_the_kernels_of_programs_that_write(nvrtc):
    programs = [(statements.case(seed), statements.arguments(seed)[0]) for seed in range(8)]
    programs += [(workloads.every_function, [np.ones(8, dtype)] * 2) for dtype in "fd"]
    programs += [(workloads.every_integer_function, [np.ones(8, dtype)] * 2) for dtype in "bHIl"]
    sources = {source for fn, args in programs for source in sources_of(fn, args)}
    assert len(sources) > 30 and all(".entry kernel" in nvrtc(source) for source in sources)


def sending(cupy):
    """Copies an array with its strides, which `cupy.asarray` would not keep."""

    def send(array):
        if array.base is None or not array.size:
            return cupy.asarray(array)
        low, high = np.lib.array_utils.byte_bounds(array)
        memory = cupy.asarray(np.frombuffer(ctypes.string_at(low, high - low), "u1"))
        start = memory.data + (array.ctypes.data - low)
        return cupy.ndarray(array.shape, array.dtype, start, array.strides)

    return {"send": send, "fetch": cupy.asnumpy}


@pytest.mark.gpu
def test_random_programs_and_every_schedule_are_right_on_a_gpu():
    transfers = sending(real_cupy())
    for name in workloads.CASES:
        workloads.check_case(fuse, name, **transfers)
    for seed in range(150):
        expressions.check(fuse, seed, **transfers)


@pytest.mark.gpu
@pytest.mark.kernels
def test_programs_that_write_are_right_on_a_gpu():
    cupy = real_cupy()
    for fn in workloads.SIMULATIONS:
        expected = workloads.random(40, 70, dtype="f8")
        there = cupy.asarray(expected)
        fuse(fn, strict=True)(there, 5)
        fn(expected, 5)
        np.testing.assert_array_equal(there.get(), expected)


@pytest.mark.gpu
def test_a_fused_kernel_runs_on_its_tasks_stream():
    x = real_cupy().ones((4096, 4096), "f4")
    assert float(launch.options(on="cuda")(workloads.fused_softmax, x).result().sum()) == 4096
