"""`DevicePool`, on simulated devices and on real ones."""

import gc
import threading
import weakref

import anyio
import pytest
from support import work
from support.cuda import real_cupy
from support.sync import until

import towline
from towline import CUDAGuard, CUDAStreamGuard, DeviceError, DevicePool, launch

on_cuda = launch.options(on="cuda")


def test_the_awaiter_resumes_when_the_gpu_has_finished(run, gpu):
    cell = gpu.cell(1)

    async def main():
        await on_cuda(gpu.slowly_add, cell, 2)
        return gpu.peek(cell)

    assert run(main) == 3


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_task_waits_for_the_work_that_its_caller_had_queued(gpu, own_stream):
    cell = gpu.cell()
    with CUDAStreamGuard(gpu.stream() if own_stream else gpu.current_stream()):
        gpu.slowly_add(cell, 5)
        copy = on_cuda(gpu.copy, cell).result()
        gpu.slowly_add(cell, 1)
        copies = towline.parallel_map(gpu.copy, [cell] * 3, on="cuda").result()
    assert [gpu.peek(c) for c in [copy, *copies]] == [5, 6, 6, 6]


def test_it_also_waits_for_work_queued_on_a_device_that_the_caller_has_left(gpus):
    with CUDAGuard(1):
        cell = gpus.cell()
        gpus.slowly_add(cell, 5)
    assert gpus.peek(on_cuda(gpus.copy, cell).result()) == 5


def test_it_does_not_wait_for_work_queued_after_the_launch(sim, gate):
    sim.set(0)
    with DevicePool([0], streams=1) as pool:
        go = threading.Event()
        first, second = (launch.options(on=pool)(fn) for fn in (go.wait, int))
        sim.current_stream().enqueue(gate.hold)
        go.set()
        assert first.result() and second.result(10) == 0
    gate.open()


def test_the_loop_runs_on_while_the_gpu_works(run, sim, gate):
    async def main():
        task = on_cuda(lambda: sim.current_stream().enqueue(gate.hold))
        await gate.async_reached()
        await anyio.sleep(0)
        assert not task.done()
        gate.open()
        await task

    run(main)


def test_each_worker_has_a_lasting_stream_that_survives_a_with_block(gpu):
    barrier = threading.Barrier(2)

    def stream(_):
        barrier.wait(20)
        with gpu.stream():
            pass
        return gpu.current_stream()

    with DevicePool([0], streams=2) as pool:
        rounds = [set(towline.parallel_map(stream, "ab", on=pool).result()) for _ in range(3)]
    assert len(rounds[0]) == 2 and gpu.current_stream() not in rounds[0]
    assert rounds == [rounds[0]] * 3


def test_the_device_is_the_option_then_the_arguments_then_the_guard(sim):
    def where(*args, **kwargs):
        return sim.current(), sim.current_stream().device_id

    with CUDAGuard(1):
        array = sim.array()
    with CUDAGuard(2):
        assert launch.options(on="cuda", device=0)(where, array).result() == (0, 0)
        assert on_cuda(where, batch={"x": [array]}).result() == (1, 1)
        assert on_cuda(where).result() == (2, 2)
        with pytest.raises(DeviceError, match="on cuda:1 and cuda:2; copy them"):
            on_cuda(where, array, sim.array())
    assert towline.parallel_map(where, "ab", on="cuda", device="cuda:1").result() == [(1, 1)] * 2


def test_otherwise_the_least_busy_device_is_chosen(sim, gate):
    with DevicePool() as pool:
        tasks = [launch.options(on=pool)(lambda: gate.hold(sim.current())) for _ in range(6)]
        gate.reached(6)
        gate.open()
    assert sorted(task.result() for task in tasks) == [0, 0, 1, 1, 2, 2]


def test_bad_devices_are_refused(sim):
    with pytest.raises(DeviceError, match="the devices are cuda:0, cuda:1, cuda:2"):
        DevicePool([0, 3])
    with pytest.raises(TypeError, match="must be a list"):
        DevicePool(2)
    with pytest.raises(ValueError, match="streams must be at least 1"):
        DevicePool(streams=0)
    with pytest.raises(DeviceError, match="not a CUDA device"):
        towline.parallel_for(int, "1", on="cuda", device="cpu")
    with DevicePool([1]) as pool, pytest.raises(DeviceError, match=r"needs cuda:2, but .* cuda:1"):
        launch.options(on=pool, device=2)(int)


