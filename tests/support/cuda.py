"""One way for tests to drive simulated devices and real ones, behind towline's back."""

import contextlib

import pytest

from towline.testing import simulated_devices

KINDS = ["simulated", pytest.param("cupy", marks=pytest.mark.gpu)]


class Simulated:
    count = 3

    def __init__(self, simulation):
        self.simulation = simulation
        self.current, self.set = simulation.current, simulation.set
        self.stream, self.current_stream = simulation.stream, simulation.current_stream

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


class Real:
    def __init__(self, cupy):
        self.cupy = cupy
        self.count = cupy.cuda.runtime.getDeviceCount()
        self.current, self.set = cupy.cuda.runtime.getDevice, cupy.cuda.runtime.setDevice
        self.current_stream = cupy.cuda.get_current_stream
        self._add = cupy.RawKernel(
            """extern "C" __global__ void add(long long* cell, long long amount) {
                long long before = *cell, start = clock64();
                while (clock64() - start < 50000000LL) {}
                *cell = before + amount;
            }""",
            "add",
        )

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def cell(self, value=0):
        cell = self.cupy.full(1, value, "int64")
        self.current_stream().synchronize()
        return cell

    def slowly_add(self, cell, amount):
        self._add((1,), (1,), (cell, self.cupy.int64(amount)))

    def copy(self, cell):
        return cell + 0

    def peek(self, cell):
        with cell.device, self.stream():
            return int(cell.get()[0])


def real_cupy():
    cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
    try:
        cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        pytest.skip(f"no CUDA device: {error}")
    return cupy


@contextlib.contextmanager
def devices(kind, at_least=1):
    if kind == "simulated":
        with simulated_devices(Simulated.count) as simulation:
            yield Simulated(simulation)
        return
    real = Real(real_cupy())
    if real.count < at_least:
        pytest.skip(f"needs {at_least} CUDA devices, and there are {real.count}")
    try:
        yield real
    finally:
        real.set(0)


@pytest.fixture(params=KINDS)
def gpu(request):
    """At least one device."""
    with devices(request.param) as kit:
        yield kit


@pytest.fixture(params=KINDS)
def gpus(request):
    """At least two devices."""
    with devices(request.param, 2) as kit:
        yield kit


@pytest.fixture
def sim():
    """Three simulated devices."""
    with simulated_devices(3) as simulation:
        yield simulation
