"""`preload`: the template process, and the workers that are forked from it.

`test_faults.py` runs on forked workers too.
"""

import gc
import logging
import os
import random
import signal
import tempfile
import threading

import psutil
import pytest
from support import serving, work
from support.leftovers import holdings, is_gone
from support.sync import PATIENCE, until

import towline
from towline import ProcessPool, Runtime, WorkerCrashed, launch
from towline.executors.process import system
from towline.testing import inline

forks = pytest.mark.skipif(not system.can_fork(), reason="only Linux forks its workers")


def on_each_worker(pool, gate, fn, workers=2):
    def job():
        gate.meet(workers)
        return fn()

    return [
        task.result(PATIENCE) for task in [launch.options(on=pool)(job) for _ in range(workers)]
    ]


@forks
def test_it_runs_once_in_a_process_of_its_own(make_processes, make_gate):
    log = make_gate()

    def load():
        log.mark(f"preload {os.getpid()}")
        serving.load()

    pool = make_processes(2, preload=load, initializer=log.mark, initargs=["initializer"])
    found = on_each_worker(pool, make_gate(), lambda: (os.getppid(), serving.model))
    (template, model), *_ = found
    assert found == [(template, "loaded")] * 2 and template != os.getpid()
    assert log.marks == [f"preload {template}", "initializer", "initializer"]
    assert serving.model is None and model


def test_workers_keep_what_it_has_put_in_the_scripts_globals(script):
    done = script("""
        import os, towline

        model, scale = None, 1

        def load():
            global model
            model = "loaded"

        def predict():
            return model, scale

        with towline.ProcessPool(1, preload=load, max_tasks_per_worker=1) as pool:
            print(pool.submit(predict).result())
            scale = 2
            print(pool.submit(predict).result())
            model = "assigned"
            print(pool.submit(predict).result())
    """)
    assert done.stdout == "('loaded', 1)\n('loaded', 2)\n('assigned', 2)\n"


def test_without_fork_it_runs_in_each_worker_with_a_warning(
    make_processes, make_gate, monkeypatch, caplog
):
    monkeypatch.setattr(system, "can_fork", lambda: False)
    log = make_gate()
    pool = make_processes(2, preload=log.mark, initializer=log.mark, initargs=["initializer"])
    assert on_each_worker(pool, make_gate(), os.getppid) == [os.getpid()] * 2
    assert sorted(log.marks) == ["initializer"] * 2 + ["mark"] * 2
    assert caplog.text.count("runs its preload in each worker") == 1


def test_inline_it_runs_before_the_initializer(make_processes, gate):
    with inline():
        pool = make_processes(preload=gate.mark, initializer=gate.mark, initargs=["initializer"])
        assert work.call(pool, os.getpid) == os.getpid()
    assert gate.marks == ["mark", "initializer"]


@forks
def test_a_killed_worker_comes_back_without_it(make_processes, make_gate):
    log, gate = make_gate(), make_gate()
    pool = make_processes(preload=log.mark, kill_after=0)
    task = launch.options(on=pool, on_cancel="wait")(gate.hold)
    gate.reached()
    task.cancel()
    until(task.done)
    assert work.call(pool, abs, -1) == 1 and log.marks == ["mark"]


@forks
def test_the_templates_death_kills_no_worker_and_it_starts_again(make_gate, caplog):
    gc.collect()
    before, log, gate = holdings(), make_gate(), make_gate()
    with ProcessPool(1, preload=lambda: log.mark(os.getpid())) as pool:
        task = launch.options(on=pool)(lambda: gate.hold() and os.getpid())
        gate.reached()
        os.kill(int(log.marks[0]), signal.SIGKILL)
        log.reached(2)
        gate.open()
        orphan = task.result(PATIENCE)
        with pytest.raises(WorkerCrashed, match=f"worker process {orphan} "):
            work.call(pool, work.die)
        assert work.call(pool, os.getppid) == int(log.marks[1])
    assert "runs its preload again, since template process" in caplog.text
    assert until(lambda: holdings() <= before or (gc.collect() and False))


