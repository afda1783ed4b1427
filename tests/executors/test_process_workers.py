"""Process workers: their start, their environment, their `__main__`, and their deaths."""

import os
import signal
import sys
import threading
import time

import psutil
import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import WorkerCrashed, launch, parallel_map


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("from_file", [True, False], ids=["file", "no file"])
def test_a_script_needs_no_main_guard_and_runs_once(script, from_file):
    source = """
        import dataclasses, towline
        from support.work import call

        print("top", flush=True)
        SCALE = 10

        @dataclasses.dataclass
        class Point:
            x: int

        class Mine(Exception):
            pass

        def shift(by):
            return lambda p: Point(p.x * SCALE + by)

        def fail():
            raise Mine

        with towline.ProcessPool(1) as pool:
            print(call(pool, shift(1), Point(2)) == Point(21))
            print(type(towline.launch.options(on=pool)(fail).exception()) is Mine)
    """
    assert script(source, from_file=from_file).stdout == "top\nTrue\nTrue\n"


def test_a_global_that_an_initializer_sets_is_what_tasks_find(script):
    done = script("""
        import towline
        from support.work import call

        model = None

        def load(name):
            global model
            model = name

        def predict(_=None):
            return model

        with towline.ProcessPool(1, initializer=load, initargs=("loaded",)) as pool:
            print(call(pool, predict), call(pool, lambda: model), model)
            print(*towline.parallel_map(predict, range(2), on=pool).result())
    """)
    assert done.stdout == "loaded loaded None\nloaded loaded\n"


def test_a_scripts_caches_last_between_tasks(script):
    done = script("""
        import functools, towline
        from support.work import call

        count, seen = 0, {}

        def bump():
            global count
            count += 1
            return count

        def remember(key):
            seen[key] = True
            return len(seen)

        @functools.cache
        def memoised(key):
            return bump()

        with towline.ProcessPool(1) as pool:
            print([call(pool, bump) for _ in range(3)])
            print([call(pool, remember, key) for key in "abc"])
            print([call(pool, memoised, key) for key in "aab"])
            print([call(pool, lambda k: memoised(k), key) for key in "abc"])
        print(count, seen)
    """)
    assert done.stdout.splitlines() == ["[1, 2, 3]", "[1, 2, 3]", "[4, 4, 5]", "[4, 5, 6]", "0 {}"]


def test_what_the_parent_changes_or_redefines_reaches_the_worker(script):
    done = script("""
        import towline
        from support.work import call

        scale, table = 1, {"k": 1}

        def helper():
            return "old"

        def job():
            return scale, table["k"], helper()

        with towline.ProcessPool(1) as pool:
            print(*call(pool, job))
            scale = table["k"] = 2

            def helper():
                return "new"

            print(*call(pool, job))
    """)
    assert done.stdout == "1 1 old\n2 2 new\n"


def test_a_workers_output_reaches_the_parents_streams(script):
    done = script("""
        import sys, towline

        def job():
            print("to stdout")
            print("to stderr", file=sys.stderr)

        with towline.ProcessPool(1) as pool:
            pool.submit(job).result()
    """)
    assert (done.stdout, done.stderr) == ("to stdout\n", "to stderr\n")


def test_a_worker_is_a_fresh_interpreter_and_nothing_listens(make_processes):
    def listening(process):
        return {c for c in process.net_connections("inet") if c.status == psutil.CONN_LISTEN}

    before = listening(psutil.Process())  # other tests' Dask cluster
    pool = make_processes()
    pid, forked = work.call(pool, lambda: (os.getpid(), "pytest" in sys.modules))
    worker = psutil.Process(pid)
    assert not forked and not listening(worker) and listening(psutil.Process()) <= before
    assert [c for c in worker.net_connections("unix") if c.laddr and c.fd > 2] == []


