"""Which device and context each thread has, as CuPy and torch themselves see it.

Most of these need a process in which CUDA has not been used yet.
"""

import textwrap

import pytest
import stand_in
from support.cuda import kit

import towline
from towline import CUDAGuard, launch

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["forgets", "remembers"])
def fresh(request, script, monkeypatch):
    """`script`, on both kinds of CUDA runtime: it may or may not remember an unbound device."""
    if request.param == "remembers" and not stand_in.IS_ON:
        pytest.skip("only the stand-in has a choice")
    monkeypatch.setenv("STAND_IN_REMEMBER", str(int(request.param == "remembers")))
    prelude = """
import asyncio, stand_in, towline
from support import cuda, libcuda
from towline import CUDAGuard, launch
"""
    return lambda source: script(prelude + textwrap.dedent(source))


def test_a_thread_can_go_on_using_cuda_after_a_task_or_a_guard(fresh, real_gpu):
    fresh(f"""
        gpu = cuda.kit({real_gpu.name!r})
        with towline.ThreadPool(1) as pool:
            for _ in range(3):
                launch.options(on=pool)(gpu.kernel).result()
            assert len(towline.parallel_map(gpu.kernel, [8] * 9, on=pool).result()) == 9
        for _ in range(2):
            with CUDAGuard(0):
                gpu.kernel()
            gpu.kernel()

        async def request():
            with CUDAGuard(0):
                for _ in range(3):
                    gpu.kernel()
                    await asyncio.sleep(0)
            return gpu.device_of(gpu.kernel())

        assert launch(request).result() == 0
    """)


def test_every_task_of_a_worker_gets_its_callers_device(fresh, real_gpus):
    fresh(f"""
        gpu = cuda.kit({real_gpus.name!r})
        with towline.ThreadPool(1) as pool:
            for index in (1, 1, 1, 1, 0, 1, 0, 0):
                gpu.set(index)
                made = launch.options(on=pool)(gpu.kernel).result()
                assert gpu.device_of(made) == index == gpu.current()
    """)


def test_a_guard_overrides_the_device_that_torch_has_only_noted(fresh):
    kit("torch", 2)
    fresh("""
        import sys, torch

        gpus = [cuda.kit(name) for name in ("torch", "cupy") if sys.modules.get(name, True)]

        def devices():
            return {gpu.device_of(gpu.kernel()) for gpu in gpus}

        torch.zeros(1, device="cuda:1")
        assert torch.cuda.current_device() == 0 and libcuda.contexts() == {1}
        with towline.ThreadPool(1) as pool:
            there = launch.options(on=pool)
            with CUDAGuard(1) as guard:
                assert guard.original_device == 0
                assert devices() == there(devices).result() == {1}
            assert torch.cuda.current_device() == there(torch.cuda.current_device).result() == 0
            assert launch.options(on=pool, device=1)(devices).result() == {1}
            assert there(gpus[0].kernel).result().device.index == 0
    """)


def test_a_task_that_leaves_torch_with_a_note_does_not_mislead_the_next(fresh):
    kit("torch", 2)
    fresh("""
        import torch

        with towline.ThreadPool(1) as pool:
            launch.options(on=pool)(torch.zeros, 1, device="cuda:1").result()
            for _ in range(2):
                made = launch.options(on=pool, device=1)(torch.zeros, 1, device="cuda").result()
                assert made.device.index == 1
            assert launch.options(on=pool)(torch.zeros, 1, device="cuda").result().device.index == 0
    """)


def test_work_on_one_device_costs_no_context_on_another(script, real_gpus):
    script(f"""
        import {real_gpus.name}, towline
        from support import cuda, libcuda

        towline.launch(int).result()
        assert not libcuda.is_started()
        gpu = cuda.kit({real_gpus.name!r})
        with towline.CUDAGuard(1), towline.DevicePool([1]) as pool:
            for on in ("thread", pool) * 2:
                towline.launch.options(on=on)(gpu.kernel).result()
        assert libcuda.contexts() == {{1}} and gpu.current() == 0
    """)


@pytest.mark.stand_in
def test_the_loop_runs_on_while_a_worker_creates_a_context(script, real_gpus):
    script(f"""
        import asyncio, stand_in, towline
        from support import cuda
        from support.sync import async_until

        gpu = cuda.kit({real_gpus.name!r})

        async def main():
            for index, on in enumerate(["cuda", "thread"], 1):
                with stand_in.held() as is_waiting:
                    task = towline.launch.options(on=on, device=index)(gpu.kernel)
                    await async_until(is_waiting)
                    assert await towline.launch(abs, -1) == 1 and not task.done()
                assert gpu.device_of(await task) == index

        with towline.Runtime({{"thread": towline.ThreadPool(2)}}):
            asyncio.run(main())
        assert stand_in.take_mistakes() == []
    """)


def test_a_library_is_loaded_for_an_application_that_has_imported_none(script, real_gpus):
    script(f"""
        import towline

        def work():
            from support import cuda

            gpu = cuda.kit({real_gpus.name!r})
            gpu.slowly_add(cell := gpu.cell(), 5)
            return gpu, cell

        gpu, cell = towline.launch.options(on="cuda", device=1)(work).result()
        assert (gpu.device_of(cell), gpu.peek(cell)) == (1, 5)
    """)


def test_both_libraries_follow_one_guard_and_one_worker(real_gpus):
    both = kit("cupy"), kit("torch")

    def state():
        return {(gpu.device_of(gpu.kernel()), gpu.handle()) for gpu in both}

    with CUDAGuard(1):
        stream = real_gpus.stream()
        assert state() == launch(state).result() == {(1, 0)}
        ((device, handle),) = launch.options(on="cuda")(state).result()
        assert device == 1 and handle
    with towline.CUDAStreamGuard(stream):
        assert state() == launch(state).result() == {(1, real_gpus.handle(stream))}
    assert state() == {(0, 0)}


def test_a_forked_child_can_launch_work_that_needs_no_gpu(script, real_gpu):
    script(f"""
        import os, towline
        from support import cuda

        gpu = cuda.kit({real_gpu.name!r})
        towline.launch.options(on="cuda")(gpu.kernel).result()
        if not (child := os.fork()):
            os._exit(towline.launch(abs, -7).result())
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    """)
