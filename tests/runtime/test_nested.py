"""Arguments that nest in lists, tuples, dicts and slices."""

import collections
import time

import numpy as np
import pytest

import towline
from towline.containers import leaves, map_leaves
from towline.kernels import DispatchKey, define_op

Pair = collections.namedtuple("Pair", "left right")


class Point(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


class Row(list):
    def __init__(self, x, y):
        super().__init__([x, y])


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


MAKERS = [Pair, Point, Row, slice, lambda x, y: {"k": [x, (y,)]}, lambda x, y: Frozen(x=x, y=y)]
MAKERS += [lambda x, y: collections.defaultdict(int, x=x, y=y)]


@pytest.mark.parametrize("make", MAKERS)
def test_each_container_keeps_its_type_and_order(make):
    seen = []
    mapped = map_leaves(make(1, 2), lambda leaf: seen.append(leaf) or (leaf and -leaf))
    assert type(mapped) is type(make(1, 2)) and mapped == make(-1, -2)
    assert seen == leaves(make(1, 2))


def test_a_subclass_is_copied_only_if_it_changes():
    row, date = Row(1, 2), time.gmtime(0)
    assert map_leaves(row, lambda leaf: leaf) is row
    assert map_leaves(date, lambda leaf: leaf + 1).tm_year == 1971


def test_fresh_copies_lists_and_dicts_that_do_not_change():
    value = ([1], {"k": Row(1, 2)})
    assert map_leaves(value, abs) is value
    copied = map_leaves(value, abs, fresh=True)
    assert copied == value and copied[0] is not value[0] and copied[1]["k"] is not value[1]["k"]


def test_a_container_may_hold_itself():
    ring = [1]
    ring.append(ring)
    assert len(leaves(ring)) == 2 and map_leaves(ring, lambda leaf: leaf) is ring


def test_a_node_may_be_in_a_slice_but_not_in_a_set():
    graph = towline.TaskGraph()
    two = graph.add(int, "2")
    assert graph.run(graph.add("abc".__getitem__, slice(two))).result() == "ab"
    with pytest.raises(TypeError, match="a set cannot hold a node"):
        graph.add(len, [{two}])


def test_the_copy_to_the_cpu_reaches_into_a_named_tuple(sim):
    op = define_op(lambda pair: ...)
    op.impl(DispatchKey.CPU, lambda pair: type(pair.left))
    with towline.include_keys(DispatchKey.CopyToCPU):
        assert op(Pair(sim.array(np.ones(2)), 0)) is np.ndarray


def test_gradients_reach_into_a_named_tuple():
    torch = pytest.importorskip("torch")
    op = define_op(lambda pair, shape: ...)
    op.impl(DispatchKey.CPU, lambda pair, shape: pair.left * pair.right)
    op.backward(lambda grad, pair, shape: ((grad * pair.right, None), None))
    x = torch.ones(2, requires_grad=True)
    op(Pair(x, 3), x.shape).sum().backward()
    assert x.grad.tolist() == [3, 3]