def test_a_task_sees_the_callers_path_and_directory(processes, tmp_path, monkeypatch):
    work.call(processes, int)
    (tmp_path / "added_late.py").write_text("def answer(): return 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert work.call(processes, __import__("added_late").answer) == 42
    assert work.call(processes, os.getcwd) == os.getcwd()


def test_a_task_that_changes_directory_does_not_move_the_next(make_processes, tmp_path):
    pool = make_processes()
    work.call(pool, os.chdir, tmp_path)
    assert work.call(pool, os.getcwd) == os.getcwd()


def test_inside_a_worker_process_means_its_own_threads(processes):
    outer, inner = work.call(processes, lambda: (os.getpid(), work.call("process", os.getpid)))
    assert outer == inner != os.getpid()


def test_env_is_set_before_the_interpreter_starts_and_adds_to_ours(make_processes, monkeypatch):
    monkeypatch.setenv("INHERITED", "yes")
    pool = make_processes(env={"PYTHONINTMAXSTRDIGITS": "777"})
    found = work.call(pool, lambda: (sys.get_int_max_str_digits(), os.getenv("INHERITED")))
    assert found == (777, "yes")
    assert os.getenv("PYTHONINTMAXSTRDIGITS") != "777"


def test_each_worker_has_its_own_env_and_a_replacement_keeps_it(make_processes, make_gate):
    def devices():
        gate = make_gate()

        def job():
            return gate.meet(2, os.getenv("CUDA_VISIBLE_DEVICES"))

        return sorted(task.result() for task in [go(job), go(job)])

    go = launch.options(on=make_processes(2, env=lambda i: {"CUDA_VISIBLE_DEVICES": str(i)}))
    assert devices() == ["0", "1"]
    assert isinstance(go(work.die).exception(PATIENCE), WorkerCrashed)
    assert devices() == ["0", "1"]


@pytest.mark.parametrize(
    ("fn", "argument", "cause"),
    [
        (work.die, signal.SIGKILL, "SIGKILL"),
        (work.die, signal.SIGTERM, "SIGTERM"),
        (os._exit, 37, "37"),
    ],
)
def test_a_death_fails_its_own_task_and_no_other(make_processes, gate, fn, argument, cause):
    go = launch.options(on=make_processes(2))
    bystander = go(gate.hold, "unharmed")
    gate.reached()
    before, doomed = [go(abs, -i) for i in range(20)], go(fn, argument)
    after = [go(abs, -i) for i in range(20)]
    with pytest.raises(WorkerCrashed, match=cause):
        doomed.result(PATIENCE)
    gate.open()
    assert bystander.result() == "unharmed"
    assert [task.result() for task in before + after] == [*range(20), *range(20)]


def test_a_worker_that_dies_idle_costs_no_task(make_processes):
    pool = make_processes()
    pid = work.call(pool, os.getpid)
    os.kill(pid, signal.SIGKILL)
    until(lambda: not psutil.pid_exists(pid))
    assert work.call(pool, os.getpid) != pid


def test_a_worker_that_cannot_start_fails_the_work(make_processes):
    with pytest.raises(towline.TowlineError):
        work.call(make_processes(initializer=os._exit, initargs=(3,)), int)


def test_a_crash_fails_a_loop(make_processes):
    task = parallel_map(lambda i: work.die() if i == 3 else i, range(9), on=make_processes())
    assert isinstance(task.exception(PATIENCE), WorkerCrashed)


@pytest.mark.parametrize("grain", [None, 10])
def test_with_return_exceptions_a_crash_costs_one_item(make_processes, grain):
    def job(item):
        return work.die() if item == 13 else item

    task = parallel_map(job, range(30), on=make_processes(), grain=grain, return_exceptions=True)
    results = task.result(PATIENCE)
    assert isinstance(results.pop(13), WorkerCrashed)
    assert results == [i for i in range(30) if i != 13]


def test_one_hung_item_does_not_throw_away_the_map(make_processes, gate):
    def job(item):
        return time.sleep(3 * PATIENCE) if item == 13 else gate.mark(item)

    pool = make_processes(2, kill_after=0.05)
    task = parallel_map(job, range(30), on=pool, item_timeout=1, return_exceptions=True)
    results = task.result(PATIENCE)
    assert isinstance(results.pop(13), TimeoutError)
    assert results == [i for i in range(30) if i != 13]


def test_a_worker_deaf_to_cancellation_is_killed_and_replaced(make_processes, gate):
    pool = make_processes(kill_after=0.05)
    pid = work.call(pool, os.getpid)
    task = launch.options(on=pool, on_cancel="wait")(gate.hold)
    following = launch.options(on=pool)(os.getpid)
    gate.reached()
    task.cancel()
    with pytest.raises(towline.TaskCancelled):
        task.result(PATIENCE / 2)
    assert following.result() != pid
    assert until(lambda: is_gone(pid))


@pytest.mark.parametrize("kill_after", [PATIENCE, None])
def test_a_cancelled_task_that_ends_in_time_costs_no_worker(make_processes, gate, kill_after):
    pool = make_processes(kill_after=kill_after)
    pid = work.call(pool, os.getpid)
    task = launch.options(on=pool)(work.linger, gate)
    gate.reached()
    task.cancel()
    gate.reached(2)
    gate.open()
    assert work.call(pool, os.getpid) == pid


def test_cancelling_a_task_as_it_finishes_never_harms_the_next(make_processes, make_gate):
    def outlast_kill_after():
        time.sleep(0.1)
        return towline.cancelled()

    go = launch.options(on=make_processes(kill_after=0.05))
    for attempt in range(8):
        gate = make_gate()
        first, following = go(gate.hold), go(outlast_kill_after)
        gate.reached()
        steps = [first.cancel, gate.open]
        for step in steps if attempt % 2 else reversed(steps):
            step()
        assert following.result(PATIENCE) is False


def test_a_storm_of_cancellations_harms_no_other_task(make_processes):
    go = launch.options(on=make_processes(kill_after=0.5))
    for _ in range(300):
        first, following = go(int), go(towline.cancelled)
        first.cancel()
        assert following.result(PATIENCE) is False


def test_a_worker_over_max_memory_is_replaced(make_processes):
    def hoard():
        sys.hoard = b"x" * (200 << 20)

    pool = make_processes(max_memory=120 << 20)
    pid = work.call(pool, os.getpid)
    assert work.call(pool, os.getpid) == pid
    launch.options(on=pool)(hoard).exception(PATIENCE)
    until(lambda: is_gone(pid))
    assert work.call(pool, lambda: hasattr(sys, "hoard")) is False


def test_a_blocked_callback_does_not_stall_the_pool(processes, gate):
    entered, release = threading.Event(), threading.Event()
    task = launch.options(on=processes)(gate.hold)
    task.add_done_callback(lambda _: (entered.set(), release.wait(PATIENCE)))
    gate.open()
    try:
        assert entered.wait(PATIENCE)
        assert launch.options(on=processes)(abs, -1).result(PATIENCE / 2) == 1
    finally:
        release.set()


@pytest.mark.parametrize(
    ("ending", "returncode"),
    [("os._exit(0)", 0), ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL)],
    ids=["exit", "killed"],
)
def test_no_worker_outlives_its_parent_busy_or_idle(script, ending, returncode):
    source = f"""
        import os, signal, time, towline
        from support.sync import Gate

        gate, pool = Gate("."), towline.ProcessPool(2)
        busy = pool.submit(lambda: (gate.mark(os.getpid()), time.sleep({2 * PATIENCE})))
        gate.reached()
        print(*gate.marks, pool.submit(os.getpid).result(), flush=True)
        {ending}
    """
    busy, idle = map(int, script(source, returncode=returncode).stdout.split())
    assert until(lambda: is_gone(busy) and is_gone(idle))


def test_a_worker_outlives_the_thread_that_first_used_it(make_processes):
    pool, pids = make_processes(), []
    thread = threading.Thread(target=lambda: pids.append(work.call(pool, os.getpid)))
    thread.start()
    thread.join()
    assert [work.call(pool, os.getpid)] == pids
