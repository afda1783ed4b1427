"""Workers that die, hang or cannot start, and a supervisor that fails.

Each test ends with the check in `sturdy`: the pool serves again, and nothing is left over.
"""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import resource
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from support import work
from support.leftovers import holdings, is_gone
from support.sync import PATIENCE, until

import towline
from towline import TowlineError, WorkerCrashed, launch, parallel_map
from towline.executors.core.task import state_of
from towline.executors.pool import pool_state
from towline.executors.process import channel, policy, receiver, scheduler, system, worker_handle

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LARGE = 1 << 20


@pytest.fixture(params=[None, int], ids=["fresh", "forked"])
def sturdy(gates, request):
    """`sturdy(size, **options)` makes a process pool, and checks it when the test is over."""
    if request.param and not system.can_fork():
        pytest.skip("only Linux forks its workers")
    gc.collect()
    before, made = holdings(), []

    def make(size=1, **options):
        options = {"kill_after": 0.05, "preload": request.param, **options}
        made.append(towline.ProcessPool(size, **options))
        return made[-1]

    yield make
    for gate in gates:
        gate.open()
    for pool in made:
        try:
            assert work.call(pool, abs, -1) == 1
            assert work.call(pool, bytes, LARGE) == bytes(LARGE)
            until(pool_state(pool).is_empty)
        finally:
            pool.shutdown(wait=pool_state(pool).is_empty())
    with contextlib.suppress(AssertionError):
        until(lambda: holdings() <= before or (gc.collect() and False))
    assert holdings() - before == set()


def scheduler_of(pool):
    return pool_state(pool).backend.supervisor.scheduler


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def test_a_segfault_is_reported_with_its_signal_and_the_python_stack(sturdy):
    with pytest.raises(WorkerCrashed, match=r"(?s)SIGSEGV.*test_faults.py.*in segfault"):
        work.call(sturdy(), segfault)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
def test_a_worker_that_dies_idle_costs_nothing_even_if_a_task_follows_at_once(sturdy, number):
    pool = sturdy(initializer=resource.setrlimit, initargs=(resource.RLIMIT_CORE, (0, 0)))
    pid = work.call(pool, os.getpid)
    os.kill(pid, number)
    until(lambda: is_gone(pid))
    assert work.call(pool, os.getpid) != pid


def test_a_worker_killed_while_it_starts_costs_no_task(sturdy, gate):
    task = launch.options(on=sturdy(initializer=lambda: gate.hold(os.getpid())))(os.getpid)
    gate.reached()
    os.kill(int(gate.marks[0]), signal.SIGKILL)
    gate.open()
    assert task.result(PATIENCE) == int(gate.marks[1])


def stopped_worker(pool):
    pid = work.call(pool, os.getpid)
    os.kill(pid, signal.SIGSTOP)
    until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return pid, scheduler_of(pool).workers[0]


@pytest.mark.parametrize("size", [10, 250_000, 8 * LARGE])
def test_a_task_whose_worker_dies_before_reading_it_runs_elsewhere_once(sturdy, gate, size):
    pool = sturdy()
    pid, worker = stopped_worker(pool)
    task = launch.options(on=pool)(lambda data: gate.mark(len(data)), bytes(size))
    until(lambda: worker.sent)
    os.kill(pid, signal.SIGKILL)
    assert task.result(PATIENCE) == size
    assert gate.marks == [str(size)]


def test_a_large_task_whose_worker_goes_while_it_is_copied_runs_elsewhere(sturdy):
    def hang_up():  # what the copier sees of a death that the supervisor has yet to notice
        from towline.executors.core.current import current

        current.worker.channel._passing.close()

    pool = sturdy()
    work.call(pool, hang_up)
    assert work.call(pool, len, bytes(LARGE)) == LARGE


