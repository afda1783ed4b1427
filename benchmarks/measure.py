"""Measure one row, in an interpreter of its own."""

import asyncio
import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import uvloop
from rows import OURS, Bench, Result, Row, Sample, Trial, load_suite

MIN_ROUNDS, MAX_ROUNDS = 3, 21
FAR_BEHIND = 4  # Times the best peer.
TIMEOUT_SECONDS = 600


class RowFailed(Exception):
    """A row crashed, hung or got a wrong answer."""


def measure(suite: str, row: Row, *, quick: bool, torch: bool) -> Result:
    # Started with -c, so that the peers' workers have no `__main__` to import again.
    prelude = f"import sys; sys.path[0] = {str(Path(__file__).resolve().parent)!r}; "
    if torch:
        prelude += "import torch; "
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "samples")
        code = f"{prelude}import measure; measure.child{(suite, row.name, quick, str(out))!r}"
        process = subprocess.Popen([sys.executable, "-c", code], start_new_session=True)
        try:
            status = process.wait(TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise RowFailed(f"still running after {TIMEOUT_SECONDS} s") from None
        finally:
            if process.returncode != 0:  # Its workers would disturb the next row.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if status != 0:
            raise RowFailed(f"exit status {status}")
        return Result(row, pickle.loads(out.read_bytes()))


def child(suite: str, name: str, quick: bool, out: str) -> None:
    row = load_suite(suite)[name]
    run = {"asyncio": asyncio.run, "uvloop": uvloop.run}[row.loop]
    Path(out).write_bytes(pickle.dumps(run(_interleave(row, quick))))


async def _interleave(row: Row, quick: bool) -> dict[str, list[Sample]]:
    async with AsyncExitStack() as stack:
        trials = await row.contenders(Bench(quick, stack))
        warm_up = {name: [await _sample(name, trial)] for name, trial in trials.items()}
        if row.once:
            return warm_up
        samples: dict[str, list[Sample]] = {name: [] for name in trials}
        order = list(trials)
        deadline = time.monotonic() + (0 if quick else row.seconds)
        for done in range(MAX_ROUNDS):
            if done >= MIN_ROUNDS and time.monotonic() > deadline:
                break
            for name in order:
                samples[name].append(await _sample(name, trials[name]))
            if done == 0:
                order = _in_the_race(Result(row, samples))
            order.reverse()  # So that nobody always cleans up after the same neighbour.
            order.append(order.pop(0))
        return samples


def _in_the_race(first: Result) -> list[str]:
    """Drop the peers that are far behind: they decide nothing, and take most of the time."""
    best = first.best_peer()
    return [
        name
        for name in first.samples
        if best is None
        or name in (OURS, *first.row.yardsticks, *(target.than for target in first.row.targets))
        or first.median(name) <= FAR_BEHIND * first.median(best)
    ]


async def _sample(name: str, trial: Trial) -> Sample:
    await asyncio.sleep(0)  # The loop holds the last trial's results until its next turn.
    gc.collect()
    try:
        return await trial()
    except Exception as error:
        error.add_note(f"in contender {name}")
        raise
