"""The order between a task's stream and its caller's, the memory that they share, and errors."""

import gc
import weakref
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import stand_in
from stand_in import Mark
from support import libcuda
from support.cuda import kit, real_cupy
from support.sync import until

import towline
from towline import CUDAGuard, DeviceError, DevicePool, TaskGraph, launch


@pytest.fixture
def worker(real_gpu):
    """Launches on one stream of device 0."""
    with DevicePool([0], streams=1) as pool:
        yield launch.options(on=pool)


@pytest.mark.stand_in
def test_an_event_orders_a_task_after_its_callers_work_and_no_later_work(real_gpu, worker, gate):
    def mark():
        return Mark(real_gpu.handle())

    with real_gpu.stream():
        worker(gate.hold)
        before, task, after = mark(), worker(mark), mark()
    gate.open()
    assert before.is_before(task.result()) and not after.is_before(task.result())


@pytest.mark.stand_in
def test_a_task_ends_with_its_stream_and_its_kernels_run_there(real_gpu, worker):
    handle = worker(real_gpu.handle).result()
    with stand_in.held(handle):
        ran = []
        task = worker(lambda: (real_gpu.kernel(), ran.append(stand_in.last_kernel())))
        assert until(lambda: ran) == [(0, handle)] and not task.done()
    task.result()


@pytest.mark.stand_in
def test_events_order_a_graphs_nodes_across_devices(real_gpus):
    def mark(_):
        if not marks:  # so that the host cannot see any node finish
            holding.enter_context(stand_in.held(real_gpus.handle()))
        marks.append(Mark(real_gpus.handle()))

    graph, node, marks = TaskGraph(), None, []
    for device in (0, 1, 0, 1):
        node = graph.options(on="cuda", device=device)(mark, node)
    with ExitStack() as holding:
        run = graph.run(node)
        until(lambda: len(marks) == 4)
    run.result()
    assert all(map(Mark.is_before, marks, marks[1:]))


@dataclass(slots=True)
class Output:
    ids: list
    array: object


WRAPS = {
    "itself": lambda x: x,
    "containers": lambda x: {"a": [x]},
    "a view": lambda x: x[2:],
    "an object": lambda x: Output([*range(10_000)], UserDict(x=x)),
}


@pytest.mark.stand_in
@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_a_results_memory_is_reused_only_after_its_readers_work(real_gpu, worker, gate, wrap):
    def allocate():
        gate.hold()
        return real_gpu.address(real_gpu.kernel()), Mark(real_gpu.handle())

    def produce():
        made = real_gpu.kernel()
        return real_gpu.address(made), wrap(made)

    with real_gpu.stream():
        address, result = worker(produce).result()
        task = worker(allocate)
        gate.reached()
        reading = Mark(real_gpu.handle())
        del result
    gate.open()
    reused, writing = task.result()
    assert reused == address and reading.is_before(writing)


@pytest.mark.stand_in
@pytest.mark.gpu
@pytest.mark.parametrize("real_gpu", ["cupy"], indirect=True)
def test_so_is_cupys_memory_that_leaves_a_task_in_another_way(real_gpu, worker, gate):
    def allocate():
        gate.hold()
        return real_gpu.address(real_gpu.kernel()), Mark(real_gpu.handle())

    holder = SimpleNamespace()
    worker(lambda: setattr(holder, "array", real_gpu.kernel())).result()
    task, address = worker(allocate), real_gpu.address(holder.array)
    gate.reached()
    reading = Mark(real_gpu.handle())
    del holder.array
    gate.open()
    reused, writing = task.result()
    assert reused == address and reading.is_before(writing)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_result_may_die_in_a_cycle_with_its_callers_stream(gpu):
    """The stand-in and the simulation both object to the use of a destroyed stream."""
    cell = gpu.cell()
    with DevicePool([0]) as pool, gpu.stream():
        cycle = [launch.options(on=pool)(gpu.copy, cell).result()]
    cycle.append(cycle)
    result = weakref.ref(cycle[0])
    del cycle, pool
    gc.collect()
    assert result() is None


@pytest.mark.stand_in
def test_many_tasks_and_pools_use_few_streams_and_events(real_gpu):
    def run():
        for _ in range(5):
            with DevicePool([0], streams=1) as pool:
                for _ in range(20):
                    launch.options(on=pool)(real_gpu.kernel).result()
        return stand_in.live("stream") + stand_in.live("event")

    first = run()
    assert run() <= first + 4


@pytest.mark.gpu
def test_a_task_may_set_cupys_allocator():
    cupy = real_cupy()
    own = cupy.cuda.MemoryPool()

    def allocate():
        cupy.cuda.set_allocator(own.malloc)
        return cupy.empty(8)

    try:
        made = launch.options(on="cuda", device=0)(allocate).result()
        assert own.used_bytes() >= made.nbytes
    finally:
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr", "sparse_csc"])
def test_a_result_may_be_a_sparse_tensor(layout):
    torch = kit("torch").torch
    sparse = torch.eye(3).to_sparse(layout=getattr(torch, layout))
    made = launch.options(on="cuda", device=0)(sparse.cuda).result()
    assert made.is_cuda and torch.equal(made.cpu().to_dense(), torch.eye(3))


