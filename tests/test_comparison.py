"""Each cell of the README's table of features. Ray's are checked if it is installed."""

import asyncio
import contextlib
import importlib
import inspect
import logging
import multiprocessing
import os
import sys
import threading
from concurrent.futures import Executor, ProcessPoolExecutor
from operator import attrgetter
from pathlib import Path

import pytest
from support import compared, work
from support.leftovers import is_gone
from support.sync import until

import towline

README = (Path(__file__).parent.parent / "README.md").read_text(encoding="utf-8")
HEAD, _, *ROWS = [
    [cell.strip() for cell in line.split("|")[1:-1]]
    for line in README.partition("## Beside other libraries")[2].split("\n\n")[1].splitlines()
]


class Towline:
    def __init__(self, stack):
        self.launch = towline.launch.options(on=stack.enter_context(towline.ProcessPool(2)))
        self.names = towline.__all__

    async def call(self, fn, *args):
        return await self.launch(fn, *args)

    async def first_item(self, fn, *args):
        async with self.launch.iter(fn, *args) as items:
            return await anext(items)


class ToThread:
    def __init__(self, stack):
        self.names = [*inspect.signature(asyncio.to_thread).parameters]

    call = staticmethod(asyncio.to_thread)

    async def first_item(self, fn, *args):
        return next(await self.call(fn, *args))


class Processes(ToThread):
    def __init__(self, stack):
        self.pool = stack.enter_context(
            ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
        )
        self.names = [name for name in dir(self.pool) if name[0] != "_"]
        assert {*self.names} - {*dir(Executor)} <= {"terminate_workers", "kill_workers"}

    async def call(self, fn, *args):
        return await asyncio.wrap_future(self.pool.submit(fn, *args))


class Ray:
    def __init__(self, stack):
        self.ray = ray = pytest.importorskip("ray")
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        ray.init(num_cpus=2, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1")
        stack.callback(ray.shutdown)
        self.names = []
        for name in "serve.batch", "data.Dataset.map_batches", "cluster_utils.Cluster", "actor":
            importlib.import_module(f"ray.{name.partition('.')[0]}")
            self.names += [name] * bool(attrgetter(name)(ray))

    async def call(self, fn, *args):
        reference = self.ray.remote(fn).remote(*args)
        try:
            return await reference
        except asyncio.CancelledError:
            self.ray.cancel(reference)
            raise

    async def first_item(self, fn, *args):
        return await (await anext(self.ray.remote(fn).remote(*args)))


LIBRARIES = dict(zip(HEAD[1:], [Towline, ToThread, Processes, Ray], strict=True))


async def variables(library, gate):
    with work.bound(work.request, "r1"):
        return await library.call(compared.request) == "r1"


async def grad_mode(library, gate):
    with pytest.importorskip("torch").no_grad():
        return not await library.call(compared.is_grad_enabled)


async def log_records(library, gate):
    handler, records = logging.Handler(), []
    handler.emit = records.append
    logging.getLogger("compared").addHandler(handler)
    await library.call(compared.warn)
    logging.getLogger("compared").removeHandler(handler)
    return bool(records)


async def a_lambda(library, gate):
    try:
        return await library.call(lambda: os.getpid()) != os.getpid()
    except Exception as error:
        assert "local object" in str(error)
        return False


async def cancelling(library, gate):
    task = asyncio.create_task(library.call(compared.hold, gate))
    await gate.async_reached()
    task.cancel()
    await asyncio.wait([task])
    if isinstance(library, Towline | Ray):
        return until(lambda: "stopped" in gate.marks or is_gone(int(gate.marks[0])))
    gate.open()  # and it goes on to its end
    return not until(lambda: "ended" in gate.marks)


async def a_crash(library, gate):
    if await library.call(compared.pid) == os.getpid():  # it would take this process with it
        return False
    other = asyncio.create_task(library.call(compared.hold, gate))
    await gate.async_reached()
    with pytest.raises(Exception, match=r"(?i)died|terminated|lost"):
        await library.call(compared.crash)
    gate.open()
    return await asyncio.gather(other, return_exceptions=True) == [None]


async def a_generator(library, gate):
    try:
        where = await library.first_item(compared.places, gate)
    except TypeError as error:
        assert "cannot pickle 'generator'" in str(error)
        return False
    return where != (os.getpid(), threading.get_native_id())


def named(*names):
    async def is_offered(library, gate):
        return any(name in library.names for name in names)

    return is_offered


CHECKS = [variables, grad_mode, log_records, a_lambda, cancelling, a_crash, a_generator]
CHECKS += [named("batched", "serve.batch"), named("stream", "data.Dataset.map_batches")]
CHECKS += [named("DaskPool", "cluster_utils.Cluster"), named("actor", "Actor")]


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_column(name, make_gate):
    async def column(library):
        found = {}
        # The crash is last, since it may leave nothing to run the others.
        for row, check in sorted(zip(ROWS, CHECKS, strict=True), key=lambda it: it[1] is a_crash):
            found[row[0]] = bool(await check(library, gate := make_gate()))
            gate.open()
        return found

    with contextlib.ExitStack() as stack:
        found = asyncio.run(column(LIBRARIES[name](stack)))
    assert found == {row[0]: row[HEAD.index(name)].startswith("yes") for row in ROWS}
