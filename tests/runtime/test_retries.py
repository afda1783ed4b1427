"""`retry_on` and `backoff`, and what is said of a task that was killed or failed too late."""

import gc
import time

import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import TaskCancelled, TowlineError, WorkerCrashed, launch, parallel_map
from towline.executors.core import retries
from towline.executors.core.task import state_of
from towline.executors.pool import pool_state
from towline.executors.process import policy
from towline.testing import inline


def flaky(gate, failures, label="x", kind=OSError):
    gate.mark(label)
    if (attempt := gate.marks.count(str(label))) <= failures:
        raise kind(f"failure {attempt}")
    return label


def is_backing_off(task):
    attempts = getattr(state_of(task), "attempts", None)
    return attempts and attempts.failures


def test_a_named_error_is_retried(pool, gate):
    go = launch.options(on=pool, retries=3, retry_on=(KeyError, OSError))
    assert go(flaky, gate, 3, kind=FileNotFoundError).result(PATIENCE) == "x"
    assert len(gate.marks) == 4


def test_a_named_error_is_retried_inline(processes, gate):
    with inline():
        task = launch.options(on=processes, retries=1, retry_on=OSError)(flaky, gate, 1)
        assert task.result(PATIENCE) == "x"


def test_the_final_error_notes_the_earlier_attempts(pool, gate):
    task = launch.options(on=pool, retries=2, retry_on=OSError, backoff=0.001)(flaky, gate, 9)
    error = task.exception(PATIENCE)
    assert str(error) == "failure 3" and len(gate.marks) == 3
    assert "Attempt 1 of 3: OSError: failure 1\nAttempt 2 of 3: OSError: failure 2" in work.notes(
        error
    )


def test_another_error_is_not_retried(pool, gate):
    task = launch.options(on=pool, retries=3, retry_on=KeyError)(flaky, gate, 9)
    assert str(task.exception(PATIENCE)) == "failure 1"


def test_each_attempt_has_the_callers_state_afresh(pool, gate):
    def job():
        return flaky(gate, 1, work.swap_request("changed"))

    with work.bound(work.request, "r1"):
        launch.options(on=pool, retries=1, retry_on=OSError)(job).result(PATIENCE)
    assert gate.marks == ["r1", "r1"]


def test_our_own_timeout_and_cancellation_are_not_retried(local_pool, gate):
    def job():
        work.until_cancelled(gate)
        raise OSError

    task = launch.options(on=local_pool, retries=3, retry_on=Exception, on_cancel="wait")(job)
    gate.reached()
    state_of(task).time_out()
    assert "did not finish" in str(task.exception(PATIENCE))
    assert gate.marks == ["started", "told"]


def test_a_result_that_cannot_be_pickled_is_not_retried(processes, gate):
    go = launch.options(on=processes, retries=3, retry_on=Exception)
    error = go(lambda: gate.mark() and work.WontPickle()).exception(PATIENCE)
    assert type(error) is TowlineError and len(gate.marks) == 1
    assert "Attempt" not in work.notes(go(id, work.WontPickle()).exception(PATIENCE))


def test_crashes_and_errors_share_the_count(make_processes, gate):
    def job():
        return work.die() if not gate.marks and gate.mark("died") else flaky(gate, 9)

    go = launch.options(on=make_processes(), retries=2, retry_on=OSError, backoff=0.001)
    error = go(job).exception(PATIENCE)
    assert gate.marks == ["died", "x", "x"]
    assert f"Attempt 1 of 3: {WorkerCrashed.__name__}" in work.notes(error)


def test_a_backoff_holds_no_worker_and_ends_at_a_cancellation(make_pool, gate):
    pool = make_pool(1)
    go = launch.options(on=pool, retries=1, retry_on=OSError, backoff=1000, on_cancel="wait")
    task = go(flaky, gate, 1)
    until(lambda: is_backing_off(task))
    assert work.call(pool, abs, -1) == 1
    assert until(lambda: pool_state(pool).stats()["queued"] == 1) and task.cancel()
    with pytest.raises(TaskCancelled):
        task.result(PATIENCE)
    assert len(gate.marks) == 1 and pool_state(pool).is_empty()


def test_a_timeout_in_a_backoff_notes_the_attempts(gate):
    task = launch.options(retries=1, retry_on=OSError, backoff=1000)(flaky, gate, 1)
    until(lambda: is_backing_off(task))
    state_of(task).time_out()
    assert "Attempt 1 of 2: OSError" in work.notes(task.exception(PATIENCE))


