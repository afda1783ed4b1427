"""Fixtures: every event loop, every pool, gates, and fresh interpreters."""

import asyncio
import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from support import cluster
from support.cuda import gpu, gpus, real_gpu, real_gpus, sim, stand_in_rules  # noqa: F401
from support.sync import Gate

import towline
from towline.testing import simulated_devices

# A pool listed here runs the whole shared suite. Nothing is killed unless a test asks for it,
# so a slow machine cannot turn a cooperative cancellation into a kill.
POOLS = {
    "thread": lambda size, **options: towline.ThreadPool(size, **options),
    "process": lambda size, **options: towline.ProcessPool(size, **{"kill_after": None, **options}),
}


def pytest_collection_modifyitems(items):
    """The shared cluster's threads and sockets come and go, so leak checks must run before it."""

    def uses_cluster(item):
        params = getattr(getattr(item, "callspec", None), "params", {})
        return params.get("pool") == "dask" or "remote" in item.fixturenames

    items.sort(key=uses_cluster)


@pytest.fixture(params=["asyncio", "uvloop", "trio"])
def run(request):
    """`run(main)` runs an async function to its end, on each event loop in turn."""
    library = pytest.importorskip(request.param)
    if request.param == "trio":
        return library.run

    def run_main(main):
        with asyncio.Runner(loop_factory=library.new_event_loop) as runner:
            return runner.run(main())

    return run_main


@pytest.fixture(params=list(POOLS))
def kind(request):
    """The name of each kind of pool in turn."""
    return request.param


@pytest.fixture(scope="session")
def warm_pool():
    """`warm_pool(kind)` is a pool of two workers that all tests share."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def make(kind):
            if kind == "dask":
                return stack.enter_context(towline.DaskPool(stack.enter_context(cluster.client())))
            return stack.enter_context(POOLS[kind](2))

        yield make


@pytest.fixture(params=[*POOLS, "cuda", "dask"])
def pool(request, warm_pool):
    """Each shared pool in turn. A test that harms or counts workers uses `make_pool`."""
    if request.param != "cuda":
        yield warm_pool(request.param)
        return
    with simulated_devices(1):
        made = towline.DevicePool(streams=2)
        yield made
        made.shutdown(wait=False)


@pytest.fixture
def local_pool(kind, warm_pool):
    """Each shared pool of this machine, for what a cluster does not promise."""
    return warm_pool(kind)


@pytest.fixture
def processes(warm_pool):
    """The shared process pool."""
    return warm_pool("process")


@pytest.fixture
def gates():
    """This test's gates, which open when it ends, so that a failure leaves no worker held."""
    made = []
    yield made
    for gate in made:
        gate.open()


@pytest.fixture
def make_gate(gates, tmp_path):
    def make():
        gates.append(Gate(tempfile.mkdtemp(dir=tmp_path)))
        return gates[-1]

    return make


@pytest.fixture
def gate(make_gate):
    return make_gate()


@pytest.fixture
def pool_factory(gates):
    """`pool_factory(kind, size, **options)` makes a pool that is shut down after the test."""
    made = []

    def make(kind, size=1, **options):
        made.append(POOLS[kind](size, **options))
        return made[-1]

    yield make
    for gate in gates:
        gate.open()
    for pool in made:
        pool.shutdown(cancel_futures=True)


@pytest.fixture
def make_pool(kind, pool_factory):
    """`make_pool(size=1, **options)` makes a new pool, of each kind in turn."""
    return functools.partial(pool_factory, kind)


@pytest.fixture
def make_processes(pool_factory):
    """`make_processes(size=1, **options)` makes a new process pool."""
    return functools.partial(pool_factory, "process")


@pytest.fixture
def script(tmp_path):
    """`script(source)` runs as `__main__` of a fresh interpreter, in `tmp_path`.

    It checks the exit status and returns the `CompletedProcess`. The script can import `support`.
    """
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))

    def run_script(source, *, returncode=0, timeout=60, from_file=True):
        source = textwrap.dedent(source)
        (tmp_path / "script.py").write_text(source)
        command = [sys.executable, *(["script.py"] if from_file else ["-c", source])]
        # Files, not pipes: a worker that wrongly outlived the script would hold a pipe open.
        out, err = tmp_path / "stdout.txt", tmp_path / "stderr.txt"
        with out.open("w") as stdout, err.open("w") as stderr:
            child = subprocess.Popen(
                command,
                cwd=tmp_path,
                env={**os.environ, "PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            child.wait(timeout)
        except subprocess.TimeoutExpired:
            pytest.fail(f"the script hung:\n{out.read_text()}{err.read_text()}")
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        done = subprocess.CompletedProcess(
            command, child.returncode, out.read_text(), err.read_text()
        )
        assert done.returncode == returncode, done.stdout + done.stderr
        return done

    return run_script
