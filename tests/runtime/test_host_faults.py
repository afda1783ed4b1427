"""What the application does to towline: dying, Ctrl-C, forks, closed loops, and odd callers."""

import asyncio
import signal
import sys
import threading

import pytest
from support import work
from support.leftovers import is_gone
from support.sync import PATIENCE, until

from towline import launch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_a_killed_parent_takes_a_worker_that_holds_the_gil_though_its_fork_lives(script, gate):
    source = f"""
        import ctypes, os, subprocess, towline
        from support.sync import Gate

        def job():
            gate.mark(subprocess.Popen(["sleep", "60"]).pid)
            gate.mark(os.getpid())
            ctypes.PyDLL(None).sleep(60)

        gate = Gate({str(gate._journal.parent)!r})
        task = towline.launch.options(on="process")(job)
        gate.reached(2)
        if os.fork() == 0:
            while not gate.is_open():
                ctypes.CDLL(None).usleep(10000)
            os._exit(0)
        os.kill(os.getpid(), 9)
    """
    script(source, returncode=-signal.SIGKILL)
    assert until(lambda: all(is_gone(int(pid)) for pid in gate.marks))


@pytest.mark.parametrize("wait", ["task.result()", "towline.run(main)"])
def test_ctrl_c_gives_one_traceback_and_does_not_wait_for_the_work(script, kind, wait):
    source = f"""
        import os, signal, threading, time, towline
        from support.sync import Gate

        def job(_):
            gate.mark(os.getpid())
            time.sleep(600)

        def start():
            return towline.launch.options(on={kind!r})(job, 0)

        async def main():
            await start()

        def press():
            gate.reached()
            print(gate.marks[0], flush=True)
            os.killpg(0, signal.SIGINT)  # as a terminal does; the script has its own group

        signal.signal(signal.SIGINT, signal.default_int_handler)
        gate = Gate(".")
        threading.Thread(target=press).start()
        if {wait == "task.result()"}:
            task = start()
        {wait}
    """
    done = script(source, returncode=-signal.SIGINT, timeout=PATIENCE)
    assert done.stderr.count("\nKeyboardInterrupt") == 1
    assert done.stderr.endswith("KeyboardInterrupt\n")
    assert is_gone(int(done.stdout))


def test_a_pool_survives_ctrl_c_at_any_moment_of_a_launch(script):
    done = script(
        """
        import random, signal, towline
        from support.sync import PATIENCE

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        pool, rng = towline.ProcessPool(1), random.Random(1)
        go = towline.launch.options(on=pool)
        for _ in range(60):
            assert go(abs, -1).result(PATIENCE / 2) == 1
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-4))
                while True:
                    go(int).exception()
            except KeyboardInterrupt:
                pass
        print("served")
        raise KeyboardInterrupt
    """,
        returncode=-signal.SIGINT,
    )
    assert done.stdout == "served\n"


def test_freeing_a_dead_worker_runs_no_finalizer_in_which_ctrl_c_would_be_lost(script):
    done = script("""
        import gc, os, sys, weakref, towline
        from support.sync import until

        def note(frame, event, _):
            if event == "call" and frame.f_code.co_name == "__del__":
                print(frame.f_code.co_qualname)

        pool = towline.ProcessPool(1)
        pool.submit(int).result()
        kept = [handle.process for handle in pool._state.backend.supervisor.handles]
        process = weakref.ref(kept[0])
        assert pool.submit(os._exit, 1).exception()
        pool.submit(int).result()
        until(lambda: gc.collect() >= 0 and sys.getrefcount(kept[0]) == 2)
        sys.setprofile(note)
        kept.clear()
        gc.collect()  # a free-threaded build frees another thread's object late
        sys.setprofile(None)
        print(process())
    """)
    assert done.stdout == "None\n"


@pytest.mark.parametrize("retires_after", [None, 1])
def test_the_exit_waits_for_a_worker_to_free_its_thread_locals(script, retires_after):
    """Python would abort if it stopped that thread inside a C++ destructor."""
    done = script(f"""
        import threading, towline

        local, pool = threading.local(), towline.ThreadPool(1, max_tasks_per_worker={retires_after})

        class Cache:
            def __del__(self):
                threading.Event().wait(1.5)  # longer than the exit waits for a task
                print("freed")

        pool.submit(lambda: setattr(local, "cache", Cache())).result()
    """)
    assert done.stdout == "freed\n"


def test_a_hung_thread_does_not_keep_the_interpreter_from_exiting(script):
    done = script(
        """
        import threading, towline

        started = threading.Event()
        task = towline.launch(lambda: (started.set(), threading.Event().wait()))
        started.wait()
        task.cancel()
    """,
        timeout=PATIENCE,
    )
    assert "gave up on 1 tasks" in done.stderr


