"""`multiprocessing`'s objects in a process pool, and applications that cannot start workers."""

import multiprocessing
import sys

import pytest
from support import work

import towline

METHODS = ["fork", "spawn"]


def test_a_managers_proxies_work_as_arguments_results_and_globals(script):
    done = script("""
        import multiprocessing, towline

        def job(number, queue, lock):
            with lock:
                shared["inner"].append(number)
            queue.put(number)
            return shared["inner"]

        if __name__ == "__main__":
            with towline.ProcessPool(2) as pool:
                pool.submit(int).result()
                with multiprocessing.Manager() as manager:
                    shared = manager.dict(inner=manager.list())
                    queue, lock = manager.Queue(), manager.Lock()
                    tasks = [pool.submit(job, n, queue, lock) for n in range(4)]
                    inner = [task.result() for task in tasks][0]
                    print(sorted(inner), sorted(queue.get() for _ in range(4)))
    """)
    assert (done.stdout, done.stderr) == ("[0, 1, 2, 3] [0, 1, 2, 3]\n", "")


@pytest.mark.parametrize("method", METHODS)
def test_queues_locks_events_and_values_work_in_initargs(script, method):
    done = script(f"""
        import multiprocessing, os, towline

        def keep(*objects):
            global queue, lock, event, value, array, barrier, pipe, simple
            queue, lock, event, value, array, barrier, pipe, simple = objects

        def job(number):
            event.wait()
            barrier.wait(20)
            for _ in range(200):
                with lock, lock:
                    value.value += 1
            array[number] = number + 0.5
            queue.put(number)
            simple.put(number)
            with lock:
                pipe.send(number)

        context = multiprocessing.get_context({method!r})
        ours, theirs = context.Pipe()
        objects = (
            context.Queue(), context.RLock(), context.Event(), context.Value("i", 0),
            context.Array("d", 2), context.Barrier(2), theirs, context.SimpleQueue(),
        )
        pool = towline.ProcessPool(2, initializer=keep, initargs=objects, max_tasks_per_worker=1)
        with pool:
            for _ in range(2):  # the second time, on replacements
                tasks = [pool.submit(job, n) for n in range(2)]
                theirs.close()
                objects[2].set()
                for _ in range(200):
                    with objects[1]:
                        objects[3].value += 1
                [task.result() for task in tasks]
                readers = objects[0].get, ours.recv, objects[7].get
                print(objects[3].value, objects[4][:], [sorted([r(), r()]) for r in readers])
        try:
            ours.recv()
        except EOFError:
            print("closed")
    """)
    lines = [f"{count} [0.5, 1.5] [[0, 1], [0, 1], [0, 1]]" for count in (600, 1200)]
    assert (done.stdout.splitlines(), done.stderr) == ([*lines, "closed"], "")


@pytest.mark.parametrize("method", METHODS)
def test_what_a_worker_has_put_in_a_queue_outlasts_that_worker(script, method):
    done = script(f"""
        import multiprocessing, queue, towline
        from support.work import die

        def keep(*queues):
            global large, small
            large, small = queues

        def job():
            for number in range(20):
                large.put((number, bytes(100_000)))
            small.put(1)
            try:
                small.put(2, timeout=0.01)
            except queue.Full:
                die()

        context = multiprocessing.get_context({method!r})
        queues = context.JoinableQueue(), context.Queue(1)
        with towline.ProcessPool(1, initializer=keep, initargs=queues) as pool:
            print(type(pool.submit(job).exception()).__name__)
        queues[0].put((20, b""))
        print([queues[0].task_done() or queues[0].get()[0] for _ in range(21)] == [*range(21)])
        print(queues[0].join(), queues[1].get())
    """)
    assert (done.stdout, done.stderr) == ("WorkerCrashed\nTrue\nNone 1\n", "")


def test_a_worker_that_is_killed_waiting_for_a_lock_leaves_it_free_and_no_thread(script):
    done = script("""
        import multiprocessing, threading, towline
        from support.sync import Gate, until

        def keep(value):
            global lock
            lock = value

        def job():
            try:
                lock.release()
                lock.release()
            except ValueError:
                gate.mark(lock.acquire(False) and lock.acquire(timeout=0.01))
            lock.acquire()

        def serving():
            return [t for t in threading.enumerate() if "semaphore" in t.name]

        gate, mine = Gate("."), multiprocessing.get_context("fork").Lock()
        mine.acquire()
        with towline.ProcessPool(1, initializer=keep, initargs=(mine,), kill_after=0) as pool:
            task = towline.launch.options(on=pool, on_cancel="wait")(job)
            gate.reached()
            task.cancel()
        until(lambda: not serving())
        mine.release()
        print(*gate.marks, mine.acquire(False))
    """)
    assert (done.stdout, done.stderr) == ("False True\n", "")


@pytest.mark.parametrize("make", ["Lock", "Queue", "Pipe", "Event"])
def test_as_a_tasks_argument_one_is_refused_with_the_remedy(processes, make):
    with pytest.raises(towline.TowlineError, match=r"argument 1 cannot be pickled.*initargs"):
        work.call(processes, id, getattr(multiprocessing.get_context("fork"), make)())


def test_shared_memory_outlives_the_workers_that_have_opened_it(script):
    done = script("""
        import psutil, towline
        from multiprocessing.shared_memory import SharedMemory

        def bump(name):
            opened = SharedMemory(name)
            opened.buf[0] += 1
            opened.close()
            assert not psutil.Process().children(), "it has a resource tracker of its own"

        memory = SharedMemory(create=True, size=1)
        with towline.ProcessPool(1, max_tasks_per_worker=1) as pool:
            for _ in range(5):
                pool.submit(bump, memory.name).result()
        print(memory.buf[0])
        memory.close()
        memory.unlink()
    """)
    assert (done.stdout, done.stderr) == ("5\n", "")


@pytest.mark.parametrize(("frozen", "name"), [(True, "shop"), (False, "uwsgi"), (False, "")])
def test_an_executable_that_is_not_python_is_never_run(
    make_processes, monkeypatch, tmp_path, frozen, name
):
    program = tmp_path / (name or "unused")
    program.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    program.chmod(0o755)
    monkeypatch.setattr(sys, "frozen", frozen, raising=False)
    monkeypatch.setattr(sys, "executable", name and str(program))
    with pytest.raises(towline.WorkerCrashed, match=r"cannot run a worker.*use threads"):
        work.call(make_processes(), int)
    assert not (tmp_path / "ran").exists() and work.call("thread", int) == 0


def test_a_frozen_application_that_names_an_interpreter_has_workers(make_processes, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert work.call(make_processes(), int) == 0
