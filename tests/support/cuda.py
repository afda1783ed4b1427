"""One way for tests to drive simulated devices, CuPy and torch, behind towline's back."""

import contextlib
import importlib.util
import sys

import pytest
import stand_in

from towline.testing import simulated_devices

LIBRARIES = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch")]
KINDS = ["simulated", *LIBRARIES]
# As if marked `kernels`. The marker would change their text, which a release has pinned.
NEED_KERNELS = {
    "test_a_real_illegal_access_becomes_a_device_error",
    "test_a_results_memory_is_not_reused_while_its_consumer_reads_it",
    "test_torch_follows_the_stream_of_a_guard_and_of_a_worker",
    "test_random_programs_and_every_schedule_are_right_on_a_gpu",
    "test_a_fused_kernel_runs_on_its_tasks_stream",
}


class Simulated:
    count = 3

    def __init__(self, simulation):
        self.simulation = simulation
        self.current, self.set = simulation.current, simulation.set
        self.stream, self.current_stream = simulation.stream, simulation.current_stream
        self.fail_waits = simulation.fail_waits

    def cell(self, value=0):
        return self.simulation.array(value)

    def slowly_add(self, cell, amount):
        """Queue `cell += amount` on the current stream, behind other work."""

        def add():
            before = cell.data
            sum(range(200_000))
            cell.data = before + amount

        self.current_stream().enqueue(add)

    def copy(self, cell):
        out = self.cell(None)
        self.current_stream().enqueue(lambda: setattr(out, "data", cell.data))
        return out

    def peek(self, cell):
        """The value right now, with no wait for any stream."""
        return cell.data

    def device_of(self, cell):
        return cell.device_id


class Real:
    """Only `kernel` and `slowly_add` launch kernels, so the rest works on the stand-in too."""

    def __reduce__(self):
        return type(self), ()

    def fail_waits(self, count):
        if not stand_in.IS_ON:
            pytest.skip("needs the stand-in driver: make test-cuda")
        for _ in range(count):
            stand_in.fail_wait(900)  # as while another thread captures a graph


class CuPy(Real):
    name = "cupy"
    ADD = """extern "C" __global__ void add(long long* cell, long long amount) {
        long long before = *cell, start = clock64();
        while (clock64() - start < 50000000LL) {}
        *cell = before + amount;
    }"""

    def __init__(self):
        import cupy

        self.cupy = cupy
        self.count = cupy.cuda.runtime.getDeviceCount()
        self.current, self.set = cupy.cuda.runtime.getDevice, cupy.cuda.runtime.setDevice
        self.current_stream = cupy.cuda.get_current_stream
        self._add = cupy.RawKernel(self.ADD, "add")

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def handle(self, stream=None):
        return (stream or self.current_stream()).ptr

    def cell(self, value=0):
        cell = self.cupy.asarray([value], "int64")
        self.current_stream().synchronize()
        return cell

    def kernel(self, size=8):
        """A new array on the current device, which a kernel fills."""
        return self.cupy.ones(size)

    def slowly_add(self, cell, amount):
        if stand_in.IS_ON:
            stand_in.slowly_add(self.handle(), self.address(cell), amount)
        else:
            self._add((1,), (1,), (cell, self.cupy.int64(amount)))

    def copy(self, cell):
        out = self.cupy.empty_like(cell)
        out.data.copy_from_device_async(cell.data, cell.nbytes)
        return out

    def peek(self, cell):
        with cell.device, self.stream():
            return int(cell.get()[0])

    def device_of(self, cell):
        return cell.device.id

    def address(self, cell):
        return cell.data.ptr


class Torch(Real):
    name = "torch"

    def __init__(self):
        import torch

        torch.cuda.init()
        self.torch, self.count = torch, torch.cuda.device_count()
        self.current, self.set = torch.cuda.current_device, torch.cuda.set_device
        self.current_stream = torch.cuda.current_stream

    def stream(self):
        cuda = self.torch.cuda

        class Stream(cuda.Stream):  # torch 2.4's is no `with` block
            def __enter__(self):
                self.block = cuda.stream(self)
                self.block.__enter__()

            def __exit__(self, *error):
                self.block.__exit__(*error)

        return Stream()

    def handle(self, stream=None):
        return (stream or self.current_stream()).cuda_stream

    def cell(self, value=0):
        return self.torch.tensor([value], device="cuda")

    def kernel(self, size=8):
        return self.torch.ones(size, device="cuda")

    def slowly_add(self, cell, amount):
        if stand_in.IS_ON:
            stand_in.slowly_add(self.handle(), self.address(cell), amount)
        else:
            self.torch.cuda._sleep(50_000_000)
            cell += amount

    def copy(self, cell):
        return cell.clone()

    def peek(self, cell):
        with self.torch.cuda.device(cell.device), self.stream():
            return cell.item()

    def device_of(self, cell):
        return cell.device.index

    def address(self, cell):
        return cell.data_ptr()


def kit(name, at_least=1):
    """Skips the test if the library or the devices are missing."""
    if not (sys.modules.get(name) or importlib.util.find_spec(name)):
        pytest.skip(f"{name} is not installed")
    try:
        made = {"cupy": CuPy, "torch": Torch}[name]()
    except Exception as error:
        if stand_in.IS_ON:
            raise
        pytest.skip(f"{name} has no CUDA device: {error}")
    if made.count < at_least:
        pytest.skip(f"needs {at_least} CUDA devices, and there are {made.count}")
    return made


def real_cupy():
    return kit("cupy").cupy


@contextlib.contextmanager
def devices(kind, at_least=1):
    if kind == "simulated":
        with simulated_devices(Simulated.count) as simulation:
            yield Simulated(simulation)
        return
    real = kit(kind, at_least)
    for other in ("cupy", "torch") if stand_in.IS_ON else ():  # each test sees the same libraries
        with contextlib.suppress(pytest.skip.Exception):
            kit(other)
    try:
        yield real
    finally:
        real.set(0)


@pytest.fixture(params=KINDS)
def gpu(request):
    """At least one device."""
    with devices(request.param) as made:
        yield made


@pytest.fixture(params=KINDS)
def gpus(request):
    """At least two devices."""
    with devices(request.param, 2) as made:
        yield made


@pytest.fixture(params=LIBRARIES)
def real_gpus(request):
    """CuPy and torch in turn, with at least two devices."""
    with devices(request.param, 2) as made:
        yield made


@pytest.fixture(params=LIBRARIES)
def real_gpu(request):
    """CuPy and torch in turn, with at least one device."""
    with devices(request.param) as made:
        yield made


@pytest.fixture
def sim():
    """Three simulated devices."""
    with simulated_devices(3) as simulation:
        yield simulation


@pytest.fixture(autouse=True)
def stand_in_rules(request):
    """Skips what cannot run on the driver at hand, and fails a test that has misused it."""
    node = request.node
    if node.get_closest_marker("stand_in") and not stand_in.IS_ON:
        pytest.skip("needs the stand-in driver: make test-cuda")
    needs_kernels = getattr(node, "originalname", "") in NEED_KERNELS
    if stand_in.IS_ON and (needs_kernels or node.get_closest_marker("kernels")):
        pytest.skip("needs kernels to execute: make test-gpu")
    yield
    assert not stand_in.IS_ON or stand_in.take_mistakes() == []
