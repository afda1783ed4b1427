"""Testing an application that uses towline: `inline`, its variable and fixture, and coverage."""

import json
import logging
import multiprocessing
import os
import pdb
import subprocess
import sys
import threading
from unittest import mock

import pytest
from support import work
from support.sync import PATIENCE

import towline
from towline.testing import inline


@pytest.fixture(params=["process", "dask"])
def pool(request, warm_pool):
    return warm_pool(request.param)


def doubled(x):
    return 2 * work.square(x)


def run_graph(fn, on):
    graph = towline.TaskGraph()
    first = graph.options(on=on)(fn, 1)
    return [graph.run(graph.options(on=on)(work.identity, first)).result()]


def run_stream(fn, on):
    with towline.stream(fn, [1, 1], on=on) as results:
        return list(results)


STARTS = {
    "launch": lambda fn, on: [work.call(on, fn, 1)],
    "submit": lambda fn, on: [on.submit(fn, 1).result()],
    "map": lambda fn, on: list(on.map(fn, [1] * 4, chunksize=2)),
    "loop": lambda fn, on: towline.parallel_map(fn, [1] * 99, on=on).result(),
    "catching": lambda fn, on: towline.parallel_map(
        fn, [1] * 9, on=on, return_exceptions=True
    ).result(),
    "stream": run_stream,
    "graph": run_graph,
    "nested": lambda fn, on: [work.call(on, work.call, "process", fn, 1)],
}


@pytest.mark.parametrize("start", STARTS.values(), ids=list(STARTS))
def test_a_patch_applies_inside_the_block_and_a_real_worker_runs_after_it(pool, start):
    with mock.patch.object(work, "square", return_value=21) as square:
        with inline():
            assert set(start(doubled, pool)) == {42}
        square.assert_called_with(1)
        assert set(start(lambda x: 2 * work.square(x), pool)) == {2}


@pytest.mark.parametrize("autospec", [None, True])
def test_a_mock_may_be_the_function_an_argument_or_the_result(processes, towline_inline, autospec):
    with mock.patch.object(work, "square", autospec=autospec) as square:
        argument = mock.Mock()
        assert work.call(processes, work.square, argument) is square.return_value
    square.assert_called_once_with(argument)


def test_arguments_results_closures_and_state_are_copies(pool, towline_inline):
    items, seen, large = [1], [], bytearray(1 << 20)
    with work.bound(work.request, state := ["r1"]):
        found = work.call(
            pool, lambda x, y: (x.append(2), seen.append(1), work.request.get(), y), items, large
        )
    assert (items, seen, found[2], found[3]) == ([1], [], state, large)
    assert found[2] is not state and found[3] is not large


def test_what_could_not_travel_still_fails_in_the_same_words(pool):
    def errors():
        calls = [(id, threading.Lock()), (threading.Lock,), (id, work.WontUnpickle())]
        calls += [(work.fail, work.WontPickleError)]
        return [str(towline.launch.options(on=pool)(*call).exception()) for call in calls]

    real = errors()
    with inline():
        assert errors() == real and all("pickled" in text for text in real)


def test_output_logs_totals_and_records_arrive_once(
    processes, towline_inline, capsys, caplog, tmp_path
):
    counts = towline.ThreadDataRegistry(list)

    def job(item):
        print(item)
        logging.getLogger("app").error(item)
        counts.get().append(item)

    with towline.profile() as profile:
        work.call(processes, job, "x")
    assert (capsys.readouterr().out, caplog.messages, counts.total()) == ("x\n", ["x"], ["x"])
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len([e for e in events if e.get("cat") == "task"]) == 1


def test_cancellation_timeouts_and_errors_work(processes, towline_inline, gate):
    task = towline.launch.options(on=processes, on_cancel="wait")(work.until_cancelled, gate)
    gate.reached()
    task.cancel()
    with pytest.raises(towline.TaskCancelled):
        task.result(PATIENCE)
    assert gate.marks == ["started", "told"]
    with pytest.raises(TimeoutError):
        towline.launch.options(on=processes, timeout=0.01)(gate.hold).result()
    with pytest.raises(KeyError):
        work.call(processes, work.fail, KeyError)


