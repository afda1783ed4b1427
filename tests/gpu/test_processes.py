"""CUDA arrays and tensors as the arguments and results of process tasks."""

from functools import partial

import pytest
from support import libcuda
from support.cuda import kit

import towline
from towline import CUDAGuard, DeviceError, TowlineError, launch


def describe(gpu, cell):
    return gpu.device_of(cell), gpu.peek(cell), gpu.current()


def echo(value):
    return value


def test_an_array_arrives_on_its_own_device_with_its_queued_work_done(gpus, processes):
    there = launch.options(on=processes)
    with CUDAGuard(1), gpus.stream():
        gpus.slowly_add(cell := gpus.cell(), 5)
        task = there(echo, {"cells": [cell]})
    (back,) = task.result()["cells"]
    assert (gpus.device_of(back), gpus.peek(back), gpus.current()) == (1, 5, 0)


def test_it_does_not_change_the_tasks_current_device(real_gpus, processes):
    with CUDAGuard(1):
        cell = real_gpus.cell(7)
    assert launch.options(on=processes)(describe, real_gpus, cell).result() == (1, 7, 0)


def test_every_item_of_a_loop_does_so_whichever_thread_sends_it(real_gpus, processes):
    with CUDAGuard(1), real_gpus.stream():
        cells = [real_gpus.cell() for _ in range(8)]
        for cell in cells:
            real_gpus.slowly_add(cell, 1)
        loop = towline.parallel_map(real_gpus.peek, cells, on=processes, grain=1)
    assert loop.result() == [1] * 8


def test_a_worker_that_lacks_the_device_says_so_and_goes_on(real_gpus, make_processes):
    there = launch.options(on=make_processes(env={"CUDA_VISIBLE_DEVICES": "0"}))
    with CUDAGuard(1):
        cell = real_gpus.cell()
    with pytest.raises(TowlineError, match="is on cuda:1, but the process that gets it sees 1"):
        there(echo, cell).result()
    with CUDAGuard(1), pytest.raises(DeviceError, match=r"no cuda:1.*keep_local"):
        there(int).result()
    assert real_gpus.peek(there(echo, real_gpus.cell(2)).result()) == 2


def test_a_task_that_uses_no_gpu_costs_its_worker_no_context(real_gpu, make_processes):
    there = launch.options(on=make_processes())
    real_gpu.kernel()
    there(exec, f"import {real_gpu.name}").result()
    assert there(libcuda.contexts).result() == set()


@pytest.mark.gpu
def test_a_parameter_and_a_modules_weights_stay_what_they_were(processes):
    torch = kit("torch", 2).torch
    layer = torch.nn.Linear(2, 2)
    weights = layer.weight.tolist()
    back = launch.options(on=processes)(echo, layer.to("cuda:1")).result()
    assert type(back.weight) is torch.nn.Parameter and back.weight.requires_grad
    assert back.weight.device.index == 1 and back.weight.tolist() == weights


def test_a_stream_is_refused(real_gpu, processes):
    stream = real_gpu.stream() if real_gpu.name == "cupy" else real_gpu.torch.cuda.Stream()
    with pytest.raises(TowlineError, match=r"argument 1 cannot be pickled.*Stream"):
        launch.options(on=processes)(echo, stream).result()


def test_cupys_error_state_travels_and_its_allocator_reaches_threads(real_gpu, processes):
    cupy, cupyx = pytest.importorskip("cupy"), pytest.importorskip("cupyx")

    def job():
        import cupy
        import cupyx

        return cupyx.geterr()["linalg"], cupy.cuda.get_allocator() == cupy.cuda.malloc_managed

    with cupyx.errstate(linalg="raise"), cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        assert launch(job).result() == job() == ("raise", True)
        assert launch.options(on=processes)(job).result() == ("raise", False)
        assert "cupy.settings: its allocator" in towline.explain(processes)
    assert launch(job).result() == launch.options(on=processes)(job).result() == ("ignore", False)


def test_a_preload_that_starts_cuda_is_refused(real_gpu, make_processes):
    with pytest.raises(towline.WorkerCrashed, match=r"started CUDA.*`initializer`"):
        launch.options(on=make_processes(preload=real_gpu.cell))(int).result()


def test_a_worker_can_start_cuda_if_its_preload_has_only_imported_the_library(
    real_gpu, make_processes
):
    there = launch.options(on=make_processes(preload=partial(__import__, real_gpu.name)))
    assert there(lambda: real_gpu.peek(real_gpu.cell(7))).result() == 7


def test_a_generators_item_is_finished_before_it_is_read(gpu):
    def cells():
        for number in range(1, 4):
            gpu.slowly_add(cell := gpu.cell(), number)
            yield cell

    with launch.options(on="cuda").iter(cells) as items:
        assert [gpu.peek(cell) for cell in items] == [1, 2, 3]
