"""The device of a task that has no array among its arguments, and of a loop's last steps."""

from functools import partial

import numpy as np
import pytest
from support.cuda import kit

import towline
from towline import CUDAGuard, DeviceError, DevicePool, current_device, launch

on_cuda = launch.options(on="cuda")


def where(*_):
    return current_device()


def test_the_device_that_the_caller_has_selected_in_its_library(gpus):
    gpus.set(1)
    assert on_cuda(where).result() == 1
    assert towline.parallel_map(where, range(8), on="cuda").result() == [1] * 8
    with DevicePool([0]) as pool:
        assert launch.options(on=pool)(where).result() == 0


@pytest.mark.gpu
def test_that_of_a_model_however_it_is_given():
    torch = kit("torch", 2).torch

    class Model(torch.nn.Linear):
        forward = where

    other, model = (Model(2, 2).to(f"cuda:{index}") for index in (0, 1))
    calls = [(where, model), (model, 0), (model.forward,), (partial(where, model),)]
    assert [on_cuda(*call).result() for call in calls] == [1] * 4
    assert towline.parallel_map(model, range(8), on="cuda").result() == [1] * 8
    assert towline.parallel_map(where, [other, model] * 50, on="cuda").result() == [0, 1] * 50
    with CUDAGuard(0):
        assert on_cuda(where, model).result() == 0


@pytest.mark.parametrize("on", ["cuda", "thread"])
def test_every_combine_of_a_loop_runs_on_its_device(gpus, on):
    seen = []
    towline.parallel_reduce(
        int, range(6), lambda a, b: seen.append(where()), on=on, device=1, grain=2
    ).result()
    assert seen == [1] * 5


def test_or_else_on_that_of_the_results(gpus):
    with CUDAGuard(1):
        cells = [gpus.cell() for _ in range(4)]
    loop = towline.parallel_reduce(gpus.copy, cells, lambda a, b: gpus.cell(), on="cuda", grain=1)
    assert gpus.device_of(loop.result()) == 1


def test_an_array_is_no_device(sim):
    with pytest.raises(DeviceError, match="is not a CUDA device"):
        launch.options(on="cuda", device=np.zeros(2, int))(int)