def test_work_ends_where_it_began(make_processes, make_gate):
    pool, first, second = make_processes(), make_gate(), make_gate()

    def where(gate):
        return gate.hold() and os.getpid()

    outside = towline.parallel_map(where, [first] * 3, on=pool, grain=1)
    with inline(), inline():
        inside = towline.parallel_map(where, [second] * 3, on=pool, grain=1)
        first.open()
        assert os.getpid() not in outside.result(PATIENCE)
    second.open()
    assert inside.result(PATIENCE) == [os.getpid()] * 3


def test_a_shared_array_is_still_shared_and_others_are_not(processes, towline_inline):
    np = pytest.importorskip("numpy")
    shared, plain = towline.shared_array(100_000), np.zeros(100_000)
    returned = work.call(processes, lambda a, b: (a.fill(1), b.fill(1), a)[2], shared, plain)
    assert (shared.sum(), plain.sum(), np.shares_memory(returned, shared)) == (100_000, 0, True)


def keep_queue(queue):
    work.Settings.queue = queue


def test_a_queue_in_initargs_works(make_processes, towline_inline, monkeypatch):
    monkeypatch.setattr(work.Settings, "queue", None, raising=False)
    queue = multiprocessing.get_context("fork").SimpleQueue()
    pool = make_processes(initializer=keep_queue, initargs=(queue,))
    work.call(pool, lambda: work.Settings.queue.put(1))
    assert queue.get() == 1


def test_the_variable_covers_a_whole_program_and_leaves_its_globals_alone(script, monkeypatch):
    monkeypatch.setenv("TOWLINE_INLINE", "1")
    done = script("""
        import os, psutil, towline

        model = None

        def load():
            global model
            model = "loaded"

        with towline.Runtime({"process": towline.ProcessPool(2, initializer=load)}):
            task = towline.launch.options(on="process")(lambda: (model, os.getpid()))
            print(task.result() == ("loaded", os.getpid()), model, psutil.Process().children())
    """)
    assert (done.stdout, done.stderr) == ("True None []\n", "")


def test_a_scripts_function_can_call_c_code_that_imports(script, monkeypatch):
    monkeypatch.setenv("TOWLINE_INLINE", "1")
    done = script("""
        import datetime, towline

        def job():
            breakpoint()
            return datetime.datetime.strptime("2030", "%Y").year

        __import__("os").environ["PYTHONBREAKPOINT"] = "builtins.int"
        print(towline.launch.options(on="process")(job).result())
    """)
    assert done.stdout == "2030\n"


def test_a_misspelt_value_of_the_variable_is_refused(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="must be 1 or 0"):
        patch.setenv("TOWLINE_INLINE", "yes please")
        towline.ProcessPool(1)


def stop_here():
    breakpoint()


def test_a_breakpoint_in_a_worker_names_inline_where_it_works(processes, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    with pytest.raises(towline.TowlineError, match="TOWLINE_INLINE=1"):
        work.call(processes, stop_here)
    with inline(), mock.patch.object(pdb, "set_trace") as debugger:
        work.call(processes, stop_here)
    debugger.assert_called_once()
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    work.call(processes, stop_here)


def test_so_does_a_debugger_that_finds_no_terminal(script):
    done = script("""
        import towline

        def job():
            __import__("pdb").Pdb().set_trace()
            return 1

        print(towline.launch.options(on="process")(job).exception().__notes__)
    """)
    assert "TOWLINE_INLINE=1" in done.stdout


@pytest.mark.parametrize("runner", ["coverage", "pytest_cov"])
def test_coverage_includes_the_workers_of_the_default_runtime(tmp_path, runner):
    pytest.importorskip(runner)
    (tmp_path / ".coveragerc").write_text("[run]\npatch = subprocess\nsource = shop\n")
    (tmp_path / "shop.py").write_text("def price(x):\n    x += 1\n    return x\n")
    (tmp_path / "test_shop.py").write_text(
        "import shop, towline\n"
        "def test(): assert towline.launch.options(on='process')(shop.price, 1).result() == 2\n"
    )
    commands = {
        "coverage": ["coverage run -m pytest", "coverage combine", "coverage report"],
        "pytest_cov": ["pytest --cov"],
    }
    for command in commands[runner]:
        done = subprocess.run(
            [sys.executable, "-m", *command.split()],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=60,
            check=True,
        )
    assert "shop.py 3 0 100%" in " ".join(done.stdout.split())
