"""The search of a task's result for CUDA arrays."""

import logging
import weakref
from types import SimpleNamespace

from towline.executors.cuda.results import arrays_in
from towline.guards.cuda import devices


def found_in(result):
    return arrays_in(result, devices.driver().libraries)


def test_every_array_of_a_long_chunk_is_found(sim):
    arrays = [sim.array() for _ in range(5000)]
    assert found_in((5000, 0.1, [{"label": "cat", "x": array} for array in arrays])) == arrays


def test_it_passes_cycles_and_large_members_and_runs_none_of_their_code(sim):
    class Lazy(list):
        __class__ = __iter__ = property(lambda self: 1 / 0)

    result = SimpleNamespace(lazy=Lazy(), dead=weakref.proxy(set()), module=logging)
    result.itself, result.ids, result.array = result, [*range(100_000)], sim.array()
    assert found_in(result) == [result.array]


def test_it_gives_up_on_a_large_result_that_holds_none(sim):
    looked_at = []
    library = SimpleNamespace(device_of=looked_at.append)
    assert (
        arrays_in(
            [[[object() for _ in range(50)] for _ in range(50)] for _ in range(50)], [library]
        )
        == []
    )
    assert 1000 < len(looked_at) <= 2048
