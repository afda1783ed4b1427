"""`dask_get` gives what Dask's own scheduler does."""

import numpy as np
import pytest
from support import work

from towline import dask_get

dask = pytest.importorskip("dask")


def test_arrays_bags_dataframes_and_delayed_match_dasks_own_results():
    import dask.array as da
    import dask.bag as db
    import dask.dataframe as dd
    import pandas as pd

    x = da.random.default_rng(1).normal(size=(60, 40), chunks=(7, 9))
    array = (x @ x.T - x.mean(1)).rechunk(25)[::2]
    np.testing.assert_array_equal(array.compute(scheduler=dask_get), array.compute())
    frame = dd.from_pandas(pd.DataFrame({"k": np.arange(100) % 7, "v": np.arange(100.0)}), 5)
    for table in (frame.groupby("k").v.mean(), frame.merge(frame, on="k").v_x.value_counts()):
        pd.testing.assert_series_equal(table.compute(scheduler=dask_get), table.compute())
    bag = db.from_sequence(range(50), npartitions=4).map(lambda n: n % 5).frequencies()
    total = dask.delayed(sum)([dask.delayed(abs)(-n) for n in range(10)])
    assert dask.compute(bag, total, scheduler=dask_get) == ([(n, 10) for n in range(5)], 45)
    assert x.persist(scheduler=dask_get).sum().compute() == x.sum().compute()


def test_plain_graphs_and_nested_keys_work():
    graph = {"a": 1, "b": (sum, ["a", "a"]), "c": "b", "unused": (work.fail,)}
    assert dask_get(graph, [["a", "c"], "b"]) == dask.get(graph, [["a", "c"], "b"])
    with pytest.raises(KeyError, match="'d' is not a key"):
        dask_get(graph, "d")
    with pytest.raises(RuntimeError, match="Cycle"):
        dask_get({"a": (abs, "b"), "b": (abs, "a")}, "a")


def test_tasks_have_the_callers_state_and_errors_their_own_type():
    with work.bound(work.request, "r1"), dask.config.set(scheduler=dask_get):
        assert dask.delayed(work.get_request)().compute() == "r1"
        with pytest.raises(KeyError) as caught:
            dask.delayed(work.fail)(KeyError).compute()
    assert "On node 'fail-" in work.notes(caught.value)
