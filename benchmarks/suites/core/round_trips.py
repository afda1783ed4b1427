"""A process call as a server makes it: with a new request id each time, and a real argument."""

import asyncio
import importlib
import time
from collections.abc import Sequence
from contextvars import Context, copy_context
from functools import partial
from itertools import count

import peers
import variables
import work
from rows import OURS, Bench, Contenders, Row, Sample, faster, on_both_loops, within
from trials import US, check

ANYIO, FIVE = "anyio.to_process", "five variables"
RECORD = {"id": 4711, "user": "ada", "tags": ["a", "b"], "score": 0.5, "address": {"city": "Leeds"}}
LIBRARIES = "torch", "numpy", "pandas", "structlog", "opentelemetry.sdk.trace"

_requests = count()


async def serve(call: peers.Call, argument: object, calls: int, pause: float = 0) -> Sample:
    times = []
    for _ in range(calls):
        if pause:
            await asyncio.sleep(pause)
        work.request_id.set(f"req-{next(_requests):06x}")
        start = time.perf_counter()
        answer = await call(work.echo, argument)
        times.append(time.perf_counter() - start)
        check(answer, argument)
    return Sample(sum(times) / calls * US)


async def serve_with_state(call: peers.Call, *args: object) -> Sample:
    sample = await serve(call, *args)
    check(await call(work.read_state), work.read_state())
    return sample


async def round_trip(
    argument: object, bench: Bench, pause: float = 0, imports: Sequence[str] = ()
) -> Contenders:
    for name in imports:
        importlib.import_module(name)
    load = argument, bench.size(10 if pause else 250), pause
    contenders: Contenders = {OURS: partial(serve_with_state, await peers.ours("process"), *load)}
    for name, call in (await peers.calls(bench, "process")).items():
        if not pause or name == ANYIO:  # The pauses would leave no time for enough rounds.
            contenders[name] = partial(serve, call, *load)
    return contenders


async def many_variables(bench: Bench) -> Contenders:
    call, calls = await peers.ours("process"), bench.size(250)
    few, many = copy_context(), copy_context()
    for index, variable in enumerate(variables.ALL):
        many.run(variable.set, f"value {index}")

    async def trial(context: Context) -> Sample:
        return await asyncio.create_task(serve_with_state(call, 1, calls), context=context)

    expected = many.run(variables.read)
    await peers.on_every_worker(call, variables.read)
    check(await many.run(call, variables.read), expected)
    return {OURS: partial(trial, many), FIVE: partial(trial, few)}


def row(name: str, what: str, target: float, argument: object, **options: object) -> Row:
    contenders = partial(round_trip, argument, **options)
    seconds = 8 if options.get("pause") else 2
    return Row(name, what, "µs", contenders, (faster(target, ANYIO),), seconds=seconds)


ROWS = on_both_loops(
    row("request", "a process call, with a new request id in a context variable", 1.1, 1),
    row("request-dict", "the same, with a small dict both ways", 1.1, RECORD),
    row("request-bytes", "the same, with 50 KB of bytes both ways", 1.1, bytes(50_000)),
    row("request-paused", "the same, each call after a 20 ms pause", 1.1, 1, pause=0.02),
    row(
        "request-libraries",
        "the same, with torch, NumPy, pandas, structlog and OpenTelemetry imported",
        1,
        1,
        imports=LIBRARIES,
    ),
    Row(
        "request-variables",
        "the same, with 500 context variables of which one changes",
        "µs",
        many_variables,
        (within(1.5, FIVE),),
        yardsticks=(FIVE,),
    ),
)
