"""Ctrl-C in the middle of towline's own code loses no slot, no task and no shutdown."""

import signal
import sys

import pytest

PREAMBLE = """
import gc, itertools, logging, random, signal, sys, towline
from support.sync import PATIENCE, Gate, until

logging.disable()
sys.unraisablehook = lambda _: None  # an interrupt in a finalizer is lost, as a real one is
pool = towline.{pool}(2, max_queued=50)
runtime = towline.Runtime({{"thread": pool}} if "{pool}" == "ThreadPool" else {{"p": pool}})
runtime.__enter__()
go, graph = towline.launch.options(on=pool), towline.TaskGraph()
node = graph.options(on=pool)(abs, graph.add(abs, -1))

def read_stream():
    with towline.stream(abs, range(2), on=pool) as results:
        list(results)

def read_generator():
    with go.iter(range, 12) as items:
        list(items)

def call_batched(together=towline.batched(list, on=pool)):
    for task in [together(number) for number in range(3)]:
        task.exception(PATIENCE)

def cancel():
    task = go(abs, 1)
    task.add_done_callback(id)
    task.cancel()

def read_future():
    future = pool.submit(abs, -1)
    future.add_done_callback(id)
    future.done(), future.result()

uses = {{
    "launch": lambda: go(abs, -1).exception(),
    "large": lambda: go(len, bytes(300_000)).exception(),
    "timeout": lambda: towline.launch.options(on=pool, timeout=60, priority=1)(int).exception(),
    "cancel": cancel,
    "stream": read_stream,
    "iter": read_generator,
    "batched": call_batched,
    "submit": lambda: pool.submit(abs, 1).cancel(),
    "future": read_future,
    "loop": lambda: towline.parallel_map(abs, range(4), on=pool).exception(),
    "graph": lambda: graph.run(node).exception(),
}}

def check_both_slots_serve():
    for task in [go(Gate(".").meet, 2) for _ in range(2)]:
        task.result(PATIENCE)
    until(lambda: not runtime.tasks())

for use in uses.values():
    use()
"""
POOLS = ["ThreadPool", "ProcessPool"]
USES = ["launch", "large", "timeout", "cancel", "submit", "future", "loop", "stream", "graph"]
USES += "iter", "batched"


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("use", USES)
def test_an_interrupt_at_each_call_in_turn(script, pool, use):
    """Python runs signal handlers as a function begins, and after a call into C."""
    source = f"""
MODULES = "towline", "threading", "concurrent.futures"

def interrupt(frame, event, _):
    if event in ("call", "c_return") and frame.f_globals["__name__"].startswith(MODULES):
        if next(calls) == chosen:
            raise KeyboardInterrupt

for chosen in itertools.count():
    calls = itertools.count()
    try:
        sys.setprofile(interrupt)
        uses[{use!r}]()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    until(lambda: not runtime.tasks() or gc.collect() is None)
    assert go(abs, -1).result(PATIENCE) == 1, chosen
    if next(calls) <= chosen:
        break
check_both_slots_serve()
runtime.__exit__(None, None, None)
print(chosen > 10)
"""
    assert script(PREAMBLE.format(pool=pool) + source).stdout == "True\n"


@pytest.mark.parametrize("pool", POOLS)
def test_dropping_what_a_caller_is_left_with_runs_no_code_in_which_ctrl_c_is_lost(script, pool):
    pytest.importorskip("numpy")
    source = """
import numpy as np
from support.sync import until

def failed():
    task = go(int, "x")
    assert task.exception()
    return task

def cancelled():
    task = go(towline.checkpoint)
    return task if task.cancel() else cancelled()

def finished_stream():
    with towline.stream(abs, range(2), on=pool) as results:
        list(results)
    # The pool drops its function later, and a free-threaded build then frees it on this thread.
    until(is_function_freed)
    return results

def is_function_freed():
    gc.collect()
    return not any(type(each).__name__ == "SharedFunction" for each in gc.get_objects())

def note(frame, event, _):
    if event == "call":
        print(make.__name__, frame.f_code.co_qualname)

large, shared = lambda: go(np.ones, 300_000).result(), lambda: towline.shared_array(4)
for make in [failed, cancelled, finished_stream, large, shared] * 5:
    held = [make()]
    gc.collect()
    sys.setprofile(note)
    held.clear()
    sys.setprofile(None)
print("done")
"""
    assert script(PREAMBLE.format(pool=pool) + source).stdout == "done\n"


