"""CUDA nodes: events between streams, and copies between devices."""

import numpy as np
import pytest
from support import work
from support.sync import until

import towline
from towline import CUDAGuard, DeviceError, TaskGraph
from towline.kernels import DispatchKey, define_op


def adder(gpu):
    @define_op
    def add(cell, amount): ...

    @add.impl(DispatchKey.CUDA)
    def _(cell, amount):
        out = gpu.copy(cell)
        gpu.slowly_add(out, amount)
        return out

    return add


def test_operators_on_cuda_arrays_are_ordered_across_streams(gpu):
    graph, add = TaskGraph(), adder(gpu)
    stem = graph.add(add, graph.input("x"), 1)
    tips = []
    for amount in (10, 20, 30):
        tips.append(stem)
        for _ in range(8):
            tips[-1] = graph.add(add, tips[-1], amount)
    host = graph.add(gpu.peek, tips[0])
    *cells, seen = graph.run([*tips, host], x=gpu.cell()).result()
    assert [gpu.peek(cell) for cell in cells] == [81, 161, 241] and seen == 81


def test_the_host_does_not_wait_between_cuda_nodes(sim, gate):
    streams, order = set(), []

    def kernel(label, _=None):
        streams.add(sim.current_stream())
        sim.current_stream().enqueue(gate.hold if label == 0 else order.append, label)
        queued.append(label)

    graph, node, queued = TaskGraph(), None, []
    for label in range(6):
        node = graph.options(on="cuda", device=label % 2)(kernel, label, node)
    task = graph.run(graph.add(lambda _: order.copy(), node))
    until(lambda: len(queued) == 6)
    assert order == [] and not task.done() and len(streams) > 1
    gate.open()
    assert task.result() == [1, 2, 3, 4, 5]


def test_a_value_that_crosses_devices_is_copied(gpus):
    graph, add = TaskGraph(), adder(gpus)
    first = graph.add(add, graph.input("x"), 1)
    second = graph.options(device=1)(add, first, 2)
    third = graph.options(on="cuda")(lambda a, b: (gpus.current(), gpus.copy(b)), first, second)
    cell, (device, copy) = graph.run([second, third], x=gpus.cell()).result()
    assert towline.guards.cuda.devices.device_of(cell) == 1 and gpus.peek(cell) == 3
    assert device == towline.guards.cuda.devices.device_of(copy) == 0 and gpus.peek(copy) == 3


def test_an_operator_that_is_sent_to_a_device_gets_host_arrays_there(sim):
    @define_op
    def where(x): ...

    where.impl(DispatchKey.CUDA, lambda x: (x.device_id, x.data.tolist()))
    graph = TaskGraph()
    with CUDAGuard(2):
        assert graph.run(graph.options(on="cuda")(where, np.ones(1))).result() == (2, [1])


def test_a_fault_in_a_kernel_fails_the_run_and_names_a_node(sim):
    graph = TaskGraph()
    bad = graph.options(on="cuda", name="bad")(lambda: sim.current_stream().enqueue(work.fail))
    with pytest.raises(DeviceError, match="has failed") as caught:
        graph.run(graph.add(pytest.fail, bad)).result()
    assert "node 'bad'" in work.notes(caught.value)
