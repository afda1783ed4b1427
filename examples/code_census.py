"""Parse every Python file in a folder on the process pool, from an async application.

The workers count through a registry, and are replaced every 50 tasks. The totals are then checked
against a serial run's.

Usage: python examples/code_census.py [FOLDER] [--retire-every TASKS]
"""

import argparse
import ast
import asyncio
import contextlib
import os
import sys
import sysconfig
import time
import uuid
import warnings
from collections import Counter
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path

import towline
from towline import DaskPool, ProcessPool, parallel_map  # Now, so that they stall no event loop.

request_id: ContextVar[str] = ContextVar("request_id", default="(none)")
counts = towline.ThreadDataRegistry(Counter[str], name="census")

TICK = 0.005  # seconds
KINDS = {
    "functions": ("FunctionDef", "AsyncFunctionDef"),
    "classes": ("ClassDef",),
    "imports": ("Import", "ImportFrom"),
    "calls": ("Call",),
    "awaits": ("Await",),
}


def survey(path: Path) -> Counter[str]:
    """Count what one file holds."""
    source = path.read_bytes()
    with warnings.catch_warnings():
        # Bad escape sequences and the like are the parsed file's business.
        warnings.simplefilter("ignore", SyntaxWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        tree = ast.parse(source, filename=path.name)
    nodes = Counter(type(node).__name__ for node in ast.walk(tree))
    found = Counter(files=1, lines=len(source.splitlines()))
    found.update({kind: sum(nodes[name] for name in names) for kind, names in KINDS.items()})
    return found


def tally(path: Path) -> tuple[str, int] | Exception:
    """Add one file to the census, and say for which request and in which process."""
    try:
        counts.add(survey(path))
    except Exception as error:  # `return_exceptions=True` would also survive a crash, at a cost.
        return error
    return request_id.get(), os.getpid()


def serial_run(paths: list[Path]) -> tuple[Counter[str], float]:
    totals: Counter[str] = Counter()
    start = time.perf_counter()
    for path in paths:
        with contextlib.suppress(Exception):  # The parallel run has listed these.
            totals.update(survey(path))
    return totals, time.perf_counter() - start


async def watch_loop(stalls: list[float]) -> None:
    """Record how late the event loop runs a timer. A faster one would slow the workers."""
    while True:
        due = time.perf_counter() + TICK
        await asyncio.sleep(TICK)
        stalls.append(time.perf_counter() - due)


async def census(folder: Path, paths: list[Path], pool: ProcessPool | DaskPool) -> bool:
    request_id.set(f"req-{uuid.uuid4().hex[:8]}")
    print(f"Request {request_id.get()}: {len(paths):,} files in {folder}", flush=True)
    stalls = [0.0]
    watcher = asyncio.create_task(watch_loop(stalls))
    await asyncio.sleep(0)  # Let the watcher start, so that it sees the launch too.

    async with towline.Runtime({"census": pool}):  # which starts the workers
        start = time.perf_counter()
        results = await parallel_map(tally, paths, on="census", progress=True)
        parallel = time.perf_counter() - start
        totals = counts.total()  # Exact as soon as the loop has been awaited.
    await asyncio.sleep(2 * TICK)  # A stall is recorded only after it ends.
    watcher.cancel()

    requests, workers, skipped = set(), set(), 0
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, BaseException):
            print(f"  skipped {path.relative_to(folder)}: {type(result).__name__}: {result}")
            skipped += 1
        else:
            request, worker = result
            requests.add(request)
            workers.add(worker)

    print("\nCensus")
    for name in ("files", "lines", *KINDS):
        print(f"  {name:<10}{totals[name]:>12,}")
    print(f"  {'skipped':<10}{skipped:>12,}")
    print(f"\nRequest id in {len(workers)} worker(s): {', '.join(requests) or 'no file parsed'}")
    print(f"Event loop's worst stall: {max(stalls) * 1000:.1f} ms")
    print("Timing a serial run...", flush=True)
    expected, serial = await towline.launch(serial_run, paths)
    print(f"Speed-up: {serial / parallel:.2f}x ({serial:.2f} s serial, {parallel:.2f} s parallel)")
    print("The totals equal the serial run's." if totals == expected else f"Serial: {expected}")
    return totals == expected


def main() -> None:
    parser = argparse.ArgumentParser(description="Take a census of a folder's Python code.")
    parser.add_argument(
        "folder", nargs="?", type=Path, help="default: the standard library, less its tests"
    )
    parser.add_argument("--retire-every", type=int, default=50, metavar="TASKS", help="default: 50")
    parser.add_argument(
        "--cluster",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="run on Dask; default: a local one",
    )
    options = parser.parse_args()
    if options.retire_every < 1:
        parser.error("--retire-every must be at least 1")
    named = options.folder
    folder = named or Path(sysconfig.get_path("stdlib"))
    if not folder.is_dir():
        parser.error(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}")
    paths: list[Path] = []
    for parent, subfolders, names in os.walk(folder):
        if not named and parent == str(folder):
            subfolders[:] = set(subfolders) - {"site-packages", "test"}
        paths += [Path(parent, name) for name in names if name.endswith(".py")]
    if not paths:
        parser.error(f"{folder} holds no .py files")
    with ExitStack() as stack:
        if options.cluster is None:
            pool = ProcessPool(max_tasks_per_worker=options.retire_every)
        else:
            from distributed import Client

            local = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
            client = Client(options.cluster) if options.cluster else Client(**local)
            pool = DaskPool(stack.enter_context(client))
        if not towline.run(census, folder, sorted(paths), pool):
            sys.exit("The totals differ from the serial run's.")


if __name__ == "__main__":
    main()
