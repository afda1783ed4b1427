"""Mix tasks and faults at random, and check that no task is lost or run twice.

Every task marks its start in shared memory. The seed fixes what is launched and which faults are
made; where a kill lands is up to the machine. Linux only.

Usage: python tests/soak.py [--tasks 100000] [--seed 0]
"""

import argparse
import asyncio
import contextlib
import ctypes
import gc
import logging
import mmap
import os
import random
import resource
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from contextvars import ContextVar

import psutil
import uvloop
from support.leftovers import holdings
from support.sync import until

import towline
from towline import TaskCancelled, WorkerCrashed
from towline.executors.pool import pool_state
from towline.executors.remote.memory_files import memory_file

ROUND = 250  # tasks that one event loop launches before it is closed
LOOPS = 2  # threads, each with an event loop
PATIENCE = 60
MORE_BLOCKS, MORE_BYTES = 8000, 6 << 20  # from the second fifth of a run to the last
LARGE = 400_000
# What a task does or suffers, and how often.
ANYWHERE = {"plain": 8000, "error": 400, "cancel": 400, "log": 400, "nest": 100, "large": 100}
FATAL = {"kill": 4, "segfault": 2, "exit": 2, "retry": 4, "hang": 3, "swell": 2}
MISHAPS = ("none", "kill", "kill", "fork", "signal", "abandon")  # one in each round

number_here = ContextVar("number_here")
finished = towline.ThreadDataRegistry(int, name="finished")


def job(number, what, padding):
    starts = sys.soak_starts
    starts[number] += 1
    if what == "error":
        raise ValueError(number)
    if what == "kill" or (what == "retry" and starts[number] == 1):
        os.kill(os.getpid(), signal.SIGKILL)
    elif what == "segfault":
        ctypes.string_at(0)
    elif what == "exit":
        os._exit(3)
    elif what == "hang":
        ctypes.PyDLL(None).sleep(10 * PATIENCE)
    elif what == "swell":
        sys.hoard = b"x" * (120 << 20)
    elif what == "log":
        logging.getLogger("soak").warning("%d", number)
    elif what == "nest":
        assert towline.launch(number_here.get).result() == number
    if what != "cancel":  # such a task may finish unseen, and then a total could not be checked
        finished.add(number)
    return number_here.get(), padding


def map_starts(path):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(path, "r+b") as file:
        sys.soak_starts = mmap.mmap(file.fileno(), 0)


