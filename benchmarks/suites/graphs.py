"""Calling an operator, and running graphs."""

import asyncio
import operator
import time
import tracemalloc
from functools import partial

import numpy as np
from rows import OURS, Bench, Contenders, Row, Sample, faster, within
from trials import MS, NS, US, check, timed

import towline
from towline.kernels import DispatchKey, define_op

DASK = "Dask's threads"
SMALL = "10,000 nodes"


async def operator_call(bench: Bench) -> Contenders:
    import torch

    def same(x):
        return x

    ours = define_op(same)
    ours.impl(DispatchKey.CPU, same)
    library = torch.library.Library("bench", "DEF")
    library.define("same(Tensor x) -> Tensor")
    library.impl("same", same, "CPU")
    bench.stack.callback(library._destroy)
    count = bench.size(20_000)

    async def trial(op, x) -> Sample:
        start = time.perf_counter()
        for _ in range(count):
            got = op(x)
        elapsed = time.perf_counter() - start
        check(got is x, True)
        return Sample(elapsed * NS / count)

    return {
        OURS: partial(trial, ours, np.ones(4)),
        "towline, with a tensor": partial(trial, ours, torch.ones(4)),
        "torch.library": partial(trial, torch.ops.bench.same.default, torch.ones(4)),
    }


def count_of(*values: int) -> int:
    return len(values)


def our_graph(shape: str, size: int):
    graph = towline.TaskGraph()
    node = graph.add(int, size - 1)
    if shape == "chain":
        for _ in range(size - 1):
            node = graph.add(operator.pos, node)
    else:
        node = graph.add(count_of, node, *[graph.add(operator.pos, node) for _ in range(size - 2)])
    return timed(partial(graph.run, node), size - 1, US / size)


async def trivial(shape: str, bench: Bench) -> Contenders:
    import dask.threaded
    from dask.task_spec import Task, TaskRef

    size = bench.size(10_000)
    tasks = {"n0": Task("n0", int, size - 1)}
    for i in range(1, size):
        source = TaskRef(f"n{i - 1}" if shape == "chain" else "n0")
        tasks[f"n{i}"] = Task(f"n{i}", operator.pos, source)
    last = f"n{size - 1}"
    if shape == "fan":
        tasks[last] = Task(last, count_of, *[TaskRef(f"n{i}") for i in range(size - 1)])
    theirs = partial(asyncio.to_thread, dask.threaded.get, tasks, last)
    return {OURS: our_graph(shape, size), DASK: timed(theirs, size - 1, US / size)}


async def scaling(shape: str, bench: Bench) -> Contenders:
    return {OURS: our_graph(shape, bench.size(1_000_000)), SMALL: our_graph(shape, 10_000)}


def array_work(bench: Bench):
    import dask.array as da

    x = da.random.default_rng(0).normal(size=(bench.size(8000), 2000), chunks=(500, 500))
    total = ((x - x.mean(axis=1, keepdims=True)) ** 2).map_overlap(np.sqrt, 1).std(axis=0).sum()
    schedulers = {OURS: towline.dask_get, DASK: "threads"}
    return total.compute(), {n: partial(total.compute, scheduler=s) for n, s in schedulers.items()}


async def array_time(bench: Bench) -> Contenders:
    expected, computes = array_work(bench)
    return {n: timed(partial(asyncio.to_thread, c), expected, MS) for n, c in computes.items()}


async def array_memory(bench: Bench) -> Contenders:
    expected, computes = array_work(bench)

    async def trial(compute) -> Sample:
        tracemalloc.start()
        try:
            check(await asyncio.to_thread(compute), expected)
            return Sample(tracemalloc.get_traced_memory()[1] / 1e6)
        finally:
            tracemalloc.stop()

    return {name: partial(trial, compute) for name, compute in computes.items()}


ROWS = [
    Row(
        "operator",
        "calling an operator with one array",
        "ns",
        operator_call,
        (faster(1),),
        ("towline, with a tensor",),
    ),
    *[
        Row(shape, f"a {shape} of {SMALL}", "µs a node", partial(trivial, shape), (faster(20),))
        for shape in ("chain", "fan")
    ],
    *[
        Row(
            f"{shape}-million",
            f"a {shape} of a million nodes",
            "µs a node",
            partial(scaling, shape),
            (within(1.5, SMALL),),
            (SMALL,),
        )
        for shape in ("chain", "fan")
    ],
    Row("dask-array", "Dask array work through `dask_get`", "ms", array_time, (faster(1),)),
    Row("dask-memory", "its peak memory", "MB", array_memory, (within(1.2, DASK),)),
]
