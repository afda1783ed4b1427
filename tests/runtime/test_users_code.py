"""Finalizers, done callbacks and a broken stderr hold up no other task."""

import asyncio
import gc
import logging
import subprocess
import sys
import sysconfig
import traceback

import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import launch, parallel_map
from towline.executors.pool import pool_state

LARGE = 1 << 20
needs_gil_build = pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="a free-threaded Python finalizes an object on the thread that made it: this test's",
)


class SlowToDie:
    def __init__(self, gate, size=0):
        self.gate, self.size = gate, size

    def __reduce__(self):
        return bytes, (bytes(self.size),)

    def __del__(self):
        self.gate.hold()


def check_serves(pool):
    """Everything that needs towline's own threads."""
    assert work.call(pool, len, bytes(LARGE)) == LARGE
    assert parallel_map(abs, range(50), on=pool).result(PATIENCE) == list(range(50))
    assert isinstance(launch.options(on=pool)(work.fail).exception(PATIENCE), ValueError)
    assert pool.submit(abs, -1).result(PATIENCE) == 1
    late = launch.options(on=pool, timeout=0.01)(until, towline.cancelled)
    assert isinstance(late.exception(PATIENCE), TimeoutError)


@needs_gil_build
@pytest.mark.parametrize("size", [0, LARGE])
@pytest.mark.parametrize("ending", ["result", "error", "crash", "timeout", "timeout while queued"])
def test_an_arguments_finalizer_that_waits_holds_up_nothing(
    make_processes, make_gate, ending, size
):
    pool, dying, running = make_processes(), make_gate(), make_gate()
    fn = {"error": work.fail, "crash": work.die}.get(ending, int)
    if ending == "timeout while queued":
        launch.options(on=pool)(running.hold)
    go = launch.options(on=pool, timeout=0.2 if "timeout" in ending else None)
    task = go(lambda _: running.hold() and fn(), SlowToDie(dying, size))
    if "timeout" not in ending:
        running.open()
    task.exception(PATIENCE)
    running.open()
    dying.reached()
    check_serves(pool)


@needs_gil_build
def test_a_finalizer_after_a_timeout_holds_up_no_other_timer(pool_factory, make_gate):
    pool, dying, running = pool_factory("thread"), make_gate(), make_gate()
    launch.options(on=pool)(running.hold)
    task = launch.options(on=pool, timeout=0.2)(id, SlowToDie(dying))
    assert isinstance(task.exception(PATIENCE), TimeoutError)
    dying.reached()
    running.open()
    check_serves(pool)


def test_a_worker_that_is_slow_to_spawn_holds_up_no_other(make_processes, make_gate, monkeypatch):
    pool, spawning, running = make_processes(2), make_gate(), make_gate()
    first = launch.options(on=pool)(running.hold)
    running.reached()
    popen = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: spawning.hold() and popen(*a, **k))
    second = launch.options(on=pool)(abs, -1)
    spawning.reached()
    running.open()
    assert (first.result(PATIENCE / 2), second.result(PATIENCE / 2)) == ("held", 1)


@pytest.mark.parametrize("handle", ["task", "future"])
def test_done_callbacks_that_block_starve_nothing(make_processes, make_gate, processes, handle):
    pool, blocking, running = make_processes(), make_gate(), make_gate()
    start = launch.options(on=pool) if handle == "task" else pool.submit
    for _ in range(80):
        start(running.hold).add_done_callback(lambda _: blocking.hold())
    running.open()
    blocking.reached(80)
    check_serves(processes)
    check_serves(pool)

    async def main():
        async with towline.Runtime():
            return await launch(abs, -1)

    assert asyncio.run(main()) == 1
    assert not blocking.is_open()


def test_a_done_callback_that_blocks_takes_no_slot(make_pool, make_gate):
    pool, blocking, running = make_pool(), make_gate(), make_gate()
    launch.options(on=pool)(running.hold).add_done_callback(lambda _: blocking.hold())
    running.open()
    blocking.reached()
    check_serves(pool)


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, GeneratorExit])
@pytest.mark.parametrize("handle", ["task", "future"])
def test_a_done_callback_that_exits_is_logged_and_costs_no_slot(
    make_pool, gate, caplog, handle, error
):
    pool = make_pool()
    start = launch.options(on=pool) if handle == "task" else pool.submit
    start(gate.hold).add_done_callback(lambda _: work.fail(error))
    gate.open()
    until(lambda: "a done callback" in caplog.text)
    assert work.call(pool, abs, -1) == 1


BROKEN_STDERR = {
    "closed": "sys.stderr.close()",
    "closed descriptor": "os.close(2)",
    "none": "sys.stderr = None",
    "disk full": "os.dup2(os.open('/dev/full', os.O_WRONLY), 2)",
    "broken pipe": "r, w = os.pipe(); os.dup2(w, 2); os.close(r)",
    "full pipe": "r, w = os.pipe(); os.dup2(w, 2); os.write(2, bytes(fcntl.fcntl(w, 1032)))",
}


@pytest.mark.skipif(sys.platform != "linux", reason="uses /dev/full")
@pytest.mark.parametrize("how", BROKEN_STDERR)
def test_work_finishes_without_its_bar_if_stderr_is_broken(script, how):
    done = script(
        f"""
        import fcntl, os, sys, towline

        {BROKEN_STDERR[how]}
        graph = towline.TaskGraph()
        print(towline.parallel_map(abs, range(-2, 0), progress=True).result())
        print(graph.run(graph.add(abs, -3), progress=True).result())
    """,
        timeout=PATIENCE,
    )
    assert done.stdout == "[2, 1]\n3\n"


def test_a_task_that_is_done_no_longer_counts_against_max_queued(make_pool, gate):
    pool = make_pool(max_queued=0)
    pool_state(pool).observers += (lambda _: gate.hold(),)  # the first thing after its end
    first = launch.options(on=pool)(int)
    gate.reached()
    assert first.done()
    second = launch.options(on=pool)(abs, -1)
    gate.open()
    assert second.result(PATIENCE) == 1


def inner():
    raise ValueError("here")


async def inner_async():
    inner()


def files_of(error):
    return [frame.filename for frame in traceback.extract_tb(error.__traceback__)]


@pytest.mark.parametrize("fn", [inner, inner_async])
@pytest.mark.parametrize("how", ["result", "await", "loop", "graph", "stream"])
def test_a_traceback_has_none_of_towlines_frames(pool, run, fn, how):
    go, graph = launch.options(on=pool), towline.TaskGraph()

    async def main():
        with pytest.raises(ValueError, match="here") as caught:
            if how == "result":
                go(fn).result()
            elif how == "await":
                await go(fn)
            elif how == "loop":
                await parallel_map(lambda _: fn(), "ab", on=pool)
            elif how == "graph":
                await graph.run(graph.options(on=pool)(fn))
            else:
                async with towline.stream(lambda _: fn(), "a", on=pool) as results:
                    await anext(results)
        return caught.value

    assert set(files_of(run(main))) == {__file__}


def test_an_unseen_error_is_logged_with_the_tasks_own_frames(caplog):
    def logged():  # the collection may also log what earlier tests have left
        gc.collect()
        errors = [record.exc_info[1] for record in caplog.records if record.exc_info]
        return [error for error in errors if "'unseen'" in work.notes(error)]

    with caplog.at_level(logging.ERROR, "towline"):
        launch.options(name="unseen")(inner)
        [error] = until(logged)
    assert files_of(error) == [__file__]
