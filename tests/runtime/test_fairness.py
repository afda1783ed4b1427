"""Loops take turns on a pool."""

import time

import pytest
from support.sync import Gate

import towline


class SlowGate(Gate):
    """A loop misses its turns for as long as the system keeps its thread waiting.

    On a busy machine that can be tens of milliseconds, so the items must not be far shorter.
    """

    def hold(self, label="held"):
        super().hold(label)
        time.sleep(0.015)


@pytest.fixture
def gate(gates, tmp_path):
    gates.append(SlowGate(tmp_path))
    return gates[-1]


def test_two_loops_share_a_pool(make_pool, gate):
    pool = make_pool(1)
    loops = [towline.parallel_for(gate.hold, [name] * 40, on=pool, grain=1) for name in "ab"]
    gate.open()
    for loop in loops:
        loop.result()
    assert 15 <= gate.marks[:40].count("a") <= 25