@forks
def test_the_applications_death_takes_the_template_and_the_workers(script, tmp_path):
    done = script(
        """
        import os, signal, towline

        pool = towline.ProcessPool(1, preload=int)
        print(*pool.submit(lambda: (os.getpid(), os.getppid())).result(), flush=True)
        if not os.fork():  # it must not keep them alive
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
        """,
        returncode=-signal.SIGKILL,
    )
    assert until(lambda: all(is_gone(int(pid)) for pid in done.stdout.split()))


def test_an_error_in_it_fails_the_start_and_the_next_launch_tries_again(make_processes, gate):
    def load():
        if len(gate.marks) < 1:
            raise KeyError(gate.mark("no weights"))

    pool = make_processes(preload=load)
    with pytest.raises(WorkerCrashed, match="its preload raised KeyError") as caught:
        work.call(pool, int)
    assert type(caught.value.__cause__) is KeyError
    assert work.call(pool, abs, -1) == 1


@forks
def test_a_template_that_keeps_dying_gets_three_tries(make_processes, gate):
    with pytest.raises(WorkerCrashed, match=r"template process \d+ was killed by SIGKILL"):
        work.call(make_processes(preload=lambda: gate.mark() and work.die()), int)
    assert len(gate.marks) == 3


@forks
def test_a_shutdown_does_not_wait_for_it(gate):
    pool = ProcessPool(2, preload=lambda: gate.hold(os.getpid()))
    task = launch.options(on=pool)(int)
    gate.reached()
    pool.shutdown(cancel_futures=True)
    assert task.cancelled() and is_gone(int(gate.marks[0]))


@forks
def test_its_logs_and_totals_come_home_once(make_processes, gate, caplog):
    def load():
        logging.getLogger("model").warning("loading")
        serving.counts.add(100)

    before, pool = serving.counts.total(), make_processes(2, preload=load)
    on_each_worker(pool, gate, lambda: serving.counts.add(1))
    assert serving.counts.total() - before == 102
    pool.shutdown()
    assert serving.counts.total() - before == 102 and caplog.messages == ["loading"]


@forks
def test_it_can_use_a_broadcast_and_subtasks(make_processes):
    table = towline.broadcast({"a": 1})

    def load():
        serving.model = towline.parallel_map(table.get().get, "aa").result()

    pool = make_processes(preload=load)
    assert work.call(pool, lambda: work.call("thread", lambda: serving.model)) == [1, 1]


@forks
def test_workers_share_no_random_sequence_unless_it_was_seeded(make_processes, gate):
    np = pytest.importorskip("numpy")

    def load():
        import numpy as np

        random.seed(0), np.random.seed(0)
        serving.model = [
            *(random, np.random, random.Random(), np.random.default_rng(), np.random.RandomState()),
            *(random.Random(7), np.random.default_rng(7)),
        ]

    pool = make_processes(2, preload=load)
    first, second = on_each_worker(pool, gate, lambda: [each.random() for each in serving.model])
    assert [a == b for a, b in zip(first, second, strict=True)] == [False] * 5 + [True] * 2
    assert first[-1] == np.random.default_rng(7).random()


@forks
def test_torch_neither_hangs_nor_repeats_itself(make_processes, gate):
    pytest.importorskip("torch")

    def compute():
        import torch

        return torch.get_num_threads(), float(torch.rand(2**20).exp().sum())

    pool = make_processes(2, preload=compute, env={"OMP_NUM_THREADS": "2"})
    first, second = on_each_worker(pool, gate, compute)
    assert first[0] == second[0] and first != second


@forks
def test_a_mapping_applies_before_it_and_a_function_after_the_fork(make_processes, make_gate):
    def load():
        serving.model = os.getenv("COLOUR"), os.getenv("OMP_NUM_THREADS")

    def read():
        return serving.model[0], bool(serving.model[1]), os.getenv("COLOUR")

    pool = make_processes(2, preload=load, env={"COLOUR": "red"})
    assert on_each_worker(pool, make_gate(), read) == [("red", True, "red")] * 2
    pool = make_processes(2, preload=load, env=lambda index: {"COLOUR": str(index)})
    assert sorted(on_each_worker(pool, make_gate(), read)) == [(None, True, "0"), (None, True, "1")]
    assert work.call(pool, os.getenv, "TOKENIZERS_PARALLELISM") == os.getenv(
        "TOKENIZERS_PARALLELISM"
    )


