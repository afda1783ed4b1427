"""Models, training, CUDA graphs and faults, as applications have them. Kernels must execute."""

import asyncio
import gc
import textwrap

import numpy as np
import pytest
from support.cuda import kit

import towline
from towline import DevicePool, launch

pytestmark = [pytest.mark.gpu, pytest.mark.kernels]
on_cuda = launch.options(on="cuda")


@pytest.fixture
def torch():
    return kit("torch").torch


@pytest.fixture
def cupy():
    return kit("cupy").cupy


@pytest.fixture(params=["cuda", "thread", "process"])
def there(request, processes):
    return launch.options(on=processes if request.param == "process" else request.param)


def network(torch):
    """It uses cuDNN and cuBLAS."""
    nn = torch.nn
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32 * 12 * 12, 64)).cuda().eval()


def pictures(torch, count=16):
    return torch.randn(count, 3, 16, 16, device="cuda")


def test_a_model_gives_the_same_bits_under_each_of_its_callers_modes(torch, there):
    model, x, seen = network(torch), pictures(torch), set()
    modes = [
        torch.no_grad(),
        torch.autocast("cuda"),
        torch.autocast("cuda", torch.bfloat16),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ]
    for mode in modes:
        with torch.inference_mode(), mode:
            here, elsewhere = model(x), there(model, x).result()
        assert elsewhere.dtype == here.dtype and torch.equal(elsewhere, here), mode
        seen.add(here.double().sum().item())
    assert len(seen) >= 3, "the modes must matter"


@pytest.mark.parametrize("on", ["cuda", "thread"])
@pytest.mark.parametrize("parts", ["forward", "backward", "forward backward step"])
@pytest.mark.filterwarnings("error")
def test_training_gives_the_same_weights_wherever_its_parts_run(torch, on, parts):
    def train(parts):
        def do(part, fn, *args):
            return launch.options(on=on)(fn, *args).result() if part in parts else fn(*args)

        model = network(torch).train()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(10):
            optimizer.zero_grad()
            loss = do("forward", model, pictures(torch)).square().mean()
            torch.cuda._sleep(1_000_000)
            do("backward", loss.backward)
            do("step", optimizer.step)
            del loss
        return model.state_dict()

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        torch.testing.assert_close(train(parts), train(""), rtol=0, atol=0)


def test_a_task_draws_from_its_callers_random_generator(torch):
    def draw(call):
        torch.manual_seed(1)
        return torch.cat([call(), torch.rand(99, device="cuda"), call()])

    def rand():
        return torch.rand(99, device="cuda")

    assert torch.equal(draw(lambda: on_cuda(rand).result()), draw(rand))


def test_a_copy_to_pinned_memory_has_arrived_when_its_task_ends(torch):
    def download(x):
        torch.cuda._sleep(50_000_000)
        return (x + 1).to("cpu", non_blocking=True)

    for number in range(3):
        x = torch.full((1000,), number, device="cuda")
        assert on_cuda(download, x).result().tolist() == [number + 1] * 1000


async def test_requests_that_free_and_reuse_memory_never_see_each_others_data(real_gpu):
    gpu = real_gpu

    def make(number):
        return gpu.kernel(2**20) * number

    async def request(number):
        with towline.CUDAStreamGuard(gpu.stream()):
            totals = []
            for _ in range(10):
                made = await there(make, number)
                gpu.slowly_add(cell, 1)  # so that the read is still queued when `made` is freed
                totals.append(made.mean())
                del made
            return {float(total) for total in totals}

    with DevicePool([0], streams=2) as pool:
        there, cell = launch.options(on=pool), gpu.cell()
        assert await asyncio.gather(*map(request, range(6))) == [{n} for n in range(6)]


def test_a_thousand_tasks_leave_no_memory_in_use(real_gpu):
    def in_use():
        gc.collect()
        if real_gpu.name == "torch":
            return real_gpu.torch.cuda.memory_allocated()
        return real_gpu.cupy.get_default_memory_pool().used_bytes()

    before = in_use()
    with DevicePool([0]) as pool:
        for _ in range(1000):
            launch.options(on=pool)(abs, real_gpu.kernel(2**18)).result()
    assert in_use() == before


def test_cupys_libraries_run_on_several_streams_at_once(cupy):
    def solve(seed):
        a = cupy.asarray(np.random.default_rng(seed).random((256, 256)))
        spectrum = cupy.fft.ifft2(cupy.fft.fft2(a)).real
        return cupy.sort(cupy.linalg.solve(spectrum @ a.T + cupy.eye(256), a), axis=None)

    expected = [solve(seed).get() for seed in range(24)]
    with DevicePool([0], streams=4) as pool:
        got = towline.parallel_map(solve, range(24), on=pool, grain=1).result()
    np.testing.assert_allclose([each.get() for each in got], expected, 1e-9, 1e-12)


