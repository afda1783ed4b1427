"""Random trees of scopes, launches, loops, errors and cancellations.

Two things must hold whatever the timing: nothing runs after its scope has ended, and every error
that is raised is seen by someone.
"""

import contextlib
import functools
import gc
import itertools
import os
import random
import re
import time
import traceback

import anyio
import pytest

import towline

STARTS = ["launch", "await", "async launch", "loop", "abandoning loop", "stream"]
STEPS = [*STARTS, "scope", "scope", "timed scope", "fail", "cancel", "checkpoint", "pause"]


def tree(rng, depth):
    """A list of steps, each with the tree that runs inside it."""
    kinds = STEPS if depth else STEPS[-4:]
    steps = [rng.choice(kinds) for _ in range(rng.randint(1, 3))]
    return [(kind, None if kind in STEPS[-4:] else tree(rng, depth - 1)) for kind in steps]


class Frame:
    """One scope, as the code inside it knows it."""

    def __init__(self, block):
        self.block, self.has_ended = block, False


class Run:
    def __init__(self, pool):
        self.pool, self.numbers = pool, itertools.count()
        self.raised, self.seen, self.late = set(), [], []

    def check(self, frames):
        if any(frame.has_ended for frame in frames):
            self.late.append("".join(traceback.format_stack()))

    def see(self, error):
        self.seen += traceback.format_exception(error)
        for each in getattr(error, "exceptions", ()):  # a traceback shows only fifteen
            self.see(each)

    @contextlib.contextmanager
    def watching(self, frames):
        """Errors are often caught, or a tree would end at its first."""
        try:
            yield
        except (ValueError, TimeoutError, ExceptionGroup) as error:
            if next(self.numbers) % 2:
                raise
            self.see(error)
        finally:
            self.check(frames)

    def leaf(self, kind, frames):
        if kind == "fail":
            self.raised.add(name := f"error-{next(self.numbers)}-")
            raise ValueError(name)
        if kind == "cancel":
            frames[next(self.numbers) % len(frames)].block.cancel()
        elif kind == "checkpoint":
            towline.checkpoint()
        else:
            time.sleep(0.0005)  # only to vary the order of events

    def start(self, kind, inside, frames):
        body = functools.partial(self.plain, inside, frames)
        if kind.endswith("loop"):
            on_cancel = "wait" if kind == "loop" else "abandon"
            return towline.parallel_for(body, range(2), on=self.pool, on_cancel=on_cancel)
        launch = towline.launch.options(on=self.pool)
        return launch(self.awaiting, inside, frames) if kind == "async launch" else launch(body)

    @contextlib.contextmanager
    def frame(self, kind):
        frame = Frame(towline.scope(timeout=0.001 if kind == "timed scope" else None))
        try:
            yield frame
        finally:
            frame.has_ended = True

    def plain(self, steps, frames, _=None):
        self.check(frames)
        for kind, inside in steps:
            with self.watching(frames):
                if inside is None:
                    self.leaf(kind, frames)
                elif kind.endswith("scope"):
                    with self.frame(kind) as frame, frame.block:
                        self.plain(inside, [*frames, frame])
                elif kind == "stream":
                    body = functools.partial(self.plain, inside, frames)
                    with towline.stream(body, range(2), on=self.pool) as items:
                        list(items)
                else:
                    task = self.start(kind, inside, frames)
                    if kind == "await":
                        task.result()

    async def awaiting(self, steps, frames):
        self.check(frames)
        for kind, inside in steps:
            with self.watching(frames):
                if kind == "pause":
                    await anyio.lowlevel.checkpoint()
                elif inside is None:
                    self.leaf(kind, frames)
                elif kind.endswith("scope"):
                    with self.frame(kind) as frame:
                        async with frame.block:
                            await self.awaiting(inside, [*frames, frame])
                elif kind == "stream":
                    body = functools.partial(self.plain, inside, frames)
                    async with towline.stream(body, range(2), on=self.pool) as items:
                        [item async for item in items]
                else:
                    task = self.start(kind, inside, frames)
                    if kind == "await":
                        await task


def check_trees(seeds, pool, caplog, run_tree):
    raised = 0
    for seed in seeds:
        one, steps = Run(pool), [("scope", tree(random.Random(seed), 4))]
        caplog.clear()
        try:
            run_tree(one, steps)
        except (ValueError, TimeoutError, ExceptionGroup) as error:
            one.see(error)
        if one.raised - names_in(one.seen):
            gc.collect()
        for record in caplog.records:
            one.see(record.exc_info[1])
        assert one.late == [], seed
        assert one.raised - names_in(one.seen) == set(), seed
        raised += len(one.raised)
    assert raised > len(seeds) / 2


def names_in(lines):
    return set(re.findall(r"error-\d+-", "".join(lines)))


SEEDS = range(int(os.getenv("SCOPE_TREES", "120")))


@pytest.mark.parametrize("size", [1, 4])
def test_trees_with_no_loop(size, pool_factory, caplog):
    pool = pool_factory("thread", size)
    check_trees(SEEDS, pool, caplog, lambda one, steps: one.plain(steps, []))


def test_trees_on_every_loop(run, pool_factory, caplog):
    def run_tree(one, steps):
        run(functools.partial(one.awaiting, steps, []))

    check_trees(SEEDS, pool_factory("thread", 3), caplog, run_tree)