class Soak(logging.Handler):
    def __init__(self, tasks, seed):
        super().__init__()
        self.tasks, self.seed = tasks, seed
        self.file = memory_file(tasks)
        self.starts = sys.soak_starts = mmap.mmap(self.file, tasks)
        self.logged = bytearray(tasks)
        self.pools = {
            "thread": towline.ThreadPool(3, max_tasks_per_worker=2000),
            "process": towline.ProcessPool(
                3,
                initializer=map_starts,
                initargs=(f"/proc/{os.getpid()}/fd/{self.file}",),
                max_tasks_per_worker=5000,
                max_memory=100 << 20,
                kill_after=0.2,
            ),
        }
        self.outcomes, self.total, self.signalled = Counter(), 0, []
        self.books = threading.Lock()

    def emit(self, record):
        assert record.args == (number_here.get(),)
        self.logged[record.args[0]] += 1

    def launch(self, rng, number):
        on = "process" if rng.random() < 0.7 else "thread"
        weights = ANYWHERE | FATAL if on == "process" else ANYWHERE
        (what,) = rng.choices(list(weights), list(weights.values()))
        number_here.set(number)
        task = towline.launch.options(
            on=on,
            retries=int(what == "retry"),
            timeout=0.3 if what == "hang" else None,
            priority=int(rng.random() < 0.01),
        )(job, number, what, bytes(LARGE if what == "large" else 0))
        return number, what, task

    async def launch_round(self, rng, numbers, mishap):
        launched = []
        for number in numbers:
            launched.append(self.launch(rng, number))
            if rng.random() < 0.1:
                await asyncio.sleep(0)
            if launched[-1][1] == "cancel":
                launched[-1][2].cancel()
        if mishap == "kill":
            self.kill_one(rng)
        elif mishap == "signal":
            os.kill(os.getpid(), signal.SIGUSR1)
        if mishap != "abandon":  # else the loop closes with its tasks in flight
            for _, _, task in launched:
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(task, PATIENCE)
        return launched

    def kill_one(self, rng):
        workers, pick = (
            list(pool_state(self.pools["process"]).backend.supervisor.handles),
            rng.random(),
        )
        if workers:
            workers[int(pick * len(workers))].process.send_signal(signal.SIGKILL)
            with self.books:
                self.outcomes["(kills from outside)"] += 1

    def round(self, first):
        rng = random.Random(f"{self.seed} {first}")
        numbers = range(first, min(first + ROUND, self.tasks))
        mishap = rng.choice(MISHAPS)
        run = rng.choice([asyncio.run, uvloop.run])
        launched = run(self.launch_round(rng, numbers, mishap))
        if mishap == "fork" and rng.random() < 0.3:
            fork_and_launch()
        for number, what, task in launched:
            self.judge(number, what, task)

    def judge(self, number, what, task):
        try:
            outcome = task.exception(PATIENCE) or task.result()
        except TaskCancelled as error:
            outcome = error
        starts, kind = self.starts[number], type(outcome)
        story = f"task {number} ({what}) started {starts} times and ended in {outcome!r:.400}"
        assert starts <= 1 + (what == "retry"), story
        expected = {"error": ValueError, "cancel": TaskCancelled, "hang": TimeoutError}.get(what)
        if kind is tuple:
            assert what not in ("error", "kill", "segfault", "exit", "hang"), story
            assert starts == 1 + (what == "retry"), story
            assert outcome == (number, bytes(LARGE if what == "large" else 0)), story
            assert self.logged[number] == (what == "log"), story
        else:
            assert kind in (expected, WorkerCrashed), story
        bystander = kind is WorkerCrashed and what not in ("kill", "segfault", "exit")
        with self.books:
            self.outcomes["result" if kind is tuple else kind.__name__] += 1
            self.outcomes["(hit by those kills)"] += bystander and "cannot start" not in story
            self.total += number if kind is tuple and what != "cancel" else 0

    def check_signalled(self):
        while self.signalled:  # not kept, as each refers to the event loop that it interrupted
            assert self.signalled.pop().result(PATIENCE) == 1

    def run(self):
        def on_signal(*_):
            self.signalled.append(towline.launch.options(on="process", retries=9)(abs, -1))

        def drive(index):
            try:
                for first in range(index * ROUND, self.tasks, LOOPS * ROUND):
                    if not errors:
                        self.round(first)
                    if index == 0:
                        self.check_signalled()
                        memory.append(memory_used())
            except BaseException as error:
                errors.append(error)

        errors, memory = [], []
        signal.signal(signal.SIGUSR1, on_signal)
        with towline.Runtime(self.pools) as runtime:
            threads = [threading.Thread(target=drive, args=(n,)) for n in range(1, LOOPS)]
            for thread in threads:
                thread.start()
            drive(0)
            for thread in threads:
                thread.join()
            if errors:
                raise errors[0]
            self.check_signalled()
            until(lambda: not runtime.tasks())
        fifth = max(len(memory) // 5, 1)
        both = zip(*memory, strict=True)
        return [min(used[-fifth:]) - min(used[fifth : 2 * fifth] or used) for used in both]


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def memory_used():
    """Python's blocks, malloc's bytes in use, and resident bytes.

    The last is shown but not judged: it includes what malloc keeps, freed, in each thread's arena.
    """
    gc.collect()
    in_use = 0
    if mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None):  # glibc's
        mallinfo.restype = MallocInfo
        counts = mallinfo().counts
        in_use = counts[4] + counts[7]  # hblkhd and uordblks
    info = psutil.Process().memory_info()
    return sys.getallocatedblocks(), in_use, info.rss - info.shared


def fork_and_launch():
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = towline.launch(int).result(PATIENCE)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0, "a forked child could not launch"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.tasks < 1:
        parser.error("--tasks must be at least 1")
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    soak = Soak(options.tasks, options.seed)
    logging.getLogger("soak").addHandler(soak)
    uvloop.run(asyncio.sleep(0))  # libuv keeps a pipe from its first loop on
    before, began = holdings(), time.monotonic()
    print(f"{options.tasks:,} tasks from seed {options.seed}", flush=True)
    blocks, growth, resident = soak.run()
    for name, count in sorted(soak.outcomes.items(), reverse=True):
        print(f"  {name:<22}{count:>9,}")
    print(
        f"Memory: {blocks:+,} blocks, {growth / 1e6:+.1f} MB used, {resident / 1e6:+.1f} resident"
    )
    print(f"Time: {time.monotonic() - began:.0f} s")
    counts = soak.outcomes
    assert sum(n for name, n in counts.items() if name[0] != "(") == options.tasks
    assert counts["(hit by those kills)"] <= counts["(kills from outside)"]
    assert finished.total() == soak.total, f"the registry has {finished.total()}, not {soak.total}"
    assert blocks < MORE_BLOCKS and growth < MORE_BYTES, "memory grew"
    with contextlib.suppress(AssertionError):
        until(lambda: (gc.collect(), holdings() <= before)[1])
    assert holdings() <= before, f"left over: {holdings() - before}"
    print("None lost, none run twice, totals exact, memory in use flat, nothing left over.")


if __name__ == "__main__":
    main()