def start_thread():
    threading.Thread(target=threading.Event().wait, name="watcher").start()


def use_polars():
    import polars

    polars.DataFrame({"a": range(10**5)}).group_by("a").len()


def use_jit():
    import torch

    forking = torch.jit.trace(lambda x: torch.jit.wait(torch.jit.fork(torch.neg, x)), torch.ones(2))
    forking(torch.ones(2))


def use_jax():
    import jax.numpy

    jax.numpy.ones(3).sum().block_until_ready()


@forks
@pytest.mark.parametrize(
    ("load", "needs", "text"),
    [
        (start_thread, "os", "'watcher'"),
        (use_polars, "polars", "Polars"),
        (use_jax, "jax", "JAX"),
        (use_jit, "torch", "jit"),
    ],
)
def test_threads_that_make_a_fork_unsafe_are_refused(load, needs, text):
    if not __import__("importlib.util").util.find_spec(needs):
        pytest.skip(f"needs {needs}")
    runtime = Runtime({"model": ProcessPool(1, preload=load)})
    with pytest.raises(WorkerCrashed, match=f"{text}.*`initializer`"), runtime:
        pass


@forks
def test_tokenizers_use_threads_only_in_the_workers(make_processes):
    def load():
        serving.model = os.getenv(name)

    name = "TOKENIZERS_PARALLELISM"
    pool = make_processes(preload=load, env={name: "true"})
    assert work.call(pool, lambda: (serving.model, os.getenv(name))) == ("false", "true")


@forks
def test_a_worker_runs_its_own_exit_handlers_and_not_the_templates(make_processes, gate, tmp_path):
    def load():
        import atexit

        atexit.register(gate.mark, "template")
        serving.model = tempfile.TemporaryDirectory()

    def job():
        import atexit

        atexit.register(gate.mark, "worker")
        serving.file = open(tmp_path / "unclosed", "a")  # noqa: SIM115
        serving.file.write("x")
        return os.path.exists(serving.model.name) and serving.model.name

    pool = make_processes(preload=load, max_tasks_per_worker=1)
    folders = [work.call(pool, job) for _ in range(2)]
    pool.shutdown()
    assert all(folders) and not os.path.exists(folders[0])
    assert gate.marks == ["worker", "worker", "template"]
    assert (tmp_path / "unclosed").read_text() == "xx"


@forks
def test_what_it_has_loaded_is_shared_and_not_counted_against_max_memory(make_processes):
    def load():
        serving.model = bytearray(os.urandom(2**20)) * 200

    pool = make_processes(preload=load, max_memory=100 * 2**20)
    pid = work.call(pool, os.getpid)
    assert work.call(pool, lambda: serving.model.count(1) and os.getpid()) == pid
    assert psutil.Process(pid).memory_full_info().uss < 50 * 2**20


@forks
def test_after_a_reload_it_runs_again_with_the_new_code(script, tmp_path):
    (tmp_path / "model.py").write_text("def load(): pass\ndef version(): return 1\n")
    done = script("""
        import importlib, pathlib, model, psutil, towline
        from support.sync import until

        with towline.ProcessPool(1, preload=model.load) as pool:
            print(pool.submit(model.version).result())
            pathlib.Path("model.py").write_text("def load(): pass\\ndef version(): return 22\\n")
            importlib.reload(model)
            print(pool.submit(model.version).result())
            until(lambda: len(psutil.Process().children()) == 1)
    """)
    assert (done.stdout, done.stderr) == ("1\n22\n", "")


def test_it_must_be_a_function_that_can_be_pickled():
    with pytest.raises(TypeError, match="preload must be callable"):
        ProcessPool(preload="model.bin")
    with pytest.raises(TypeError, match="preload must not `yield`"):
        ProcessPool(preload=lambda: (yield))
    lock = threading.Lock()
    with (
        ProcessPool(1, preload=lambda: lock) as pool,
        pytest.raises(towline.TowlineError, match="preload function cannot be pickled"),
    ):
        work.call(pool, int)