def test_tasks_sent_ahead_to_a_worker_that_dies_run_elsewhere_once(sturdy, gate, monkeypatch):
    monkeypatch.setattr(policy, "most_sent", lambda cost: 64)
    monkeypatch.setattr(policy, "STALL", PATIENCE)
    pool = sturdy()
    pid, worker = stopped_worker(pool)
    go = launch.options(on=pool)
    doomed, rest = go(lambda: work.die(gate.mark(9))), [go(gate.mark, f"x{i}") for i in range(20)]
    pool_state(pool).backend.wake()
    until(lambda: len(worker.sent) == 21)
    os.kill(pid, signal.SIGCONT)
    assert "SIGKILL" in str(doomed.exception(PATIENCE))
    assert ["9", *(task.result(PATIENCE) for task in rest)] == gate.marks


@pytest.mark.parametrize("size", [200_000, 8 * LARGE])
def test_a_death_halfway_through_writing_a_result_fails_that_task_alone(sturdy, gate, size):
    def job():
        def torn(frame, flags):
            real(frame[: len(frame) // 2], flags)
            work.die()

        from towline.executors.core.current import current

        line = current.worker.channel
        real, line._send = line._send, torn
        return bytes(size)

    go = launch.options(on=sturdy(2))
    bystander = go(gate.hold)
    gate.reached()
    with pytest.raises(WorkerCrashed, match="SIGKILL"):
        go(job).result(PATIENCE)
    gate.open()
    assert bystander.result(PATIENCE) == "held"


def crash_at_first(gate, times, label="x", padding=None):
    gate.mark(label)
    return work.die() if gate.marks.count(str(label)) <= times else label


@pytest.mark.parametrize(("retries", "crashes"), [(0, 1), (2, 2), (1, 5)])
def test_a_task_runs_again_after_a_crash_as_often_as_retries_says(sturdy, gate, retries, crashes):
    go = launch.options(on=sturdy(), retries=retries)
    error = go(crash_at_first, gate, crashes, padding=bytes(LARGE)).exception(PATIENCE)
    assert len(gate.marks) == retries + 1
    assert type(error) is (WorkerCrashed if crashes > retries else type(None))


def test_an_error_or_a_timeout_is_not_retried(sturdy, gate):
    pool = sturdy()
    with pytest.raises(ValueError, match="x"):
        launch.options(on=pool, retries=3)(lambda: int(gate.mark("x"))).result(PATIENCE)
    task = launch.options(on=pool, retries=3, on_cancel="wait")(gate.hold)
    gate.reached(2)
    state_of(task).time_out()
    assert isinstance(task.exception(PATIENCE), TimeoutError)
    work.call(pool, int)
    assert gate.marks == ["x", "held"]


def test_a_death_before_a_task_starts_uses_up_none_of_its_retries(sturdy, gate):
    pool = sturdy()
    pid, worker = stopped_worker(pool)
    task = launch.options(on=pool, retries=1)(crash_at_first, gate, 1)
    until(lambda: worker.sent)
    os.kill(pid, signal.SIGKILL)
    assert task.result(PATIENCE) == "x"


def test_a_loop_retries_the_chunk_that_crashed(sturdy, gate):
    def job(item):
        return crash_at_first(gate, item == 7, item)

    task = parallel_map(job, range(10), on=sturdy(), grain=5, retries=1)
    assert task.result(PATIENCE) == list(range(10))
    assert "".join(gate.marks) == "0123456756789"


def test_with_return_exceptions_a_loop_retries_only_the_item_that_crashed(sturdy, gate):
    def job(item):
        return crash_at_first(gate, {0: 1, 3: 1, 7: 9}.get(item, 0), item)

    task = parallel_map(job, range(10), on=sturdy(), grain=10, retries=1, return_exceptions=True)
    results = task.result(PATIENCE)
    assert isinstance(results.pop(7), WorkerCrashed)
    assert results == [0, 1, 2, 3, 4, 5, 6, 8, 9]
    assert "".join(gate.marks) == "0012334567789"


@pytest.mark.parametrize(("how", "cause", "starts"), [("raise", "no model", 1), ("die", "KILL", 3)])
def test_a_failing_initializer_fails_the_waiting_tasks_and_is_not_rerun_for_ever(
    sturdy, gate, make_gate, how, cause, starts
):
    def initializer():
        if not mended.is_open():
            gate.hold()
            work.die() if how == "die" else work.fail(OSError, "no model")

    mended = make_gate()
    pool = sturdy(initializer=initializer)
    tasks = [launch.options(on=pool)(int) for _ in range(5)]
    gate.open()
    for task in tasks:
        with pytest.raises(WorkerCrashed, match=f"cannot start a worker.*{cause}") as caught:
            task.result(PATIENCE)
        assert how == "die" or isinstance(caught.value.__cause__, OSError)
    until(lambda: not scheduler_of(pool).workers)
    assert (len(gate.marks), scheduler_of(pool).wanted) == (starts, 0)
    mended.open()


@pytest.mark.parametrize(("program", "cause"), [("/no/python", "No such"), ("false", "status 1")])
def test_an_interpreter_that_cannot_start_fails_the_waiting_tasks(sturdy, program, cause):
    pool = sturdy()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", program)
        with pytest.raises(WorkerCrashed, match=cause):
            work.call(pool, int)


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_a_task_stuck_in_c_that_ignores_sigterm_is_ended_with_its_children(sturdy, gate, how):
    def job():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for apart in (False, True):
            gate.mark(subprocess.Popen(["sleep", "60"], start_new_session=apart).pid)
        gate.mark(os.getpid())
        ctypes.PyDLL(None).sleep(60)  # with the GIL held

    task = launch.options(on=sturdy(), on_cancel="wait")(job)
    gate.reached(3)
    task.cancel() if how == "cancel" else state_of(task).time_out()
    with pytest.raises(towline.TaskCancelled if how == "cancel" else TimeoutError):
        task.result(PATIENCE / 2)
    assert until(lambda: all(is_gone(int(pid)) for pid in gate.marks))


def test_a_crashed_workers_forked_child_is_ended_and_hides_nothing(sturdy, gate):
    def job():
        if (child := os.fork()) == 0:
            ctypes.PyDLL(None).sleep(60)
            os._exit(0)
        gate.mark(child)
        work.die()

    with pytest.raises(WorkerCrashed):
        work.call(sturdy(), job)
    assert until(lambda: is_gone(int(gate.marks[0])))


def test_the_task_that_takes_a_worker_past_max_memory_still_gets_its_result(sturdy):
    def hoard():
        sys.hoard = b"x" * (100 << 20)
        return os.getpid()

    go = launch.options(on=sturdy(max_memory=80 << 20))
    first, second = go(hoard), go(os.getpid)
    assert first.result(PATIENCE) != second.result(PATIENCE)


@contextlib.contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_when_a_worker_cannot_get_shared_memory_only_that_task_fails(sturdy):
    pool = sturdy(initializer=resource.setrlimit, initargs=(resource.RLIMIT_FSIZE, [4 * LARGE] * 2))
    pid = work.call(pool, os.getpid)
    with pytest.raises(TowlineError, match="result cannot be put in shared memory"):
        work.call(pool, bytes, 8 * LARGE)
    assert work.call(pool, os.getpid) == pid


@pytest.mark.parametrize("kind", [resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE])
def test_when_the_parent_cannot_get_shared_memory_only_that_task_fails(sturdy, kind):
    pool = sturdy()
    assert work.call(pool, len, bytes(LARGE)) == LARGE
    with pytest.raises(TowlineError, match="put in shared memory"), limited(kind, 3):
        work.call(pool, len, bytes(8 * LARGE))


def test_a_parent_with_no_descriptors_fails_a_large_result_and_a_start_clearly(sturdy):
    pool, cold = sturdy(), sturdy()
    work.call(pool, bytes, LARGE)
    with limited(resource.RLIMIT_NOFILE, 3):
        errors = [pool.submit(bytes, 8 * LARGE).exception(), cold.submit(int).exception()]
    assert all(isinstance(e, TowlineError) and "many open files" in str(e) for e in errors)


def test_a_worker_that_runs_out_of_descriptors_says_so_and_is_replaced(sturdy):
    def leak():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        while True:
            os.dup(0)

    with pytest.raises(OSError, match="many open files"):
        work.call(sturdy(), leak)


def test_more_than_a_containers_dev_shm_travels_without_using_it(sturdy):
    def job(data):
        with open("/proc/self/maps") as maps:
            return len(data), {line.split()[5] for line in maps if line.split()[1] == "rw-s"}

    assert work.call(sturdy(), job, bytes(70 * LARGE)) == (70 * LARGE, {"/memfd:towline"})


def fail_once(monkeypatch, owner, name):
    real = getattr(owner, name)

    def broken(*args):
        monkeypatch.setattr(owner, name, real)
        raise MemoryError("none left")

    monkeypatch.setattr(owner, name, broken)


@pytest.mark.parametrize(
    ("owner", "name", "awaited"),
    [
        (channel.Channel, "receive", True),
        (receiver.Receiver, "_take_reply", False),
        (receiver.Receiver, "_take_reply", True),
        (receiver, "Reply", False),
    ],
)
def test_a_failure_inside_the_supervisor_ends_the_task(sturdy, monkeypatch, owner, name, awaited):
    pool = sturdy()
    work.call(pool, int)
    fail_once(monkeypatch, owner, name)
    # A record that pytest kept would keep the error's frames, and the loop's descriptor in them.
    monkeypatch.setattr(logging.getLogger("towline"), "disabled", True)

    async def main():
        return await asyncio.wait_for(launch.options(on=pool)(set), PATIENCE)

    with pytest.raises(WorkerCrashed, match="none left") as caught:
        asyncio.run(main()) if awaited else work.call(pool, set)
    assert isinstance(caught.value.__cause__, MemoryError)


def test_a_failure_during_crash_recovery_ends_the_task(sturdy, monkeypatch):
    fail_once(monkeypatch, worker_handle.WorkerHandle, "cause_of_death")
    with pytest.raises(WorkerCrashed, match="SIGKILL"):
        work.call(sturdy(), work.die)


def test_a_failure_to_send_ends_the_task(sturdy, monkeypatch, gate):
    go = launch.options(on=sturdy())
    first, second = go(gate.hold), go(int)
    gate.reached()
    fail_once(monkeypatch, scheduler.Scheduler, "_send")
    gate.open()
    assert isinstance(second.exception(PATIENCE).__cause__, MemoryError)
    assert first.result(PATIENCE) == "held"


def test_a_failure_after_a_reply_has_been_taken_in_loses_nothing(sturdy, monkeypatch):
    fail_once(monkeypatch, policy, "next_cost")
    assert work.call(sturdy(), list) == []


def test_an_error_that_exits_when_it_is_unpickled_ends_the_task(sturdy):
    class Exits(Exception):
        def __reduce__(self):
            return sys.exit, ()

    with pytest.raises(RuntimeError, match="SystemExit"):
        work.call(sturdy(), work.fail, Exits)


def test_a_worker_that_logs_faster_than_the_handlers_is_held_back(sturdy, caplog):
    def job():
        for number in range(3000):
            logging.getLogger("flood").error("%d", number)

    pool, release, log = sturdy(), threading.Event(), logging.getLogger("flood")
    log.addFilter(lambda record: release.wait(PATIENCE))
    task = launch.options(on=pool)(job)
    try:
        (worker,) = until(
            lambda: [w for w in scheduler_of(pool).workers if w.handle and w.handle.on_hold]
        )
        assert len(worker.handle.events.serial.actions) < 2 * policy.BACKLOG
    finally:
        release.set()
        log.filters.clear()
    task.result(PATIENCE)
    assert caplog.messages == [str(number) for number in range(3000)]
