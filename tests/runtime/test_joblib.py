"""joblib's back end "towline"."""

import os
from collections import Counter

import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline.executors.pool import pool_state

joblib = pytest.importorskip("joblib")
pytest.importorskip("towline.joblib")
Parallel, delayed = joblib.Parallel, joblib.delayed
tally = towline.ThreadDataRegistry(Counter)


@pytest.fixture(scope="module")
def runtime():
    with towline.Runtime({"process": towline.ProcessPool(3, kill_after=None)}) as runtime:
        yield runtime


@pytest.fixture(autouse=True)
def _backend(runtime):
    with joblib.parallel_config(backend="towline"):
        yield


def look(_):
    tally.get()["calls"] += 1
    return os.getpid(), work.get_request()


def test_every_batch_runs_in_a_worker_with_the_state_of_its_call():
    with Parallel(2) as parallel:
        for request in ["r1", "r2"]:
            before = tally.total()["calls"]
            with work.bound(work.request, request):
                pids, requests = zip(*parallel(delayed(look)(n) for n in range(200)), strict=True)
            assert os.getpid() not in pids and set(requests) == {request}
            assert tally.total()["calls"] - before == 200


def test_n_jobs_bounds_the_work_and_minus_one_is_the_whole_pool(runtime, gate):
    assert [joblib.effective_n_jobs(n) for n in (-1, -2, -9, 2)] == [3, 2, 1, 2]
    results = Parallel(2, return_as="generator")(delayed(gate.hold)(n) for n in range(6))
    gate.reached(2)
    stats = runtime.stats()["process"]
    assert stats["running"] + stats["queued"] == 2
    gate.open()
    assert list(results) == list(range(6))
    with pytest.raises(ValueError, match="n_jobs"):
        Parallel(0)([])


def test_an_error_cancels_its_own_call_and_no_other(make_gate):
    other, mine = make_gate(), make_gate()
    bystander = Parallel(2, return_as="generator")([delayed(other.hold)("spared")])

    def fail():
        mine.reached()
        raise KeyError("bad")

    with Parallel(2) as parallel:
        with pytest.raises(KeyError, match="bad") as caught:
            parallel([delayed(work.until_cancelled)(mine), delayed(fail)()])
        assert __file__ in "".join(caught.value.__notes__)
        mine.reached(2)
        other.open()
        assert list(bystander) == ["spared"]
        assert parallel([delayed(abs)(-1)]) == [1]


def test_a_crash_and_a_timeout_arrive_as_errors(gate):
    with pytest.raises(towline.WorkerCrashed):
        Parallel(2)([delayed(work.die)()])
    with pytest.raises(joblib.parallel.TimeoutError):
        Parallel(2, timeout=0.01)([delayed(gate.hold)()])


def test_nested_calls_stay_in_their_worker_and_keep_the_state():
    def outer():
        return os.getpid(), Parallel(2)(delayed(look)(n) for n in range(5))

    with work.bound(work.request, "r1"):
        ((pid, inner),) = Parallel(2)([delayed(outer)()])
    assert inner == [(pid, "r1")] * 5


def test_a_task_may_use_its_own_pool_of_one():
    def inside():
        with joblib.parallel_config(backend="towline"):
            return Parallel(2)(delayed(abs)(n) for n in (-1, -2))

    with towline.Runtime({"process": towline.ThreadPool(1)}):
        assert towline.launch.options(on="process")(inside).result(PATIENCE) == [1, 2]


def test_an_unread_generator_holds_up_no_shutdown_and_a_closed_pool_is_an_error():
    pool = towline.ThreadPool(1)
    with towline.Runtime({"process": pool}):
        results = Parallel(2, return_as="generator")(delayed(abs)(n) for n in range(9))
        until(pool_state(pool).is_empty)
        pool.shutdown()
        assert list(results) == list(range(9))
        with pytest.raises(towline.RuntimeClosed):
            Parallel(2)([delayed(int)()])


def test_scikit_learn_runs_on_the_pool_with_state():
    pytest.importorskip("sklearn")
    from sklearn.datasets import make_classification
    from sklearn.model_selection import cross_val_score
    from sklearn.tree import DecisionTreeClassifier

    x, y = make_classification(random_state=0)
    model, parent = DecisionTreeClassifier(random_state=0), os.getpid()

    def score(model, x, y):
        assert os.getpid() != parent and work.get_request() == "r1"
        return model.score(x, y)

    with work.bound(work.request, "r1"):
        scores = cross_val_score(model, x, y, scoring=score, n_jobs=2, error_score="raise")
    assert list(scores) == list(cross_val_score(model, x, y))


@pytest.mark.parametrize(
    "imports",
    [
        "import towline.joblib, joblib",
        "import joblib, towline",
        "import towline, joblib; towline.launch",
    ],
)
def test_the_back_end_is_found_in_any_import_order(script, imports):
    done = script(f"""
        {imports}
        with joblib.parallel_config(backend="towline"):
            print(type(joblib.parallel.get_active_backend()[0]).__module__)
    """)
    assert done.stdout == "towline.joblib\n"


def test_a_memory_map_is_written_in_place(script):
    script("""
        import joblib, numpy as np, towline

        out = np.memmap("out.bin", "f8", "w+", shape=4)
        with joblib.parallel_config(backend="towline", n_jobs=2):
            joblib.Parallel()(joblib.delayed(np.copyto)(out[i : i + 1], i) for i in range(4))
        assert out.tolist() == [0, 1, 2, 3]
    """)