def test_arguments_outlive_a_cancelled_task_until_its_kernels_end(sim, gate):
    array = sim.array()
    alive = weakref.ref(array)
    task = on_cuda(lambda _: sim.current_stream().enqueue(gate.hold), array)
    del array
    gate.reached()
    task.cancel()
    gc.collect()
    assert task.cancelled() and alive() is not None
    gate.open()
    until(lambda: alive() is None)


def test_subtasks_errors_state_and_priorities_work_as_on_any_pool(gpu, gate):
    with DevicePool([0], streams=1) as pool:
        there = launch.options(on=pool)
        assert there(work.descend, pool, 3).result() == work.descend("thread", 3)
        with pytest.raises(KeyError):
            there(work.fail, KeyError).result()
        with work.bound(work.request, "r1"):
            assert there(work.get_request).result() == "r1"
        there(gate.hold)
        gate.reached()
        there(gate.mark, "low")
        launch.options(on=pool, priority=1)(gate.mark, "high")
        assert there(gate.mark, "never").cancel()
        gate.open()
    assert gate.marks == ["held", "high", "low"]


def test_a_poisoned_device_fails_its_tasks_and_the_others_go_on(sim):
    with towline.Runtime({"cuda": DevicePool([0, 1])}) as runtime:
        first = launch.options(on="cuda", device=0)
        with pytest.raises(DeviceError, match=r"cuda:0 has failed .*illegal access"):
            first(lambda: sim.current_stream().enqueue(work.fail)).result()
        with pytest.raises(DeviceError, match="until the process restarts"):
            first(int).result()
        assert on_cuda(sim.current).result() == 1
        assert runtime.stats()["cuda"]["failed_devices"] == 1


@pytest.mark.gpu
def test_a_real_illegal_access_becomes_a_device_error(script):
    real_cupy()
    script("""
        import cupy, pytest, towline

        code = 'extern "C" __global__ void bad() { *(volatile int*)8 = 1; }'
        with towline.Runtime({"cuda": towline.DevicePool([0])}) as runtime:
            for fn in (lambda: cupy.RawKernel(code, "bad")((1,), (1,), ()), int):
                with pytest.raises(towline.DeviceError):
                    towline.launch.options(on="cuda")(fn).result()
            assert runtime.stats()["cuda"]["failed_devices"] == 1
    """)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["cupy"], indirect=True)
def test_a_results_memory_is_not_reused_while_its_consumer_reads_it(gpu):
    with DevicePool([0], streams=1) as pool:
        there, go = launch.options(on=pool), threading.Event()
        holder = []
        there(lambda: holder.append(gpu.cupy.full(1, 7, "int64"))).result()
        overwrite = there(lambda: go.wait() and gpu.cupy.full(1, 9, "int64"))
        gpu.slowly_add(gpu.cell(), 1)
        copy = gpu.copy(holder.pop())
        go.set()
        overwrite.result()
        assert int(copy.get()[0]) == 7


@pytest.mark.gpu
def test_torch_follows_the_stream_of_a_guard_and_of_a_worker():
    cupy, torch = real_cupy(), pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch was not built for CUDA")

    def pointers():
        return cupy.cuda.get_current_stream().ptr, torch.cuda.current_stream().cuda_stream

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert launch(pointers).result() == (0, stream.cuda_stream)
        x = torch.zeros(1, device="cuda")
        torch.cuda._sleep(50_000_000)
        x += 1
        assert on_cuda(torch.clone, x).result().item() == 1
    with CUDAStreamGuard(stream):
        assert pointers() == (stream.cuda_stream,) * 2
    ours, theirs = on_cuda(pointers).result()
    assert ours == theirs != 0 and pointers() == (0, 0)


def test_each_item_of_a_loop_runs_on_its_own_arrays_device(sim):
    arrays = []
    for index in (0, 1):
        with CUDAGuard(index):
            arrays += [sim.array() for _ in range(150)]
    devices = towline.parallel_map(lambda _: sim.current(), arrays, on="cuda").result()
    assert devices == [0] * 150 + [1] * 150