def test_children_forked_at_any_moment_get_pools_and_keep_nothing_of_the_parents(script, kind):
    done = script(f"""
        import multiprocessing, os, warnings, towline
        from support.leftovers import holdings
        from support.work import call, square

        def child():
            kept = [what for _, what in holdings() if "memfd" in str(what) or "pidfd" in str(what)]
            assert not kept, kept
            assert towline.parallel_map(square, range(4), on={kind!r}).result(20) == [0, 1, 4, 9]

        warnings.simplefilter("ignore", DeprecationWarning)
        tasks, children = [], []
        for number in range(4):  # while the parent's workers are starting
            tasks.append(towline.launch.options(on={kind!r})(square, number))
            children.append(multiprocessing.get_context("fork").Process(target=child))
            children[-1].start()
        print([task.result(20) for task in tasks], [c.join() or c.exitcode for c in children])
    """)
    assert (done.stdout, done.stderr) == ("[0, 1, 4, 9] [0, 0, 0, 0]\n", "")


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_tasks_finish_after_their_event_loop_has_closed(make_pool, gate, library):
    pool, loop = make_pool(), pytest.importorskip(library).new_event_loop()
    tasks = [launch.options(on=pool)(gate.hold, number) for number in range(3)]
    waiters = [loop.create_task(task) for task in tasks]
    loop.run_until_complete(gate.async_reached())
    loop.close()
    gate.open()
    assert [task.result(PATIENCE) for task in tasks] == [0, 1, 2]
    assert work.call(pool, abs, -1) == 1
    for waiter in waiters:
        waiter._log_destroy_pending = False


def test_loops_in_several_threads_share_a_pool(pool):
    async def main(name):
        work.request.set(name)
        together.wait(PATIENCE)
        go = launch.options(on=pool)
        one_by_one = [await go(work.get_request) for _ in range(100)]
        found[name] = one_by_one + await asyncio.gather(*(go(work.get_request) for _ in range(100)))

    together, found = threading.Barrier(4), {}
    threads = [threading.Thread(target=asyncio.run, args=(main(name),)) for name in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert found == {name: [name] * 200 for name in "abcd"}


@pytest.mark.parametrize("used", [False, True], ids=["first use", "used before"])
def test_launch_works_from_exit_handlers_before_and_after_the_drain(script, kind, used):
    done = script(f"""
        import atexit

        def last():
            import towline

            try:
                print(towline.launch.options(on={kind!r})(abs, -1).result(20))
            except towline.WorkerCrashed as error:  # Python 3.12 on starts no thread at exit
                print(1 if "interpreter shutdown" in str(error) else error)

        atexit.register(last)
        if {used}:
            last()
        atexit.register(last)
    """)
    assert (done.stdout, done.stderr) == ("1\n" * (2 + used), "")


def test_a_task_that_an_exit_handler_does_not_wait_for_still_runs(script):
    done = script("""
        import atexit, threading, time

        @atexit.register
        def last():
            import towline

            towline.launch(lambda: time.sleep(0.1) or print("ran"))
    """)
    assert done.stdout == "ran\n" or "interpreter shutdown" in done.stderr


def test_launch_and_cancel_work_from_signal_handlers_and_finalizers(script, kind):
    done = script(f"""
        import gc, signal, towline

        go, tasks = towline.launch.options(on={kind!r}), []

        def interrupt(*_):
            tasks.append(go(abs, -1))
            go(int).cancel()

        def alarm(*_):
            interrupt()
            signal.setitimer(signal.ITIMER_REAL, 0.0003 * (len(tasks) < 3000))

        class Cycle:
            def __init__(self):
                self.me = self

            __del__ = interrupt

        go(int).result()
        gc.set_threshold(20)  # so that finalizers run inside towline, on its own threads too
        signal.signal(signal.SIGALRM, alarm)
        alarm()
        while len(tasks) < 3000:
            Cycle()
            assert go(abs, -2).result(20) == 2
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        gc.collect()
        print({{task.result(20) for task in tasks}})
    """)
    assert (done.stdout, done.stderr) == ("{1}\n", "")


def test_launch_from_a_finalizer_as_the_interpreter_ends_is_refused_and_does_not_hang(script, kind):
    done = script(
        f"""
        import os, towline

        class Last:
            def __del__(self, go=towline.launch.options(on={kind!r}), write=os.write):
                try:
                    go(int).result()
                except Exception as error:
                    write(1, str(error).encode())

        towline.launch.options(on={kind!r})(int).result()
        last = Last()
        last.me = last
        del last
        __import__("gc").set_threshold(10**9)
    """,
        timeout=PATIENCE,
    )
    assert "interpreter is shutting down" in done.stdout


@pytest.mark.parametrize("library", ["asyncio", "trio", "cloudpickle"])
def test_launch_works_while_another_thread_is_importing_a_library(script, kind, library):
    done = script(f"""
        import sys, types, towline

        sys.modules[{library!r}] = types.ModuleType({library!r})  # as at the start of its import
        print(repr(towline.launch.options(on={kind!r})(divmod, 1, 0).exception(20))[:17])
    """)
    assert done.stdout == "ZeroDivisionError\n"
