"""Building and running task graphs."""

import collections
import operator
import os
import random
import threading
import weakref
from xml.etree import ElementTree

import anyio
import numpy as np
import pytest
from support import operators, work

import towline
from towline import TaskGraph
from towline.kernels import DispatchKey, MetaArray, define_op

Pair = collections.namedtuple("Pair", "left right")


def test_a_graph_is_built_once_and_run_many_times_at_once(run, pool):
    async def halve(x):
        await anyio.sleep(0)
        return x / 2

    graph = TaskGraph()
    x = graph.input("x")
    scaled = graph.add(operators.scale, x, factor=4)
    total = graph.options(on=pool)(sum, [scaled, graph.add(halve, x)])

    async def main():
        runs = [graph.run([total, x], x=n) for n in range(20)]
        return [await task for task in runs], await graph.run(scaled, x=1)

    assert run(main) == ([[4.5 * n, n] for n in range(20)], 4)


def test_edges_are_found_in_lists_tuples_and_dicts():
    graph, constant = TaskGraph(), [1, 2]
    a = graph.add(int, "7")
    inside = {"list": [a, (a,)], "pair": Pair(a, 0), "ordered": collections.OrderedDict(k=a)}
    result = graph.run(graph.add(dict, inside, constant=constant)).result()
    assert result == {"list": [7, (7,)], "pair": (7, 0), "ordered": {"k": 7}, "constant": [1, 2]}
    assert result["constant"] is constant and result["pair"].left == 7 and inside["list"][0] is a


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_match_a_serial_run_and_run_only_what_is_needed_once(seed, processes):
    rng, graph, ran = random.Random(seed), TaskGraph(), []

    def mix(label, *values):
        ran.append(label)
        return hash((label, *values))

    nodes, values, needs, local = [], [], [], set()
    for label in range(200):
        picks = rng.choices(range(label), k=rng.randint(0, 3)) if label else []
        after = rng.choices(range(label), k=1) if label and rng.random() < 0.1 else []
        on = rng.choices([None, "thread", processes], [8, 1, 1])[0]
        add = graph.options(on=on, after=[nodes[i] for i in after])
        if on is processes:
            nodes.append(add(hash, (label, *[nodes[i] for i in picks])))
        else:
            nodes.append(add(mix, label, *[nodes[i] for i in picks]))
            local.add(label)
        values.append(hash((label, *[values[i] for i in picks])))
        needs.append({label}.union(*[needs[i] for i in picks + after]))
    wanted = rng.sample(range(200), 30)
    assert graph.run([nodes[i] for i in wanted]).result() == [values[i] for i in wanted]
    assert sorted(ran) == sorted(set().union(*[needs[i] for i in wanted]) & local)
    assert all(ran.index(i) <= ran.index(j) for j in ran for i in needs[j] & local)


class Value:
    alive = weakref.WeakSet()  # noqa: RUF012
    most = 0

    def __init__(self, *inputs):
        Value.alive.add(self)
        Value.most = max(Value.most, len(Value.alive))


def test_intermediates_are_freed_and_the_order_keeps_few_alive():
    graph = TaskGraph()
    level = [graph.add(Value) for _ in range(256)]
    while len(level) > 1:
        level = [graph.add(Value, *level[i : i + 2]) for i in range(0, len(level), 2)]
    total = level[0]
    for _ in range(50):  # the deep side of each must go first, though it is the second argument
        total = graph.add(Value, graph.add(Value), total)
    with towline.Runtime({"thread": towline.ThreadPool(1)}):
        result = graph.run(total).result()
    assert list(Value.alive) == [result] and Value.most <= 10


def test_independent_nodes_that_block_all_get_a_thread():
    graph, barrier = TaskGraph(), threading.Barrier(12, timeout=20)
    assert sorted(graph.run([graph.add(barrier.wait) for _ in range(12)]).result()) == [*range(12)]


def test_each_node_has_the_state_of_the_run_and_not_of_the_node_before(sim):
    def meddle(_=None):
        seen = work.request.get(), sim.current()
        work.request.set("meddled")
        sim.set(2)
        return seen

    graph = TaskGraph()
    first = graph.add(meddle)
    nodes = [first, graph.add(meddle, first), graph.options(priority=1)(meddle, first)]
    with work.bound(work.request, "r1"), towline.CUDAGuard(1):
        task = graph.run(nodes)
    assert task.result() == [("r1", 1)] * 3


def test_a_failure_names_the_node_and_cancels_what_is_left(pool, gate):
    def explode():
        gate.reached()
        raise KeyError("boom")

    graph = TaskGraph()
    slow = graph.options(on=pool)(work.until_cancelled, gate)
    bad = graph.options(name="exploder")(explode)
    with pytest.raises(KeyError) as caught:
        graph.run([graph.add(gate.mark, slow), graph.add(gate.mark, bad)]).result()
    assert "On node 'exploder' (number 1, added at" in work.notes(caught.value)
    assert "mark" not in gate.marks and len(gate.marks) <= 2


def test_cancelling_a_run_stops_it_between_nodes(gate):
    graph = TaskGraph()
    task = graph.run(graph.add(gate.mark, graph.add(gate.hold)))
    gate.reached()
    assert task.cancel() and not task.done()
    gate.open()
    with pytest.raises(towline.TaskCancelled):
        task.result()
    assert gate.marks == ["held"]


