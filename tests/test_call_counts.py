"""Budgets for the Python calls on each hot path, so that small additions cannot eat its speed.

Each is counted in a fresh interpreter, on every thread of the application. Threads race, and a
loser makes a few more calls, so a count is the least of several rounds.
"""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems take other paths")

COUNTING = """
import asyncio, itertools, os, sys, threading
from contextvars import ContextVar
import towline

OURS = os.path.dirname(towline.__file__)
calls, requests = itertools.count(), itertools.count()
request = ContextVar("request")
process = towline.launch.options(on="process")
RECORD = {"id": 7, "tags": ["a", "b"]}

def note(frame, event, argument):
    if event == "call" and frame.f_code.co_filename.startswith(OURS):
        next(calls)

async def one_by_one(launch, fn, argument, pause=0, times=50):
    for _ in range(times):
        if pause:
            await asyncio.sleep(pause)
        request.set(f"request {next(requests)}")
        await launch(fn, argument)
    return times

async def gathered(launch):
    return len(await asyncio.gather(*[launch(abs, n) for n in range(500)]))

async def mapped(on):
    return len(await towline.parallel_map(abs, range(100_000), on=on, grain=1000)) / 1000

async def streamed():
    async with towline.stream(abs, range(5000), on="process") as results:
        return len([result async for result in results])

async def with_variables(count):
    space = globals()
    for name in map("variable_{}".format, range(count)):
        if name not in space:
            space.setdefault(name, ContextVar(name)).set(name)
    return await one_by_one(process, abs, 1)

async def with_broadcast(table=towline.broadcast([1])):
    return await one_by_one(process, repr, table)

async def least(work):
    counts = []
    for _ in range(12):
        before = next(calls)
        units = await work()
        counts.append((next(calls) - before) / units)
    return min(counts)

threading.setprofile(note)
sys.setprofile(note)
"""

BUDGETS = {
    "one_by_one(towline.launch, abs, 1)": 44,
    "one_by_one(process, abs, 1)": 48,
    "one_by_one(process, len, RECORD)": 51,
    "one_by_one(process, abs, 1, pause=0.02, times=5)": 75,
    "with_variables(500)": 48,
    "with_broadcast()": 92,
    "gathered(towline.launch)": 31,
    "gathered(process)": 40,
    "mapped('thread')": 62,  # for each chunk
    "mapped('process')": 120,
    "streamed()": 7,  # for each item
}


@pytest.mark.parametrize(("work", "budget"), BUDGETS.items(), ids=BUDGETS)
def test_a_hot_path_keeps_to_its_budget_of_calls(script, work, budget):
    count = float(script(f"{COUNTING}print(asyncio.run(least(lambda: {work})))").stdout)
    assert budget / 2 < count <= budget  # too few would mean that the counting is broken