async def test_a_batched_model_answers_each_call(torch):
    model, sizes = network(torch).double(), []

    @towline.batched(max_size=8, on="cuda")
    def classify(items):
        sizes.append(len(items))
        return list(model(torch.stack(items)))

    with torch.no_grad(), towline.CUDAStreamGuard(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # the batch must wait for its items to be made
        items = pictures(torch, 64).double()
        got = torch.stack(await asyncio.gather(*map(classify, items)))
        torch.testing.assert_close(got, model(items))
    assert max(sizes) > 1 and not got.requires_grad


def test_a_stream_of_items_follows_the_work_that_makes_each(real_gpu):
    def cells():
        for number in range(6):
            real_gpu.slowly_add(cell := real_gpu.cell(), number)
            yield cell

    with real_gpu.stream(), towline.stream(real_gpu.copy, cells(), on="cuda") as copies:
        assert [*map(real_gpu.peek, copies)] == [*range(6)]


def test_a_broadcast_model_runs_in_process_workers(torch, processes):
    model, x = network(torch), pictures(torch)
    shared = towline.broadcast(model)
    with torch.no_grad():
        got = towline.parallel_map(lambda x: shared.get()(x), [x] * 4, on=processes).result()
        assert all(torch.equal(each, model(x)) for each in got)


def test_torch_captures_a_graph_in_one_task_and_replays_it_in_others(torch):
    model, x, graph = network(torch), pictures(torch), torch.cuda.CUDAGraph()

    def capture():
        model(x)
        with torch.cuda.graph(graph):
            return model(x)

    def replay(new):
        x.copy_(new)
        graph.replay()
        return out.clone()

    with torch.no_grad():
        out = on_cuda(capture).result()
        for _ in range(3):
            new = pictures(torch)
            assert torch.equal(on_cuda(replay, new).result(), model(new))


def test_cupy_does_so_too(cupy):
    x = cupy.zeros(8)
    x += 1

    def capture():
        (stream := cupy.cuda.get_current_stream()).begin_capture()
        cupy.add(x, 1, x)
        return stream.end_capture()

    graph = on_cuda(capture).result()
    for _ in range(3):
        on_cuda(graph.launch).result()
    assert x.tolist() == [4] * 8


def test_a_task_that_needs_no_gpu_may_be_launched_during_a_capture(torch):
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    x += 1
    with torch.cuda.graph(graph):
        x += launch(abs, -2).result()
    graph.replay()
    assert x.tolist() == [3] * 8


@pytest.mark.timeout(300)
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_runs_in_tasks(script, torch, mode):
    pytest.importorskip("triton")
    source = f"""
        import torch, towline

        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).cuda()
        compiled = torch.compile(model, mode={mode!r})

        def run(x):
            return compiled(x).clone()

        with torch.no_grad(), towline.DevicePool([0], streams=1) as pool:
            run(torch.randn(8, 64, device="cuda"))
            for on in [pool] * 4 + ["thread"] * 4:
                x = torch.randn(8, 64, device="cuda")
                torch.testing.assert_close(towline.launch.options(on=on)(run, x).result(), model(x))
    """
    script(source, timeout=280)


def test_running_out_of_memory_fails_one_task(real_gpu):
    with towline.Runtime({"cuda": DevicePool([0], streams=1)}) as runtime:
        with pytest.raises(Exception, match=r"(?i)out of memory") as caught:
            on_cuda(real_gpu.kernel, 2**40).result()
        assert type(caught.value).__name__ == "OutOfMemoryError"
        assert float(on_cuda(real_gpu.kernel).result().sum()) == 8
        assert runtime.stats()["cuda"]["failed_devices"] == 0


BAD_INDEX = """
import os, pytest, torch, towline

def look_up(index):
    table = torch.arange(4.0, device="cuda")
    return table[torch.tensor([index], device="cuda")].item(), os.getpid()
"""


def test_a_failed_assertion_in_a_kernel_fails_the_device(script, torch):
    source = """
        there = towline.launch.options(on="cuda")
        for index in (99, 1):
            with pytest.raises(towline.DeviceError, match="CUDA_ERROR_ASSERT.*restarts"):
                there(look_up, index).result()
        assert towline.launch(abs, -1).result() == 1
    """
    script(BAD_INDEX + textwrap.dedent(source))


def test_in_a_process_it_costs_one_task_and_the_worker_is_replaced(script, torch):
    source = """
        with towline.ProcessPool(1) as pool:
            first, bad, last = [towline.launch.options(on=pool)(look_up, i) for i in (1, 99, 2)]
            with pytest.raises(RuntimeError, match="device-side assert"):
                bad.result()
            assert last.result()[0] == 2 and last.result()[1] != first.result()[1]
    """
    script(BAD_INDEX + textwrap.dedent(source))


def test_a_preload_may_ask_torch_whether_there_is_a_gpu(torch, make_processes):
    def preload():
        import torch

        assert torch.cuda.is_available()

    def work():
        import torch

        return torch.ones(3, device="cuda").sum().item()

    assert launch.options(on=make_processes(preload=preload))(work).result() == 3