def test_a_node_keeps_its_own_timeout(make_processes, gate):
    graph = TaskGraph()
    node = graph.options(on=make_processes(kill_after=0), timeout=0.05)(gate.hold)
    with pytest.raises(TimeoutError) as caught:
        graph.run(node).result()
    assert "On node 'Gate.hold'" in work.notes(caught.value)


def test_mistakes_are_refused_before_anything_runs(gate):
    graph, other = TaskGraph(), TaskGraph()
    x, foreign = graph.input("x"), other.input("y")
    node = graph.add(gate.mark, x)
    lost = graph.options(on="nowhere")(int, node)
    for attempt, message in [
        (lambda: graph.run(node), "needs a value for 'x'"),
        (lambda: graph.run(node, x=1, z=2), "no input 'z'; its inputs are: 'x'"),
        (lambda: graph.run([node, foreign], x=1), "belongs to another graph"),
        (lambda: graph.run("x", x=1), "must be nodes"),
        (lambda: graph.run(lost, x=1), "unknown pool 'nowhere'"),
        (lambda: graph.add(int, {"deep": [foreign]}), "belongs to another graph"),
        (lambda: graph.options(after=[foreign]), "belongs to another graph"),
        (lambda: graph.input("x"), "already has an input"),
        (lambda: graph.add(3), "must be callable"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()
    assert gate.marks == [] and graph.run([]).result() == []


def test_a_chain_of_100_000_nodes_works():
    graph = TaskGraph()
    node = graph.input("x")
    for _ in range(100_000):
        node = graph.add(operator.add, node, 1)
    assert graph.run(node, x=0).result() == 100_000


def test_graphs_nest_on_a_pool_of_one():
    inner, outer = TaskGraph(), TaskGraph()
    leaf = inner.add(abs, inner.input("x"))
    nodes = [outer.add(lambda n: inner.run(leaf, x=n).result(), -n) for n in range(4)]
    with towline.Runtime({"thread": towline.ThreadPool(1)}):
        assert outer.run(nodes).result(20) == [0, 1, 2, 3]


@define_op
def matmul(a, b): ...


matmul.impl(DispatchKey.CPU, np.matmul)


@matmul.impl(DispatchKey.Meta)
def _(a, b):
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"cannot multiply {a.shape} by {b.shape}")
    return MetaArray((a.shape[0], b.shape[1]), a.dtype)


def test_shapes_are_checked_before_anything_runs(gate):
    graph = TaskGraph()
    hidden = graph.add(matmul, graph.input("x"), np.ones((3, 4)))
    out = graph.options(after=[graph.add(gate.mark)])(matmul, hidden, graph.input("w"))
    batch = MetaArray(("batch", 3))
    checked = graph.check([out, graph.add(len, out)], x=batch, w=MetaArray((4, "classes")))
    assert checked == [MetaArray(("batch", "classes")), None]
    with pytest.raises(ValueError, match=r"cannot multiply \(2, 4\) by \(5, 1\)") as caught:
        graph.run(out, x=np.ones((2, 3)), w=np.ones((5, 1)))
    assert "node 'matmul' (number 4" in work.notes(caught.value) and gate.marks == []
    assert graph.run(out, x=np.ones((2, 3)), w=np.ones((4, 1))).result().tolist() == [[12], [12]]


def test_nodes_show_in_progress_and_in_a_profile(processes):
    graph, steps = TaskGraph(), []
    node = graph.options(name="first")(int, graph.input("x"))
    node = graph.options(on=processes, name="second", after=node)(operators.pid)
    with towline.profile() as profile:
        pid = graph.run(node, x=1, progress=lambda *step: steps.append(step)).result()
    assert pid != os.getpid() and steps == [(1, 2), (2, 2)]
    assert all(name in profile.table() for name in ("first", "second", "pid"))


def test_labels_stay_text_in_both_drawings():
    graph, hostile = TaskGraph(), '"]\nclick n0 <script>&`x`'
    x = graph.input(hostile)
    doubled = graph.add(operators.scale, x)
    graph.options(on="process", after=[doubled])(len, [x])
    first, label, *rest = graph.to_mermaid().splitlines()
    assert first == "flowchart TD" and label.count('"') == 2 and not set(label) & set("<>&`")
    assert [line.strip() for line in rest] == [
        *['n1["scale"]', 'n2["len on process"]'],
        *["n0 --> n1", "n0 --> n2", "n1 -.-> n2"],
    ]
    picture = ElementTree.fromstring(graph._repr_svg_())
    texts = [element.text for element in picture if element.tag.endswith("text")]
    assert texts == [hostile.replace("\n", " "), "scale", "len on process"]
    assert sum(element.tag.endswith("path") for element in picture) == 3


def test_a_failure_ends_a_process_node_that_ignores_it(make_processes, gate):
    graph = TaskGraph()
    hung = graph.options(on=make_processes(kill_after=0))(gate.hold)
    with pytest.raises(ZeroDivisionError):
        graph.run([hung, graph.add(lambda: gate.reached() / 0)]).result(10)