@pytest.mark.parametrize("use", ["serial.run()", "supervisor.run_event(first)"])
def test_a_second_interrupt_just_after_the_first_leaves_no_lock_held(script, use):
    source = f"""
        import sys, towline
        from towline.executors.core.serial import Serial
        from towline.guards.locks import is_held_here

        def first():
            sys.setprofile(second)
            raise KeyboardInterrupt("first")

        def second(frame, event, _):
            if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("towline"):
                raise KeyboardInterrupt("second")

        pool, serial = towline.ProcessPool(1), Serial()
        pool.submit(int).result()
        supervisor = pool._state.backend.supervisor
        serial.actions.append(first)
        try:
            {use}
        except KeyboardInterrupt as error:
            print(error, is_held_here(serial._lock), is_held_here(supervisor.lock))
        print(pool.submit(abs, -1).result())
    """
    assert script(source).stdout == "second False False\n1\n"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="entering a lock cannot be interrupted")
def test_two_interrupts_while_a_lock_is_entered_leave_it_free(script):
    source = """
        import sys
        from towline.guards.locks import is_held_here, new_lock

        class Interrupted(type(new_lock())):
            def acquire(self):
                super().acquire()
                sys.setprofile(second)
                raise KeyboardInterrupt("first")

        def second(frame, event, _):
            if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("towline"):
                raise KeyboardInterrupt("second")

        lock = Interrupted()
        try:
            with lock:
                pass
        except KeyboardInterrupt as error:
            print(error, is_held_here(lock))
    """
    assert script(source).stdout == "second False\n"


@pytest.mark.parametrize("pool", POOLS)
def test_a_shutdown_that_is_interrupted_at_each_call_in_turn_can_be_repeated(script, pool):
    source = f"""
        import itertools, sys, threading, towline

        def interrupt(frame, event, _):
            module = frame.f_globals["__name__"]
            if event in ("call", "c_return") and module.startswith(("towline", "threading")):
                if next(calls) == chosen:
                    raise KeyboardInterrupt

        sys.unraisablehook = lambda _: None
        for chosen in itertools.count():
            calls, pool = itertools.count(), towline.{pool}(1)
            assert pool.submit(abs, -1).result() == 1
            try:
                sys.setprofile(interrupt)
                pool.shutdown()
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            other = threading.Thread(target=pool.shutdown)  # which cannot re-enter a lock
            other.start()
            other.join()
            if next(calls) <= chosen:
                break
        print(chosen > 10)
    """
    assert script(source).stdout == "True\n"


@pytest.mark.parametrize("pool", POOLS)
def test_real_signals_at_random_moments(script, pool):
    source = """
def interrupt(*_):
    if armed:  # the timer repeats, in case an interrupt is lost, and must not strike the test
        raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
rng = random.Random(1)
for _ in range(300):
    use = uses[rng.choice(["launch", "timeout", "cancel", "submit", "future", "loop", "graph"])]
    try:
        armed = True
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-4), 0.05)
        for _ in range(20):
            use()
        armed = False
    except KeyboardInterrupt:
        armed = False
    signal.setitimer(signal.ITIMER_REAL, 0)
    until(lambda: not runtime.tasks())
check_both_slots_serve()
print("served")
raise KeyboardInterrupt
"""
    done = script(PREAMBLE.format(pool=pool) + source, returncode=-signal.SIGINT)
    assert done.stdout == "served\n"


@pytest.mark.parametrize("timeout", [None, 600])
def test_ctrl_c_ends_a_wait_though_the_signal_does_not_wake_the_main_thread(script, timeout):
    source = f"""
        import signal, sys, threading, towline
        from support.sync import until

        def is_asleep(thread):
            with open(f"/proc/self/task/{{thread.native_id}}/stat") as stat:
                state = stat.read().rpartition(") ")[2][0]
            frame = sys._current_frames()[thread.ident]
            return state == "S" and frame.f_code.co_filename.endswith("waiting.py")

        def press():
            until(lambda: is_asleep(threading.main_thread()))
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
            threading.Event().wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        towline.launch(press).result({timeout})
    """
    assert script(source, returncode=-signal.SIGINT, timeout=20).stderr.endswith("Interrupt\n")


@pytest.mark.parametrize("pool", POOLS)
def test_an_interrupt_while_a_thread_starts_reaches_the_caller(script, pool):
    """`Thread.start` can turn one into a `RuntimeError`, as if there were no more threads."""
    source = f"""
        import itertools, sys, towline
        from support.sync import PATIENCE

        def interrupt(frame, event, _):
            if event == "call" and frame.f_code.co_name == "_acquire_restore":
                if next(calls) == chosen:
                    sent.append(chosen)
                    raise KeyboardInterrupt

        sent, caught, choices = [], [], itertools.cycle([1, 0])
        while len(sent) < 6:  # a thread may start before its starter waits for it
            calls, chosen = itertools.count(), next(choices)
            with towline.{pool}(1) as pool:
                try:
                    sys.setprofile(interrupt)
                    towline.launch.options(on=pool, timeout=60)(abs, -1)
                except KeyboardInterrupt:
                    caught.append(chosen)
                finally:
                    sys.setprofile(None)
                assert towline.launch.options(on=pool)(abs, -1).result(PATIENCE) == 1
        assert caught == sent
    """
    script(source)
