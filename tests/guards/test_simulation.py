"""The habits of CuPy, torch and the driver that `simulated_devices` has, and towline under them."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import towline
from towline import CUDAGuard, CUDAStreamGuard, launch
from towline.guards.cuda import devices


def test_a_thread_binds_a_context_once_and_fails_if_it_is_unbound(sim):
    def unbind_and_go_on():
        sim.array()
        devices.driver().bind(None)
        sim.array()

    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="INVALID_CONTEXT"):
        pool.submit(unbind_and_go_on).result()


def test_so_towline_leaves_a_context_that_is_in_use_bound(sim):
    with towline.ThreadPool(1) as pool:
        made = [launch.options(on=pool)(sim.array).result() for _ in range(3)]
    with CUDAGuard(0):
        made.append(sim.array())
    assert [array.device_id for array in (*made, sim.array())] == [0] * 5


def test_a_block_that_returns_to_a_device_with_no_context_only_notes_it(sim):
    with sim.device(1):
        sim.array()
    assert (sim.current(), devices.driver().bound_device(), sim.contexts()) == (0, 1, {1})
    assert sim.array().device_id == 0 and sim.contexts() == {0, 1}


def test_guards_and_tasks_override_that_note_and_put_it_back(sim):
    def leave_a_note():
        with sim.device(1):
            pass

    leave_a_note()
    with towline.ThreadPool(1) as pool:
        there = launch.options(on=pool)
        with CUDAGuard(1):
            assert sim.array().device_id == there(sim.array).result().device_id == 1
        there(leave_a_note).result()
        assert launch.options(on=pool, device=1)(sim.array).result().device_id == 1
        assert sim.current() == there(sim.current).result() == 0
    assert sim.contexts() == {1}


def test_a_stream_is_destroyed_with_its_object_and_then_refuses_work(sim):
    with CUDAStreamGuard(sim.stream()):
        (stream,) = devices.driver().current_streams(0)
    stream.objects.clear()
    gc.collect()
    with pytest.raises(RuntimeError, match="used after it was destroyed"):
        devices.driver().record(stream)


def test_a_stream_can_be_entered_only_on_its_own_device(sim):
    stream = sim.stream()
    with CUDAGuard(1), pytest.raises(towline.DeviceError, match="not of the current device"):
        stream.__enter__()