def test_a_backoff_doubles_with_jitter_up_to_a_limit():
    assert [retries.delay(0.5, n, 0) for n in (1, 2, 3, 10, 5000)] == [0.5, 1, 2, 60, 60]
    assert retries.delay(0.5, 2, 1) == 1.5
    assert retries.delay(100, 3, 0) == 100


@pytest.mark.parametrize("catch", [False, True])
def test_a_loop_retries_each_item_apart(pool, gate, catch):
    def job(item):
        return flaky(gate, item % 3, item)

    options = {"retries": 2, "retry_on": OSError, "return_exceptions": catch}
    assert parallel_map(job, range(12), on=pool, grain=4, **options).result(PATIENCE) == [
        *range(12)
    ]
    assert [gate.marks.count(str(item)) for item in range(12)] == [1, 2, 3] * 4


def test_a_loop_returns_the_last_error_of_an_item(pool, gate):
    options = {"retries": 1, "retry_on": OSError, "return_exceptions": True}
    task = parallel_map(lambda n: flaky(gate, n, n), [1, 2], on=pool, **options)
    first, second = task.result(PATIENCE)
    assert (first, str(second)) == (1, "failure 2") and "Attempt 1" in work.notes(second)


def test_a_loop_goes_on_during_an_items_backoff(local_pool, gate):
    options = {"retries": 1, "retry_on": OSError, "backoff": 1000, "concurrency": 1}
    task = parallel_map(lambda n: flaky(gate, n == 0, n), range(4), on=local_pool, **options)
    gate.reached(4)
    task.cancel()
    until(task.done)
    assert gate.marks == ["0", "1", "2", "3"]


def test_a_retry_keeps_to_the_loops_concurrency(make_gate):
    log, hold = make_gate(), make_gate()

    def job(item):
        return hold.hold() and log.mark("let go") if item else flaky(log, 1)

    task = parallel_map(job, [0, 1], retries=1, retry_on=OSError, backoff=0.05, concurrency=1)
    until(lambda: state_of(task)._due or task.done() or len(log.marks) > 1)
    hold.open()
    task.result(PATIENCE)
    assert log.marks == ["x", "let go", "x"]


def test_streams_and_graph_nodes_retry(pool, gate):
    options = {"on": pool, "retries": 1, "retry_on": OSError, "backoff": 0.001}
    with towline.stream(lambda n: flaky(gate, n % 2, n), range(20), **options) as results:
        assert list(results) == [*range(20)]
    graph = towline.TaskGraph()
    assert graph.run(graph.options(**options)(flaky, gate, 1)).result(PATIENCE) == "x"


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"retry_on": OSError}, ValueError, "retry_on needs `retries`"),
        ({"backoff": 1}, ValueError, "backoff needs `retries`"),
        ({"retries": 1, "retry_on": [OSError]}, TypeError, "type or a tuple"),
        ({"retries": 1, "retry_on": OSError()}, TypeError, "type or a tuple"),
        ({"retries": 1, "backoff": -1}, ValueError, "backoff must be"),
        ({"retries": 1, "backoff": float("inf")}, ValueError, "backoff must be"),
    ],
)
def test_bad_options_are_refused(options, kind, text):
    with pytest.raises(kind, match=text):
        launch.options(**options)


def test_an_error_after_a_cancellation_is_not_logged(local_pool, gate, caplog):
    def job():
        work.until_cancelled(gate)
        raise ConnectionError("after the cancellation")

    task = launch.options(on=local_pool, on_cancel="wait")(job)
    gate.reached()
    task.cancel()
    until(task.done)
    del task
    local_pool.submit(int).result()
    gc.collect()
    assert "after the cancellation" not in caplog.text


@pytest.mark.parametrize(("slow_start", "warnings"), [(0.0, 1), (1000, 0)])
def test_killing_a_worker_that_was_slow_to_start_warns_once(
    make_processes, gate, caplog, monkeypatch, slow_start, warnings
):
    monkeypatch.setattr(policy, "SLOW_START", slow_start)
    pool = make_processes(kill_after=0)
    for count in 1, 2:
        task = launch.options(on=pool, on_cancel="wait")(lambda: time.sleep(gate.mark(1000)))
        gate.reached(count)
        task.cancel()
        until(task.done)
    work.call(pool, int)

    def said():
        return [text for text in caplog.messages if "`preload`" in text and "`kill_after`" in text]

    assert until(lambda: len(said()) >= warnings) and len(said()) == warnings