@pytest.mark.gpu
def test_a_task_follows_the_work_in_its_callers_per_thread_stream(script, monkeypatch):
    real_cupy()
    monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "1")
    script("""
        import towline
        from support import cuda

        gpu = cuda.kit("cupy")
        gpu.handle = lambda: gpu.current_stream().ptr or 2
        cell = gpu.cell()
        for total, on in enumerate(["cuda", "thread"] * 2):
            gpu.slowly_add(cell, 1)
            towline.launch.options(on=on)(gpu.slowly_add, cell, 1).result()
            copy = gpu.copy(cell)
            gpu.current_stream().synchronize()
            assert gpu.peek(copy) == 2 * total + 2, on

        def parts(_):
            return gpu.copy(cell)

        gpu.slowly_add(cell, 1)
        copies = towline.parallel_map(parts, range(20), on="cuda").result()
        assert {*map(gpu.peek, copies)} == {9}
    """)


def test_tasks_neither_mind_nor_spoil_another_threads_graph_capture(real_gpu, worker):
    cell, stream = real_gpu.cell(), real_gpu.stream()
    worker(real_gpu.slowly_add, cell, 1).result()
    with libcuda.capturing(real_gpu.handle(stream)), ThreadPoolExecutor(1) as other:
        other.submit(lambda: worker(real_gpu.slowly_add, cell, 2).result()).result()
    assert worker(real_gpu.peek, cell).result() == 3


def test_a_launch_from_a_capturing_stream_is_refused(real_gpu, worker):
    refused = pytest.raises(DeviceError, match="is capturing a CUDA graph")
    with real_gpu.stream(), libcuda.capturing(real_gpu.handle()), refused:
        worker(int).result()
    assert worker(int).result() == 0


def test_a_passing_error_costs_at_most_one_task(gpu):
    with towline.Runtime({"cuda": DevicePool([0], streams=1)}) as runtime:
        there, cell = launch.options(on="cuda"), gpu.cell()
        gpu.fail_waits(1)
        there(gpu.slowly_add, cell, 1).result()
        assert gpu.peek(cell) == 1
        gpu.fail_waits(2)
        with pytest.raises(DeviceError, match="could not finish its work"):
            there(gpu.slowly_add, cell, 1).result()
        there(gpu.slowly_add, cell, 1).result()
        assert gpu.peek(cell) == 3 and runtime.stats()["cuda"]["failed_devices"] == 0


@pytest.mark.stand_in
def test_a_sticky_error_fails_the_device_for_good(script, real_gpus):
    script(f"""
        import pytest, stand_in, towline
        from support import cuda

        gpu = cuda.kit({real_gpus.name!r})
        with towline.Runtime({{"cuda": towline.DevicePool([0, 1])}}) as runtime:
            for fn in (lambda: stand_in.crash(gpu.handle()), int):
                with pytest.raises(towline.DeviceError, match="ILLEGAL_ADDRESS.*restarts"):
                    towline.launch.options(on="cuda", device=1)(fn).result()
            assert runtime.stats()["cuda"]["failed_devices"] == 1
            assert towline.launch.options(on="cuda")(gpu.current).result() == 0
    """)


@pytest.mark.stand_in
def test_a_worker_process_with_a_failed_device_is_replaced(script, real_gpu):
    script(f"""
        import os, pytest, stand_in, towline
        from support import cuda, libcuda

        def work(crashes):
            gpu = cuda.kit({real_gpu.name!r})
            with towline.CUDAGuard(0):
                if crashes:
                    stand_in.crash(gpu.handle())
                return libcuda.status("cuCtxSynchronize"), os.getpid()

        with towline.ProcessPool(1) as pool:
            tasks = [towline.launch.options(on=pool)(work, n == 2) for n in range(4)]
            statuses, pids = zip(*[task.result() for task in tasks])
        assert statuses == (0, 0, 700, 0) and pids[0] == pids[2] != pids[3]
    """)


def test_a_guard_keeps_the_stream_that_its_task_has_on_another_device(real_gpus):
    with real_gpus.stream():
        mine = real_gpus.handle()
        with CUDAGuard(1):
            assert launch(real_gpus.handle).result() == 0
            assert launch.options(device=0)(real_gpus.handle).result() == mine
        assert real_gpus.handle() == mine


@pytest.mark.gpu
def test_a_result_may_be_a_tensor_that_has_no_storage():
    torch, on_cuda = kit("torch").torch, launch.options(on="cuda")
    weights = on_cuda(lambda: torch.nn.LazyLinear(3, device="cuda").state_dict()).result()
    assert [*weights] == ["weight", "bias"]
    rows = torch.empty(4, 2, device="cuda")
    assert torch.vmap(lambda row: on_cuda(lambda: row).result())(rows).shape == (4, 2)
